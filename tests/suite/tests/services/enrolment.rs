//! Tokens, names, and the service's own state.

use std::{sync::Arc, time::SystemTime};

use tcx_client::{Deploy, HostIdentity, Identity};
use tcx_deploy::{MasterKey, Member, Service};
use tcx_pki::{Code, Result, Role, Secret, SigningKey, Token};
use tcx_proto::deploy::{EnrolRequest, deploy_client::DeployClient};
use tcx_sim::Chip;
use tcx_transport::{ask, channel, tls};

use crate::world::{HOUR, Host, World, refused};

async fn enrol(token: &Token) -> Result<Identity> {
    Identity::enrol(token, tempfile::tempdir().unwrap().path()).await
}

#[tokio::test]
async fn a_token_works_once_and_for_a_while() {
    let world = World::new().await;
    let (token, late) = (world.token(Member::Owner, "alice"), world.token(Member::Owner, "bob"));
    refused(
        enrol(&Token { secret: Secret::random(), ..token.clone() }).await,
        Code::BadToken,
        "never issued",
    );
    assert_eq!(enrol(&token.expose().parse().unwrap()).await.unwrap().name.as_str(), "alice");
    refused(enrol(&token).await, Code::BadToken, "has been used");
    world.pass(HOUR);
    refused(enrol(&late).await, Code::BadToken, "expired at");
}

#[tokio::test]
async fn a_token_of_the_wrong_kind_is_refused_and_not_spent() {
    let world = World::new().await;
    let (owner, host) = (world.token(Member::Owner, "alice"), world.token(Member::Host, "one"));
    refused(enrol(&host).await, Code::BadToken, "tcx-host enrol");
    refused(HostIdentity::enrol(&owner, world.dir.path()).await, Code::BadToken, "tcx enrol");
    enrol(&owner).await.unwrap();
    HostIdentity::enrol(&host, world.dir.path()).await.unwrap();
}

#[tokio::test]
async fn a_token_is_not_shown_to_another_domain() {
    let (world, other) = (World::new().await, World::new().await);
    refused(
        enrol(&Token { address: other.address, ..world.token(Member::Owner, "alice") }).await,
        Code::WrongDomain,
        "check its address",
    );
}

#[tokio::test]
async fn enrolment_needs_the_key_in_this_very_session() {
    let world = World::new().await;
    let (token, key) = (world.token(Member::Owner, "alice"), SigningKey::generate());
    let io = tokio::net::TcpStream::connect(&world.address).await.unwrap();
    let tls = tls::connect(io, tls::Server { domain: token.domain, role: Role::Service, now: None }, None)
        .await
        .unwrap();
    let request = EnrolRequest {
        token: Some((&token.secret).into()),
        key: key.public().0.into(),
        proof: key.sign(Token::PROOF_KIND, &[0; 32]),
        as_host: false,
        name: String::new(),
    };
    refused(
        ask("", DeployClient::new(channel(tls.io).await.unwrap()).enrol(request)).await,
        Code::BadSignature,
        "enrolment",
    );
}

#[tokio::test]
async fn an_owners_name_is_never_given_twice() {
    let world = World::new().await;
    let tokens = [(); 2].map(|()| world.token(Member::Owner, "alice"));
    enrol(&tokens[0]).await.unwrap();
    refused(enrol(&tokens[1]).await, Code::NameTaken, "enrolled already");
    refused(
        world.service.token(Member::Owner, "one.host".parse().unwrap(), HOUR),
        Code::NameTaken,
        "local mode",
    );
}

#[tokio::test]
async fn an_identity_is_never_overwritten() {
    let world = World::new().await;
    let alice = world.owner("alice").await;
    let (token, dir) = (world.token(Member::Owner, "bob"), world.dir.path().join("alice"));
    refused(Identity::enrol(&token, &dir).await, Code::NameTaken, "would be lost");
    assert_eq!(Identity::load(&dir).unwrap().log_key().public(), alice.log_key().public());
    enrol(&token).await.unwrap();
}

#[tokio::test]
async fn a_chip_has_one_name_for_ever() {
    let world = World::new().await;
    let [chip, other] = [(); 2].map(|()| Chip::from_seed(&Secret::random()));
    let start = async |name, chip: &Chip| Host::on(&world, name, chip.clone()).await;
    start("one", &chip).await.unwrap();
    start("one", &chip).await.unwrap();
    refused(start("two", &chip).await, Code::NameTaken, "as host one");
    refused(start("one", &other).await, Code::UnenrolledHost, "host one has another");
    world.service.revoke_host(&"one".parse().unwrap()).unwrap();
    refused(start("one", &chip).await, Code::RevokedHost, "one");
    refused(start("two", &chip).await, Code::RevokedHost, "one");
}

#[tokio::test]
async fn an_open_connection_does_not_outlive_its_certificate() {
    let world = World::new().await;
    let deploy: Deploy = world.owner("alice").await.deploy().await.unwrap();
    deploy.grants().await.unwrap();
    world.pass(HOUR * 24 * 366 * 10);
    refused(deploy.grants().await, Code::ExpiredCertificate, "an owner");
}

#[tokio::test]
async fn a_domain_reopens_only_with_its_master_key_and_is_never_replaced() {
    let world = World::new().await;
    world.owner("alice").await;
    let store = || world.database.open();
    let (clock, master) =
        (Arc::new(SystemTime::now), MasterKey::read(&world.dir.path().join("master.key")).unwrap());
    refused(
        Service::create(store(), master.clone(), clock.clone(), "a:1", true),
        Code::NameTaken,
        "exists here already",
    );
    refused(
        Service::open(store(), MasterKey::generate(), clock.clone()),
        Code::Internal,
        "master key does not open",
    );
    let reopened = Service::open(store(), master, clock).unwrap();
    assert_eq!(reopened.domain().id(), world.service.domain().id());
    refused(reopened.token(Member::Owner, "alice".parse().unwrap(), HOUR), Code::NameTaken, "alice");
}

#[tokio::test]
async fn one_token_enrols_so_many_new_hosts_and_takes_no_name_over() {
    let world = World::new().await;
    let fleet = |count| world.service.fleet_token("rack".parse().unwrap(), count, HOUR).unwrap();
    let join = async |token: &Token, name: &str| {
        HostIdentity::enrol_as(token, tempfile::tempdir().unwrap().path(), name.parse().ok().as_ref()).await
    };
    let token = fleet(2);
    assert_eq!(join(&token, "a").await.unwrap().owner.name.as_str(), "rack.a.host");
    // None of these uses up a place.
    refused(join(&token, "a").await, Code::NameTaken, "host rack.a is enrolled already");
    refused(join(&token, "").await, Code::BadToken, "--name");
    refused(join(&token, &"x".repeat(120)).await, Code::Malformed, "not a name");
    refused(enrol(&token).await, Code::BadToken, "tcx-host enrol");
    world.token(Member::Host, "rack.kept");
    refused(join(&token, "kept").await, Code::NameTaken, "another token");
    assert_eq!(join(&token, "b.c").await.unwrap().owner.name.as_str(), "rack.b-c.host");
    refused(join(&token, "c").await, Code::BadToken, "all the hosts");

    let [replaced, late] = [9, 9].map(fleet);
    refused(join(&replaced, "c").await, Code::BadToken, "never issued");
    world.pass(HOUR);
    refused(join(&late, "c").await, Code::BadToken, "expired at");
    let own = world.token(Member::Host, "rack.a");
    assert_eq!(join(&own, "other").await.unwrap().owner.name.as_str(), "rack.a.host");
}

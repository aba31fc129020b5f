//! An owner's limited credentials, at the Deploy Service and at its VMs.

use tcx_client::{Deploy, Identity, Login};
use tcx_layer::{Manifest, OwnerSecret};
use tcx_pki::{Code, Digest, Result, Scope, Time};
use tcx_policy::{ContainerRequest, Grant, Policy};
use tcx_proto::{
    agent::{Exec, Open, ProcessId, Stdio, request::Call},
    common::{Empty, Nonce},
    deploy::{PutGrantRequest, put_grant_request},
};
use tcx_transport::ask;

use crate::{
    backups::{back_up, restored},
    world::{HOUR, Image, Scene, Vm, World, process, refused},
};

async fn text(owner: &Identity, name: &str, powers: &str, expires: Option<Time>) -> Result<String> {
    let scope = Scope::parse(name, powers)?;
    let copy = Identity {
        name: owner.name.clone(),
        credential: owner.credential.clone(),
        secret: owner.secret.clone(),
        earlier_secrets: Vec::new(),
        deploy_address: owner.deploy_address.clone(),
    };
    Ok(Login::of(copy)?.create_credential(&scope, expires).await?.to_string())
}

/// Its name is its powers.
async fn credential(owner: &Identity, powers: &str) -> Login {
    text(owner, &powers.replace(',', "-"), powers, None).await.unwrap().parse().unwrap()
}

async fn revoke(owner: &Identity, name: &str) {
    owner.deploy().await.unwrap().revoke_credential(&name.parse().unwrap()).await.unwrap();
}

/// `caller` hands in what `signer` has signed, and checks nothing itself.
async fn put(caller: &Identity, signer: &Identity, image: &Image) -> Result<()> {
    let grant = signer.credential.sign(&Grant::new(&image.terms(signer), None)?)?;
    let (manifest, key) = (image.manifest.clone(), Some((&image.key).into()));
    let images = vec![put_grant_request::Image { manifest, key, reference: "app".into() }];
    let request = PutGrantRequest { grant, images, replaces: String::new() };
    ask("", caller.deploy().await?.rpc.put_grant(request)).await.map(drop)
}

pub fn exec(is_tool: bool) -> Call {
    let request = ContainerRequest { args: vec!["sh".into()], ..Default::default() };
    let id = Some(ProcessId { process: Digest(tcx_pki::random()).short(), ..process() });
    Call::Exec(Exec { id, request: serde_json::to_vec(&request).unwrap(), is_tool })
}

fn audited(world: &World, kind: &str) -> Vec<String> {
    let events = world.service.events(0).unwrap().into_iter();
    events.filter(|(_, event)| event.kind == kind).map(|(_, event)| event.detail).collect()
}

#[tokio::test]
async fn what_one_seals_and_another_grants_runs_and_the_log_names_both() {
    let scene = Scene::new().await;
    let (sealer, granter) = (credential(&scene.alice, "seal").await, credential(&scene.alice, "grant").await);
    let image = Image::of(&sealer);
    granter.own_image(image.manifest.clone(), "app".into()).unwrap();
    scene.alice.own_image(image.manifest.clone(), "app".into()).unwrap();
    let grant = image.grant(&granter, None, |_| {}).await;
    assert!(audited(&scene.world, "grant")[1].ends_with(" credential=grant sealed-by=seal"));
    let vm = scene.bind(image.selector(Some(grant))).await.unwrap();
    vm.as_host().await.create(&image.manifest, 2, &Default::default()).await.unwrap();

    granter.deploy().await.unwrap().revoke_grant(&grant.to_string()).await.unwrap();
    assert!(audited(&scene.world, "revoke")[0].ends_with(" credential=grant"));
}

#[tokio::test]
async fn the_service_holds_each_to_its_powers() {
    let Scene { world, alice, image, grant, .. } = Scene::new().await;
    let (other, granter) = (credential(&alice, "seal,logs,exec").await, credential(&alice, "grant").await);
    let (secret, volume) = ("a".parse().unwrap(), "a".parse().unwrap());
    let (deploy, needs) = (other.deploy().await.unwrap(), "this needs grant");
    refused(put(&other, &alice, &image).await, Code::NotGranted, needs);
    refused(put(&granter, &other, &image).await, Code::NotGranted, needs);
    refused(deploy.revoke_grant(&grant.to_string()).await, Code::NotGranted, needs);
    refused(deploy.grants().await, Code::NotGranted, needs);
    refused(deploy.set_secret(&secret, b"a").await, Code::NotGranted, needs);
    refused(deploy.create_volume(&volume, 1 << 30).await, Code::NotGranted, needs);
    refused(deploy.put_origin(image.id, None, None).await, Code::NotGranted, needs);

    let mut unsealed = Image::of(&alice);
    let manifest = alice.credential.domain.open_undated::<Manifest>(&unsealed.manifest).unwrap().document;
    unsealed.manifest = granter.credential.sign(&manifest).unwrap();
    refused(put(&granter, &granter, &unsealed).await, Code::NotGranted, "this needs seal");
    refused(alice.own_image(unsealed.manifest, "app".into()), Code::NotGranted, "this needs seal");
    assert_eq!(audited(&world, "grant").len(), 1);
}

#[tokio::test]
async fn with_every_power_it_is_still_less_than_its_owner() {
    let scene = Scene::new().await;
    let all = credential(&scene.alice, "seal,grant,logs,exec").await;
    let (deploy, name, words) = (all.deploy().await.unwrap(), "a".parse().unwrap(), "unset TCX_CREDENTIAL");
    deploy.create_volume(&name, 1 << 30).await.unwrap();
    refused(text(&all, "more", "exec", None).await, Code::NotGranted, words);
    refused(deploy.credentials().await, Code::NotGranted, words);
    refused(deploy.revoke_credential(&name).await, Code::NotGranted, words);
    refused(deploy.remove_volume(&name).await, Code::NotGranted, words);
    refused(deploy.accept_rollback(&name).await, Code::NotGranted, words);
    refused(deploy.remove_secret(&"a".parse().unwrap()).await, Code::NotGranted, words);
    refused(deploy.events(&mut 0).await, Code::NotGranted, words);
    refused(
        ask("", deploy.members.clone().reissue(tcx_proto::deploy::ReissueRequest::default())).await,
        Code::NotGranted,
        words,
    );
    refused(all.own_image(scene.image.manifest.clone(), "app".into()), Code::WrongOwner, words);

    let selector = || all.one_off(Vec::new(), Default::default(), None).unwrap().selector;
    let vm = scene.host.vm().await;
    refused(vm.over_tls(&scene.alice.credential, true).await.bind(selector()).await, Code::NotGranted, words);
    assert!(scene.host.vm().await.over_tls(&all.credential, true).await.bind(selector()).await.is_err());
    assert_eq!(scene.world.binds(), 0);
}

#[tokio::test]
async fn it_holds_only_the_keys_that_its_powers_need() {
    let world = World::new().await;
    let alice = world.owner("alice").await;
    for (powers, has_secret, has_logs) in
        [("exec", false, false), ("logs", false, true), ("seal", true, false)]
    {
        let text = text(&alice, powers, powers, None).await.unwrap();
        let json = String::from_utf8(tcx_pki::encoding::decode(&text[5..], "").unwrap()).unwrap();
        let holds = |own: &OwnerSecret| json.contains(&tcx_pki::encoding::encode(own.secret.expose()));
        assert_eq!((holds(&alice.secret), holds(&alice.secret.delegated())), (false, has_secret));
        assert_eq!(!json.contains(r#""log_seeds":[]"#), has_logs, "{powers}");

        let login: Login = format!("\u{feff} {}\r\n {}\n", &text[..70], &text[70..]).parse().unwrap();
        assert_eq!((login.log_reader().is_ok(), login.log_recipient), (has_logs, alice.log_key().public()));
        for length in (0..text.len() - 4).step_by(37) {
            refused(text[..length].parse::<Login>(), Code::BadToken, "not a whole tcx credential");
        }
    }
    assert_ne!(alice.secret.delegated().secret.expose(), alice.secret.secret.expose());
}

#[tokio::test]
async fn a_revoked_one_does_nothing_more_and_what_it_granted_stays() {
    let scene = Scene::new().await;
    let (alice, ci) = (&scene.alice, credential(&scene.alice, "seal,grant").await);
    let (deploy, granted, waiting) = (ci.deploy().await.unwrap(), Image::of(&ci), Image::of(&ci));
    granted.grant(&ci, None, |_| {}).await;
    refused(text(alice, "seal-grant", "logs", None).await, Code::NameTaken, "tcx credential revoke");
    let bob = scene.world.owner("bob").await.deploy().await.unwrap();
    refused(bob.revoke_credential(&"seal-grant".parse().unwrap()).await, Code::NotFound, "no credential");

    revoke(alice, "seal-grant").await;
    refused(deploy.grants().await, Code::RevokedCredential, "seal-grant was revoked");
    refused(put(alice, alice, &waiting).await, Code::RevokedCredential, "seal the image again");
    scene.bind(granted.selector(None)).await.unwrap();

    // Its successor's name does not revive it.
    credential(alice, "seal,grant").await.deploy().await.unwrap().grants().await.unwrap();
    refused(deploy.grants().await, Code::RevokedCredential, "was revoked");
    let listed = alice.deploy().await.unwrap().credentials().await.unwrap();
    assert_eq!((listed.len(), listed.iter().filter(|entry| entry.revoked).count()), (2, 1));
}

#[tokio::test]
async fn what_a_revoked_one_sealed_is_mounted_in_no_new_image() {
    let Scene { world, alice, .. } = Scene::new().await;
    let (old, new) = (credential(&alice, "seal").await, credential(&alice, "seal,grant").await);
    let directory = Image::of(&old).manifest;
    new.own_directory(directory.clone(), "model".into()).await.unwrap();
    revoke(&alice, "seal").await;
    for mounter in [&alice, &new] {
        let mounted = mounter.own_directory(directory.clone(), "model".into()).await;
        refused(mounted, Code::RevokedCredential, "seal-dir");
    }
    let mut bob = world.owner("bob").await.deploy().await.unwrap().rpc;
    let asked = bob.check_sealer(tcx_proto::common::Signed { envelope: directory });
    refused(ask("", asked).await, Code::WrongOwner, "another owner");
}

#[tokio::test]
async fn after_a_restore_an_unknown_one_is_revoked_and_a_new_one_does_not_replace_its_owner() {
    let world = World::new().await;
    let backup = back_up(&world);
    let mut alice = world.owner("alice").await;
    let unknown = credential(&alice, "grant").await;
    let (service, address, _database) = restored(&world, &backup).await;
    service.confirm_restore().unwrap();
    let deploy = Deploy::connect(&address, &unknown.credential).await;
    refused(async { deploy?.grants().await }.await, Code::RevokedCredential, "no such credential");

    alice.deploy_address = address;
    let ci = credential(&alice, "seal,grant").await;
    Image::of(&ci).grant(&ci, None, |_| {}).await;
    assert_eq!(alice.deploy().await.unwrap().grants().await.unwrap().len(), 1);
}

#[tokio::test]
async fn one_expires() {
    let Scene { world, alice, .. } = Scene::new().await;
    refused(text(&alice, "a", "grant", Some(Time(5))).await, Code::Malformed, "later expiry");
    let brief: Login =
        text(&alice, "a", "grant", Some(world.now().plus(HOUR))).await.unwrap().parse().unwrap();
    let deploy = brief.deploy().await.unwrap();
    deploy.grants().await.unwrap();
    world.pass(HOUR * 2);
    refused(deploy.grants().await, Code::ExpiredCertificate, "is valid from");
}

#[tokio::test]
async fn a_grant_that_is_signed_without_the_power_opens_nowhere() {
    let Scene { alice, image, .. } = Scene::new().await;
    let signed =
        credential(&alice, "exec").await.credential.sign(&Grant::new(&image.terms(&alice), None).unwrap());
    refused(Policy::open(&alice.credential.domain, &signed.unwrap()), Code::NotGranted, "this needs grant");
}

#[tokio::test]
async fn a_vm_holds_each_to_its_powers() {
    let scene = Scene::new().await;
    let vm = scene.running().await;
    let caller = async |powers| vm.over_tls(&credential(&scene.alice, powers).await.credential, true).await;
    let forward = || Open { forward: 80, ..Open::default() };
    let (mut others, mut execs) = (caller("seal,grant,logs").await, caller("exec").await);
    vm.machine.take();
    others.call(Call::Attest(Nonce { nonce: vec![0; 32] })).await.unwrap();
    for call in [exec(false), exec(true), Call::Delete(process())] {
        refused(others.call(call).await, Code::NotGranted, "this needs exec");
    }
    refused(others.open(forward()).await, Code::NotGranted, "this needs exec");
    assert_eq!(vm.machine.take(), [""; 0]);
    others.call(Call::ListChannels(Empty {})).await.unwrap();

    refused(execs.read(Stdio::Stdout).await, Code::NotGranted, "this needs logs");
    execs.call(exec(false)).await.unwrap();
    execs.open(forward()).await.unwrap();
    let names: Vec<_> = audited(&scene.world, "console")
        .iter()
        .map(|one| one.rsplit('=').next().unwrap().to_owned())
        .collect();
    assert_eq!(names, ["seal-grant-logs", "exec"]);
}

#[tokio::test]
async fn a_revocation_reaches_an_open_connection_and_the_host_cannot_hide_it() {
    let scene = Scene::new().await;
    let (mut replaying, own) = (scene.host.agent_launch(), credential(&scene.alice, "logs,exec").await);
    replaying.relays.first_clearance = Some(Default::default());
    let vms: [Vm; 2] = [scene.bound(scene.host.agent_launch()).await, scene.bound(replaying).await];
    for vm in &vms {
        vm.as_host().await.call(Call::Configure(Default::default())).await.unwrap();
    }
    let (mut honest, mut hostile) =
        (vms[0].over_tls(&own.credential, true).await, vms[1].over_tls(&own.credential, true).await);
    let list = || Call::ListChannels(Empty {});
    honest.call(list()).await.unwrap();
    hostile.call(list()).await.unwrap();

    revoke(&scene.alice, "logs-exec").await;
    refused(honest.call(list()).await, Code::RevokedCredential, "was revoked");
    refused(
        honest.open(Open { forward: 80, ..Open::default() }).await,
        Code::RevokedCredential,
        "was revoked",
    );
    refused(hostile.call(list()).await, Code::ReplayedEvidence, "another inquiry");
}

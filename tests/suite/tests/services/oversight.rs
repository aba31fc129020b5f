//! What owners and the operator can see of a domain.

use tcx_client::{Deploy, Identity};
use tcx_daemon::monitor::Monitored;
use tcx_deploy::{Effect, Member, Rules};
use tcx_evidence::{GuestRole, Platform, Reference, snp};
use tcx_pki::{Code, Secret};
use tcx_proto::deploy::HostState;
use tcx_sim::Chip;

use crate::world::{AGENT, HOUR, Host, Image, ROOT_VM, Scene, refused};

async fn kinds(owner: &Identity) -> Vec<String> {
    let (deploy, mut after, mut kinds) = (owner.deploy().await.unwrap(), 0, Vec::new());
    while let events @ [_, ..] = &deploy.events(&mut after).await.unwrap()[..] {
        kinds.extend(events.iter().map(|event| event.kind.clone()));
    }
    kinds
}

async fn state(scene: &Scene) -> HostState {
    scene.alice.deploy().await.unwrap().host_states().await.unwrap().remove(0)
}

fn raise_floor(rules: &mut Rules) -> tcx_pki::Result<()> {
    "Milan:snp=1".parse::<snp::Floor>().unwrap().set_in(&mut rules.acceptance.floors);
    Ok(())
}

#[tokio::test]
async fn an_owner_reads_its_own_events_and_nobody_elses() {
    let scene = Scene::new().await;
    // One has a host's name, and one's is the beginning of another's.
    let (namesake, shorter) = (scene.world.owner("one").await, scene.world.owner("ali").await);
    scene.running().await;
    // A whole page in which there is nothing of hers.
    (0..2000).for_each(|_| drop(scene.world.token(Member::Host, "noise")));
    scene.alice.deploy().await.unwrap().create_volume(&"db".parse().unwrap(), 64 << 20).await.unwrap();
    scene.bind(Image::of(&scene.alice).selector(None)).await.err().unwrap();

    assert_eq!(kinds(&scene.alice).await, ["enrol", "grant", "bind", "volume-created"]);
    assert_eq!([kinds(&namesake).await, kinds(&shorter).await], [["enrol"], ["enrol"]]);
    let host = Deploy::connect(&scene.world.address, &scene.host.identity.credential).await.unwrap();
    refused(host.events(&mut 0).await, Code::WrongRole, "a host");
    refused(host.host_states().await, Code::WrongRole, "a host");
    refused(
        scene.host.identity.owner.deploy().await.unwrap().host_states().await,
        Code::WrongRole,
        "not shown",
    );
}

#[tokio::test]
async fn a_host_shows_its_release_firmware_expiry_and_last_refusal() {
    let scene = Scene::new().await;
    let (service, found) = (&scene.world.service, state(&scene).await);
    let (root_vm, release) = (found.root_vm.unwrap(), service.references().unwrap().remove(0).release);
    assert_eq!(
        [&found.name, &found.state, &root_vm.platform, &root_vm.release],
        ["one", "attested", "sim", &release]
    );
    assert!(root_vm.firmware.starts_with("Milan:") && root_vm.expires > root_vm.attested, "{root_vm:?}");
    assert_eq!((found.agent_release, found.last_refusal), (None, None));

    // A stranger cannot write in it.
    let mut launch = scene.host.root_vm_launch().with(snp::MEASUREMENT, &AGENT.0);
    launch.relays.credential = scene.alice.credential.clone();
    launch.root_vm().await.err().unwrap();
    assert_eq!(state(&scene).await.last_refusal, None);
    scene.host.root_vm_launch().with(snp::MEASUREMENT, &AGENT.0).root_vm().await.err().unwrap();
    assert!(state(&scene).await.last_refusal.unwrap().message.contains("another firmware"));

    scene.running().await;
    scene.alice.deploy().await.unwrap().revoke_grant(&scene.grant.to_string()).await.unwrap();
    scene.bind(scene.image.selector(None)).await.err().unwrap();
    let found = state(&scene).await;
    let refusal = found.last_refusal.unwrap();
    assert_eq!((found.agent_release, &*refusal.code), (Some(release.clone()), "revoked-grant"));
    assert!(!refusal.message.contains(&scene.grant.short()));

    let metrics = service.metrics().unwrap().text().unwrap();
    for line in [
        "tcx_deploy_calls_total{call=\"bind\",outcome=\"ok\"} 1\n",
        "tcx_deploy_calls_total{call=\"bind\",outcome=\"revoked-grant\"} 1\n",
        "tcx_deploy_calls_total{call=\"attest_root_vm\",outcome=\"unknown-measurement\"} 2\n",
        "tcx_deploy_root_vm_certificate_expiry_seconds{host=\"one\"} ",
    ] {
        assert!(metrics.contains(line), "{line} is not in {metrics}");
    }
    service.remove_references(&release).unwrap();
    scene.world.pass(25 * HOUR);
    let found = state(&scene).await;
    assert_eq!([found.state, found.root_vm.unwrap().release], ["expired", "removed"]);
}

#[tokio::test]
async fn a_dry_run_foretells_what_the_change_does_and_changes_nothing() {
    let scene = Scene::new().await;
    let (service, name) = (&scene.world.service, |name: &str| name.parse().unwrap());
    scene.world.enrol_host("silent").await.unwrap();
    Host::on(&scene.world, "gone", Chip::from_seed(&Secret::random())).await.unwrap();
    service.revoke_host(&name("gone")).unwrap();
    let (old, events) =
        (service.references().unwrap().remove(0).release, || service.events(0).unwrap().len());
    let of_one =
        |change: &dyn Fn(&mut Rules) -> tcx_pki::Result<()>| service.dry_run(change).unwrap().1.remove(0).1;

    let before = events();
    let effects = service.dry_run(|_| Ok(())).unwrap().1;
    assert_eq!(effects, [(name("one"), Effect::StillAccepted), (name("silent"), Effect::Unknown)]);
    let Effect::Refused(foretold) = of_one(&raise_floor) else { panic!() };
    assert!(matches!(of_one(&|rules| rules.remove(&old).map(drop)), Effect::Refused(_)));
    refused(service.dry_run(|rules| rules.remove("none").map(drop)), Code::NotFound, "no release");
    assert_eq!(events(), before);

    // A release with the same Root VM and another agent.
    service
        .add_references(&[Reference {
            platform: Platform::Sim,
            role: GuestRole::RootVm,
            measurement: ROOT_VM,
        }])
        .unwrap();
    assert_eq!(of_one(&|rules| rules.remove(&old).map(drop)), Effect::StillAccepted);
    scene.running().await;
    assert!(
        matches!(of_one(&|rules| rules.remove(&old).map(drop)), Effect::Refused(why) if why.message.contains("agent"))
    );

    let raised = service.dry_run(raise_floor).unwrap().0.acceptance;
    service.accept(|acceptance| *acceptance = raised).unwrap();
    refused(scene.host.root_vm.attest().await, foretold.code, &foretold.message);
    let lower = |rules: &mut Rules| {
        rules.acceptance.floors.clear();
        Ok(())
    };
    assert_eq!(of_one(&lower), Effect::Accepted);
}

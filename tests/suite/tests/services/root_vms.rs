//! Who gets a certificate: Root VMs from the Deploy Service, and container VMs from their Root VM.

use std::sync::Arc;

use tcx_evidence::{GuestRole, Measurement, Platform, Purpose, Reference, snp};
use tcx_pki::{Code, Role, Secret};
use tcx_proto::{
    common::{Attestation, Nonce},
    deploy::{RootVmRequest, deploy_client::DeployClient},
    root_vm::{CertifyRequest, root_vm_client::RootVmClient},
};
use tcx_sim::Chip;
use tcx_transport::{ask, tls};

use crate::world::{AGENT, HOUR, Host, ROOT_VM, Scene, Upstream, Vm, World, refused};

#[tokio::test]
async fn both_verifiers_refuse_a_guest_that_is_not_as_it_should_be() {
    let world = World::new().await;
    let host = Host::start(&world, "one").await;
    let policy = |bit: u64| (0x30000 | bit).to_le_bytes().to_vec();
    for (field, value, code, words) in [
        (snp::MEASUREMENT, vec![9; 48], Code::UnknownMeasurement, "another firmware"),
        (snp::POLICY, policy(snp::POLICY_DEBUG), Code::DebugGuest, "debugging"),
        (snp::POLICY, policy(snp::POLICY_MIGRATION_AGENT), Code::DebugGuest, "migration"),
        (snp::VMPL, vec![1, 0, 0, 0], Code::BadEvidence, "VMPL"),
        (snp::CHIP_ID, vec![9; 64], Code::BadEvidence, "another chip"),
    ] {
        refused(host.root_vm_launch().with(field.clone(), &value).root_vm().await, code, words);
        refused(Vm::boot(host.agent_launch().with(field, &value)).await, code, words);
    }
}

#[tokio::test]
async fn neither_guest_passes_for_the_other() {
    let world = World::new().await;
    let host = Host::start(&world, "one").await;
    refused(
        host.root_vm_launch().with(snp::MEASUREMENT, &AGENT.0).root_vm().await,
        Code::UnknownMeasurement,
        "Deploy Service refused",
    );
    refused(
        Vm::boot(host.agent_launch().with(snp::MEASUREMENT, &ROOT_VM.0)).await,
        Code::UnknownMeasurement,
        "Root VM refused",
    );
}

#[tokio::test]
async fn a_domain_accepts_the_simulator_only_if_it_was_created_to() {
    let world = World::empty(false).await;
    let reference = Reference { platform: Platform::Sim, role: GuestRole::RootVm, measurement: ROOT_VM };
    refused(world.service.add_references(&[reference]), Code::UntrustedPlatform, "--allow-sim");
    refused(
        Host::on(&world, "one", Chip::from_seed(&Secret::random())).await,
        Code::UntrustedPlatform,
        "--allow-sim",
    );
}

#[tokio::test]
async fn reference_values_change_while_all_is_running() {
    let scene = Scene::new().await;
    let next =
        Reference { platform: Platform::Sim, role: GuestRole::Agent, measurement: Measurement([3; 48]) };
    let launch = scene.host.agent_launch().with(snp::MEASUREMENT, &next.measurement.0);
    let release = scene.world.service.add_references(std::slice::from_ref(&next)).unwrap();
    let again = scene.world.service.add_references(&[next.clone(), next]).unwrap();
    assert_eq!(scene.world.service.remove_references(&again).unwrap(), [release.clone()].into());
    let vm = Vm::boot(launch).await.unwrap();
    // The Root VM still has the old values, and the Deploy Service checks for itself.
    scene.world.service.remove_references(&release).unwrap();
    refused(
        vm.as_host().await.bind(scene.image.selector(None)).await,
        Code::UnknownMeasurement,
        "Deploy Service refused",
    );
}

#[tokio::test]
async fn evidence_from_another_connection_is_a_replay() {
    let world = World::new().await;
    let host = Host::start(&world, "one").await;
    for (launch, role) in [(host.root_vm_launch(), Role::Service), (host.agent_launch(), Role::RootVm)] {
        let guest = launch.guest().await.unwrap();
        let (first, session) = guest.upstream(role, None).await.unwrap();
        let attestation =
            Attestation::from(guest.attest(Purpose::Certify { session: &session.binding }).await.unwrap());
        let voucher = guest.voucher().await.unwrap();
        let certify = async |channel, attestation| match role {
            Role::Service => {
                ask(
                    "",
                    DeployClient::new(channel).attest_root_vm(RootVmRequest {
                        attestation: Some(attestation),
                        voucher: voucher.clone(),
                    }),
                )
                .await
            }
            _ => {
                ask(
                    "",
                    RootVmClient::new(channel)
                        .certify(CertifyRequest { attestation: Some(attestation), receipt: Vec::new() }),
                )
                .await
            }
        };
        refused(
            certify(guest.upstream(role, None).await.unwrap().0, attestation.clone()).await,
            Code::ReplayedEvidence,
            "replayed",
        );
        refused(
            certify(first.clone(), Attestation { signing_key: vec![7; 32], ..attestation.clone() }).await,
            Code::ReplayedEvidence,
            "another key",
        );
        certify(first, attestation).await.unwrap();
    }
}

#[tokio::test]
async fn a_guest_belongs_to_the_domain_that_it_was_launched_for() {
    let (world, other) = (World::new().await, World::new().await);
    let (host, foreign) = (Host::start(&world, "one").await, Host::start(&other, "one").await);

    let mut lied_to = host.agent_launch();
    lied_to.relays = foreign.agent_launch().relays;
    refused(Vm::boot(lied_to).await, Code::WrongDomain, "than the host now names");

    let mut misled = host.agent_launch();
    misled.relays.upstream = foreign.agent_launch().relays.upstream;
    refused(Vm::boot(misled).await, Code::WrongDomain, "the server belongs to domain");

    // A guest that the other domain has taken over asks to be a Root VM here.
    let (channel, session) =
        host.root_vm_launch().guest().await.unwrap().upstream(Role::Service, None).await.unwrap();
    let attestation = foreign
        .root_vm_launch()
        .guest()
        .await
        .unwrap()
        .attest(Purpose::Certify { session: &session.binding })
        .await
        .unwrap();
    refused(
        ask(
            "",
            DeployClient::new(channel)
                .attest_root_vm(RootVmRequest { attestation: Some(attestation.into()), voucher: Vec::new() }),
        )
        .await,
        Code::WrongDomain,
        "launched for another domain",
    );
}

#[tokio::test]
async fn a_root_vm_needs_an_enrolled_host_that_is_not_revoked() {
    let world = World::new().await;
    let (host, other) = (Host::start(&world, "one").await, Host::start(&world, "two").await);
    let mut stranger = host.root_vm_launch();
    stranger.processor = Chip::from_seed(&Secret::random()).launch(ROOT_VM, world.service.domain().id().0);
    refused(stranger.root_vm().await, Code::UnenrolledHost, "belongs to no enrolled host");

    let guest = host.root_vm_launch().guest().await.unwrap();
    let mut by_an_owner = host.root_vm_launch();
    by_an_owner.relays.credential = host.identity.owner.credential.clone();
    refused(by_an_owner.root_vm().await, Code::UnenrolledHost, "tcx-host enrol");
    for voucher in [Vec::new(), host.broken_root_vm().await.voucher().await.unwrap()] {
        let (channel, session) = guest.upstream(Role::Service, None).await.unwrap();
        let attestation =
            Some(guest.attest(Purpose::Certify { session: &session.binding }).await.unwrap().into());
        refused(
            ask("", DeployClient::new(channel).attest_root_vm(RootVmRequest { attestation, voucher })).await,
            Code::UnenrolledHost,
            "tcx-host enrol",
        );
    }

    let deploy = other.identity.owner.deploy().await.unwrap();
    let before = deploy.root_vms(world.now()).await.unwrap();
    world.service.revoke_host(&"one".parse().unwrap()).unwrap();
    refused(host.root_vm.attest().await, Code::RevokedHost, "one");
    refused(host.root_vm_launch().root_vm().await, Code::RevokedHost, "one");
    let after = deploy.root_vms(world.now()).await.unwrap();
    assert_eq!((before.keys.len(), after.keys.len()), (3, 1));
    assert!(after.number > before.number);
}

#[tokio::test]
async fn a_root_vm_certifies_only_its_own_chip() {
    let world = World::new().await;
    let (host, other) = (Host::start(&world, "one").await, Host::start(&world, "two").await);
    let mut launch = host.agent_launch();
    launch.relays = other.agent_launch().relays;
    refused(Vm::boot(launch).await, Code::WrongHost, "another host's chip");
}

#[tokio::test]
async fn an_agent_does_not_take_a_host_for_its_root_vm() {
    let world = World::new().await;
    let host = Host::start(&world, "one").await;
    let (credential, now, mut launch) = (host.identity.credential.clone(), world.now(), host.agent_launch());
    launch.relays.upstream = Upstream::Server(Arc::new(move |io| {
        let credential = credential.clone();
        tokio::spawn(async move { tls::accept(io, &credential, now).await });
    }));
    refused(Vm::boot(launch).await, Code::WrongRole, "a host cannot be used as that of a Root VM");
}

#[tokio::test]
async fn the_host_cannot_hold_a_guests_time_back() {
    let world = World::new().await;
    let host = Host::start(&world, "one").await;
    let mut launch = host.agent_launch();
    let mut deploy = host.identity.owner.deploy().await.unwrap();
    launch.relays.stale_time = Some(ask("", deploy.rpc.time(Nonce { nonce: vec![0; 32] })).await.unwrap());
    refused(Vm::boot(launch).await, Code::ReplayedEvidence, "signed time");

    world.pass(25 * HOUR);
    refused(Vm::boot(host.agent_launch()).await, Code::ExpiredCertificate, "a Root VM");
    assert!(deploy.root_vms(world.now()).await.unwrap().keys.is_empty());
    host.root_vm.attest().await.unwrap();
    host.vm().await;
}

#[tokio::test]
async fn a_host_that_names_no_chip_needs_the_domains_consent_and_is_one_of_a_fleet() {
    let world = World::new().await;
    refused(Host::on(&world, "one", Chip::of_fleet()).await, Code::UntrustedPlatform, "--unnamed-chip");
    world.service.accept(|acceptance| acceptance.allow_unnamed_chip = true).unwrap();
    let (one, two) = (
        Host::on(&world, "one", Chip::of_fleet()).await.unwrap(),
        Host::on(&world, "two", Chip::of_fleet()).await.unwrap(),
    );
    for (host, is_of_fleet) in [(two, true), (Host::start(&world, "three").await, false)] {
        let mut launch = host.agent_launch();
        launch.relays = one.agent_launch().relays;
        assert_eq!(
            Vm::boot(launch).await.err().map(|refusal| refusal.code),
            (!is_of_fleet).then_some(Code::WrongHost)
        );
    }
    world.service.revoke_host(&"one".parse().unwrap()).unwrap();
    refused(one.root_vm.attest().await, Code::RevokedHost, "one");
}

#[tokio::test]
async fn a_vcek_names_the_chip_that_a_report_masks() {
    let world = World::new().await;
    let (host, other) = (Host::start(&world, "one").await, Host::start(&world, "two").await);
    let mut masked = host.agent_launch().with(snp::CHIP_ID, &[0; 64]);
    Vm::boot(masked.clone()).await.unwrap();
    masked.relays = other.agent_launch().relays;
    refused(Vm::boot(masked).await, Code::WrongHost, "another host's chip");
}

#[tokio::test]
async fn the_domain_decides_which_platforms_are_good_enough() {
    let scene = Scene::new().await;
    let (service, mut launch) = (&scene.world.service, scene.host.agent_launch());
    launch.relays.crl = Some(Vec::new());
    refused(Vm::boot(launch.clone()).await, Code::MissingCollateral, "no CRL");
    service.accept(|acceptance| acceptance.require_crl = false).unwrap();
    let vm = Vm::boot(launch).await.unwrap();

    service
        .accept(|acceptance| "Milan:snp=1".parse::<snp::Floor>().unwrap().set_in(&mut acceptance.floors))
        .unwrap();
    refused(
        vm.as_host().await.bind(scene.image.selector(None)).await,
        Code::OutdatedPlatform,
        "the floor is",
    );
    refused(scene.host.root_vm.attest().await, Code::OutdatedPlatform, "the floor is");
}

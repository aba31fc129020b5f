//! An owner's calls to a VM, through a host that chooses where they lead.

use std::sync::{Arc, Mutex};

use tcx_client::{Agent, Route};
use tcx_pki::{Code, Result};
use tcx_proto::{
    Reply,
    agent::request::Call,
    common::{self, Empty, Nonce, Version},
    host::*,
    reply,
};
use tcx_transport::{serve, tunnel};
use tokio::net::UnixListener;
use tonic::{Request, Status, Streaming};

use crate::world::{Scene, Vm, refused};

/// Each connection leads to the next of its VMs, and at last always to the same.
#[derive(Clone)]
struct Switchboard(Arc<Mutex<Vec<Arc<Vm>>>>);

fn unused<T>() -> Reply<T> {
    Err(Status::unimplemented(""))
}

#[tonic::async_trait]
impl host_server::Host for Switchboard {
    type ConnectStream = tunnel::Replies;

    async fn hello(&self, request: Request<Version>) -> Reply<Version> {
        reply(request.get_ref().agree())
    }

    async fn connect(&self, request: Request<Streaming<Tunnel>>) -> Reply<tunnel::Replies> {
        let mut incoming = request.into_inner();
        incoming.message().await?;
        let mut vms = self.0.lock().unwrap();
        let vm = if vms.len() > 1 { vms.remove(0) } else { vms[0].clone() };
        reply(Ok(tunnel::relay(incoming, vm.owners_port())))
    }

    async fn acquire(&self, _: Request<AcquireRequest>) -> Reply<tcx_proto::host::Vm> {
        unused()
    }

    async fn attach_disks(&self, _: Request<AttachDisksRequest>) -> Reply<Disks> {
        unused()
    }

    async fn attach_network(&self, _: Request<AttachNetworkRequest>) -> Reply<Tap> {
        unused()
    }

    async fn label(&self, _: Request<LabelRequest>) -> Reply<Empty> {
        unused()
    }

    async fn wait(&self, _: Request<VmId>) -> Reply<common::Refusal> {
        unused()
    }

    async fn release(&self, _: Request<VmId>) -> Reply<Empty> {
        unused()
    }

    async fn list(&self, _: Request<Empty>) -> Reply<VmList> {
        unused()
    }
}

async fn call(scene: &Scene, vms: &[&Arc<Vm>]) -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("host.sock");
    let (listener, host) = (
        UnixListener::bind(&socket).unwrap(),
        Switchboard(Arc::new(Mutex::new(vms.iter().copied().cloned().collect()))),
    );
    tokio::spawn(async move {
        loop {
            tokio::spawn(serve(
                listener.accept().await.unwrap().0,
                host_server::HostServer::new(host.clone()),
                None,
            ));
        }
    });
    Agent::as_owner(Route::local(socket, "vm"), &scene.alice)
        .call(Call::Attest(Nonce { nonce: vec![0; 32] }))
        .await
        .map(drop)
}

#[tokio::test]
async fn an_owner_stays_with_one_vm_of_a_valid_root_vm() {
    let scene = Scene::new().await;
    let (first, second) = (Arc::new(scene.host.vm().await), Arc::new(scene.host.vm().await));
    call(&scene, &[&first]).await.unwrap();
    refused(call(&scene, &[&first, &second]).await, Code::BadCertificate, "another VM than before");
    scene.world.service.revoke_host(&"one".parse().unwrap()).unwrap();
    refused(call(&scene, &[&first]).await, Code::InvalidRootVm, "revoked");
}

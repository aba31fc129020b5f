//! `tcx-host check`, for scripts and probes.

use std::{
    fs,
    io::ErrorKind,
    time::{Duration, Instant},
};

use tcx_client::HostIdentity;
use tcx_pki::{Code, Result, require};
use tcx_proto::common::Empty;
use tcx_transport::ask;

use crate::{
    config::Config,
    error::During,
    host::identity_dir,
    show::{WHO, connect},
    vm::Vm,
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Condition {
    /// It has an identity
    Enrolled,
    /// The service runs, and its Root VM is attested
    Ready,
    /// No container has a VM, whether or not the service runs
    Drained,
}

/// For `patience`, it waits for what is merely unavailable.
pub async fn run(config: &Config, condition: Condition, patience: Duration) -> Result<()> {
    let began = Instant::now();
    loop {
        match once(config, condition).await {
            Err(refusal) if refusal.code == Code::Unavailable && began.elapsed() < patience => {
                tokio::time::sleep(Duration::from_millis(200)).await
            }
            answer => return answer,
        }
    }
}

pub async fn once(config: &Config, condition: Condition) -> Result<()> {
    match condition {
        Condition::Enrolled => HostIdentity::load(&identity_dir(config)).map(drop),
        Condition::Ready => ask(WHO, connect(config).await?.ready(Empty {})).await.map(drop),
        Condition::Drained => {
            let vms = match fs::read_dir(config.vms_dir()) {
                Err(e) if e.kind() == ErrorKind::NotFound => return Ok(()),
                vms => vms.during("list its VMs")?,
            };
            let count = vms.flatten().filter(|vm| Vm::has_container(&vm.path())).count();
            require!(
                count == 0,
                Unavailable,
                "containers still run here, in {count} VM(s); stop them, or delete their pods"
            );
            Ok(())
        }
    }
}

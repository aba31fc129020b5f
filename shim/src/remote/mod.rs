//! Remote mode: the VM runs on another machine, and the shim calls as this machine's owner.

mod disks;
mod image;
mod upload;

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tcx_client::{
    Identity,
    host::Host,
    remote::{LOCAL, Settings},
};
use tcx_pki::{Code, Name};
use tcx_proto::{Reply, is_answer, refusal_of};
use tonic::transport::Channel;

pub use self::disks::Marker;
use crate::{
    disk,
    spec::{HOST_ADDRESS, Plan},
};

/// In the bundle: the host's name, for whoever clears up.
const RECORD: &str = "tcx-host";
/// How long a start waits for a host that has gone silent.
pub const PATIENCE: Duration = Duration::from_secs(120);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Remote {
    pub name: Name,
    pub host: Host,
    pub owner: Identity,
}

impl Remote {
    /// `None` for this machine. A container stays where its files are.
    pub fn choose(plan: &Plan, bundle: &Path) -> Result<Option<Self>> {
        let files = plan.dockers_directory.as_deref().map(disk::host_of).transpose()?.flatten();
        let name = match files.or_else(|| plan.host.clone()) {
            None => Settings::load(&Settings::path())?.and_then(|settings| settings.in_use),
            name => name,
        };
        let Some(name) = name.filter(|name| name.as_str() != LOCAL) else {
            ensure!(
                !plan.has_host_address,
                "{HOST_ADDRESS} is for a remote host, and this container runs here; publish its ports, or use a macvlan network"
            );
            return Ok(None);
        };
        ensure!(
            plan.grant.is_none(),
            "a grant is for a host's own Docker, and this container would run on {name} as its owner; leave out io.tcx.grant, or add io.tcx.host={LOCAL}"
        );
        let remote = Self::named(name)?;
        fs::write(bundle.join(RECORD), remote.name.as_str()).context("cannot write in the bundle")?;
        Ok(Some(remote))
    }

    /// The one that was chosen for `bundle`.
    pub fn recorded(bundle: &Path) -> Result<Option<Self>> {
        fs::read_to_string(bundle.join(RECORD)).ok().map(|name| Self::named(name.parse()?)).transpose()
    }

    fn named(name: Name) -> Result<Self> {
        let settings =
            Settings::load(&Settings::path())?.unwrap_or_else(|| Settings::new(Default::default()));
        let address = settings.address(&name)?;
        let owner = Identity::load(&settings.home)?;
        Ok(Self { host: owner.host_at(address), name, owner })
    }
}

/// Makes a call to a Host Service. One over the network is made again until it is answered, or patience ends.
pub async fn call<T, F: Future<Output = Reply<T>>>(
    host: &Host,
    call: impl Fn(Channel) -> F,
) -> tcx_pki::Result<T> {
    let mut since = None;
    loop {
        let failure = match host.channel().await {
            Err(refusal) => refusal,
            Ok(channel) => match call(channel).await {
                Ok(answer) => return Ok(answer.into_inner()),
                Err(status) if is_answer(&status) => return Err(refusal_of(status)),
                Err(status) => refusal_of(status),
            },
        };
        let is_over = since.get_or_insert_with(Instant::now).elapsed() > PATIENCE;
        if is_over || failure.code != Code::Unavailable || matches!(host, Host::Local(_)) {
            return Err(failure);
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

//! The container's host-side network.
//!
//! Docker or a CNI plug-in puts a veth in the holder's namespace. The guest takes its place: it
//! gets the veth's addresses, and every frame that arrives on the veth or on the VM's tap is
//! redirected to the other, before the namespace's own stack can see it and answer.

mod netlink;

use std::{
    fs::File,
    io::Read,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tcx_proto::agent::Configure;

use self::netlink::Namespace;
use crate::{spec::Plan, vm::Vm};

const MAX_ETC_FILE: u64 = 256 * 1024;
/// Where dockerd answers DNS queries on a user-defined network, inside the host-side namespace.
const DOCKER_RESOLVER: &str = "127.0.0.11";

/// Joins the VM to the namespace's network, and gives what the guest must be told. Docker fills the
/// namespace, and rewrites the files, up to the container's start.
pub async fn attach(vm: &Vm, path: &Path, plan: &Plan) -> Result<Configure> {
    let mut configure = Configure {
        hostname: plan.hostname.clone(),
        interface: None,
        resolv_conf: read(&plan.etc.resolv_conf)?,
        hosts: read(&plan.etc.hosts)?,
        etc_hostname: read(&plan.etc.hostname)?,
    };
    let namespace = Namespace::open(path)?;
    let mut cards = namespace.cards().await?;
    ensure!(cards.len() <= 1, "a container on several networks is not supported yet; connect it to one");
    ensure!(
        !uses_dockers_resolver(&configure.resolv_conf),
        "user-defined networks are not supported yet, because the VM cannot reach Docker's DNS server; use the default bridge"
    );
    if let Some(card) = cards.pop() {
        configure.interface = Some(
            namespace.describe(&card).await.context("cannot read the container's addresses and routes")?,
        );
        let tap = vm.attach_network(path).await?;
        namespace.join(&card, &tap).await.context("cannot join the VM to the container's network")?;
    }
    Ok(configure)
}

/// Gives a namespace that outlives the container its traffic back.
pub async fn leave(path: &Path) -> Result<()> {
    let namespace = Namespace::open(path)?;
    for card in namespace.cards().await? {
        namespace.unjoin(&card).await?;
    }
    Ok(())
}

fn read(path: &Option<PathBuf>) -> Result<Vec<u8>> {
    let Some(path) = path else { return Ok(Vec::new()) };
    let read = || {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let metadata = file.metadata()?;
        ensure!(
            metadata.is_file() && metadata.len() <= MAX_ETC_FILE,
            "it is not a regular file of at most {} KiB",
            MAX_ETC_FILE >> 10
        );
        let mut bytes = Vec::new();
        file.take(MAX_ETC_FILE).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    read().with_context(|| format!("cannot copy {} into the VM", path.display()))
}

fn uses_dockers_resolver(resolv_conf: &[u8]) -> bool {
    String::from_utf8_lossy(resolv_conf)
        .lines()
        .any(|line| line.split_whitespace().take(2).eq(["nameserver", DOCKER_RESOLVER]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_nameserver_line_names_dockers_resolver() {
        assert!(uses_dockers_resolver(b"search a\nnameserver  127.0.0.11\n"));
        assert!(!uses_dockers_resolver(b"# nameserver 127.0.0.11\nnameserver 127.0.0.111\n"));
    }
}

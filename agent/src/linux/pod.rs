//! What a pod's containers share besides the sandbox's namespaces: a cgroup, and perhaps their PIDs.

use std::{env, fs, sync::OnceLock};

use tcx_pki::Result;
use tokio::sync::OnceCell;

use super::{
    Doing,
    cgroup::Cgroup,
    crun::{Crun, silent},
};

const HOLDER: &str = "/run/bundles/pids";

#[derive(Default)]
pub struct Pod {
    cgroup: OnceLock<Cgroup>,
    pids: OnceCell<String>,
}

impl Pod {
    /// Together, they leave the guest room for the tags of a full disk of `disk_bytes`.
    pub fn cgroup(&self, disk_bytes: u64) -> Result<&Cgroup> {
        if let Some(cgroup) = self.cgroup.get() {
            return Ok(cgroup);
        }
        let cgroup = Cgroup::parent("pod", disk_bytes / tcx_layer::DISK_PER_MEMORY)?;
        Ok(self.cgroup.get_or_init(|| cgroup))
    }

    /// The path of its PID namespace.
    pub async fn pids(&self, crun: &Crun) -> Result<&str> {
        let start = async || {
            let (root, program) =
                (format!("{HOLDER}/rootfs"), env::current_exe().doing("find its own program")?);
            let spec = tcx_policy::pid_holder_spec(&root, "/pids", &program.to_string_lossy());
            fs::create_dir_all(&root)
                .and_then(|()| fs::write(format!("{HOLDER}/config.json"), spec.to_string()))
                .doing("prepare the pod's first process")?;
            crun.run(HOLDER, &["run", "--detach", "--no-new-keyring", "--pid-file=pid", "pids"], silent())
                .await
                .map_err(|failure| failure.refusal("make a PID namespace for", true))?;
            let pid = fs::read_to_string(format!("{HOLDER}/pid")).doing("read the pod's first pid")?;
            Ok(format!("/proc/{}/ns/pid", pid.trim()))
        };
        self.pids.get_or_try_init(start).await.map(String::as_str)
    }
}

//! File systems mounted under the share.

use std::{collections::HashSet, fs, path::PathBuf};

use rustix::{
    io::Errno,
    mount::{self, MountFlags, MountPropagationFlags, UnmountFlags},
    thread::{UnshareFlags, unshare_unsafe},
};
use tcx_share::Share;

use crate::client::*;

/// Seen only by this thread and by those that it starts afterwards.
struct Mounts(Vec<PathBuf>);

impl Mounts {
    fn new(host: &Host, kind: &str, names: &[&str]) -> Option<Self> {
        // SAFETY: the descriptor table stays shared; only the mounts are this thread's own.
        if let Err(error) = unsafe { unshare_unsafe(UnshareFlags::NEWNS) } {
            eprintln!("skipped: this test needs root, to mount ({error})");
            return None;
        }
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        let mut mounts = Self(Vec::new());
        for path in names.iter().map(|name| host.inside(name)) {
            fs::create_dir(&path).unwrap();
            mount::mount(kind, &path, kind, MountFlags::empty(), None).unwrap();
            mounts.0.push(path);
        }
        Some(mounts)
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| mount::unmount(path, UnmountFlags::DETACH).unwrap());
    }
}

#[tokio::test]
async fn qids_differ_across_mounts() {
    let host = Host::new();
    let Some(_mounts) = Mounts::new(&host, "tmpfs", &["a", "b"]) else { return };
    let mut guest = host.mount().await;
    let mut qids = HashSet::new();
    for name in ["a", "b"] {
        let directory = guest.open(&[name], RDONLY).await.unwrap();
        let file = guest.create(directory, "file", RDWR, 0o600).await.unwrap();
        let qid = guest.stat(file).await.unwrap().qid;
        let listed = guest.list(directory, 0, 999).await.unwrap();
        assert!(listed.iter().any(|entry| entry.name == b"file" && entry.qid == qid));
        qids.extend([qid, guest.stat(directory).await.unwrap().qid]);
    }
    assert_eq!(qids.len(), 4);
}

#[tokio::test]
async fn proc_is_not_served() {
    let host = Host::new();
    let Some(_mounts) = Mounts::new(&host, "proc", &["proc"]) else { return };
    assert_eq!(host.mount().await.walk(ROOT, &["proc"]).await, Err(Errno::ACCESS));
    let message = Share::open(&host.inside("proc"), true).err().unwrap().to_string();
    assert!(message.contains("kernel's proc file system"), "{message}");
}

//! Tests that change the umask or the descriptor limit, and so have a process to themselves.
#![allow(clippy::unwrap_used, reason = "the tests' support code fails as they do")]

#[expect(dead_code, reason = "the main suite uses the rest")]
#[path = "share/client.rs"]
mod client;

use std::fs;

use client::*;
use rustix::{
    io::Errno,
    process::{Resource, Rlimit, getrlimit, setrlimit, umask},
};
use tokio::sync::Mutex;

static PROCESS: Mutex<()> = Mutex::const_new(());

#[tokio::test]
async fn the_umask_has_no_say() {
    let _alone = PROCESS.lock().await;
    umask(0o077.into());
    let host = Host::new();
    let mut guest = host.mount().await;
    guest.create(ROOT, "a", RDWR, 0o666).await.unwrap();
    guest.mkdir(ROOT, "b", 0o1777).await.unwrap();
    guest.mknod(ROOT, "c", libc::S_IFSOCK | 0o777).await.unwrap();
    assert_eq!(["a", "b", "c"].map(|name| host.mode(name)), [0o666, 0o1777, 0o777]);
    guest.hang_up().await;
}

#[tokio::test]
async fn shares_leave_descriptors_for_the_rest_of_the_process_and_give_all_back() {
    let _alone = PROCESS.lock().await;
    setrlimit(Resource::Nofile, Rlimit { current: Some(200), ..getrlimit(Resource::Nofile) }).unwrap();
    let host = Host::new();
    let top = host.top().canonicalize().unwrap();
    let open_now = || {
        let targets = fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fs::read_link(fd.unwrap().path()));
        targets.filter(|target| target.starts_with(&top)).count()
    };
    for _ in 0..2 {
        let (mut greedy, mut other) = (host.mount().await, host.mount().await);
        for _ in 0..74 {
            greedy.open(&["file"], RDONLY).await.unwrap();
        }
        assert_eq!(open_now(), 150);
        assert_eq!(other.walk(ROOT, &["file"]).await, Err(Errno::NFILE));
        assert_eq!(other.create(ROOT, "new", RDWR, 0o600).await, Err(Errno::NFILE));
        assert!(!host.inside("new").exists());
        greedy.hang_up().await;
        other.hang_up().await;
        assert_eq!(open_now(), 0);
    }
}

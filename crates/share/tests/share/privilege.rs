//! The guest leaves the host no device and no setuid program, and opens no special file.

use std::os::unix::net::UnixListener;

use rustix::{
    fs::{CWD, FileType, makedev, mkfifoat, mknodat},
    io::Errno,
};
use tcx_share::Share;

use crate::client::*;

#[tokio::test]
async fn fifos_and_sockets_are_not_opened() {
    let host = Host::new();
    mkfifoat(CWD, host.inside("pipe"), 0o600.into()).unwrap();
    UnixListener::bind(host.inside("socket")).unwrap();
    let mut guest = host.mount().await;
    for name in ["pipe", "socket"] {
        assert_eq!(guest.open(&[name], RDWR).await, Err(Errno::ACCESS));
        assert_eq!(guest.create(ROOT, name, RDWR, 0o600).await, Err(Errno::STALE));
        let fid = guest.walk(ROOT, &[name]).await.unwrap();
        assert_eq!(guest.set(fid, Set::Size(0)).await, Err(Errno::ACCESS));
    }
}

#[tokio::test]
async fn devices_are_not_made_opened_changed_or_linked() {
    if !is_root() {
        return;
    }
    let host = Host::new();
    mknodat(CWD, host.inside("null"), FileType::CharacterDevice, 0o600.into(), makedev(1, 3)).unwrap();
    let before = snapshot(host.top());
    let mut guest = host.mount().await;
    let device = guest.walk(ROOT, &["null"]).await.unwrap();
    assert_eq!(guest.open(&["null"], RDONLY).await, Err(Errno::ACCESS));
    let outcomes = [
        guest.mknod(ROOT, "new", libc::S_IFCHR | 0o600).await,
        guest.mknod(ROOT, "new", libc::S_IFBLK | 0o600).await,
        guest.set(device, Set::Mode(0o666)).await,
        guest.set(device, Set::Owner(7, 7)).await,
        guest.link(device, ROOT, "new").await,
    ];
    assert_eq!(outcomes, [Err(Errno::PERM); 5]);
    assert_eq!(snapshot(host.top()), before);
    assert!(Share::open(&host.inside("null"), false).err().unwrap().to_string().contains("is a device"));
}

#[tokio::test]
async fn no_file_is_made_setuid_or_setgid() {
    let host = Host::new();
    let mut guest = host.mount().await;
    guest.create(ROOT, "created", RDWR, 0o6755).await.unwrap();
    guest.mknod(ROOT, "node", libc::S_IFREG | 0o6755).await.unwrap();
    let file = guest.walk(ROOT, &["file"]).await.unwrap();
    guest.set(file, Set::Mode(0o6755)).await.unwrap();
    assert_eq!(["created", "node", "file"].map(|name| host.mode(name)), [0o755; 3]);
}

#[tokio::test]
async fn a_setuid_file_that_changes_loses_its_bits() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let file = guest.open(&["file"], RDWR).await.unwrap();
    let (uid, gid) = guest.stat(file).await.unwrap().owner;
    for way in ["write", "truncate", "open", "chown"] {
        host.chmod("file", 0o6745);
        assert_eq!(guest.link(file, ROOT, "kept").await, Err(Errno::PERM));
        match way {
            "write" => guest.write(file, 0, b"x").await,
            "truncate" => guest.set(file, Set::Size(1)).await,
            "open" => guest.open(&["file"], WRONLY | TRUNC).await.map(drop),
            _ => guest.set(file, Set::Owner(uid, gid)).await,
        }
        .unwrap();
        assert_eq!(host.mode("file"), 0o745, "{way}");
    }
}

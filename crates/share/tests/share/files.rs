//! What programs expect of a bind mount.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
        net::UnixListener,
    },
};

use bytes::Buf;
use rustix::io::Errno;
use tcx_share::Share;

use crate::client::*;

#[tokio::test]
async fn each_side_sees_what_the_other_writes() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let fid = guest.create(ROOT, "new", RDWR, 0o644).await.unwrap();
    let large: Vec<u8> = (0..200_000_u32).map(|n| (n % 251) as u8).collect();
    guest.write(fid, 0, &large).await.unwrap();
    guest.call(FSYNC, &[U32(fid), U32(1)]).await.unwrap();
    assert_eq!(fs::read(host.inside("new")).unwrap(), large);
    fs::write(host.inside("new"), "from the host").unwrap();
    assert_eq!(guest.read(fid, 5, 100).await.unwrap(), "the host");
    assert_eq!(guest.read(fid, 100, 100).await.unwrap(), "");
}

#[tokio::test]
async fn open_flags_are_honoured() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let appending = guest.open(&["file"], WRONLY | APPEND).await.unwrap();
    guest.write(appending, 0, b"!").await.unwrap();
    assert_eq!(guest.read(appending, 0, 9).await, Err(Errno::BADF));
    let reading = guest.open(&["file"], RDONLY).await.unwrap();
    assert_eq!(guest.read(reading, 0, 9).await.unwrap(), "hello!");
    assert_eq!(guest.write(reading, 0, b"x").await, Err(Errno::BADF));
    guest.open(&["file"], WRONLY | TRUNC).await.unwrap();
    assert_eq!(guest.stat(reading).await.unwrap().size, 0);
    assert_eq!(guest.create(ROOT, "file", RDWR | EXCL, 0o600).await, Err(Errno::EXIST));
    assert_eq!(guest.create(ROOT, "file", RDWR, 0o600).await, Err(Errno::STALE));
}

#[tokio::test]
async fn a_single_file_is_its_own_root() {
    let host = Host::new();
    let mut guest = Client::mount(&host.inside("file"), false).await;
    let fid = guest.open(&[], RDWR).await.unwrap();
    guest.write(fid, 0, b"J").await.unwrap();
    guest.set(ROOT, Set::Size(4)).await.unwrap();
    assert_eq!(guest.walk(ROOT, &["dir"]).await, Err(Errno::NOTDIR));
    assert_eq!(guest.call(REMOVE, &[U32(fid)]).await, Err(Errno::BUSY));
    assert_eq!(fs::read(host.inside("file")).unwrap(), b"Jell");
}

#[test]
fn only_directories_and_regular_files_can_be_shared() {
    let host = Host::new();
    UnixListener::bind(host.inside("socket")).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, host.inside("pipe"), 0o600.into()).unwrap();
    for (name, reason) in [("socket", "is a socket"), ("pipe", "is a FIFO"), ("absent", "No such file")] {
        let message = Share::open(&host.inside(name), false).err().unwrap().to_string();
        assert!(message.contains(reason) && message.contains(&format!("share/{name}")), "{message}");
    }
}

#[tokio::test]
async fn fids_outlive_renames_and_unlinks() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let dir = guest.walk(ROOT, &["dir"]).await.unwrap();
    let inner = guest.walk(dir, &["inner"]).await.unwrap();
    guest.mkdir(ROOT, "deeper", 0o755).await.unwrap();
    let deeper = guest.walk(ROOT, &["deeper"]).await.unwrap();
    guest.rename(ROOT, "dir", deeper, "moved").await.unwrap();
    guest.call(RENAME, &[U32(inner), U32(dir), Str("renamed")]).await.unwrap();
    assert!(host.inside("deeper/moved/renamed").exists());

    guest.unlink(dir, "renamed").await.unwrap();
    guest.call(LOPEN, &[U32(inner), U32(RDWR)]).await.unwrap();
    guest.set(inner, Set::Size(2)).await.unwrap();
    assert_eq!(guest.read(inner, 0, 9).await.unwrap(), "in");
    assert_eq!(guest.stat(inner).await.unwrap().links, 0);

    guest.call(REMOVE, &[U32(dir)]).await.unwrap();
    assert_eq!(guest.clunk(dir).await, Err(Errno::BADF));
    guest.call(UNLINKAT, &[U32(ROOT), Str("deeper"), U32(0x200)]).await.unwrap();
    assert_eq!(guest.stat(deeper).await.unwrap().links, 0);
}

#[tokio::test]
async fn removing_an_unlinked_fid_spares_a_namesake() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let fid = guest.walk(ROOT, &["file"]).await.unwrap();
    guest.unlink(ROOT, "file").await.unwrap();
    fs::write(host.inside("file (deleted)"), "").unwrap();
    assert_eq!(guest.call(REMOVE, &[U32(fid)]).await, Err(Errno::NOENT));
}

#[tokio::test]
async fn links_fifos_and_sockets_are_made() {
    let host = Host::new();
    let mut guest = host.mount().await;
    guest.symlink(ROOT, "soft", "/any/../where").await.unwrap();
    let soft = guest.walk(ROOT, &["soft"]).await.unwrap();
    assert_eq!(guest.call(READLINK, &[U32(soft)]).await.unwrap().slice(2..), "/any/../where");
    let file = guest.walk(ROOT, &["file"]).await.unwrap();
    guest.link(file, ROOT, "hard").await.unwrap();
    let hard = guest.walk(ROOT, &["hard"]).await.unwrap();
    let (hard, file) = (guest.stat(hard).await.unwrap(), guest.stat(file).await.unwrap());
    assert_eq!((hard.qid, hard.links), (file.qid, 2));
    guest.mknod(ROOT, "pipe", libc::S_IFIFO | 0o600).await.unwrap();
    guest.mknod(ROOT, "socket", libc::S_IFSOCK | 0o600).await.unwrap();
    let kind = |name| fs::metadata(host.inside(name)).unwrap().file_type();
    assert!(kind("pipe").is_fifo() && kind("socket").is_socket());
}

#[tokio::test]
async fn attributes_change_one_at_a_time() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let fid = guest.walk(ROOT, &["file"]).await.unwrap();
    for change in [Set::Size(3), Set::Modified(1_000_000, 5), Set::Mode(0o640)] {
        guest.set(fid, change).await.unwrap();
    }
    let stat = guest.stat(fid).await.unwrap();
    assert_eq!((stat.mode, stat.size, stat.modified), (libc::S_IFREG | 0o640, 3, (1_000_000, 5)));
    guest.set(fid, Set::Touch).await.unwrap();
    assert!(guest.stat(fid).await.unwrap().modified.0 > 1_000_000);
    assert_eq!(guest.call(STATFS, &[U32(fid)]).await.map(|body| body.len()), Ok(60));
    assert_eq!(guest.call(XATTRWALK, &[U32(fid), U32(99), Str("")]).await, Err(Errno::OPNOTSUPP));
}

#[tokio::test]
async fn new_files_belong_to_their_maker() {
    if !is_root() {
        return;
    }
    let host = Host::new();
    let mut guest = host.mount().await;
    let user = guest.attach(1000).await;
    let fid = guest.walk(user, &[]).await.unwrap();
    guest.call(LCREATE, &[U32(fid), Str("a"), U32(RDWR), U32(0o400), U32(50)]).await.unwrap();
    guest.call(MKDIR, &[U32(user), Str("b"), U32(0o2775), U32(50)]).await.unwrap();
    guest.call(SYMLINK, &[U32(user), Str("c"), Str("file"), U32(50)]).await.unwrap();
    guest.call(MKNOD, &[U32(user), Str("d"), U32(libc::S_IFIFO), U64(0), U32(50)]).await.unwrap();
    for name in ["a", "b", "c", "d"] {
        let made = fs::symlink_metadata(host.inside(name)).unwrap();
        assert_eq!((made.uid(), made.gid()), (1000, 50), "{name}");
    }
    assert_eq!(host.mode("b"), 0o2775);
    guest.set(fid, Set::Owner(7, NO_ID)).await.unwrap();
    assert_eq!(guest.stat(fid).await.unwrap().owner, (7, 50));
}

#[tokio::test]
async fn a_listing_is_whole_while_its_entries_are_removed() {
    let host = Host::new();
    let mut expected: BTreeSet<_> = (0..500).map(|n| format!("entry-{n}").into_bytes()).collect();
    expected.insert(b"not \xff UTF-8".into());
    for name in &expected {
        fs::write(host.inside("dir").join(OsStr::from_bytes(name)), "").unwrap();
    }
    expected.extend([".", "..", "inner"].map(Vec::from));
    let mut guest = host.mount().await;
    let dir = guest.open(&["dir"], RDONLY).await.unwrap();
    assert_eq!(guest.list(dir, 0, 10).await.err(), Some(Errno::INVAL));
    let mut cookie = 0;
    while !expected.is_empty() {
        let entries = guest.list(dir, cookie, 700).await.unwrap();
        cookie = entries.last().unwrap().next;
        for Entry { kind, name, .. } in entries {
            assert!(expected.remove(&name));
            if kind == libc::DT_REG {
                let fields = [U32(dir), U16(name.len() as u16), Data(&name), U32(0)];
                guest.call(UNLINKAT, &fields).await.unwrap();
            }
        }
    }
    assert!(guest.list(dir, cookie, 700).await.unwrap().is_empty());
    assert_eq!(guest.list(dir, 0, 700).await.unwrap().len(), 2);
}

#[tokio::test]
async fn a_walk_that_stops_short_makes_no_fid() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let mut steps = guest.call(WALK, &[U32(ROOT), U32(9), U16(2), Str("dir"), Str("absent")]).await.unwrap();
    assert_eq!(steps.get_u16_le(), 1);
    assert_eq!(guest.clunk(9).await, Err(Errno::BADF));
}

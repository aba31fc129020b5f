//! Nothing outside the share is reached, and nothing in a read-only one changes.

use std::{
    fs,
    os::unix::fs::{MetadataExt, symlink},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::UNIX_EPOCH,
};

use rustix::{
    fs::{CWD, RenameFlags, renameat_with},
    io::Errno,
};

use crate::client::*;

#[tokio::test]
async fn a_name_is_one_component() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let file = guest.walk(ROOT, &["file"]).await.unwrap();
    let absolute = host.outside("secret").display().to_string();
    let before = snapshot(host.top());
    for name in ["..", ".", "", "../outside/secret", "../outside/new", &absolute, "dir/inner", "file\0"] {
        let outcomes = [
            guest.walk(ROOT, &[name]).await.err(),
            guest.create(ROOT, name, RDWR, 0o600).await.err(),
            guest.mkdir(ROOT, name, 0o700).await.err(),
            guest.mknod(ROOT, name, libc::S_IFIFO).await.err(),
            guest.symlink(ROOT, name, "x").await.err(),
            guest.link(file, ROOT, name).await.err(),
            guest.rename(ROOT, name, ROOT, "x").await.err(),
            guest.rename(ROOT, "file", ROOT, name).await.err(),
            guest.call(RENAME, &[U32(file), U32(ROOT), Str(name)]).await.err(),
            guest.unlink(ROOT, name).await.err(),
        ];
        assert_eq!(outcomes, [Some(Errno::INVAL); 10], "{name:?}");
    }
    assert_eq!(guest.call(RENAME, &[U32(ROOT), U32(ROOT), Str("x")]).await, Err(Errno::BUSY));
    assert_eq!(snapshot(host.top()), before);
}

#[tokio::test]
async fn symlinks_are_never_followed() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let before = snapshot(&host.outside(""));
    for (name, target) in [("a", "../outside"), ("b", "../outside/secret"), ("c", "../outside/new")] {
        guest.symlink(ROOT, name, target).await.unwrap();
        let link = guest.walk(ROOT, &[name]).await.unwrap();
        assert_eq!(guest.stat(link).await.unwrap().mode & libc::S_IFMT, libc::S_IFLNK);
        assert_eq!(guest.walk(link, &["secret"]).await, Err(Errno::NOTDIR));
        assert_eq!(guest.mkdir(link, "new", 0o700).await, Err(Errno::NOTDIR));
        assert_eq!(guest.unlink(link, "secret").await, Err(Errno::NOTDIR));
        assert_eq!(guest.open(&[name], RDONLY).await, Err(Errno::LOOP));
        assert_eq!(guest.create(ROOT, name, RDWR, 0o600).await, Err(Errno::STALE));
        assert_eq!(guest.set(link, Set::Size(0)).await, Err(Errno::LOOP));
        assert_eq!(guest.set(link, Set::Mode(0o777)).await, Err(Errno::OPNOTSUPP));
        let _ = guest.set(link, Set::Owner(7, 7)).await;
        guest.set(link, Set::Modified(9, 0)).await.unwrap();
        assert_eq!(guest.stat(link).await.unwrap().modified, (9, 0));
        guest.link(link, ROOT, "copy").await.unwrap();
        assert!(host.inside("copy").is_symlink());
        guest.unlink(ROOT, "copy").await.unwrap();
    }
    assert_eq!(snapshot(&host.outside("")), before);
}

#[tokio::test]
async fn swapping_a_directory_for_a_symlink_leads_nowhere() {
    let host = Host::new();
    symlink("../outside", host.inside("link")).unwrap();
    let (dir, link, stop) = (host.inside("dir"), host.inside("link"), Arc::new(AtomicBool::new(false)));
    let stopped = stop.clone();
    let swapper = std::thread::spawn(move || {
        while !stopped.load(Relaxed) && renameat_with(CWD, &dir, CWD, &link, RenameFlags::EXCHANGE).is_ok() {
            std::thread::yield_now();
        }
    });
    let mut guest = host.mount().await;
    for _ in 0..500 {
        assert_eq!(guest.walk(ROOT, &["dir", "secret"]).await, Err(Errno::NOENT));
    }
    stop.store(true, Relaxed);
    swapper.join().unwrap();
}

#[tokio::test]
async fn a_directory_moved_out_is_out_of_reach() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let dir = guest.walk(ROOT, &["dir"]).await.unwrap();
    let inner = guest.walk(dir, &["inner"]).await.unwrap();
    let listing = guest.open(&["dir"], RDONLY).await.unwrap();
    fs::rename(host.inside("dir"), host.outside("dir")).unwrap();
    let before = snapshot(&host.outside(""));
    let outcomes = [
        guest.walk(dir, &["inner"]).await.err(),
        guest.list(listing, 0, 999).await.err(),
        guest.mkdir(dir, "new", 0o700).await.err(),
        guest.rename(dir, "inner", ROOT, "taken").await.err(),
        guest.rename(ROOT, "file", dir, "put").await.err(),
        guest.link(inner, dir, "new").await.err(),
        guest.unlink(dir, "inner").await.err(),
        guest.set(dir, Set::Mode(0o777)).await.err(),
    ];
    assert_eq!(outcomes, [Some(Errno::STALE); 8]);
    assert_eq!(guest.call(REMOVE, &[U32(inner)]).await, Err(Errno::NOENT));
    assert_eq!(snapshot(&host.outside("")), before);
    guest.clunk(dir).await.unwrap();
}

#[tokio::test]
async fn a_read_only_share_does_not_change() {
    let host = Host::new();
    let before = snapshot(host.top());
    let mut guest = Client::mount(&host.inside(""), true).await;
    let file = guest.open(&["file"], RDONLY).await.unwrap();
    let outcomes = [
        guest.open(&["file"], WRONLY).await.err(),
        guest.open(&["file"], RDWR).await.err(),
        guest.open(&["file"], RDONLY | TRUNC).await.err(),
        guest.write(file, 0, b"x").await.err(),
        guest.create(ROOT, "new", RDONLY, 0o600).await.err(),
        guest.mkdir(ROOT, "new", 0o700).await.err(),
        guest.mknod(ROOT, "new", libc::S_IFIFO).await.err(),
        guest.symlink(ROOT, "new", "x").await.err(),
        guest.link(file, ROOT, "new").await.err(),
        guest.rename(ROOT, "file", ROOT, "new").await.err(),
        guest.call(RENAME, &[U32(file), U32(ROOT), Str("new")]).await.err(),
        guest.unlink(ROOT, "file").await.err(),
        guest.set(file, Set::Touch).await.err(),
        guest.call(REMOVE, &[U32(file)]).await.err(),
    ];
    assert_eq!(outcomes, [Some(Errno::ROFS); 14]);
    assert_eq!(guest.clunk(file).await, Err(Errno::BADF));
    assert_eq!(snapshot(host.top()), before);
}

#[tokio::test]
async fn reading_a_read_only_share_leaves_access_times_alone() {
    let host = Host::new();
    let long_ago = fs::FileTimes::new().set_accessed(UNIX_EPOCH);
    fs::File::open(host.inside("file")).unwrap().set_times(long_ago).unwrap();
    let mut guest = Client::mount(&host.inside(""), true).await;
    let file = guest.open(&["file"], RDONLY).await.unwrap();
    assert_eq!(guest.read(file, 0, 9).await.unwrap(), "hello");
    assert_eq!(fs::metadata(host.inside("file")).unwrap().atime(), 0);
}

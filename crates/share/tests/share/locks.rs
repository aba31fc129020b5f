//! Two guests that share a file exclude each other.

use std::fs::File;

use rustix::{
    fs::{FlockOperation, fcntl_lock},
    io::Errno,
};

use crate::client::*;

/// Two guests with the file open, under the same fid.
async fn two_guests(host: &Host) -> (Client, Client, u32) {
    let (mut a, mut b) = (host.mount().await, host.mount().await);
    let fid = a.open(&["file"], RDWR).await.unwrap();
    assert_eq!(b.open(&["file"], RDWR).await, Ok(fid));
    (a, b, fid)
}

#[tokio::test]
async fn guests_and_the_host_exclude_each_other() {
    let host = Host::new();
    let (mut a, mut b, fid) = two_guests(&host).await;
    assert_eq!(a.lock(fid, 1, SHARED, 10, 10).await, Ok(true));
    assert_eq!(b.lock(fid, 1, SHARED, 10, 10).await, Ok(true));
    assert_eq!(b.lock(fid, 1, EXCLUSIVE, 10, 10).await, Ok(false));
    assert_eq!(a.obstacle(fid, 0, 0).await, Some((SHARED, 10, 10)));
    assert_eq!(b.lock(fid, 1, UNLOCKED, 0, 0).await, Ok(true));
    assert_eq!(a.obstacle(fid, 0, 0).await, None);
    assert_eq!(a.lock(fid, 1, EXCLUSIVE, 5, 0).await, Ok(true));
    assert_eq!(b.obstacle(fid, 0, 0).await, Some((EXCLUSIVE, 5, 0)));
    let on_host = File::open(host.inside("file")).unwrap();
    assert_eq!(fcntl_lock(&on_host, FlockOperation::NonBlockingLockShared), Err(Errno::AGAIN));
    a.hang_up().await;
    fcntl_lock(&on_host, FlockOperation::NonBlockingLockShared).unwrap();
    assert_eq!(b.lock(fid, 1, EXCLUSIVE, 0, 1).await, Ok(false));
}

#[tokio::test]
async fn a_process_may_lock_through_several_fids() {
    let host = Host::new();
    let (mut a, mut b, fid) = two_guests(&host).await;
    let other = a.open(&["file"], RDWR).await.unwrap();
    assert_eq!(a.lock(fid, 1, EXCLUSIVE, 0, 30).await, Ok(true));
    assert_eq!(a.lock(other, 1, EXCLUSIVE, 0, 5).await, Ok(true));
    assert_eq!(a.obstacle(other, 0, 0).await, None);
    assert_eq!(a.lock(other, 1, UNLOCKED, 10, 10).await, Ok(true));
    assert_eq!(b.obstacle(fid, 0, 20).await, Some((EXCLUSIVE, 0, 10)));
    assert_eq!(b.obstacle(fid, 10, 0).await, Some((EXCLUSIVE, 20, 10)));
}

#[tokio::test]
async fn a_lock_lasts_until_the_last_process_lets_go() {
    let host = Host::new();
    let (mut a, mut b, fid) = two_guests(&host).await;
    let other = a.open(&["file"], RDONLY).await.unwrap();
    a.lock(fid, 1, SHARED, 0, 20).await.unwrap();
    a.lock(other, 2, SHARED, 10, 20).await.unwrap();
    // A child that closes an inherited descriptor unlocks through its parent's fid.
    a.lock(fid, 3, UNLOCKED, 0, 0).await.unwrap();
    assert_eq!(b.obstacle(fid, 0, 0).await, Some((SHARED, 0, 30)));
    a.clunk(fid).await.unwrap();
    assert_eq!(b.obstacle(fid, 0, 0).await, Some((SHARED, 10, 20)));
    a.clunk(other).await.unwrap();
    assert_eq!(b.obstacle(fid, 0, 0).await, None);
}

#[tokio::test]
async fn flock_needs_no_right_to_write() {
    let host = Host::new();
    let mut watcher = host.mount().await;
    let watched = watcher.open(&["file"], RDONLY).await.unwrap();
    for (read_only, on_host) in [(false, EXCLUSIVE), (true, SHARED)] {
        let mut guest = Client::mount(&host.inside(""), read_only).await;
        let fid = guest.open(&["file"], RDONLY).await.unwrap();
        assert_eq!(guest.lock(fid, 1, EXCLUSIVE, 0, 0).await, Ok(true));
        assert_eq!(watcher.obstacle(watched, 0, 0).await, Some((on_host, 0, 0)));
        guest.hang_up().await;
    }
}

//! What a guest can make the server hold is bounded, and the protocol's order is kept.

use std::{fs, time::Duration};

use bytes::Buf;
use rustix::io::Errno;
use tcx_share::MAX_MESSAGE;
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::client::*;

#[tokio::test]
async fn a_message_of_impossible_size_ends_the_connection() {
    let host = Host::new();
    for size in [0, 6, MAX_MESSAGE + 1, u32::MAX] {
        let mut guest = host.mount().await;
        guest.io.write_u32_le(size).await.unwrap();
        assert_eq!(guest.receive().await, None);
        guest.hang_up().await;
    }
}

#[tokio::test]
async fn the_version_comes_first_and_starts_afresh() {
    let host = Host::new();
    let mut guest = Client::connect(&host.inside(""), false);
    assert_eq!(guest.call(VERSION, &[U32(10), Str("9P2000.L")]).await, Err(Errno::MSGSIZE));
    assert_eq!(guest.call(VERSION, &[U32(8192), Str("9P2000.u")]).await.unwrap().slice(6..), "unknown");
    assert_eq!(guest.clunk(ROOT).await, Err(Errno::PROTO));

    let mut guest = host.mount().await;
    let mut agreed = guest.call(VERSION, &[U32(u32::MAX), Str("9P2000.L")]).await.unwrap();
    assert_eq!(agreed.get_u32_le(), MAX_MESSAGE);
    assert_eq!(guest.clunk(ROOT).await, Err(Errno::BADF));
}

#[tokio::test]
async fn a_reply_fits_the_agreed_size() {
    let host = Host::new();
    fs::write(host.inside("file"), [0; 9000]).unwrap();
    std::os::unix::fs::symlink("x".repeat(4095), host.inside("long")).unwrap();
    let mut guest = Client::connect(&host.inside(""), false);
    guest.call(VERSION, &[U32(4096), Str("9P2000.L")]).await.unwrap();
    let root = guest.attach(0).await;
    let file = guest.walk(root, &["file"]).await.unwrap();
    guest.call(LOPEN, &[U32(file), U32(RDONLY)]).await.unwrap();
    assert_eq!(guest.read(file, 0, u32::MAX).await.unwrap().len(), 4096 - 11);
    let long = guest.walk(root, &["long"]).await.unwrap();
    assert_eq!(guest.call(READLINK, &[U32(long)]).await, Err(Errno::NAMETOOLONG));
    assert_eq!(guest.walk(root, &["dir"; 17]).await, Err(Errno::INVAL));
}

#[tokio::test]
async fn a_guest_that_does_not_read_is_not_read_from() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let file = guest.open(&["file"], RDONLY).await.unwrap();
    let flood = message(READ, 1, &[U32(file), U64(0), U32(5)]).repeat(10_000);
    assert!(timeout(Duration::from_secs(2), guest.io.write_all(&flood)).await.is_err());
    guest.hang_up().await;
}

#[tokio::test]
async fn a_flush_is_answered_after_what_it_names() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let file = guest.open(&["file"], RDWR).await.unwrap();
    let both = [message(FSYNC, 1, &[U32(file), U32(0)]), message(FLUSH, 2, &[U16(1)])].concat();
    guest.io.write_all(&both).await.unwrap();
    for expected in [(FSYNC + 1, 1), (FLUSH + 1, 2)] {
        assert_eq!(guest.receive().await.map(|(kind, tag, _)| (kind, tag)), Some(expected));
    }
}

#[tokio::test]
async fn fids_run_out() {
    let host = Host::new();
    let mut guest = host.mount().await;
    assert_eq!(guest.call(WALK, &[U32(ROOT), U32(ROOT), U16(0)]).await.map(drop), Ok(()));
    let numbers: Vec<u32> = (100..100 + 65_535).collect();
    for batch in numbers.chunks(1000) {
        let walks = batch.iter().flat_map(|&fid| message(WALK, 1, &[U32(ROOT), U32(fid), U16(0)]));
        guest.io.write_all(&walks.collect::<Vec<_>>()).await.unwrap();
        for _ in batch {
            assert_eq!(guest.receive().await.unwrap().0, WALK + 1);
        }
    }
    assert_eq!(guest.walk(ROOT, &[]).await, Err(Errno::NFILE));
    guest.clunk(100).await.unwrap();
    assert_eq!(guest.call(WALK, &[U32(ROOT), U32(101), U16(0)]).await, Err(Errno::BADF));
    guest.walk(ROOT, &[]).await.unwrap();
}

#[tokio::test]
async fn locks_run_out() {
    let host = Host::new();
    let mut guest = host.mount().await;
    let files =
        [guest.open(&["file"], RDWR).await.unwrap(), guest.open(&["dir", "inner"], RDWR).await.unwrap()];
    for n in 0..4096 {
        assert_eq!(guest.lock(files[n % 2], 1, EXCLUSIVE, n as u64, 1).await, Ok(true));
    }
    assert_eq!(guest.lock(files[0], 1, EXCLUSIVE, 9000, 1).await, Err(Errno::NOLCK));
    assert_eq!(guest.lock(files[0], 1, EXCLUSIVE, 1, 1).await, Ok(true), "neighbours are joined");
    assert_eq!(guest.lock(files[0], 1, EXCLUSIVE, 9000, 1).await, Ok(true));
    assert_eq!(guest.lock(files[0], 1, EXCLUSIVE, u64::MAX, 2).await, Err(Errno::INVAL));
}

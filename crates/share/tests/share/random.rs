//! Well-formed, damaged and random messages, against one rule: each is answered, and does no harm.

use std::{fs, os::unix::fs::symlink};

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed},
};
use tokio::io::AsyncWriteExt;

use crate::client::*;

/// A letter a field: fid, name, mode or flags, and numbers of 1, 4 and 8 bytes. `w` counts two names.
const LAYOUTS: [(u8, &str); 24] = [
    (STATFS, "f"),
    (LOPEN, "fm"),
    (LCREATE, "fnmm4"),
    (SYMLINK, "fnn4"),
    (MKNOD, "fnm444"),
    (RENAME, "ffn"),
    (READLINK, "f"),
    (GETATTR, "f8"),
    (SETATTR, "fmm4488888"),
    (READDIR, "f84"),
    (FSYNC, "f4"),
    (LOCK, "f14884n"),
    (GETLOCK, "f1884n"),
    (LINK, "ffn"),
    (MKDIR, "fnm4"),
    (RENAMEAT, "fnfn"),
    (UNLINKAT, "fnm"),
    (ATTACH, "f4nn4"),
    (FLUSH, "4"),
    (WALK, "ffwnn"),
    (READ, "f84"),
    (WRITE, "f8488"),
    (CLUNK, "f"),
    (REMOVE, "f"),
];

/// What is in the share, what is not yet, and ways to what lies beside it.
const NAMES: [&str; 8] = ["file", "dir", "inner", "new", "out", "secret", "../outside", "../outside/secret"];
const MODES: [u32; 9] = [0, 1, 2, 0x1ff, 0x200, 0o6777, 0o10_666, 0o20_666, 0o106_777];

/// Keeps chance from spelling an absolute path, or one that climbs.
fn harmless(byte: u8) -> u8 {
    if matches!(byte, b'/' | b'.') { 0 } else { byte }
}

fn field(letter: char) -> BoxedStrategy<Field<'static>> {
    match letter {
        'f' => (0..8_u32).prop_map(U32).boxed(),
        'n' => select(&NAMES[..]).prop_map(Str).boxed(),
        'm' => select(&MODES[..]).prop_map(U32).boxed(),
        'w' => (0..3_u16).prop_map(U16).boxed(),
        '1' => (0..4_u8).prop_map(U8).boxed(),
        '4' => select(&[0, 1, 9, 4096, u32::MAX][..]).prop_map(U32).boxed(),
        _ => select(&[0, 0, 1, 9, i64::MAX as u64, 1 << 63, u64::MAX][..]).prop_map(U64).boxed(),
    }
}

fn well_formed() -> impl Strategy<Value = Vec<u8>> {
    select(&LAYOUTS[..]).prop_flat_map(|(kind, layout)| {
        layout.chars().map(field).collect::<Vec<_>>().prop_map(move |fields| message(kind, 1, &fields))
    })
}

fn any_message() -> impl Strategy<Value = Vec<u8>> {
    let flipped = (well_formed(), any::<Index>(), any::<u8>()).prop_map(|(mut bytes, at, byte)| {
        *at.get_mut(&mut bytes[7..]) = harmless(byte);
        bytes
    });
    let cut = (well_formed(), any::<Index>())
        .prop_map(|(bytes, at)| message(bytes[4], 1, &[Data(&bytes[7..][..at.index(bytes.len() - 7)])]));
    let noise = (any::<u8>(), vec(any::<u8>().prop_map(harmless), 0..60))
        .prop_map(|(kind, body)| message(kind, 1, &[Data(&body)]));
    prop_oneof![6 => well_formed(), 2 => flipped, 1 => cut, 1 => noise]
}

async fn throw(messages: &[Vec<u8>], read_only: bool) {
    let host = Host::new();
    symlink("../outside", host.inside("out")).unwrap();
    let guarded = if read_only { host.top().to_owned() } else { host.outside("") };
    let before = snapshot(&guarded);
    let mut guest = Client::mount(&host.inside(""), read_only).await;
    for name in ["file", "dir", "out"] {
        guest.walk(ROOT, &[name]).await.unwrap();
    }
    guest.open(&["file"], if read_only { RDONLY } else { RDWR }).await.unwrap();
    guest.open(&["dir"], RDONLY).await.unwrap();
    for batch in messages.chunks(4) {
        guest.io.write_all(&batch.concat()).await.unwrap();
        for _ in batch {
            let (_, _, body) = guest.receive().await.unwrap();
            assert!(!body.ends_with(b"\x06\0\0\0secret"));
        }
    }
    guest.hang_up().await;
    assert_eq!(snapshot(&guarded), before);
    assert_eq!(fs::read_dir(host.top()).unwrap().count(), 2);
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_message_is_answered_and_harmless(messages in vec(any_message(), 1..120), read_only: bool) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(throw(&messages, read_only));
    }
}

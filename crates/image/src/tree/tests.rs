use std::{fs, os::unix::fs::FileExt, process::Command};

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::*;
use crate::tarfile::header;

type Item = (Vec<u8>, Kind, Metadata);

fn item(path: &str, kind: Kind, mode: u32) -> Item {
    (path.into(), kind, Metadata::with_mode(mode))
}

fn file(path: &str, size: u64) -> Item {
    item(path, Kind::File { size }, 0o644)
}

fn dir(path: &str, mode: u32) -> Item {
    item(path, Kind::Directory, mode)
}

fn symlink(path: &str, target: &str) -> Item {
    item(path, Kind::Symlink(target.into()), 0o644)
}

fn link(path: &str, target: &str) -> Item {
    item(path, Kind::HardLink(target.into()), 0o644)
}

fn with_xattrs(mut item: Item, xattrs: &[(&str, &str)]) -> Item {
    item.2.xattrs = xattrs.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    item
}

fn tar(items: &[Item]) -> Vec<u8> {
    let member = |(path, kind, metadata): &Item| {
        let size = if let Kind::File { size } = kind { size.next_multiple_of(512) } else { 0 };
        [header(path, kind, metadata).unwrap(), vec![b'x'; size as usize]].concat()
    };
    items.iter().flat_map(member).collect()
}

fn normalise(tar: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes);
    Tree::read(Region::spool(tar)?)?.write(&mut writer, &Meter::silent())?;
    writer.finish()?;
    Ok(bytes)
}

fn entries(tar: &[u8]) -> Vec<Entry> {
    let mut reader = Reader::new(Region::spool(&normalise(tar).unwrap()[..]).unwrap());
    std::iter::from_fn(|| reader.next().unwrap()).collect()
}

/// What `items` unpack to, after the root.
fn unpacked(items: &[Item]) -> Vec<Item> {
    let mut all = entries(&tar(items)).into_iter().map(|entry| (entry.path, entry.kind, entry.metadata));
    assert_eq!(all.next(), Some(dir(".", 0o755)));
    all.collect()
}

fn error(items: &[Item]) -> String {
    format!("{:#}", normalise(&tar(items)).unwrap_err())
}

#[test]
fn missing_parents_belong_to_root_and_the_root_entry_is_ignored() {
    let shared = (b"tmp".to_vec(), Kind::Directory, Metadata { uid: 5, ..Metadata::with_mode(0o1777) });
    assert_eq!(
        unpacked(&[dir("./", 0o700), shared.clone(), file("/tmp//a/./c/../f", 1)]),
        [shared, dir("tmp/a", 0o755), file("tmp/a/f", 1)]
    );
}

#[test]
fn a_later_entry_replaces_an_earlier_one_but_directories_merge() {
    let layer = [
        file("d/f", 1),
        dir("d", 0o700),
        file("gone/f", 1),
        file("gone", 2),
        file("old", 3),
        link("same", "old"),
        file("old", 4),
    ];
    assert_eq!(
        unpacked(&layer),
        [dir("d", 0o700), file("d/f", 1), file("gone", 2), file("old", 4), file("same", 3)]
    );
}

#[test]
fn a_hard_link_follows_its_first_name_and_sets_the_mode() {
    let long = "z".repeat(200);
    assert_eq!(
        unpacked(&[file(&long, 1), item("a", Kind::HardLink(long.clone().into()), 0o4755)]),
        [item("a", Kind::File { size: 1 }, 0o4755), item(&long, Kind::HardLink("a".into()), 0)]
    );
}

#[test]
fn whiteouts_take_the_form_of_overlayfs() {
    assert_eq!(
        unpacked(&[
            file("a/.wh.f", 0),
            file("b/.wh..wh..opq", 0),
            dir("b", 0o700),
            file("own", 1),
            file(".wh.own", 0)
        ]),
        [
            with_xattrs(dir("a", 0o755), &[("trusted.overlay.origin", "")]),
            item("a/f", WHITEOUT, 0),
            with_xattrs(dir("b", 0o700), &[("trusted.overlay.opaque", "y")]),
            file("own", 1),
        ]
    );
}

#[test]
fn attributes_are_kept_except_those_that_steer_overlayfs() {
    let kept = [("security.capability", "\x01\0\0\x02\n\0"), ("trusted.x", "1"), ("user.empty", "")];
    let dropped = [
        ("trusted.overlay.redirect", "/etc"),
        ("trusted.overlay.metacopy", ""),
        ("trusted.overlay.opaque", "y"),
        ("com.apple.x", "1"),
    ];
    assert_eq!(
        unpacked(&[with_xattrs(file("f", 1), &[&kept[..], &dropped].concat())]),
        [with_xattrs(file("f", 1), &kept)]
    );
}

#[test]
fn parents_are_found_through_the_layers_own_symbolic_links() {
    let paths: Vec<_> = unpacked(&[
        dir("u/lib", 0o755),
        symlink("u/abs", "/u/lib"),
        symlink("rel", "u/../u/abs"),
        file("rel/f", 1),
    ]);
    assert_eq!(
        paths.iter().map(|item| str::from_utf8(&item.0).unwrap()).collect::<Vec<_>>(),
        ["rel", "u", "u/abs", "u/lib", "u/lib/f"]
    );
}

#[test]
fn what_leaves_the_root_or_cannot_be_unpacked_is_refused() {
    for (layer, message) in [
        (vec![file("a/../../f", 1)], "leaves the root"),
        (vec![link("f", "../etc/shadow")], "leaves the root"),
        (vec![symlink("up", ".."), file("up/f", 1)], "leaves the root"),
        (vec![link("f", "absent")], "not an earlier file"),
        (vec![dir("d", 0o755), link("f", "d")], "is a directory"),
        (vec![symlink("a", "a"), file("a/f", 1)], "loop"),
        (vec![file("f", 1), file("f/g", 1)], "not a directory"),
        (vec![file(".wh...", 0)], "not a valid file name"),
        (vec![file(&"n".repeat(256), 0)], "not a valid file name"),
        (vec![file(&"d/".repeat(2100), 0)], "too long"),
        (vec![symlink("s", "")], "not a valid path"),
    ] {
        assert!(error(&layer).contains(message), "{}", error(&layer));
    }
}

#[test]
fn a_layer_may_end_between_entries_but_not_inside_one() {
    let whole = tar(&[file(&"n".repeat(200), 600)]);
    for (length, allowed) in [(0, true), (100, false), (1024, false), (1536 + 599, false), (1536 + 600, true)]
    {
        assert_eq!(normalise(&whole[..length]).is_ok(), allowed, "{length}");
    }
}

#[test]
fn every_format_of_gnu_tar_gives_the_same_files() {
    let source = tempfile::tempdir().unwrap();
    let (name, target) = ("s".repeat(150), "t/".repeat(150));
    let sparse = fs::File::create(source.path().join(&name)).unwrap();
    (1..40).for_each(|run| sparse.write_all_at(b"data", run * 16384).unwrap());
    sparse.set_len(1 << 20).unwrap();
    std::os::unix::fs::symlink(&target, source.path().join("z")).unwrap();

    let pax = |version| vec!["--format=posix", "--sparse-version", version];
    for format in [vec!["--format=gnu"], pax("0.0"), pax("0.1"), pax("1.0")] {
        let tar = Command::new("tar")
            .args(["--create", "--sparse"])
            .args(&format)
            .arg(".")
            .current_dir(&source)
            .output()
            .unwrap()
            .stdout;
        let [_, file, link] = &entries(&tar)[..] else { panic!("{format:?}") };
        let mut bytes = Vec::new();
        file.content.write_to(&mut bytes).unwrap();
        assert!(
            file.path == name.as_bytes() && bytes == fs::read(source.path().join(&name)).unwrap(),
            "{format:?}"
        );
        assert_eq!(link.kind, Kind::Symlink(target.clone().into()));
    }
}

fn any_item() -> impl Strategy<Value = Item> {
    let path = || {
        vec(select(vec!["a", "b", "c", "d", ".", ".wh..wh..opq"]), 1..3)
            .prop_map(|parts| parts.join("/").into_bytes())
    };
    let kind = prop_oneof![
        4 => Just(Kind::Directory),
        2 => (0..600u64).prop_map(|size| Kind::File { size }),
        1 => path().prop_map(Kind::Symlink),
        1 => path().prop_map(Kind::HardLink),
    ];
    let metadata = (0..0o10000u32, any::<u32>(), 0..1u64 << 33, 0..1_000_000_000u32).prop_map(
        |(mode, uid, seconds, nanoseconds)| Metadata {
            mode,
            uid,
            seconds,
            nanoseconds,
            ..Metadata::default()
        },
    );
    (path(), kind, metadata)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// `mkfs.erofs` relies on this, whatever the layer held and however it was damaged.
    #[test]
    fn each_name_is_written_once_and_after_its_parent(items in vec(any_item(), 1..7), damage in vec(any::<(usize, u8)>(), 0..2)) {
        let mut layer = tar(&items);
        for (at, byte) in damage {
            let length = layer.len();
            layer[at % length] = byte;
        }
        prop_assume!(normalise(&layer).is_ok());
        let mut seen = BTreeMap::from([(Vec::new(), Kind::Directory)]);
        for Entry { path, kind, .. } in entries(&layer).into_iter().skip(1) {
            let parent = &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)];
            prop_assert_eq!(seen.get(parent), Some(&Kind::Directory));
            if let Kind::HardLink(target) = &kind {
                prop_assert!(seen.get(target).is_some_and(|kind| *kind != Kind::Directory));
            }
            prop_assert_eq!(seen.insert(path, kind), None);
        }
    }
}

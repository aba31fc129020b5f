//! The formats, against known answers, `veritysetup` and hostile input.
#![cfg(test)]

use std::process::Command;

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use tcx_layer::{
    BLOCK, Contents, Geometry, ImageConfig, Kind, Layer, MAX_BLOCKS, MAX_LAYERS, Manifest, OwnerSecret,
    Table, WRITABLE_SIZES_MIB, block, writable_disk_bytes, writable_store_bytes, writable_tables,
    writable_tag_bytes,
};
use tcx_pki::{Code, Digest, Secret};

// Computed from docs/images.md with Python's `cryptography`, which shares no code with this crate.
const KEY_DIGEST: &str = "6d3674f7ba24ab5849f5360d0930c92cb82de793db925448e418138abef98ba1";
const DISK_DIGEST: &str = "d2f9f3c4eb6c8ff8dde8f8df5a67ed727d281d64474263694778deccc1090262";
const ROOT: &str = "d0c0996a25b535711001e2a65c95f53df63d397f9f3c934dcaffa437884d10ef";
const LAYER: &str = "ad86b27dc3a1187ba93d05d5a843ccd6a13849f50c94dfaf25a944598aaaa3eb";
const MANIFEST_DIGEST: &str = "ec98f29efdad28ee9e8cd69f622ab38f2da51fe120fa673ac02dfdcca7a0b188";

fn owner() -> OwnerSecret {
    OwnerSecret { epoch: 3, secret: Secret::from_slice(&[7; 32]).unwrap() }
}

fn file_system(blocks: u64) -> Vec<u8> {
    (0..blocks * BLOCK).map(|at| (at % 251) as u8).collect()
}

fn sample() -> (Layer, Vec<u8>, Contents) {
    let key = owner().layer_key(Digest::of(&Digest::of(&file_system(3)).0));
    let (layer, disk) = block::build(&file_system(3), Some(&key)).unwrap();
    let config = ImageConfig {
        cmd: vec!["serve".into()],
        env: vec!["TOKEN=hunter2".into()],
        ..ImageConfig::default()
    };
    (layer, disk, Contents { config, layer_keys: vec![Some(key)] })
}

fn seal(layers: Vec<Layer>, contents: &Contents) -> tcx_pki::Result<Manifest> {
    Manifest::seal(Digest([1; 32]), "alice".parse().unwrap(), &owner(), layers, contents)
}

fn lines(tables: &[Table]) -> Vec<String> {
    let mode = |table: &Table| if table.read_only { "ro" } else { "rw" };
    tables
        .iter()
        .map(|t| format!("{} {} {} {} {}", t.name, mode(t), t.sectors, t.target, *t.parameters))
        .collect()
}

#[test]
fn the_formats_have_not_changed() {
    let (layer, disk, contents) = sample();
    assert_eq!(Digest::of(contents.layer_keys[0].as_ref().unwrap().expose()).to_string(), KEY_DIGEST);
    assert_eq!(Digest::of(&disk).to_string(), DISK_DIGEST);
    assert_eq!(layer.root().to_string(), ROOT);
    assert_eq!(layer.path(), format!(".tcx/layers/{LAYER}"));
    assert_eq!(layer.disk_bytes(), disk.len() as u64);
    let manifest = serde_json::to_vec(&seal(vec![layer], &contents).unwrap()).unwrap();
    assert_eq!(Digest::of(&manifest).to_string(), MANIFEST_DIGEST);
}

/// Whether `veritysetup` accepts the disk, given the fields of the layer's own verity table.
fn veritysetup_accepts(layer: &Layer, disk: &[u8], key: Option<&Secret<96>>) -> bool {
    let tables = layer.tables("l", "disk", key).unwrap();
    let skipped = tables
        .iter()
        .find(|table| table.target == "linear")
        .map_or(0, |linear| disk.len() - linear.sectors as usize * 512);
    let fields: Vec<&str> =
        tables.iter().find(|table| table.target == "verity").unwrap().parameters.split(' ').collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &disk[skipped..]).unwrap();
    let output = Command::new("veritysetup")
        .args([
            "verify",
            "--no-superblock",
            "--format",
            fields[0],
            "--data-block-size",
            fields[3],
            "--hash-block-size",
            fields[4],
        ])
        .args(["--data-blocks", fields[5], "--hash", fields[7], "--salt", fields[9]])
        .arg(format!("--hash-offset={}", fields[6].parse::<u64>().unwrap() * BLOCK))
        .args([file.path(), file.path()])
        .arg(fields[8])
        .output();
    output.expect("veritysetup must be on PATH: see scripts/tools-path").status.success()
}

#[test]
fn veritysetup_accepts_the_trees_and_notices_a_changed_bit() {
    let key = Secret::random();
    let public = [1, 2, 128, 129, 128 * 128 + 1].map(|blocks| (blocks, None));
    for (blocks, key) in public.into_iter().chain([(1, Some(&key)), (11_000, Some(&key))]) {
        let (layer, mut disk) = block::build(&file_system(blocks), key).unwrap();
        assert!(veritysetup_accepts(&layer, &disk, key), "{blocks} blocks");
        let last = if key.is_some() { layer.geometry().tag_offset(blocks - 1) } else { blocks * BLOCK - 1 };
        disk[last as usize] ^= 1;
        assert!(!veritysetup_accepts(&layer, &disk, key), "{blocks} blocks");
    }
}

#[test]
fn a_layer_opens_with_these_tables() {
    let (sealed, ..) = sample();
    let key = Secret::from_slice(&[0xa5; 96]).unwrap();
    let tables = sealed.tables("l", "/dev/sda", Some(&key)).unwrap();
    assert_eq!(
        lines(&tables),
        [
            "l-meta ro 520 linear /dev/sda 24".into(),
            format!(
                "l-tags ro 512 verity 1 /dev/mapper/l-meta /dev/mapper/l-meta 4096 4096 64 64 sha256 {ROOT} -"
            ),
            "l-integrity ro 24 integrity /dev/sda 0 32 R 2 meta_device:/dev/mapper/l-tags block_size:4096"
                .into(),
            format!(
                "l ro 24 crypt capi:authenc(hmac(sha256),xts(aes))-plain64 {} 0 /dev/mapper/l-integrity 0 2 integrity:32:aead sector_size:4096",
                "a5".repeat(96)
            ),
        ]
    );
    assert!(!format!("{tables:?}").contains("a5a5"));

    let (public, _) = block::build(&file_system(2), None).unwrap();
    let expected = format!("l ro 16 verity 1 /dev/sda /dev/sda 4096 4096 2 2 sha256 {} -", public.root());
    assert_eq!(lines(&public.tables("l", "/dev/sda", None).unwrap()), [expected]);
    assert_eq!(public.tables("l", "/dev/sda", Some(&key)).unwrap_err().code, Code::BadLayer);
    assert_eq!(sealed.tables("l", "/dev/sda", None).unwrap_err().code, Code::BadLayer);
}

#[test]
fn a_writable_disk_has_room_for_every_block_and_tag() {
    let key = Secret::from_slice(&[0x1f; 32]).unwrap();
    assert_eq!(
        lines(&writable_tables("w", "/dev/sdb", "/dev/ram0", 64 << 20, &key)),
        [
            "w-integrity rw 135168 integrity /dev/sdb 0 28 D 3 journal_sectors:256 meta_device:/dev/ram0 block_size:4096".into(),
            format!("w-store rw 135168 crypt capi:gcm(aes)-random {} 0 /dev/mapper/w-integrity 0 2 integrity:28:aead sector_size:4096", "1f".repeat(32)),
            "w-zero ro 131072 zero ".into(),
            "w rw 131072 snapshot /dev/mapper/w-zero /dev/mapper/w-store P 64".into(),
        ]
    );
    for bytes in WRITABLE_SIZES_MIB.map(|size| u64::from(size) << 20) {
        assert!(writable_store_bytes(bytes) > bytes + bytes / 256 + 2 * BLOCK);
        assert!(writable_disk_bytes(bytes) > writable_store_bytes(bytes) + writable_tag_bytes(bytes));
        assert!(
            writable_tag_bytes(bytes)
                >= 272 * 512 + (writable_store_bytes(bytes) / BLOCK * 28).next_multiple_of(64 << 10)
        );
    }
}

#[test]
fn a_manifest_opens_only_unchanged_and_with_its_own_key() {
    let (sealed, _, mut contents) = sample();
    let (public, _) = block::build(&file_system(1), None).unwrap();
    contents.layer_keys.insert(0, None);
    let manifest = seal(vec![public, sealed], &contents).unwrap();
    let key = manifest.key(&owner()).unwrap();

    let opened = manifest.open(&key).unwrap();
    let exposed = |contents: &Contents| {
        contents
            .layer_keys
            .iter()
            .map(|key| key.as_ref().map(|key| key.expose().to_vec()))
            .collect::<Vec<_>>()
    };
    assert_eq!((&opened.config, exposed(&opened)), (&contents.config, exposed(&contents)));
    assert!(!format!("{opened:?} {}", json!(manifest)).contains("hunter2"));

    let changes: [fn(&mut Manifest); 5] = [
        |m| m.layers.reverse(),
        |m| m.layers.truncate(1),
        |m| m.epoch += 1,
        |m| m.domain.0[0] ^= 1,
        |m| m.owner = "bob".parse().unwrap(),
    ];
    for change in changes {
        let mut changed = manifest.clone();
        change(&mut changed);
        assert_eq!(changed.open(&key).unwrap_err().code, Code::WrongImage);
    }
    for other in [OwnerSecret { epoch: 4, ..owner() }, OwnerSecret { secret: Secret::random(), ..owner() }] {
        assert_eq!(manifest.key(&other).unwrap_err().code, Code::WrongOwner);
    }
    contents.config.user = "nobody".into();
    assert_eq!(seal(manifest.layers, &contents).unwrap().open(&key).unwrap_err().code, Code::WrongImage);
}

#[test]
fn sealing_enforces_the_limits() {
    let (layer, _, contents) = sample();
    let with_keys = |layer_keys| Contents { layer_keys, ..contents.clone() };
    assert!(seal(vec![layer.clone()], &with_keys(vec![None])).is_err());
    assert!(seal(vec![layer.clone()], &with_keys(vec![])).is_err());
    for (count, allowed) in [(MAX_LAYERS, true), (MAX_LAYERS + 1, false)] {
        assert_eq!(
            seal(vec![layer.clone(); count], &with_keys(vec![Some(Secret::random()); count])).is_ok(),
            allowed
        );
    }
    let config = ImageConfig { user: "x".repeat(400 << 10), ..ImageConfig::default() };
    assert_eq!(seal(vec![layer], &Contents { config, ..contents }).unwrap_err().code, Code::Malformed);
}

#[test]
fn a_layer_that_contradicts_itself_does_not_parse() {
    let (layer, ..) = sample();
    assert_eq!(serde_json::from_value::<Layer>(json!(layer)).unwrap(), layer);
    let changes: [(&str, Value); 7] = [
        ("blocks", json!(0)),
        ("blocks", json!(4)),
        ("blocks", json!(u64::MAX)),
        ("kind", json!("public")),
        ("root", json!(Digest([0; 32]))),
        ("digest", json!("../../etc/passwd")),
        ("cipher", json!("null")),
    ];
    for (field, value) in changes {
        let mut changed = json!(layer);
        changed[field] = value;
        assert!(serde_json::from_value::<Layer>(changed).is_err(), "{field}");
    }
    assert!(Geometry::new(Kind::Sealed, MAX_BLOCKS + 1).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn the_parts_of_a_disk_fit_together(sealed: bool, blocks in prop_oneof![1..40_000u64, 1..=MAX_BLOCKS, Just(MAX_BLOCKS)]) {
        let geometry = Geometry::new(if sealed { Kind::Sealed } else { Kind::Public }, blocks).unwrap();
        let (mut below, mut end) = (geometry.verified(), geometry.disk_blocks());
        for level in geometry.levels() {
            prop_assert_eq!(&level.source, &below);
            prop_assert_eq!(&level.target, &(end - (below.end - below.start).div_ceil(128)..end));
            (end, below) = (level.target.start, level.target);
        }
        prop_assert_eq!(end, geometry.verified().end);
        prop_assert_eq!(below, geometry.root_block()..geometry.root_block() + 1);
        if sealed {
            // What `calculate_device_limits` in dm-integrity demands.
            let tags = (geometry.disk_blocks() * 32).next_multiple_of(64 << 10);
            prop_assert!(geometry.tag_offset(0) + tags <= geometry.verified().end * BLOCK);
        }
    }
}

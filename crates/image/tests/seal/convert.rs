//! Public layers from directories, and their cache.

use std::{
    ffi::OsStr,
    fs::{self, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, PermissionsExt, symlink},
        net::UnixListener,
    },
    path::Path,
    thread,
};

use tcx_image::convert::{self, Cache};
use tcx_layer::{BLOCK, block};

use crate::fixture::extract;

fn make_lower(dir: &Path, text: &str) {
    fs::create_dir_all(dir.join("sub")).unwrap();
    fs::write(dir.join("sub/file"), text).unwrap();
}

#[test]
fn a_directory_comes_back_out_of_its_layer() {
    let work = tempfile::tempdir().unwrap();
    let (lower, disk, odd) =
        (work.path().join("lower"), work.path().join("disk"), OsStr::from_bytes(b"\xff\n"));
    make_lower(&lower, "text");
    fs::set_permissions(lower.join("sub/file"), Permissions::from_mode(0o751)).unwrap();
    fs::hard_link(lower.join("sub/file"), lower.join("l".repeat(200))).unwrap();
    symlink("/nowhere", lower.join(odd)).unwrap();
    fs::write(lower.join(".wh.ordinary"), "here").unwrap();
    UnixListener::bind(lower.join("socket")).unwrap();

    let layer = convert::directory(&lower, &disk).unwrap();
    let bytes = fs::read(&disk).unwrap();
    assert!(
        block::build(&bytes[..(layer.geometry().data().end * BLOCK) as usize], None).unwrap()
            == (layer, bytes)
    );

    let out = extract(&disk);
    let (before, after) = (
        fs::metadata(lower.join("sub/file")).unwrap(),
        fs::metadata(out.path().join("l".repeat(200))).unwrap(),
    );
    assert_eq!(
        (after.mode(), after.nlink(), after.modified().unwrap()),
        (before.mode(), 2, before.modified().unwrap())
    );
    assert_eq!(fs::read_to_string(out.path().join("sub/file")).unwrap(), "text");
    assert_eq!(fs::read_to_string(out.path().join(".wh.ordinary")).unwrap(), "here");
    assert_eq!(fs::read_link(out.path().join(odd)).unwrap(), Path::new("/nowhere"));
    assert!(!out.path().join("socket").exists());
}

#[test]
fn a_failed_conversion_leaves_no_file() {
    let work = tempfile::tempdir().unwrap();
    let error = convert::directory(&work.path().join("absent"), &work.path().join("disk")).unwrap_err();
    assert!(format!("{error:#}").contains("No such file"));
    assert_eq!(fs::read_dir(&work).unwrap().count(), 0);
}

#[test]
fn the_cache_converts_once_and_forgets_what_is_gone() {
    let work = tempfile::tempdir().unwrap();
    let (lower, alias) = (work.path().join("lower"), work.path().join("alias"));
    make_lower(&lower, "one");
    symlink("lower", &alias).unwrap();
    let cache = Cache::open(&work.path().join("cache")).unwrap();
    let get = |dir: &Path| {
        cache.prune().unwrap();
        let (layer, disk) = cache.layer(dir).unwrap();
        (layer, fs::metadata(&disk).unwrap().modified().unwrap(), disk)
    };

    let results = thread::scope(|scope| {
        [&lower, &alias, &lower, &alias]
            .map(|dir| scope.spawn(|| get(dir)))
            .map(|racer| racer.join().unwrap())
    });
    assert!(results.iter().all(|result| *result == get(&lower)));

    fs::remove_dir_all(&lower).unwrap();
    make_lower(&lower, "two");
    let (layer, _, disk) = get(&lower);
    assert!(layer != results[0].0 && !results[0].2.exists());

    fs::write(&disk, "damaged").unwrap();
    assert_eq!(cache.layer(&lower).unwrap().0.disk_bytes(), fs::metadata(&disk).unwrap().len());

    fs::remove_dir_all(&lower).unwrap();
    cache.prune().unwrap();
    assert_eq!(fs::read_dir(work.path().join("cache")).unwrap().count(), 0);
}

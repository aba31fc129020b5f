use std::os::unix::fs::{PermissionsExt, symlink};

use super::*;

/// `src/{file,link,sub/deep}`, an empty `dir` and the file `old`.
fn tree() -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    let at = |name: &str| root.path().join(name);
    fs::create_dir_all(at("src/sub")).unwrap();
    fs::create_dir(at("dir")).unwrap();
    for (name, text) in [("src/file", "new"), ("src/sub/deep", "deep"), ("old", "old")] {
        fs::write(at(name), text).unwrap();
    }
    fs::set_permissions(at("src/file"), fs::Permissions::from_mode(0o4750)).unwrap();
    symlink("/nowhere", at("src/link")).unwrap();
    root
}

fn packed(source: &Path) -> Vec<u8> {
    let mut archive = Vec::new();
    pack(source, &mut archive).unwrap();
    archive
}

fn copy(root: &Path, source: &str, destination: &str) -> io::Result<()> {
    let source = root.join(source);
    unpack(&packed(&source)[..], name_of(&source), &root.join(destination))
}

#[test]
fn a_copy_lands_where_docker_cp_would_put_it() {
    for (source, destination, result) in [
        ("src/file", "fresh", "fresh"),
        ("src/file", "old", "old"),
        ("src/file", "dir", "dir/file"),
        ("src", "fresh", "fresh/file"),
        ("src/", "fresh/", "fresh/file"),
        ("src", "dir", "dir/src/file"),
        ("src/.", "dir", "dir/file"),
        ("src/.", "fresh", "fresh/file"),
        ("src", ".", "src/file"),
    ] {
        let root = tree();
        copy(root.path(), source, destination).unwrap();
        let result = root.path().join(result);
        assert_eq!(fs::read_to_string(&result).unwrap(), "new", "{source} to {destination}");
        assert_eq!(result.metadata().unwrap().permissions().mode() & 0o7777, 0o750);
    }
    let root = tree();
    copy(root.path(), "src", "fresh").unwrap();
    assert_eq!(fs::read_link(root.path().join("fresh/link")).unwrap(), Path::new("/nowhere"));
    assert_eq!(fs::read_to_string(root.path().join("fresh/sub/deep")).unwrap(), "deep");
}

#[test]
fn a_failed_copy_changes_nothing() {
    let root = tree();
    for (source, destination, reason) in [
        ("src", "old", "cannot replace"),
        ("src/file", "fresh/", "no directory"),
        ("src", "a/b", "cannot write in"),
    ] {
        assert!(copy(root.path(), source, destination).unwrap_err().to_string().contains(reason));
    }
    let whole = packed(&root.path().join("src/file"));
    for length in (0..whole.len()).step_by(128) {
        assert!(unpack(&whole[..length], "file".as_ref(), &root.path().join("old")).is_err(), "{length}");
    }
    let mut nothing = Vec::new();
    assert!(pack(&root.path().join("absent"), &mut nothing).is_err() && nothing.is_empty());
    assert_eq!(fs::read_to_string(root.path().join("old")).unwrap(), "old");
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 3);
}

#[test]
fn the_sender_writes_nowhere_but_in_the_copy() {
    let (root, outside) = (tree(), tempfile::tempdir().unwrap());
    let archive = |link: Option<&Path>, file: &str| {
        let mut archive = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        header.set_mode(0o755);
        header.set_entry_type(tar::EntryType::Directory);
        archive.append_data(&mut header, "asked", io::empty()).unwrap();
        if let Some(target) = link {
            header.set_entry_type(tar::EntryType::Symlink);
            archive.append_link(&mut header.clone(), "asked/link", target).unwrap();
        }
        header.set_entry_type(tar::EntryType::Regular);
        archive.append_data(&mut header, file, io::empty()).unwrap();
        archive.into_inner().unwrap()
    };
    let receive = |archive: Vec<u8>| unpack(&archive[..], "asked".as_ref(), &root.path().join("dir"));

    receive(archive(None, "other")).unwrap();
    assert!(!root.path().join("dir/other").exists());
    assert!(receive(archive(Some(outside.path()), "asked/link/file")).is_err());
    // Nor through a link that an earlier copy left.
    receive(archive(Some(outside.path()), "asked/file")).unwrap();
    assert!(receive(archive(None, "asked/link/file")).is_err());
    assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
}

#[test]
fn a_restore_fills_only_an_empty_directory_and_only_from_a_whole_archive() {
    use std::os::unix::fs::MetadataExt;

    let (from, to, mut archive) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap(), Vec::new());
    fs::write(from.path().join("file"), [7; 2000]).unwrap();
    fs::set_permissions(from.path(), fs::Permissions::from_mode(0o2750)).unwrap();
    pack(&from.path().join(CONTENTS), &mut archive).unwrap();
    for bad in [&archive[..1500], &archive[..archive.len() - 1024], &[1; 1024], &[]] {
        assert!(restore(bad, to.path()).is_err() && fs::read_dir(&to).unwrap().next().is_none());
    }
    restore(&archive[..], to.path()).unwrap();
    assert_eq!(fs::read(to.path().join("file")).unwrap(), [7; 2000]);
    assert_eq!((fs::metadata(&to).unwrap().mode() & 0o7777, fs::read_dir(&to).unwrap().count()), (0o2750, 1));
    assert!(restore(&archive[..], to.path()).unwrap_err().to_string().contains("not empty"));
}

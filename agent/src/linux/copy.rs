//! A volume whose files are copied in, laid out as the kubelet does, so that an update is atomic.
//!
//! ```text
//! NAME -> ..data/NAME      ..data -> ..NUMBER      ..NUMBER/NAME
//! ```

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, fchown, symlink},
    path::Path,
};

use tcx_proto::agent::fill;

const CURRENT: &str = "..data";
const NEXT: &str = "..data_tmp";

/// The first time, or for a change. After a failure the earlier files stand.
pub fn write(at: &Path, files: &[fill::File]) -> io::Result<()> {
    if let [only] = files
        && only.name.is_empty()
    {
        return write_file(at, only);
    }
    fs::create_dir_all(at)?;
    let old = fs::read_link(at.join(CURRENT)).ok();
    let number = old.as_ref().and_then(|old| old.to_str()?.strip_prefix("..")?.parse::<u64>().ok());
    let new = format!("..{}", number.map_or(0, |number| number + 1));
    let fill = || {
        fs::create_dir(at.join(&new))?;
        files.iter().try_for_each(|file| write_file(&at.join(&new).join(&file.name), file))?;
        symlink(&new, at.join(NEXT))?;
        fs::rename(at.join(NEXT), at.join(CURRENT))
    };
    fill().inspect_err(|_| drop(fs::remove_dir_all(at.join(&new))))?;

    let mut missing: BTreeSet<OsString> =
        files.iter().filter_map(|file| Some(Path::new(&file.name).iter().next()?.into())).collect();
    for entry in fs::read_dir(at)? {
        let entry = entry?;
        if !missing.remove(&entry.file_name())
            && entry.file_type()?.is_symlink()
            && entry.file_name() != CURRENT
        {
            fs::remove_file(entry.path())?;
        }
    }
    missing.iter().try_for_each(|name| symlink(Path::new(CURRENT).join(name), at.join(name)))?;
    old.map_or(Ok(()), |old| fs::remove_dir_all(at.join(old)))
}

fn write_file(path: &Path, file: &fill::File) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let mut written = File::create_new(path)?;
    written.write_all(&file.contents)?;
    fchown(&written, Some(file.user), Some(file.group))?;
    written.set_permissions(Permissions::from_mode(file.mode))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(all: &[(&str, &str)]) -> Vec<fill::File> {
        let (user, group) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
        let file = |&(name, text): &(&str, &str)| fill::File {
            name: name.into(),
            mode: 0o640,
            user,
            group,
            contents: text.into(),
        };
        all.iter().map(file).collect()
    }

    #[test]
    fn an_update_is_whole_or_not_at_all() {
        let home = tempfile::tempdir().unwrap();
        let at = home.path().join("volume");
        let read = |name| fs::read_to_string(at.join(name)).ok();
        write(&at, &files(&[("a", "1"), ("d/b", "2")])).unwrap();
        assert!(write(&at, &files(&[("a", "3"), ("a/clash", "")])).is_err());
        assert!(write(&at, &files(&[("", "a file in the directory's place")])).is_err());
        assert_eq!(["a", "d/b"].map(read), [Some("1".into()), Some("2".into())]);

        write(&at, &files(&[("a", "4"), ("c", "5")])).unwrap();
        assert_eq!(["a", "c"].map(read), [Some("4".into()), Some("5".into())]);
        let names: BTreeSet<_> = fs::read_dir(&at).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(names, ["..1", "..data", "a", "c"].map(OsString::from).into());
        assert_eq!(fs::metadata(at.join("c")).unwrap().permissions().mode() & 0o7777, 0o640);
    }
}

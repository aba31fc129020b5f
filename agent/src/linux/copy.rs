//! A volume whose files are copied in, laid out as the kubelet does, so that an update is atomic.
//!
//! ```text
//! NAME -> ..data/NAME      ..data -> ..NUMBER      ..NUMBER/NAME
//! ```
//!
//! A pinned or secret file and the directories above it are not links. An update deletes the old `..NUMBER`, so
//! the host could otherwise empty a directory under a program that is reading it.

use std::{
    collections::BTreeSet,
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{PermissionsExt, fchown, symlink},
    path::{Path, PathBuf},
};

use tcx_proto::agent::fill;

const CURRENT: &str = "..data";
const NEXT: &str = "..data_tmp";

/// The first time, or for a change. After a failure the earlier files stand.
pub fn write(
    at: &Path,
    files: &[fill::File],
    is_pinned: impl Fn(&str) -> bool,
    secrets: &[&str],
) -> io::Result<()> {
    if let [only] = files
        && only.name.is_empty()
    {
        return write_file(at, only);
    }
    let (pinned, hosts): (Vec<_>, Vec<_>) = files.iter().partition(|file| is_pinned(&file.name));
    fs::create_dir_all(at)?;
    let old = fs::read_link(at.join(CURRENT)).ok();
    if old.is_none() {
        pinned.iter().try_for_each(|file| write_file(&at.join(&file.name), file))?;
    }
    let number = old.as_ref().and_then(|old| old.to_str()?.strip_prefix("..")?.parse::<u64>().ok());
    let new = format!("..{}", number.map_or(0, |number| number + 1));
    let fill = || {
        fs::create_dir(at.join(&new))?;
        files.iter().try_for_each(|file| write_file(&at.join(&new).join(&file.name), file))?;
        symlink(&new, at.join(NEXT))?;
        fs::rename(at.join(NEXT), at.join(CURRENT))
    };
    fill().inspect_err(|_| drop(fs::remove_dir_all(at.join(&new))))?;
    relink(at, pinned.iter().map(|file| file.name.as_str()).chain(secrets.iter().copied()), &hosts)?;
    old.map_or(Ok(()), |old| fs::remove_dir_all(at.join(old)))
}

/// The first time, or for a change, which is atomic. As in Kubernetes, a file that is a mount by itself never changes.
pub fn put_secret(at: &Path, file: &fill::File) -> io::Result<()> {
    if file.name.is_empty() {
        return if at.exists() { Ok(()) } else { write_file(at, file) };
    }
    // Beside the volume, where the container does not see it.
    let (draft, path) = (at.with_extension("draft"), at.join(&file.name));
    let put = || {
        write_file(&draft, file)?;
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::rename(&draft, &path)
    };
    put().inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Each of the host's files is reached by a link in the last lasting directory on its way.
fn relink<'a>(at: &Path, pinned: impl Iterator<Item = &'a str>, hosts: &[&fill::File]) -> io::Result<()> {
    let above_pinned = pinned.flat_map(|name| Path::new(name).ancestors().skip(1));
    let lasting: BTreeSet<&Path> = above_pinned.chain([Path::new("")]).collect();
    let mut missing: BTreeSet<&Path> = hosts
        .iter()
        .filter_map(|file| Path::new(&file.name).ancestors().take_while(|way| !lasting.contains(way)).last())
        .collect();
    for directory in &lasting {
        for entry in fs::read_dir(at.join(directory))? {
            let entry = entry?;
            let name = directory.join(entry.file_name());
            if !missing.remove(&*name) && entry.file_type()?.is_symlink() && name != Path::new(CURRENT) {
                fs::remove_file(entry.path())?;
            }
        }
    }
    missing.iter().try_for_each(|name| {
        let up: PathBuf = name.iter().skip(1).map(|_| "..").collect();
        symlink(up.join(CURRENT).join(name), at.join(name))
    })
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
        let write = |at: &Path, files: &[fill::File]| write(at, files, |_| false, &[]);
        write(&at, &files(&[("a", "1"), ("d/b", "2")])).unwrap();
        assert!(write(&at, &files(&[("a", "3"), ("a/clash", "")])).is_err());
        assert!(write(&at, &files(&[("", "a file in the directory's place")])).is_err());
        assert_eq!(["a", "d/b"].map(read), [Some("1".into()), Some("2".into())]);

        write(&at, &files(&[("a", "4"), ("c", "5")])).unwrap();
        assert_eq!(["a", "c"].map(read), [Some("4".into()), Some("5".into())]);
        let names: BTreeSet<_> = fs::read_dir(&at).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(names, ["..1", "..data", "a", "c"].map(std::ffi::OsString::from).into());
        assert_eq!(fs::metadata(at.join("c")).unwrap().permissions().mode() & 0o7777, 0o640);
    }

    #[test]
    fn no_update_of_the_hosts_hides_a_secret() {
        let home = tempfile::tempdir().unwrap();
        let at = home.path().join("volume");
        for value in ["1", "2"] {
            put_secret(&at, &files(&[("tls/key", value)])[0]).unwrap();
            for hosts in [&[("tls", "")][..], &[("tls/other", "")], &[]] {
                write(&at, &files(hosts), |_| false, &["tls/key"]).unwrap();
                assert_eq!(at.join("tls/other").exists(), hosts == [("tls/other", "")]);
                assert_eq!(fs::read_to_string(at.join("tls/key")).unwrap(), value);
            }
        }
    }

    #[test]
    fn an_update_takes_no_pinned_file_from_an_open_directory() {
        let home = tempfile::tempdir().unwrap();
        let write = |hosts: &[(&str, &str)]| {
            let all = files(&[&[("rules/deny", "all")], hosts].concat());
            write(home.path(), &all, |name| name == "rules/deny", &[])
        };
        write(&[("rules/old", "1"), ("token", "2")]).unwrap();
        let rules = File::open(home.path().join("rules")).unwrap();
        write(&[("rules/d/new", "3"), ("token", "4")]).unwrap();
        assert!(write(&[("rules", "")]).is_err() && write(&[("rules/deny/x", "")]).is_err());

        let rules = PathBuf::from(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&rules)));
        let read = |name| fs::read_to_string(rules.join(name)).unwrap();
        assert_eq!(["deny", "d/new", "../token"].map(read), ["all", "3", "4"]);
        assert_eq!(fs::read_dir(&rules).unwrap().count(), 2);
    }
}

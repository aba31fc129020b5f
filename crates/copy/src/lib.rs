//! The two ends of `tcx cp`, with the rules of `docker cp`. A copy travels as a tar archive.
//!
//! The end that unpacks does not trust the other. It unpacks into a directory of its own, and moves
//! into place only the name that it asked for, and only once the archive is whole.
#![forbid(unsafe_code)]

use std::{
    ffi::OsStr,
    fs,
    io::{self, Error, ErrorKind, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, chown},
    },
    path::Path,
};

/// The name in an archive of a directory whose contents alone are copied.
pub const CONTENTS: &str = ".";

/// What `source` is called in its archive.
pub fn name_of(source: &Path) -> &OsStr {
    let means_contents = source.as_os_str().as_bytes().ends_with(b"/.");
    source.file_name().filter(|_| !means_contents).unwrap_or(CONTENTS.as_ref())
}

/// Writes files, directories and links. A link is never followed. After a failure the archive has no end.
pub fn pack(source: &Path, mut to: impl Write) -> io::Result<()> {
    // Dropping a builder would end the archive. It owns nothing, so nothing is leaked.
    let mut archive = std::mem::ManuallyDrop::new(tar::Builder::new(&mut to));
    archive.follow_symlinks(false);
    archive.sparse(false);
    append(&mut archive, source, name_of(source).as_ref())?;
    std::mem::ManuallyDrop::into_inner(archive).into_inner()?.flush()
}

fn append(archive: &mut tar::Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path).map_err(about(path))?;
    if metadata.is_file() {
        // It may grow or shrink meanwhile, and the header must stay true.
        let mut header = tar::Header::new_gnu();
        header.set_metadata(&metadata);
        let file = fs::File::open(path).map_err(about(path))?;
        archive
            .append_data(&mut header, name, file.chain(io::repeat(0)).take(metadata.len()))
            .map_err(about(path))?;
    } else if metadata.is_dir() || metadata.is_symlink() {
        archive.append_path_with_name(path, name).map_err(about(path))?;
    }
    if metadata.is_dir() {
        for entry in fs::read_dir(path).map_err(about(path))? {
            let entry = entry?;
            append(archive, &entry.path(), &name.join(entry.file_name()))?;
        }
    }
    Ok(())
}

/// Puts `name` from the archive at `destination`, or in it if that is a directory.
pub fn unpack(mut from: impl Read, name: &OsStr, destination: &Path) -> io::Result<()> {
    let is_into = destination.is_dir();
    let parent =
        destination.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let beside = if is_into { destination } else { parent };
    let staging = tempfile::Builder::new().prefix(".tcx-cp").tempdir_in(beside).map_err(|e| {
        Error::new(e.kind(), format!("cannot write in the directory {}: {}", beside.display(), e.kind()))
    })?;
    let unpacked = staging.path().join("files");
    let mut archive = tar::Archive::new(&mut from);
    archive.unpack(&unpacked)?;
    read_end(from)?;

    let copy = if name == CONTENTS { unpacked } else { unpacked.join(name) };
    let is_directory = fs::symlink_metadata(&copy).map_err(about(name.as_ref()))?.is_dir();
    if !is_into && !is_directory && destination.as_os_str().as_bytes().ends_with(b"/") {
        return Err(Error::other(format!("there is no directory {}; make it first", destination.display())));
    }
    match is_into {
        true if name == CONTENTS => merge_contents(&copy, destination),
        true => merge(&copy, &destination.join(name)),
        false => merge(&copy, destination),
    }
}

/// Fills an empty directory, with the archive's owners, modes and times. After a failure it is empty still.
pub fn restore(mut from: impl Read, directory: &Path) -> io::Result<()> {
    let staging = directory.join(".tcx-import");
    // It is there only if an earlier VM ended here.
    let _ = fs::remove_dir_all(&staging);
    if fs::read_dir(directory)?.next().is_some() {
        return Err(Error::other("the volume is not empty; import into a new one, or use `tcx cp`"));
    }
    let mut unpack = || {
        fs::create_dir(&staging)?;
        let (mut archive, mut root) = (tar::Archive::new(&mut from), None);
        archive.set_preserve_permissions(true);
        archive.set_preserve_ownerships(true);
        for entry in archive.entries()? {
            let mut entry = entry
                .map_err(|_| Error::other("that is not a tar archive; decompress it first, if need be"))?;
            if entry.path()?.components().eq(Path::new(CONTENTS).components()) {
                root = Some(entry.header().clone());
            } else if !entry.unpack_in(&staging).map_err(with_cause)? {
                return Err(Error::other("a name in the archive leads out of the volume"));
            }
        }
        read_end(&mut from)?;
        if let Some(root) = root {
            chown(directory, root.uid()?.try_into().ok(), root.gid()?.try_into().ok())?;
            fs::set_permissions(directory, fs::Permissions::from_mode(root.mode()?))?;
        }
        merge_contents(&staging, directory)
    };
    let unpacked = unpack();
    unpacked.and(fs::remove_dir_all(&staging))
}

/// The first of the two blocks that end an archive has been read.
fn read_end(mut from: impl Read) -> io::Result<()> {
    from.read_exact(&mut [0; 512])
        .map_err(|_| Error::new(ErrorKind::UnexpectedEof, "the copy was cut off"))?;
    io::copy(&mut from, &mut io::sink()).map(drop)
}

fn with_cause(error: Error) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    Error::new(error.kind(), causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

fn merge(copy: &Path, place: &Path) -> io::Result<()> {
    let is_directory = fs::symlink_metadata(copy)?.is_dir();
    match fs::symlink_metadata(place).map(|present| present.is_dir()) {
        Ok(true) if is_directory => merge_contents(copy, place),
        Ok(is_there_directory) if is_there_directory != is_directory => Err(Error::other(format!(
            "a file and a directory cannot replace each other; remove {} first",
            place.display()
        ))),
        _ => fs::rename(copy, place).map_err(about(place)),
    }
}

fn merge_contents(copy: &Path, place: &Path) -> io::Result<()> {
    let names = fs::read_dir(copy)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.iter().try_for_each(|name| merge(&copy.join(name), &place.join(name)))
}

fn about(path: &Path) -> impl Fn(Error) -> Error {
    move |error| Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests;

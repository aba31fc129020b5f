//! Unix sockets at paths of any length.
//!
//! An address holds 108 bytes, and a VM's directory alone can be longer. So each call opens the
//! directory, and names the socket through `/proc/self/fd`.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::net::UnixListener},
    path::{Path, PathBuf},
};

use tokio::net::UnixStream;

/// Listens at `path`, in place of whatever was there. The socket does not block.
pub fn bind(path: &Path) -> io::Result<UnixListener> {
    let (_directory, short) = shorten(path)?;
    match fs::remove_file(&short) {
        Err(e) if e.kind() != io::ErrorKind::NotFound => return Err(e),
        _ => {}
    }
    let listener = UnixListener::bind(short)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let (_directory, short) = shorten(path)?;
    UnixStream::connect(short).await
}

fn shorten(path: &Path) -> io::Result<(File, PathBuf)> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let directory = File::open(parent)?;
    let short = Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name);
    Ok((directory, short))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_long_path_can_be_bound_twice_and_reached() {
        let top = tempfile::tempdir().unwrap();
        let path = top.path().join("d".repeat(200)).join("socket");
        fs::create_dir(path.parent().unwrap()).unwrap();
        drop(bind(&path).unwrap());
        let listener = bind(&path).unwrap();
        let _client = connect(&path).await.unwrap();
        assert!(listener.accept().is_ok());
    }
}

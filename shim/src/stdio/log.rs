//! Where `--log-uri` sends a process's output: a file, or a program.

use std::{
    fs::{DirBuilder, File},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{Context, Result, bail};
use rustix::fs::{OFlags, fcntl_setfl};
use tcx_proto::agent::Stdio;
use tokio::net::unix::pipe;
use url::Url;

use super::{
    Writer,
    logger::{Logger, Pipes},
};

pub enum Log {
    File(File),
    Program(Logger, Pipes),
}

impl Log {
    /// `None` if this is a FIFO's path, or nothing.
    pub fn open(uri: &str) -> Result<Option<Self>> {
        if uri.is_empty() || uri.starts_with('/') {
            return Ok(None);
        }
        let unknown = || format!("cannot log to {uri}; use file:///PATH or binary:///PATH");
        let url = Url::parse(uri).with_context(unknown)?;
        let path = || {
            url.to_file_path()
                .ok()
                .with_context(|| format!("cannot log to {uri}; give an absolute path, after three slashes"))
        };
        Ok(Some(match url.scheme() {
            "file" => {
                let path = path()?;
                Self::File(
                    append_to(&path).with_context(|| format!("cannot open the log {}", path.display()))?,
                )
            }
            scheme @ ("binary" | "binary-v2") => {
                let arguments = url.query_pairs().flat_map(|(name, value)| [name.into(), value.into()]);
                let (logger, pipes) = Logger::start(&path()?, arguments.collect(), scheme == "binary-v2")?;
                Self::Program(logger, pipes)
            }
            _ => bail!(unknown()),
        }))
    }

    pub fn writer(&self, stdio: Stdio) -> Result<Writer> {
        Ok(match self {
            Self::File(file) => Box::new(tokio::fs::File::from_std(file.try_clone()?)),
            Self::Program(_, Pipes { stdout, stderr }) => {
                let end = if stdio == Stdio::Stdout { stdout } else { stderr };
                Box::new(pipe::Sender::from_owned_fd(end.try_clone()?.into())?)
            }
        })
    }

    /// From now on, the logger's input ends when the writers have gone.
    pub fn into_logger(self) -> Option<Logger> {
        match self {
            Self::File(_) => None,
            Self::Program(logger, _) => Some(logger),
        }
    }
}

fn append_to(path: &Path) -> Result<File> {
    if let Some(parent) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
    }
    // Opening a FIFO that nobody reads must fail, and not stop the shim.
    let file =
        File::options().append(true).create(true).mode(0o644).custom_flags(libc::O_NONBLOCK).open(path)?;
    fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}

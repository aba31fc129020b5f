//! The user's terminal and standard input.

use std::{
    io::{self, Read},
    os::fd::AsFd,
    thread,
};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::{
    io::{AsyncWriteExt, DuplexStream},
    runtime::Handle,
};

const BUFFER: usize = 64 * 1024;

/// While this lives, every key goes to the reader as it is typed.
pub struct Raw(Termios);

impl Raw {
    pub fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        // It fails only if the terminal has hung up.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Its rows and columns.
pub fn size() -> Option<(u16, u16)> {
    let size =
        [io::stdout().as_fd(), io::stdin().as_fd()].into_iter().find_map(|fd| tcgetwinsize(fd).ok())?;
    Some((size.ws_row, size.ws_col))
}

/// Standard input. Unlike tokio's, a read that waits for a key does not keep the program from ending.
pub fn stdin() -> DuplexStream {
    let ((reader, mut writer), runtime) = (tokio::io::duplex(BUFFER), Handle::current());
    thread::spawn(move || {
        let mut buffer = vec![0; BUFFER];
        loop {
            match io::stdin().read(&mut buffer) {
                Ok(length @ 1..) if runtime.block_on(writer.write_all(&buffer[..length])).is_ok() => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => break,
            }
        }
    });
    reader
}

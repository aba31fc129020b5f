//! A container's pipes or terminal.

use std::{
    io::{self, IoSliceMut},
    mem::MaybeUninit,
    os::{fd::OwnedFd, unix::net::UnixListener},
    process::Stdio,
    sync::LazyLock,
};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use tokio::{
    io::{AsyncRead, BufReader, copy_buf, duplex},
    net::unix::pipe::{Receiver, Sender},
    runtime::{Builder, Runtime},
};

use crate::Pipes;

const BUFFER: usize = 64 * 1024;

/// The container's ends, and the agent's.
pub fn pipes(with_stdin: bool) -> io::Result<([Stdio; 3], Pipes)> {
    let ((stdout, its_stdout), (stderr, its_stderr)) = (io::pipe()?, io::pipe()?);
    let (stdout, stderr) = (Receiver::from_owned_fd(stdout.into())?, Receiver::from_owned_fd(stderr.into())?);
    let mut pipes = Pipes { stdin: None, stdout: Box::new(stdout), stderr: Box::new(stderr) };
    let mut its_stdin = Stdio::null();
    if with_stdin {
        let (reader, writer) = io::pipe()?;
        pipes.stdin = Some(Box::new(Sender::from_owned_fd(writer.into())?));
        its_stdin = reader.into();
    }
    Ok(([its_stdin, its_stdout.into(), its_stderr.into()], pipes))
}

/// The same pipes, touched only by a thread of their own.
///
/// A process that splices a shared file to a pipe holds the pipe's lock until the host answers. The
/// agent's main thread carries that answer, so it must never wait for the lock.
pub fn apart(pipes: Pipes) -> io::Result<Pipes> {
    static THREAD: LazyLock<Option<Runtime>> =
        LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).build().ok());
    let thread = THREAD.as_ref().ok_or_else(|| io::Error::other("there is no thread for them"))?;
    let output = |mut pipe: Box<dyn AsyncRead + Send + Unpin>| {
        let (ours, mut its) = duplex(BUFFER);
        thread
            .spawn(async move { copy_buf(&mut BufReader::with_capacity(BUFFER, &mut pipe), &mut its).await });
        Box::new(ours)
    };
    let stdin = pipes.stdin.map(|mut pipe| {
        let (ours, its) = duplex(BUFFER);
        thread.spawn(async move { copy_buf(&mut BufReader::with_capacity(BUFFER, its), &mut pipe).await });
        Box::new(ours) as _
    });
    Ok(Pipes { stdin, stdout: output(pipes.stdout), stderr: output(pipes.stderr) })
}

/// The terminal that crun has sent to `console`, and the agent's ends of it.
pub fn terminal(console: &UnixListener, with_stdin: bool) -> io::Result<(OwnedFd, Pipes)> {
    console.set_nonblocking(true)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(
        console.accept()?.0,
        &mut [IoSliceMut::new(&mut [0; 256])],
        &mut control,
        RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT,
    )?;
    let master = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let master = master.ok_or_else(|| io::Error::other("crun sent no terminal"))?;

    rustix::io::ioctl_fionbio(&master, true)?;
    let stdout = Receiver::from_owned_fd_unchecked(master.try_clone()?)?;
    let mut pipes = Pipes { stdin: None, stdout: Box::new(stdout), stderr: Box::new(tokio::io::empty()) };
    if with_stdin {
        pipes.stdin = Some(Box::new(Sender::from_owned_fd_unchecked(master.try_clone()?)?));
    }
    Ok((master, pipes))
}

//! The agent's executable as a process of a container, for `tcx cp` and `tcx top`.
//!
//! There it is confined as the container is, so no link or device node of the container's can lead
//! it to the guest's files, and the image need not have `tar` or `ps`.

use std::{
    env, fs,
    io::{self, BufReader, BufWriter, Write},
    os::unix::fs::MetadataExt,
    process,
};

/// Runs the tool that the arguments name, and exits. It returns if there is none.
pub fn run_tool() {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if process::id() == 1 {
        if arguments == ["pause"] {
            pause();
        }
        return;
    }
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["top"] => top(BufWriter::new(io::stdout().lock())),
        ["pack", source] => tcx_copy::pack(source.as_ref(), BufWriter::with_capacity(1 << 16, Raw)),
        ["unpack", name, destination] => tcx_copy::unpack(
            BufReader::with_capacity(1 << 16, io::stdin()),
            name.as_ref(),
            destination.as_ref(),
        ),
        _ => return,
    };
    if let Err(error) = &outcome {
        eprintln!("{error}");
    }
    process::exit(outcome.is_err().into());
}

/// The first process of a pod's PID namespace.
fn pause() -> ! {
    // SAFETY: this installs no handler. It has the kernel collect the orphans.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    loop {
        std::thread::park();
    }
}

/// Standard output, without its buffering by lines.
struct Raw;

impl Write for Raw {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::io::write(io::stdout(), bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn top(mut out: impl Write) -> io::Result<()> {
    let mut pids: Vec<u32> =
        fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    pids.sort_unstable();
    // One that ends meanwhile is left out.
    for row in pids.into_iter().filter(|&pid| pid != process::id()).filter_map(describe) {
        writeln!(out, "{row}")?;
    }
    out.flush()
}

/// Its user, id, parent, state, seconds of processor time, resident KiB and command, between tabs.
fn describe(pid: u32) -> Option<String> {
    let read = |name| {
        fs::read(format!("/proc/{pid}/{name}")).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    };
    let (stat, command) = (read("stat")?, read("cmdline")?);
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    // They begin with the third of proc_pid_stat(5).
    let fields: Vec<_> = rest.split(' ').collect();
    let number = |place: usize| fields.get(place - 3)?.parse::<u64>().ok();
    let seconds = (number(14)? + number(15)?) / rustix::param::clock_ticks_per_second();
    let command = if command.is_empty() { format!("[{name}]") } else { command };
    Some(format!(
        "{}\t{pid}\t{}\t{}\t{seconds}\t{}\t{}",
        fs::metadata(format!("/proc/{pid}")).ok()?.uid(),
        number(4)?,
        fields.first()?,
        number(24)? * 4,
        command.replace(char::is_control, " ").trim_end(),
    ))
}

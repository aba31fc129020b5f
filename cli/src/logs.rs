//! `tcx logs`.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use tcx_client::Identity;
use tcx_pki::records::{Event, Output, Reader};

/// Far more than any line that a VM writes.
const MAX_LINE: u64 = 1 << 20;
/// Nothing was wrong but the missing end.
const UNFINISHED: u8 = 3;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 if the log is whole, 3 if it only lacks its end, and 1 if it was changed."
)]
pub struct Command {
    /// The host's log, from its first line; - for standard input
    file: PathBuf,
    /// The container is still running: do not expect the log's end
    #[arg(long)]
    running: bool,
    /// Refuse the log of a VM with any other grant
    #[arg(long, value_name = "ID")]
    grant: Option<String>,
    /// Say which VM wrote each run
    #[arg(short, long)]
    verbose: bool,
}

pub fn run(command: &Command, identity: &Identity) -> Result<ExitCode> {
    command.grant.as_deref().map(tcx_policy::check_id_prefix).transpose()?;
    let mut input = open(&command.file)?;
    let mut reader =
        Reader::new(identity.credential.domain.clone(), identity.name.clone(), identity.log_key());
    let (mut line, mut number, mut opened, mut last_fault) = (Vec::new(), 0u64, false, None);
    while input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line).context("cannot read the log")? > 0 {
        number += 1;
        for event in reader.line(&String::from_utf8_lossy(&line)) {
            match event {
                Event::Opened(receipt) => {
                    opened = true;
                    let (grant, wanted) = (receipt.grant, command.grant.as_deref().unwrap_or_default());
                    ensure!(
                        grant.to_string().starts_with(wanted),
                        "line {number}: this is the log of grant {grant}, not of {wanted}"
                    );
                    if command.verbose {
                        eprintln!(
                            "tcx: VM {} of grant {}, bound on host {} at {}",
                            receipt.vm.signing.id().short(),
                            grant.short(),
                            receipt.host,
                            receipt.time
                        );
                    }
                }
                Event::Data(Output::Stdout, data) => {
                    io::stdout().write_all(&data).and_then(|()| io::stdout().flush())?
                }
                Event::Data(Output::Stderr, data) => io::stderr().write_all(&data)?,
                Event::Fault(fault) if last_fault.as_ref() == Some(&(number - 1, fault.clone())) => {
                    last_fault = Some((number, fault))
                }
                Event::Fault(fault) => {
                    eprintln!("tcx: line {number}: {fault}");
                    last_fault = Some((number, fault));
                }
            }
        }
        line.clear();
    }

    let end = reader.finish().or_else(|fault| if opened && command.running { Ok(()) } else { Err(fault) });
    if let Err(fault) = &end {
        eprintln!("tcx: {fault}");
    }
    Ok(match (last_fault, end) {
        (None, Ok(())) => ExitCode::SUCCESS,
        (None, Err(_)) if opened => UNFINISHED.into(),
        _ => ExitCode::FAILURE,
    })
}

fn open(file: &Path) -> Result<Box<dyn BufRead>> {
    if file == Path::new("-") {
        return Ok(Box::new(io::stdin().lock()));
    }
    let name = file.display();
    let opened = File::open(file).with_context(|| {
        format!("cannot open {name}; for a container, run `docker logs {name} | tcx logs -`")
    })?;
    Ok(Box::new(BufReader::new(opened)))
}

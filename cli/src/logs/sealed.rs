//! Opening the host's sealed log.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use tcx_client::Login;
use tcx_pki::records::{Event, LAST_WORD, Output};

use super::Command;
use crate::{console::Choice, table::printable};

/// Far more than any line that a VM writes.
const MAX_LINE: u64 = 1 << 20;
/// Nothing was wrong but the missing end.
const UNFINISHED: u8 = 3;

pub fn run(command: &Command, login: &Login) -> Result<ExitCode> {
    let Choice { container, expected } = &command.choice;
    expected.check()?;
    let mut input = open(&command.source)?;
    let mut reader = login.log_reader()?;
    let (mut line, mut number, mut opened, mut last_fault) = (Vec::new(), 0u64, false, None);
    let mut has_last_word = false;
    while input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line).context("cannot read the log")? > 0 {
        number += 1;
        let text = String::from_utf8_lossy(&line).into_owned();
        line.clear();
        if let (false, Some((_, words))) = (has_last_word, text.split_once(LAST_WORD)) {
            eprintln!("tcx: line {number} is not the VM's. The host says: {}", printable(words.trim()));
            has_last_word = true;
            continue;
        }
        for event in reader.line(&text) {
            match event {
                Event::Opened(receipt) => {
                    opened = true;
                    let (grant, wanted) = (receipt.grant, expected.grant.as_deref().unwrap_or_default());
                    ensure!(
                        grant.to_string().starts_with(wanted),
                        "line {number}: this is the log of grant {grant}, not of {wanted}"
                    );
                    if let Some(wanted) = expected.image {
                        ensure!(
                            receipt.images.contains(&wanted),
                            "line {number}: this log's grant does not name image {wanted}"
                        );
                    }
                    match (reader.container(), container) {
                        (Some(named), Some(wanted)) if named != wanted => {
                            bail!("line {number}: this is the log of container {named}, not of {wanted}")
                        }
                        (None, Some(wanted)) => bail!(
                            "line {number}: this log names no container, so it may not be {wanted}'s; leave out --container"
                        ),
                        _ => {}
                    }
                    if command.verbose {
                        let container = reader
                            .container()
                            .map(|name| format!("container {name} in "))
                            .unwrap_or_default();
                        eprintln!(
                            "tcx: {container}VM {} of grant {}, bound on host {} at {}",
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
    }

    let may_go_on = opened && command.running && !has_last_word;
    let end = reader.finish().or_else(|fault| if may_go_on { Ok(()) } else { Err(fault) });
    if let Err(fault) = &end {
        eprintln!("tcx: {fault}");
    }
    Ok(match (last_fault, end) {
        (None, Ok(())) if !has_last_word => ExitCode::SUCCESS,
        (None, Err(_)) if opened => UNFINISHED.into(),
        _ => ExitCode::FAILURE,
    })
}

fn open(file: &Path) -> Result<Box<dyn BufRead>> {
    if file == Path::new("-") {
        return Ok(Box::new(io::stdin().lock()));
    }
    let opened = File::open(file).with_context(|| format!("cannot open {}", file.display()))?;
    Ok(Box::new(BufReader::new(opened)))
}

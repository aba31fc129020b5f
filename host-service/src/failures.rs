//! What is kept of VMs that failed or were refused. A refusal's message never quotes a secret.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use tcx_evidence::Platform;
use tcx_pki::{Code, Refusal, Result, Time, encoding::from_versioned};

use crate::{
    error::During,
    host::private_directory,
    vm::{Guest, Record, Size},
};

const VERSION: u32 = 1;
/// Of each guest, so that a Root VM that fails in a loop hides nothing else.
const MAX_KEPT: usize = 16;
const MAX_MESSAGE: usize = 4096;

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    version: u32,
    pub time: String,
    pub vm: String,
    pub guest: Guest,
    pub platform: Platform,
    #[serde(flatten)]
    pub size: Size,
    /// Since its launch.
    pub seconds: u64,
    pub was_attested: bool,
    pub code: Code,
    pub message: String,
}

pub fn keep(state_dir: &Path, record: &Record, reason: &Refusal) {
    let now = SystemTime::now();
    let failure = Failure {
        version: VERSION,
        time: Time::from(now).to_string(),
        vm: record.id.clone(),
        guest: record.guest,
        platform: record.platform,
        size: record.size,
        seconds: Time::from(now).0.saturating_sub(record.created.0),
        was_attested: record.ready,
        code: reason.code,
        message: reason.message.chars().take(MAX_MESSAGE).collect(),
    };
    if let Err(refusal) = write(state_dir, &failure, now) {
        tracing::warn!("VM {}: {refusal}", record.id);
    }
}

/// Oldest first. One that cannot be read is left out.
pub fn list(state_dir: &Path) -> Vec<Failure> {
    let mut files: Vec<_> =
        [Guest::RootVm, Guest::Agent].into_iter().flat_map(|guest| files(state_dir, guest)).collect();
    files.sort();
    files.iter().filter_map(|path| from_versioned(&fs::read(path).ok()?, "a failure", VERSION).ok()).collect()
}

fn write(state_dir: &Path, failure: &Failure, now: SystemTime) -> Result<()> {
    let (dir, nanos) = (
        state_dir.join("failures"),
        now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos(),
    );
    private_directory(&dir)?;
    let attempt = || -> io::Result<()> {
        fs::write(dir.join(format!("{nanos:020}.{}", failure.guest.name())), serde_json::to_vec(failure)?)?;
        files(state_dir, failure.guest).iter().rev().skip(MAX_KEPT).try_for_each(fs::remove_file)
    };
    attempt().during("keep the record of a failure")
}

/// Oldest first.
fn files(state_dir: &Path, guest: Guest) -> Vec<PathBuf> {
    let entries = fs::read_dir(state_dir.join("failures")).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries
        .map(|entry| entry.path())
        .filter(|path| path.extension() == Some(guest.name().as_ref()))
        .collect();
    files.sort();
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_failure_and_a_vms_record_open_whole() {
        let samples = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/samples/host"));
        let found: Vec<_> =
            list(samples).iter().map(|one| (one.guest, one.size.memory_mib, one.code)).collect();
        assert_eq!(found, [(Guest::Agent, 48, Code::Firmware)]);
        let record = Record::load(samples).unwrap();
        assert_eq!((record.guest, record.size.memory_mib, record.ready), (Guest::RootVm, 192, true));
    }

    #[test]
    fn a_root_vm_that_fails_in_a_loop_hides_no_other_failure() {
        let dir = tempfile::tempdir().unwrap();
        let guests = [Guest::Agent].into_iter().chain([Guest::RootVm; MAX_KEPT + 3]);
        for (seconds, guest) in (0..).zip(guests) {
            let failure = Failure {
                version: VERSION,
                time: String::new(),
                vm: String::new(),
                guest,
                platform: Platform::Sim,
                size: Size { memory_mib: 1, vcpus: 1 },
                seconds,
                was_attested: false,
                code: Code::Firmware,
                message: String::new(),
            };
            write(dir.path(), &failure, SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(seconds))
                .unwrap();
        }
        let kept: Vec<_> = list(dir.path()).iter().map(|failure| failure.seconds).collect();
        assert_eq!(kept, [0].into_iter().chain(4..20).collect::<Vec<_>>());
    }
}

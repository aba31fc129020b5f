//! The processes of one VM, and what the end of each means.

use std::{fs::File, path::Path};

use futures_util::future::{join_all, select_all};
use tcx_evidence::Platform;
use tcx_pki::{Refusal, Result, refusal};

use super::Record;
use crate::{
    error::During,
    process::{Ending, Launcher, Process},
    user::User,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Qemu,
    VsockBackend,
    SecurityProcessor,
}

/// What all the processes of a VM start with.
pub struct Place<'a> {
    pub user: User,
    pub dir: &'a Path,
    pub cgroups: Vec<File>,
}

/// In the order of [`Part`], so that QEMU's own reason is preferred.
#[derive(Default)]
pub struct Processes(Vec<(Part, Process)>);

impl Processes {
    pub fn recorded(dir: &Path) -> Self {
        let parts = [Part::Qemu, Part::VsockBackend, Part::SecurityProcessor];
        Self(
            parts
                .into_iter()
                .filter_map(|part| Some((part, Process::recorded(dir, part.file_stem())?)))
                .collect(),
        )
    }

    pub fn are_all_of(&self, record: &Record) -> bool {
        self.0.len() == 1 + usize::from(record.cid.is_none()) + usize::from(record.platform == Platform::Sim)
    }

    pub fn start(&mut self, part: Part, mut launcher: Launcher, place: &Place) -> Result<()> {
        let program = launcher.command.get_program().to_owned();
        launcher.join(&place.cgroups).during("pass on the VM's cgroup")?;
        let process = launcher.spawn(place.user, place.dir, part.file_stem()).map_err(|e| {
            let also = if place.cgroups.is_empty() { "" } else { ", and its cgroup must admit a process" };
            refusal!(
                Internal,
                "the Host Service cannot start {} ({}): {e}; it must be installed where qemu_user can run it{also}",
                part.title(),
                program.display()
            )
        })?;
        self.0.push((part, process));
        self.0.sort_by_key(|(part, _)| *part);
        Ok(())
    }

    pub fn set_niceness(&self, niceness: i32) -> Result<()> {
        let set = self.0.iter().try_for_each(|(_, process)| process.set_niceness(niceness));
        set.during("change the priority of a VM of its pool, for which it needs CAP_SYS_NICE")
    }

    /// Into the cgroups whose `cgroup.procs` these are. The memory that they have stays charged where it was.
    pub fn move_to(&self, cgroups: &[File]) -> Result<()> {
        let moved = self.0.iter().try_for_each(|(_, process)| process.move_to(cgroups));
        moved.during("move a VM of its pool into its cgroup")
    }

    /// Waits for any of them to end. There must be one.
    pub async fn first_ending(&self) -> Refusal {
        let (ending, index, _) =
            select_all(self.0.iter().map(|(_, process)| Box::pin(process.ended()))).await;
        let (part, process) = &self.0[index];
        explain(*part, ending, &process.last_words())
    }

    pub async fn kill(self) {
        join_all(self.0.into_iter().map(|(_, process)| process.kill())).await;
    }
}

impl Part {
    fn file_stem(self) -> &'static str {
        match self {
            Self::Qemu => "qemu",
            Self::VsockBackend => "vsock",
            Self::SecurityProcessor => "sim",
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::Qemu => "QEMU",
            Self::VsockBackend => "the vsock back end",
            Self::SecurityProcessor => "the simulated security processor",
        }
    }
}

fn explain(part: Part, ending: Ending, last_words: &str) -> Refusal {
    if let (Part::Qemu, Ending::Status(status)) = (part, ending)
        && let Some(refusal) = tcx_proto::exit::explain(status)
    {
        return refusal;
    }
    let how = match ending {
        Ending::Status(0) if part == Part::Qemu && last_words.is_empty() => {
            return refusal!(
                GuestFailed,
                "the guest reset or powered off its VM; it may have too little memory"
            );
        }
        Ending::Status(status) => format!("ended with status {status}"),
        Ending::Signal(signal) => format!("was killed by signal {signal}"),
        Ending::Unknown => "ended".into(),
    };
    let separator = if last_words.is_empty() { "" } else { ": " };
    refusal!(GuestFailed, "{} {how}{separator}{last_words}", part.title())
}

#[cfg(test)]
mod tests {
    use tcx_pki::Code;

    use super::*;

    #[test]
    fn only_qemus_status_can_be_a_guests_code() {
        let refused_kernel = Ending::Status(0x10 * 2 + 1);
        assert_eq!(explain(Part::Qemu, refused_kernel, "a warning").code, Code::Firmware);
        assert_eq!(
            explain(Part::VsockBackend, refused_kernel, "").message,
            "the vsock back end ended with status 33"
        );
        assert_eq!(
            explain(Part::Qemu, Ending::Status(1), "no such option").message,
            "QEMU ended with status 1: no such option"
        );
        assert_eq!(explain(Part::Qemu, Ending::Signal(9), "").message, "QEMU was killed by signal 9");
    }
}

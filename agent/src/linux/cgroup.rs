//! A container's cgroup: its limits, its usage and its members.

use std::{fs, time::Duration};

use tcx_pki::Result;
use tcx_proto::agent::{Limits, Usage};
use tcx_transport::{CALL_TIMEOUT, deadline};
use tokio::io::{Interest, unix::AsyncFd};

use super::Doing;

const ROOT: &str = "/sys/fs/cgroup";
const FREEZE_POLL: Duration = Duration::from_millis(5);
/// A container at its limit causes events all the time.
const EVENT_PAUSE: Duration = Duration::from_millis(200);
/// What the agent and the kernel may yet need.
const KEPT_BACK: u64 = 24 << 20;

#[derive(Clone)]
pub struct Cgroup {
    /// From the root of the hierarchy.
    pub path: String,
    /// What the VM could spare when the container was made.
    most_memory: u64,
}

impl Cgroup {
    pub fn new(name: &str) -> Self {
        Self::sparing(name, 0)
    }

    /// Makes one for several containers, which leaves `reserved` more bytes to the guest.
    pub fn parent(name: &str, reserved: u64) -> Result<Self> {
        let parent = Self::sparing(name, reserved);
        fs::write(format!("{ROOT}/cgroup.subtree_control"), "+memory")
            .and_then(|()| fs::create_dir_all(format!("{ROOT}{}", parent.path)))
            .doing("make a cgroup")?;
        parent.write("memory.max", parent.most_memory).map(|()| parent)
    }

    pub fn child(&self, name: &str) -> Self {
        Self { path: format!("{}/{name}", self.path), ..*self }
    }

    fn sparing(name: &str, reserved: u64) -> Self {
        let available = memory_figure("MemAvailable:");
        Self {
            path: format!("/{name}"),
            most_memory: available.saturating_sub(KEPT_BACK + reserved).max(available / 2),
        }
    }

    pub fn kill(&self) -> Result<()> {
        self.write("cgroup.kill", 1)
    }

    /// There is always a limit on memory, so that it is never the agent that runs out.
    pub fn limit(&self, limits: &Limits) -> Result<()> {
        let or_max = |value: u64| if value == 0 { "max".into() } else { value.to_string() };
        let memory = if limits.memory_bytes == 0 {
            self.most_memory
        } else {
            limits.memory_bytes.min(self.most_memory)
        };
        let period = if limits.cpu_period == 0 { 100_000 } else { limits.cpu_period };
        self.write("memory.max", memory)?;
        self.write("memory.low", limits.reserved_memory_bytes.min(memory))?;
        self.write("cpu.max", format!("{} {period}", or_max(limits.cpu_quota)))?;
        self.write("cpu.weight", if limits.cpu_weight == 0 { 100 } else { limits.cpu_weight })?;
        self.write("pids.max", or_max(limits.processes))
    }

    pub fn usage(&self) -> Result<Usage> {
        let (cpu, memory, io) = (self.read("cpu.stat")?, self.read("memory.stat")?, self.read("io.stat")?);
        let number = |name| self.read(name).map(|text| text.trim().parse().unwrap_or(0));
        // A block passes several devices, and each has a line.
        let traffic =
            |key| io.split_whitespace().filter_map(|word| word.strip_prefix(key)?.parse().ok()).max();
        Ok(Usage {
            user_microseconds: field(&cpu, "user_usec"),
            system_microseconds: field(&cpu, "system_usec"),
            memory: number("memory.current")?,
            memory_limit: number("memory.max")?,
            anonymous_memory: field(&memory, "anon"),
            inactive_file_memory: field(&memory, "inactive_file"),
            processes: number("pids.current")?,
            process_limit: number("pids.max")?,
            bytes_read: traffic("rbytes=").unwrap_or(0),
            bytes_written: traffic("wbytes=").unwrap_or(0),
            oom_kills: self.oom_kills(),
        })
    }

    pub fn oom_kills(&self) -> u64 {
        self.read("memory.events").map_or(0, |events| field(&events, "oom_kill"))
    }

    pub fn was_starved(&self) -> bool {
        is_starved(|name| self.read(name).ok())
    }

    pub async fn oom_kills_above(&self, seen: u64) -> Result<u64> {
        let file =
            fs::File::open(format!("{ROOT}{}/memory.events", self.path)).doing("watch the container")?;
        // SAFETY: the `AsyncFd` owns the descriptor, and nothing here replaces or closes it.
        let events = unsafe { AsyncFd::register_with_interest(file, Interest::PRIORITY) }
            .doing("watch the container")?;
        loop {
            let kills = field(&self.read("memory.events")?, "oom_kill");
            if kills > seen {
                return Ok(kills);
            }
            events.ready(Interest::PRIORITY).await.doing("watch the container")?.clear_ready();
            tokio::time::sleep(EVENT_PAUSE).await;
        }
    }

    pub fn members(&self) -> Result<Vec<i32>> {
        Ok(self.read("cgroup.procs")?.lines().filter_map(|pid| pid.parse().ok()).collect())
    }

    pub async fn freeze(&self, frozen: bool) -> Result<()> {
        self.write("cgroup.freeze", u8::from(frozen))?;
        let settled = async {
            while field(&self.read("cgroup.events")?, "frozen") != u64::from(frozen) {
                tokio::time::sleep(FREEZE_POLL).await;
            }
            Ok(())
        };
        deadline(CALL_TIMEOUT, "the container to freeze", settled).await
    }

    fn read(&self, name: &str) -> Result<String> {
        fs::read_to_string(format!("{ROOT}{}/{name}", self.path))
            .doing(&format!("read the container's {name}"))
    }

    fn write(&self, name: &str, value: impl ToString) -> Result<()> {
        fs::write(format!("{ROOT}{}/{name}", self.path), value.to_string())
            .doing(&format!("set the container's {name}"))
    }
}

/// A process was killed for want of memory, or a fork was refused, or there is no telling.
fn is_starved(read: impl Fn(&str) -> Option<String>) -> bool {
    [("memory.events", "oom_kill"), ("pids.events", "max")]
        .into_iter()
        .any(|(file, event)| read(file).is_none_or(|events| field(&events, event) != 0))
}

/// One of the whole guest's, in bytes.
pub fn memory_figure(name: &str) -> u64 {
    field(&fs::read_to_string("/proc/meminfo").unwrap_or_default(), name) << 10
}

/// The number after `name`, on the line that begins with it.
fn field(text: &str, name: &str) -> u64 {
    let value =
        |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok();
    text.lines().find_map(value).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_field_is_found_by_its_whole_name() {
        let text = "oom_kill_all 1\noom_kill 2\nDirty:     30 kB\n";
        assert_eq!(["oom_kill", "Dirty:", "oom"].map(|name| super::field(text, name)), [2, 30, 0]);
    }

    #[test]
    fn only_a_clean_record_shows_that_nothing_starved() {
        let judge = |memory: Option<&str>, pids: Option<&str>| {
            super::is_starved(|name| if name == "pids.events" { pids } else { memory }.map(Into::into))
        };
        let (memory, pids) = (Some("max 9\noom_kill 0\n"), Some("max 0\n"));
        assert!(!judge(memory, pids));
        assert!(judge(Some("oom_kill 1\n"), pids) && judge(memory, Some("max 1\n")));
        assert!(judge(None, pids) && judge(memory, None));
    }
}

//! A file system in the guest's memory.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use tcx_pki::{Refusal, Result, refusal};

/// Each flag's name when it is off, and when it is on.
const FLAGS: [[&str; 2]; 4] = [["rw", "ro"], ["noexec", "exec"], ["nosuid", "suid"], ["nodev", "dev"]];

/// Its text is a list of mount options, in one spelling. No other option reaches the guest's kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Tmpfs {
    flags: [bool; FLAGS.len()],
    size: Option<u64>,
    mode: Option<u32>,
    uid: Option<u32>,
    gid: Option<u32>,
}

impl Tmpfs {
    pub const SHM_PATH: &str = "/dev/shm";
    pub const DEFAULT_SHM_SIZE: u64 = 64 << 20;

    pub fn shm(size: u64) -> Self {
        Self { size: Some(size), mode: Some(0o1777), ..Self::default() }
    }

    /// Bytes, or a whole number with `k`, `m` or `g`.
    pub fn parse_size(text: &str) -> Result<u64> {
        let lower = text.to_ascii_lowercase();
        let number = lower.trim_end_matches(|letter: char| letter.is_ascii_lowercase());
        let shift = match &lower[number.len()..] {
            "" | "b" => Some(0),
            "k" | "kb" => Some(10),
            "m" | "mb" => Some(20),
            "g" | "gb" => Some(30),
            _ => None,
        };
        shift
            .and_then(|shift| number.parse::<u64>().ok()?.checked_mul(1 << shift))
            .ok_or_else(|| refusal!(Malformed, "{text:?} is not a size; write a whole number, such as 64m"))
    }

    /// It has one spelling, and hides nothing that every container needs.
    fn set(&mut self, option: &str) -> Result<()> {
        let bad = || refusal!(Malformed, "the tmpfs option {option:?} has a bad number");
        match option.split_once('=') {
            Some(("size", size)) => self.size = Some(Self::parse_size(size)?),
            Some(("mode", mode)) => {
                let mode = u32::from_str_radix(mode, 8).ok().filter(|&mode| mode <= 0o7777);
                self.mode = Some(mode.ok_or_else(bad)?);
            }
            Some(("uid", id)) => self.uid = Some(id.parse().map_err(|_| bad())?),
            Some(("gid", id)) => self.gid = Some(id.parse().map_err(|_| bad())?),
            // Every mount of a container is private.
            None if option == "rprivate" => {}
            _ => {
                let flag = FLAGS.iter().position(|names| names.contains(&option)).ok_or_else(|| {
                    refusal!(
                        Malformed,
                        "the tmpfs option {option:?} is not supported; use size, mode, uid, gid, ro, exec, suid or dev"
                    )
                })?;
                self.flags[flag] = option == FLAGS[flag][1];
            }
        }
        Ok(())
    }
}

/// As in Docker, it is `noexec,nosuid,nodev` unless it says otherwise, and a later option wins.
impl FromStr for Tmpfs {
    type Err = Refusal;

    fn from_str(options: &str) -> Result<Self> {
        let mut tmpfs = Self::default();
        options.split(',').filter(|option| !option.is_empty()).try_for_each(|option| tmpfs.set(option))?;
        Ok(tmpfs)
    }
}

impl fmt::Display for Tmpfs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags = FLAGS.iter().zip(self.flags).map(|(names, on)| names[usize::from(on)].to_owned());
        let values = [
            self.size.map(|size| format!("size={size}")),
            self.mode.map(|mode| format!("mode={mode:o}")),
            self.uid.map(|uid| format!("uid={uid}")),
            self.gid.map(|gid| format!("gid={gid}")),
        ];
        out.write_str(&flags.chain(values.into_iter().flatten()).collect::<Vec<_>>().join(","))
    }
}

impl TryFrom<String> for Tmpfs {
    type Error = Refusal;

    fn try_from(options: String) -> Result<Self> {
        options.parse()
    }
}

impl From<Tmpfs> for String {
    fn from(tmpfs: Tmpfs) -> Self {
        tmpfs.to_string()
    }
}

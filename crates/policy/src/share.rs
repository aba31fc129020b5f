//! A file or directory of the host's, mounted in a container.

use serde::{Deserialize, Serialize};
use tcx_pki::{Result, refusal};

/// The host reads and chooses all that is in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Share {
    pub writable: bool,
    /// Whether its programs run, its links are followed, and other mounts may lie below it. With
    /// any of these, the host can lead the container to files that are not the host's.
    pub trusted: bool,
}

impl Share {
    /// `PATH[:OPTIONS]`.
    pub fn parse(text: &str) -> Result<(String, Self)> {
        let (path, options) = text.split_once(':').unwrap_or((text, "ro"));
        let mut share = Self::default();
        for option in options.split(',') {
            match option {
                "ro" | "rw" => share.writable = option == "rw",
                "trusted" => share.trusted = true,
                _ => {
                    return Err(refusal!(
                        Malformed,
                        "{option:?} is not ro, rw or trusted; give only the path in the container, as in /data:rw"
                    ));
                }
            }
        }
        let path = path.trim_end_matches('/');
        crate::names::check_mount_point("a share", path)?;
        Ok((path.into(), share))
    }

    pub(crate) fn mount_options(self) -> String {
        let access = if self.writable { "rw" } else { "ro" };
        let limits = if self.trusted { "" } else { ",nosuid,noexec" };
        format!("bind,rprivate,nodev,{access}{limits}")
    }
}

//! The unprivileged account of a VM's processes.

use std::fs;

use tcx_pki::{Result, refusal, require};

use crate::error::During;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    /// Reads the file itself, because a static executable cannot load the name service's modules.
    pub fn named(name: &str) -> Result<Self> {
        Self::find(name, &fs::read_to_string("/etc/passwd").during("read /etc/passwd")?)
    }

    fn find(name: &str, passwd: &str) -> Result<Self> {
        let entry = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
            [found, _, uid, gid, ..] if found == name => {
                Some(Self { uid: uid.parse().ok()?, gid: gid.parse().ok()? })
            }
            _ => None,
        };
        let user = passwd.lines().find_map(entry).ok_or_else(|| {
            refusal!(NotFound, "qemu_user {name:?} is not in /etc/passwd; add the account, or name another")
        })?;
        require!(
            user.uid != 0 && user.gid != 0,
            Malformed,
            "qemu_user {name:?} has root's user or group id; name an unprivileged account"
        );
        Ok(user)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_an_account_unless_it_is_privileged() {
        let passwd = "root:x:0:0::/root:/bin/sh\nbroken\nop:x:11:0::/:\nnobody:x:65534:65533::/:/bin/false\n";
        assert_eq!(User::find("nobody", passwd).unwrap(), User { uid: 65534, gid: 65533 });
        for name in ["root", "op", "broken", "no"] {
            assert!(User::find(name, passwd).is_err(), "{name}");
        }
    }
}

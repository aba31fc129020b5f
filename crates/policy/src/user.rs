//! Docker's `USER`, resolved against the image's own files.

use tcx_pki::{Result, refusal};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// The primary group first.
    pub groups: Vec<u32>,
}

impl User {
    /// `user` is empty, `USER` or `USER:GROUP`. The others are `/etc/passwd` and `/etc/group`.
    pub fn resolve(user: &str, passwd: &str, group: &str) -> Result<Self> {
        let (user, wanted_group) = user.split_once(':').unwrap_or((user, ""));
        let number: Option<u32> = if user.is_empty() { Some(0) } else { user.parse().ok() };
        let account = entries(passwd).find(|entry| number.map_or(entry.name == user, |uid| entry.id == uid));
        let uid = number.or(account.map(|account| account.id)).ok_or_else(|| {
            refusal!(
                NotFound,
                "the container's user is not in its image's /etc/passwd; add it, or use a number"
            )
        })?;

        if !wanted_group.is_empty() {
            let gid = wanted_group
                .parse()
                .ok()
                .or_else(|| entries(group).find(|entry| entry.name == wanted_group).map(|entry| entry.id));
            let gid = gid.ok_or_else(|| {
                refusal!(
                    NotFound,
                    "the container's group is not in its image's /etc/group; add it, or use a number"
                )
            })?;
            return Ok(Self { uid, gid, groups: vec![gid] });
        }
        let gid = account.and_then(|account| account.fourth.parse().ok()).unwrap_or(0);
        let is_member = |entry: &Entry<'_>| {
            account.is_some_and(|account| entry.fourth.split(',').any(|member| member == account.name))
        };
        let others = entries(group).filter(is_member).map(|entry| entry.id).filter(|other| *other != gid);
        Ok(Self { uid, gid, groups: [gid].into_iter().chain(others).collect() })
    }
}

/// A line of either file. The fourth field is a user's group, or a group's members.
#[derive(Clone, Copy)]
struct Entry<'a> {
    name: &'a str,
    id: u32,
    fourth: &'a str,
}

fn entries(file: &str) -> impl Iterator<Item = Entry<'_>> {
    file.lines().map(str::trim).filter(|line| !line.starts_with('#')).filter_map(|line| {
        let mut fields = line.split(':');
        Some(Entry {
            name: fields.next()?,
            id: fields.nth(1)?.parse().ok()?,
            fourth: fields.next().unwrap_or(""),
        })
    })
}

//! Mount points as the image's links make them: `/var/run/x` is usually below `/run`.

use std::path::{Component, Path, PathBuf};

use tcx_pki::{Result, require};

use super::Plan;

/// As in Linux.
const MAX_LINKS: usize = 40;

impl Plan {
    /// Refuses a mount that a link leads through files of the host's, which could then move or hide it.
    /// `link_at` gives the target of the link at a path of the container's root, if there is one.
    pub fn require_no_link_through_hosts(
        &self,
        link_at: impl Fn(&Path) -> Result<Option<PathBuf>>,
    ) -> Result<()> {
        let shares = self.shares.iter().filter(|(_, share)| !share.trusted).map(|(path, _)| path);
        let copies = self.copies.iter().filter(|(_, copied)| copied.any || !copied.hosts.is_empty());
        let all_hosts: Vec<_> = shares.chain(copies.map(|(path, _)| path)).collect();
        if all_hosts.is_empty() {
            return Ok(());
        }
        let ways = self.mount_points().map(|path| Ok((path, follow(path, &link_at)?.1)));
        let ways = ways.collect::<Result<Vec<_>>>()?;
        for hosts in all_hosts {
            let (place, _) = follow(hosts.as_ref(), &link_at)?;
            // One that is plainly below it has been judged already.
            for (_, steps) in ways.iter().filter(|(other, _)| !other.starts_with(hosts)) {
                require!(
                    !steps.iter().any(|step| step.starts_with(&place)),
                    NotGranted,
                    "a link in the image leads another mount through the host's files at {hosts:?} (mounts); move one of them"
                );
            }
        }
        Ok(())
    }
}

/// Where `path` leads, and each path that is looked up on the way.
fn follow(
    path: &Path,
    link_at: &impl Fn(&Path) -> Result<Option<PathBuf>>,
) -> Result<(PathBuf, Vec<PathBuf>)> {
    let (mut place, mut rest, mut steps, mut links) = (PathBuf::from("/"), path.to_owned(), Vec::new(), 0);
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok((place, steps)) };
        let mut after = parts.as_path().to_owned();
        match part {
            Component::RootDir => place = "/".into(),
            Component::ParentDir => drop(place.pop()),
            Component::CurDir | Component::Prefix(_) => {}
            Component::Normal(name) => {
                let step = place.join(name);
                match link_at(&step)? {
                    Some(target) => (after, links) = (target.join(after), links + 1),
                    None => place.clone_from(&step),
                }
                require!(links <= MAX_LINKS, Malformed, "the image's links to a mount point form a loop");
                steps.push(step);
            }
        }
        rest = after;
    }
}

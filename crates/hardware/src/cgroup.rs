//! Where an OCI `cgroupsPath` is on this host, under cgroup v1 or v2.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use tcx_pki::{Result, refusal};

/// Where the hierarchies are mounted.
pub const MOUNT: &str = "/sys/fs/cgroup";

/// Version 1 shows no limit as a number just below 2^63.
const UNLIMITED: u64 = 1 << 62;

/// A cgroup below the root of a hierarchy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupPath(PathBuf);

impl CgroupPath {
    /// Takes `/A/B`, or systemd's `SLICE:PREFIX:NAME`.
    pub fn parse(text: &str) -> Result<Self> {
        let names = match text.strip_prefix('/') {
            Some(path) => Some(path.split('/').filter(|name| !name.is_empty()).map(String::from).collect()),
            None => systemd_names(text),
        };
        let is_plain = |name: &String| name != "." && name != ".." && !name.contains(['/', '\0', '\n']);
        names
            .filter(|names| !names.is_empty() && names.iter().all(is_plain))
            .map(|names| Self(names.iter().collect()))
            .ok_or_else(|| {
                refusal!(
                    Malformed,
                    "{text:?} names no cgroup; write /PARENT/NAME, or PARENT.slice:PREFIX:NAME"
                )
            })
    }

    /// From the root of any hierarchy.
    pub fn relative(&self) -> &Path {
        &self.0
    }

    /// In bytes, or `None` if the parent has none of its own or cannot be read.
    pub fn parents_memory_limit(&self, mount: &Path) -> Option<u64> {
        let parent = self.0.parent()?;
        let file = if is_unified(mount) {
            mount.join(parent).join("memory.max")
        } else {
            mount.join("memory").join(parent).join("memory.limit_in_bytes")
        };
        fs::read_to_string(file).ok()?.trim().parse().ok().filter(|&limit| limit < UNLIMITED)
    }
}

/// The root of each hierarchy, once.
pub fn hierarchies(mount: &Path) -> io::Result<Vec<PathBuf>> {
    if is_unified(mount) {
        return Ok(vec![mount.into()]);
    }
    let mut roots = Vec::new();
    for entry in fs::read_dir(mount)? {
        let entry = entry?;
        // The others are links, such as cpu to cpu,cpuacct.
        if entry.file_type()?.is_dir() && entry.path().join("cgroup.procs").exists() {
            roots.push(entry.path());
        }
    }
    Ok(roots)
}

fn is_unified(mount: &Path) -> bool {
    mount.join("cgroup.controllers").exists()
}

/// A slice's name holds its ancestors': a-b.slice is in a.slice. The root is -.slice.
fn systemd_names(text: &str) -> Option<Vec<String>> {
    let [slice, prefix, name] = text.split(':').collect::<Vec<_>>().try_into().ok()?;
    let stem = if slice.is_empty() { "system" } else { slice.strip_suffix(".slice")? };
    let words: Vec<_> = if stem == "-" { Vec::new() } else { stem.split('-').collect() };
    if name.is_empty() || words.contains(&"") {
        return None;
    }
    let slices = (1..=words.len()).map(|count| format!("{}.slice", words[..count].join("-")));
    Some(slices.chain([format!("{prefix}-{name}.scope")]).collect())
}

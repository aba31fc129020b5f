//! The files of a container's copies: checking the host's, and making the secret ones.

use std::{collections::BTreeMap, path::Path};

use tcx_pki::{Digest, Result, require};
use tcx_policy::{Plan, pod::check_file_name, secrets::Values};
use tcx_proto::{
    agent::{Fill, fill::File},
    required,
};

const MAX_FILES: usize = 4096;

/// What the policy is asked about.
pub(crate) fn digests(fill: &Fill) -> Result<BTreeMap<&str, Digest>> {
    let count = fill.files.len();
    require!(count <= MAX_FILES, Unsupported, "a volume that is copied in can have {MAX_FILES} files");
    let mut digests = BTreeMap::new();
    for file in &fill.files {
        let name = file.name.as_str();
        check_file_name(name)?;
        require!(
            file.mode <= 0o777,
            NotGranted,
            "{name:?} at {:?} is not a plain regular file; no link, device or setuid file is copied in",
            fill.path
        );
        require!(
            digests.insert(name, Digest::of(&file.contents)).is_none() && (!name.is_empty() || count == 1),
            Malformed,
            "the file {name:?} at {:?} is given twice",
            fill.path
        );
    }
    Ok(digests)
}

/// What is written, once the policy has allowed it.
pub(crate) fn planned(mut fill: Fill, plan: &Plan) -> Result<Fill> {
    let copied = required(plan.copies.get(&fill.path), "volume that the container has")?;
    let below: Vec<_> =
        plan.mount_points().filter_map(|other| other.strip_prefix(&fill.path).ok()?.iter().next()).collect();
    for file in &mut fill.files {
        // An update would put the host's file in the other mount's place.
        require!(
            Path::new(&file.name).iter().next().is_none_or(|first| !below.contains(&first)),
            NotGranted,
            "the file {:?} at {:?} is in the way of another mount; move one of them",
            file.name,
            fill.path
        );
        if let Some(pin) = copied.pinned.get(&file.name) {
            (file.mode, file.user, file.group) = (pin.mode, 0, pin.group);
        }
    }
    Ok(fill)
}

/// Those of the plan's secret files whose values are not as in `written`.
pub(crate) fn secrets(plan: &Plan, values: &Values, written: &Values) -> Result<Vec<Fill>> {
    let mut fills = Vec::new();
    for (path, copied) in &plan.copies {
        let mut files = Vec::new();
        for (name, file) in &copied.secrets {
            let contents = values.bytes(&file.secret)?;
            if written.bytes(&file.secret).ok() != Some(contents) {
                files.push(File {
                    name: name.clone(),
                    mode: file.mode,
                    user: 0,
                    group: file.group,
                    contents: contents.into(),
                });
            }
        }
        fills.extend((!files.is_empty()).then(|| Fill { path: path.clone(), files, ..Fill::default() }));
    }
    Ok(fills)
}

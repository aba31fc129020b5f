//! A claim, or a claim template, as a persistent volume of the owner's. The claim holds its files.

use std::collections::BTreeMap;

use tcx_layer::volume::{MAX_BYTES, MIB, MIN_BYTES};
use tcx_pki::Name;
use tcx_policy::volumes::Mount;

use super::{Pod, quantity};
use crate::field::Field;

const MAX_REPLICAS: u32 = 1000;
/// With a tenth of the claim, for the volume's tags and the claim's own file system.
const SPARE: u64 = 32 * MIB;

/// What a pod's mounts have asked for so far.
#[derive(Default)]
pub(super) struct Claims {
    /// With the size that each is to have, if the input has its claim.
    pub volumes: BTreeMap<Name, Option<u64>>,
    sub_paths: BTreeMap<Name, Option<String>>,
}

/// `source` is a volume's `persistentVolumeClaim`, or one of the `volumeClaimTemplates`.
pub(super) fn review(pod: &Pod<'_>, mount: &Field<'_>, name: &str, source: &Field<'_>) -> Option<Mount> {
    let (object, per_replica) = (pod.object, source.get("metadata").is_set());
    let (claim, spec) = if per_replica {
        (
            format!("{name}-{}", object.root.at(&["metadata", "name"]).required_text()?),
            Some(source.get("spec")),
        )
    } else {
        let claim = source.get("claimName").required_text()?;
        let found = pod.context.objects.iter().find(|other| {
            (other.group, other.kind) == ("", "PersistentVolumeClaim")
                && (other.name(), other.namespace()) == (Some(claim), object.namespace())
        });
        check_one_writer(pod, name, source);
        (claim.into(), found.map(|claim| claim.root.get("spec")))
    };
    let volume = object.namespace().map_or(claim.clone(), |namespace| format!("{namespace}.{claim}"));
    let granted = Mount {
        per_replica,
        read_only: mount.get("readOnly").is_true(),
        accepts_rollback: pod.allows("rollback", name),
        group: pod.fs_group,
        ..Mount::new(source.check(volume.parse())?)
    };

    let mut claims = pod.claims.borrow_mut();
    let sub_path = mount.get("subPath").text().map(String::from);
    if mount.get("subPathExpr").is_set()
        || *claims.sub_paths.entry(granted.volume.clone()).or_insert(sub_path.clone()) != sub_path
    {
        mount.refuse(format!(
            "an encrypted volume is mounted whole; give every mount of {name} the same `subPath` or none, or pass `--allow volume/{name}`"
        ));
    }
    let (bytes, set) = (spec.and_then(|spec| size(&spec)), object.root.get("spec"));
    let (first, count) = match per_replica {
        true => (set.at(&["ordinals", "start"]).number(1 << 30), set.get("replicas").number(MAX_REPLICAS)),
        false => (None, None),
    };
    for replica in (first.unwrap_or(0)..).take(count.unwrap_or(1) as usize) {
        claims.volumes.insert(source.check(granted.name_for(replica))?, bytes);
    }
    Some(granted)
}

fn size(spec: &Field<'_>) -> Option<u64> {
    let storage = spec.at(&["resources", "requests", "storage"]);
    let bytes = (quantity::bytes(&storage)? / 10 * 9).saturating_sub(SPARE) / MIB * MIB;
    if bytes < MIN_BYTES {
        storage.refuse("this is too small for an encrypted volume; ask for 128Mi or more");
    }
    Some(bytes.min(MAX_BYTES))
}

fn check_one_writer(pod: &Pod<'_>, name: &str, source: &Field<'_>) {
    if source.get("readOnly").is_true() {
        source
            .get("readOnly")
            .refuse("an encrypted volume's claim must be writable; put `readOnly` on its mounts");
    }
    let (kind, spec) = (pod.object.kind, pod.object.root.get("spec"));
    let overlaps = kind == "Deployment" && spec.at(&["strategy", "type"]).text() != Some("Recreate");
    if overlaps || kind == "DaemonSet" || spec.get("replicas").number(u32::MAX).is_some_and(|count| count > 1)
    {
        source.warn(format!(
            "only one pod at a time can open volume {name}; use one replica with `strategy: {{type: Recreate}}`, or a StatefulSet's volumeClaimTemplates"
        ));
    }
}

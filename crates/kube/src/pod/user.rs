//! Who a container runs as.

use std::collections::BTreeSet;

use tcx_layer::ImageConfig;
use tcx_policy::ContainerGrant;

use super::Pod;
use crate::{Change, field::Field, yaml::Value};

/// The largest user or group that Kubernetes takes.
pub const MAX_ID: u32 = i32::MAX.unsigned_abs();

pub(super) fn review<'a>(
    pod: &Pod<'a>,
    container: &Field<'a>,
    image: Option<&ImageConfig>,
    grant: &mut ContainerGrant,
    changes: &mut Vec<Change>,
) {
    let own = container.get("securityContext");
    let [user, group, non_root] =
        ["runAsUser", "runAsGroup", "runAsNonRoot"].map(|key| own.get(key).or(pod.security.get(key)));
    let (mut uid, mut gid) = (user.number(MAX_ID), group.number(MAX_ID));

    // The kubelet cannot see the image's user, and would take it for root.
    let needs_user = if non_root.is_true() { Some(&non_root) } else { gid.map(|_| &group) };
    if let (false, Some(cause), Some(image)) = (user.is_set(), needs_user, image) {
        let (images_user, images_group) = image.user.split_once(':').unwrap_or((&image.user, ""));
        let mut write = |key, text: &str| {
            let id = text.parse::<u32>().ok().filter(|id| *id <= MAX_ID);
            match id {
                Some(id) => changes.push(Change::new(own.get(key), Value::Integer(id.into()))),
                None => cause.refuse(format!(
                    "`{}` needs a number for `{key}`, and the image has the name {text:?}; add `{key}`",
                    cause.name()
                )),
            }
            id
        };
        uid = write("runAsUser", if matches!(images_user, "" | "root") { "0" } else { images_user });
        if gid.is_none() && !images_group.is_empty() {
            gid = write("runAsGroup", images_group);
        }
    }
    if non_root.is_true() && uid == Some(0) {
        non_root.refuse(format!("container {} would run as root; give it another `runAsUser`", grant.name));
    }
    grant.user = uid.map(|uid| gid.map_or_else(|| uid.to_string(), |gid| format!("{uid}:{gid}")));

    let groups = pod.security.get("supplementalGroups").items();
    let groups: BTreeSet<_> =
        groups.iter().filter_map(|group| group.number(MAX_ID)).chain(pod.fs_group).collect();
    grant.groups = groups.into_iter().collect();
    let policy = pod.security.get("supplementalGroupsPolicy");
    if policy.text() == Some("Strict") && gid.is_none() {
        policy.warn("without `runAsGroup`, the user keeps the groups that the image's /etc/group gives it");
    }
}

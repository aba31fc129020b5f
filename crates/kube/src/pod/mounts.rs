//! A container's `volumeMounts`: private to the VM, copied in, persistent, or the host's.

use std::{collections::BTreeMap, path::Path};

use tcx_layer::ImageConfig;
use tcx_policy::{
    ContainerGrant, SANDBOX_FILES, Share,
    pod::{Copied, Member, Scratch, Variable},
};

use super::{Pod, claims, copies, quantity, variables};
use crate::field::Field;

const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TOKEN_FILES: [&str; 3] = ["token", "ca.crt", "namespace"];
/// The volumes that the node mounts.
const HOSTS: &str = "hostPath persistentVolumeClaim ephemeral csi image nfs iscsi fc rbd cephfs glusterfs cinder \
    flexVolume awsElasticBlockStore gcePersistentDisk azureDisk azureFile vsphereVolume portworxVolume";

pub(super) fn review<'a>(
    pod: &Pod<'a>,
    container: &Field<'a>,
    image: Option<&ImageConfig>,
    grant: &mut ContainerGrant,
    member: &mut Member,
) {
    let mut mounted = BTreeMap::new();
    for mount in container.get("volumeMounts").items() {
        check(&mount);
        let (Some(name), Some(path)) =
            (mount.get("name").required_text(), mount.get("mountPath").required_text())
        else {
            continue;
        };
        let path = clean(path);
        if mounted.insert(path.clone(), mount.clone()).is_some() {
            mount.refuse(format!("two volumes are mounted at {path}; keep one"));
            continue;
        }
        let Some((kind, source)) = source(pod, &mount, name) else { continue };
        match kind {
            "emptyDir" => {
                check_sub_path(pod, &mount, name, &member.variables);
                member.scratch.extend(scratch(pod, &mount, name, &source).map(|scratch| (path, scratch)))
            }
            "configMap" | "secret" | "downwardAPI" | "projected" => {
                let whole = copies::review(pod, name, kind, &source);
                let part = whole.and_then(|whole| copies::part(whole, &mount, &member.variables));
                member.copies.extend(part.map(|copied| (path, copied)));
            }
            "persistentVolumeClaim"
                if !pod.allows("volume", name) && !pod.allows("volume", &format!("{name}:trusted")) =>
            {
                grant.persistent.extend(claims::review(pod, &mount, name, &source).map(|claim| (path, claim)))
            }
            _ => grant.shares.extend(share(pod, &mount, name, kind, &source).map(|share| (path, share))),
        }
    }
    if pod.spec.get("automountServiceAccountToken").flag() != Some(false) && !mounted.contains_key(TOKEN_PATH)
    {
        let token = Copied { hosts: TOKEN_FILES.map(String::from).into(), ..Copied::default() };
        member.copies.insert(TOKEN_PATH.into(), token);
    }

    check_nesting(&mounted, image, grant, member);
}

fn check_nesting(
    mounted: &BTreeMap<String, Field<'_>>,
    image: Option<&ImageConfig>,
    grant: &ContainerGrant,
    member: &Member,
) {
    let mut others: Vec<_> = SANDBOX_FILES.iter().map(|name| format!("/etc/{name}")).collect();
    others.extend(image.iter().flat_map(|image| &image.volumes).map(|path| clean(path)));
    others.extend(mounted.keys().chain(member.copies.keys()).chain(&member.message).cloned());
    // Each name in a copied volume is a link that an update replaces, so no mount can lie at it or below.
    for (path, mount) in mounted {
        let files = member
            .copies
            .get(path)
            .into_iter()
            .flat_map(|copied| copied.pinned.keys().chain(&copied.hosts).chain(copied.secrets.keys()));
        for entry in files.filter_map(|name| Some(Path::new(path).join(Path::new(name).iter().next()?))) {
            if let Some(below) = others.iter().find(|other| Path::new(other).starts_with(&entry)) {
                mount.refuse(format!(
                    "the mount at {below} lies on this volume's {}; move one, or join them in a projected volume",
                    entry.display()
                ));
            }
        }
    }
    // The guest refuses this too, since the host could make the way to such a mount a link.
    for (path, mount) in
        mounted.iter().filter(|(path, _)| grant.shares.get(*path).is_some_and(|share| !share.trusted))
    {
        if let Some(below) = others.iter().find(|other| *other != path && Path::new(other).starts_with(path))
        {
            mount.refuse(format!(
                "the mount at {below} lies below the host's files at {path}; move one, or pass `--allow volume/{}:trusted`",
                mount.get("name").text().unwrap_or_default()
            ));
        }
    }
}

/// Absolute, with no empty or `.` part.
pub(super) fn clean(path: &str) -> String {
    format!("/{}", path.split('/').filter(|part| !matches!(*part, "" | ".")).collect::<Vec<_>>().join("/"))
}

fn check(mount: &Field<'_>) {
    mount.only("name mountPath readOnly recursiveReadOnly subPath subPathExpr mountPropagation");
    let propagation = mount.get("mountPropagation");
    if propagation.text().is_some_and(|kind| kind != "None") {
        propagation.refuse("mounts cannot pass between a VM and its node; remove `mountPropagation`");
    }
    let paths: Vec<_> =
        ["subPath", "subPathExpr"].into_iter().filter_map(|key| mount.get(key).text()).collect();
    if paths.len() > 1
        || paths.iter().any(|path| path.starts_with('/') || path.split('/').any(|part| part == ".."))
    {
        mount.refuse("give one of `subPath` and `subPathExpr`, as a relative path with no `..`");
    }
}

/// The kind of the volume `name`, and the field that describes it.
fn source<'a>(pod: &Pod<'a>, mount: &Field<'a>, name: &str) -> Option<(&'a str, Field<'a>)> {
    let claims =
        (pod.object.kind == "StatefulSet").then(|| pod.object.root.at(&["spec", "volumeClaimTemplates"]));
    let mut claims = claims.iter().flat_map(Field::items);
    if let Some(claim) = claims.find(|claim| claim.at(&["metadata", "name"]).text() == Some(name)) {
        return Some(("persistentVolumeClaim", claim));
    }
    let volumes = pod.spec.get("volumes").items();
    let named: Vec<_> = volumes.iter().filter(|volume| volume.get("name").text() == Some(name)).collect();
    let [volume] = named[..] else {
        mount.refuse(format!("the pod has {} volumes called {name}; give it one", named.len()));
        return None;
    };
    volume.only(&format!("name emptyDir configMap secret downwardAPI projected {HOSTS}"));
    let mut sources = volume.entries();
    sources.retain(|(key, source)| *key != "name" && source.is_set());
    if sources.len() > 1 {
        volume.refuse(format!("volume {name} has more than one source; keep one, or check the indentation"));
        return None;
    }
    Some(sources.pop().unwrap_or_else(|| ("emptyDir", volume.get("emptyDir"))))
}

/// Another part of the volume may hold what this container must not see.
fn check_sub_path(pod: &Pod<'_>, mount: &Field<'_>, name: &str, variables: &[Variable]) {
    let template = mount.get("subPathExpr");
    let is_hosts = template.text().is_some_and(|text| variables::expand_fixed(text, variables).is_none());
    if is_hosts && !pod.allows("subpath", name) {
        template.refuse(format!(
            "the host would choose which part of volume {name} is mounted; use `subPath`, or pass `--allow subpath/{name}`"
        ));
    }
}

fn scratch(pod: &Pod<'_>, mount: &Field<'_>, name: &str, source: &Field<'_>) -> Option<Scratch> {
    source.only("medium sizeLimit");
    let (medium, limit) = (source.get("medium"), source.get("sizeLimit"));
    let size = quantity::bytes(&limit).unwrap_or(0);
    match medium.text() {
        None if size != 0 => {
            limit.warn("`sizeLimit` is not enforced on disk: the volume shares the VM's writable disk")
        }
        None | Some("Memory") => {}
        Some(other) => medium.refuse(format!("a VM has no {other}; use `medium: Memory`")),
    }
    let plain = mount.get("subPath").text().map(|path| path.replace('$', "$$"));
    Some(Scratch {
        volume: mount.check(name.parse())?,
        sub_path: plain.or_else(|| mount.get("subPathExpr").text().map(Into::into)).unwrap_or_default(),
        read_only: mount.get("readOnly").is_true(),
        memory: medium.text().map(|_| size),
        group: pod.fs_group,
    })
}

fn share(pod: &Pod<'_>, mount: &Field<'_>, name: &str, kind: &str, source: &Field<'_>) -> Option<Share> {
    let (plain, trusted) = (pod.allows("volume", name), pod.allows("volume", &format!("{name}:trusted")));
    if !HOSTS.split(' ').any(|known| known == kind) {
        return None;
    }
    let special = source.get("type");
    if kind == "hostPath" && matches!(special.text(), Some("Socket" | "CharDevice" | "BlockDevice")) {
        special.refuse(format!("a VM cannot reach the node's sockets and devices; remove volume {name}"));
    } else if !plain && !trusted {
        source.refuse(format!(
            "the host reads and chooses all that is in volume {name} ({kind}); use an emptyDir, or pass `--allow volume/{name}`"
        ));
    }
    let is_read_only = mount.get("readOnly").is_true() || source.get("readOnly").is_true() || kind == "image";
    Some(Share { writable: !is_read_only, trusted })
}

//! A container's claims against its grant's volumes. The guest never learns a claim's name, so another is
//! only a doubt: the claim may or may not hold that volume's files.

use tcx_policy::ContainerGrant;

use crate::{field::Field, object::Object};

pub(super) fn compare(
    object: &Object<'_>,
    spec: &Field<'_>,
    container: &Field<'_>,
    granted: &ContainerGrant,
    name: &str,
) {
    for mount in container.get("volumeMounts").items() {
        let path = mount.get("mountPath").text().unwrap_or_default().trim_end_matches('/');
        let Some((own, (claim, is_template))) = granted.persistent.get(path).zip(claim(object, spec, &mount))
        else {
            continue;
        };
        let stem = match claim.rsplit_once('-') {
            Some((stem, _)) if own.per_replica && !is_template => stem,
            _ => &claim,
        };
        let volume = own.volume.as_str();
        if volume != stem && volume.split_once('.').is_none_or(|(_, bare)| bare != stem) {
            mount.warn(format!("{name}: the claim at {path} is {claim}, and the grant's volume is {volume}; it opens only if it is new, or this claim has its files"));
        }
    }
}

/// Its name, and whether a replica's number is yet to follow that.
fn claim(object: &Object<'_>, spec: &Field<'_>, mount: &Field<'_>) -> Option<(String, bool)> {
    let name = mount.get("name").text()?;
    let templates = object.root.at(&["spec", "volumeClaimTemplates"]).items();
    if templates.iter().any(|template| template.at(&["metadata", "name"]).text() == Some(name)) {
        return Some((format!("{name}-{}", object.name()?), true));
    }
    let volume =
        spec.get("volumes").items().into_iter().find(|volume| volume.get("name").text() == Some(name))?;
    Some((volume.at(&["persistentVolumeClaim", "claimName"]).text()?.into(), false))
}

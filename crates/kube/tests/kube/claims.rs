//! Claims as the owner's encrypted volumes.

use serde_json::{json, to_value};

use crate::support::{granted, pod, refused};

const CLAIM: &str = "volumes: [{name: v, persistentVolumeClaim: {claimName: c}}]";
const MOUNT: &str = "volumeMounts: [{name: v, mountPath: /v}]";

fn claim(size: &str) -> String {
    format!(
        "---\n{{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {{name: c}}, spec: {{resources: {{requests: {{storage: {size}}}}}}}}}\n"
    )
}

#[test]
fn a_claim_is_a_volume_that_fits_on_it() {
    let own = granted(pod(CLAIM, MOUNT) + &claim("1Gi"), "");
    assert_eq!(to_value(&own.container().persistent).unwrap(), json!({"/v": {"volume": "c"}}));
    assert_eq!((own.container().shares.len(), own.volumes), (0, vec![("c".into(), Some(889))]));
    assert_eq!(granted(pod(CLAIM, MOUNT), "").volumes, [("c".into(), None)]);
    assert!(refused(pod(CLAIM, MOUNT) + &claim("100Mi"), "")[0].contains("128Mi"));

    let plain = granted(pod(CLAIM, MOUNT), "volume/v");
    assert_eq!(
        (plain.container().shares.len(), plain.container().persistent.len(), plain.volumes.len()),
        (1, 0, 0)
    );
    assert!(refused(pod(CLAIM, MOUNT), "volume/v rollback/v")[0].contains("matches nothing"));
}

#[test]
fn a_template_is_one_for_each_replica() {
    let set = "{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: pg, namespace: shop}, spec: {replicas: 2, ordinals: {start: 3},
        volumeClaimTemplates: [{metadata: {name: v}, spec: {resources: {requests: {storage: 128Mi}}}}],
        template: {spec: {securityContext: {fsGroup: 9}, containers: [{name: a, image: a, volumeMounts: [{name: v, mountPath: /v, subPath: x}]}]}}}}";
    let own = granted(set, "rollback/v");
    let expected =
        json!({"/v": {"volume": "shop.v-pg", "per_replica": true, "accepts_rollback": true, "group": 9}});
    assert_eq!(to_value(&own.container().persistent).unwrap(), expected);
    assert_eq!(own.volumes, [("shop.v-pg-3".into(), Some(83)), ("shop.v-pg-4".into(), Some(83))]);
    assert_eq!(granted(set.replace("replicas: 2", "replicas: 5"), "rollback/v").id(), own.id());
}

#[test]
fn what_one_encrypted_volume_cannot_be_is_refused_or_warned_of() {
    let parts = "volumeMounts: [{name: v, mountPath: /a, subPath: a}, {name: v, mountPath: /b}]";
    assert!(refused(pod(CLAIM, parts), "")[0].contains("mounted whole"));
    assert!(
        refused(pod(&CLAIM.replace(": c", ": c, readOnly: true"), MOUNT), "")[0].contains("must be writable")
    );
    let deployment = |own: &str| {
        let yaml = format!(
            "{{apiVersion: apps/v1, kind: Deployment, spec: {{{own} template: {{spec: {{{CLAIM}, containers: [{{name: a, image: a, {MOUNT}}}]}}}}}}}}"
        );
        granted(yaml, "").warnings.iter().any(|warning| warning.contains("only one pod at a time"))
    };
    assert_eq!(
        ["", "strategy: {type: Recreate},", "strategy: {type: Recreate}, replicas: 2,"].map(deployment),
        [true, false, true]
    );
}

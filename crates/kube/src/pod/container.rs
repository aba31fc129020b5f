//! One container of a pod.

use tcx_layer::ImageConfig;
use tcx_pki::Digest;
use tcx_policy::{
    ContainerGrant,
    pod::{Member, Restart, Services, Stage},
    signals,
};

use super::{Pod, commands, mounts, security, user, variables};
use crate::{Change, field::Field, workload::Container, yaml::Value};

const FIELDS: &str = "name image imagePullPolicy command args workingDir ports env envFrom resources resizePolicy \
    restartPolicy restartPolicyRules volumeMounts volumeDevices livenessProbe readinessProbe startupProbe lifecycle \
    terminationMessagePath terminationMessagePolicy securityContext stdin stdinOnce tty";
const MESSAGE_PATH: &str = "/dev/termination-log";

pub(super) fn review<'a>(
    pod: &Pod<'a>,
    field: &Field<'a>,
    is_init: bool,
    changes: &mut Vec<Change>,
) -> Container {
    field.only(FIELDS);
    check_devices(field);
    let image_field = field.get("image");
    let image = image_field.required_text().unwrap_or_default();
    let config = match pod.context.images.get(image) {
        Some(Ok(config)) => Some(config),
        Some(Err(why)) => {
            image_field.refuse(why);
            None
        }
        None => None,
    };

    let mut grant = ContainerGrant::new(Digest([0; 32]));
    let name = field.get("name");
    if let Some(name) = name.required_text().and_then(|text| name.check(text.parse())) {
        grant.name = name;
    }
    let (stage, restart) = order(pod, field, is_init);
    let mut member = Member {
        stage,
        restart,
        command: field.get("command").texts(),
        services: match pod.spec.get("enableServiceLinks").flag() {
            Some(false) => Services::Kubernetes,
            _ => Services::All,
        },
        shares_pids: pod.spec.get("shareProcessNamespace").is_true(),
        ..Member::default()
    };
    grant.args = field.get("args").texts();
    grant.working_dir = field.get("workingDir").text().map(Into::into);
    if let Some(config) = config {
        check_image(&image_field, config, member.command.is_empty() && grant.args.is_empty());
    }
    input(pod, field, &mut grant);
    message(pod, field, &grant, &mut member);
    security::review(pod, field, &mut grant);
    user::review(pod, field, config, &mut grant, changes);
    commands::review(pod, field, &mut grant);
    variables::review(pod, field, &mut member);
    mounts::review(pod, field, config, &mut grant, &mut member);
    grant.member = Some(member);
    field.check(grant.validate());
    Container { grant, image: image.into(), image_field: Change::new(image_field, Value::Null) }
}

fn order(pod: &Pod<'_>, field: &Field<'_>, is_init: bool) -> (Stage, Restart) {
    let read = |policy: Field<'_>| match policy.text()? {
        "Always" => Some(Restart::Always),
        "OnFailure" => Some(Restart::OnFailure),
        "Never" => Some(Restart::Never),
        _ => {
            policy.refuse("`restartPolicy` must be Always, OnFailure or Never");
            None
        }
    };
    let rules = field.get("restartPolicyRules");
    if !rules.items().is_empty() {
        rules.refuse("a grant cannot restart by exit code; use `restartPolicy: OnFailure` in place of `restartPolicyRules`");
    }
    let (own, pods) = (read(field.get("restartPolicy")), read(pod.spec.get("restartPolicy")));
    match own.or(pods).unwrap_or(Restart::Always) {
        restart if !is_init => (Stage::Main, restart),
        _ if own == Some(Restart::Always) => (Stage::Sidecar, Restart::Always),
        Restart::Never => (Stage::Init, Restart::Never),
        Restart::Always | Restart::OnFailure => (Stage::Init, Restart::OnFailure),
    }
}

fn check_devices(field: &Field<'_>) {
    for devices in [field.get("volumeDevices"), field.at(&["resources", "claims"])] {
        if !devices.items().is_empty() {
            devices.refuse(format!("a VM gets none of the node's devices; remove `{}`", devices.name()));
        }
    }
    for (name, limit) in field.at(&["resources", "limits"]).entries() {
        if !matches!(name, "cpu" | "memory" | "ephemeral-storage") {
            limit.warn(format!(
                "the VM does not get {name}, and a device or a variable that comes with it is refused"
            ));
        }
    }
}

fn check_image(field: &Field<'_>, config: &ImageConfig, needs_command: bool) {
    if needs_command && config.entrypoint.is_empty() && config.cmd.is_empty() {
        field.refuse("the image has no command; give the container a `command`");
    }
    if config.stop_signal.as_deref().is_some_and(|signal| signals::parse(signal).is_err()) {
        field.refuse("the image's STOPSIGNAL is not a signal; build it again");
    }
}

fn input(pod: &Pod<'_>, field: &Field<'_>, grant: &mut ContainerGrant) {
    let (stdin, tty, name) = (field.get("stdin"), field.get("tty"), &grant.name);
    (grant.stdin, grant.terminal) = (stdin.is_true(), tty.is_true());
    if (grant.stdin || grant.terminal) && !pod.allows("stdin", name.as_str()) {
        let asked = if grant.stdin { stdin } else { tty };
        asked.refuse(format!(
            "`{}` hands the container's input to the host; remove it, or pass `--allow stdin/{name}`",
            asked.name()
        ));
    }
}

fn message(pod: &Pod<'_>, field: &Field<'_>, grant: &ContainerGrant, member: &mut Member) {
    let (path, policy) = (field.get("terminationMessagePath"), field.get("terminationMessagePolicy"));
    let own = mounts::clean(path.text().unwrap_or(MESSAGE_PATH));
    member.host_reads_message = pod.allows("message", grant.name.as_str());
    if own != MESSAGE_PATH && !member.host_reads_message {
        path.warn(format!(
            "the termination message stays in the VM, unless you pass `--allow message/{}`",
            grant.name
        ));
    }
    if policy.text() == Some("FallbackToLogsOnError") {
        policy.warn("the kubelet can fall back on the output only if you pass `--logs host`");
    }
    member.message = Some(own);
}

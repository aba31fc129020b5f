//! What a grant says only of a pod's container.

use std::collections::BTreeSet;

use tcx_policy::{
    pod::{Copied, Member, Pin, Restart, Scratch, Services, Shape, Stage, Value, Variable},
    secrets::SecretFile,
};

use super::{Section, listed};

pub fn explain(member: &Member, args: &[String], own: &mut Section) {
    let Member {
        stage,
        restart,
        command,
        variables,
        services,
        host_prefixes,
        scratch,
        copies,
        message,
        host_reads_message,
        shares_pids,
        masked_paths,
        read_only_paths,
    } = member;
    match stage {
        Stage::Init => {
            own.fact("It is an init container: it must succeed before any container below is created.")
        }
        Stage::Sidecar => {
            own.fact("It is a sidecar: it must have started before any container below is created.")
        }
        Stage::Main => {}
    }
    own.host(match restart {
        Restart::Always => "leave it unstarted, or start it again whenever it has ended or was killed",
        Restart::OnFailure => {
            "leave it unstarted, or start it again until it succeeds, even after killing it"
        }
        Restart::Never => "leave it unstarted, or start it once in each VM",
    });
    if *shares_pids {
        own.fact("It sees the processes of the pod's other containers.");
    }
    for (paths, state) in [(masked_paths, "hidden"), (read_only_paths, "read-only")] {
        if !paths.is_empty() {
            own.fact(format!("These paths are {state}: {}.", listed(paths)));
        }
    }
    match (message, host_reads_message) {
        (Some(path), true) => own.host(format!("read the termination message at {path}")),
        (Some(path), false) => own.fact(format!("Its termination message, at {path}, stays in the VM.")),
        (None, _) => {}
    }

    explain_variables(variables, own);
    own.host(match services {
        Services::All => "add the address variables of any Service, such as DB_SERVICE_HOST and DB_PORT, unless the image or the grant sets them",
        Services::Kubernetes => "choose the API server's address variables, such as KUBERNETES_SERVICE_HOST",
    });
    for prefix in host_prefixes {
        own.host(match prefix.as_str() {
            "" => "set any other variable, such as LD_PRELOAD or PATH, and so take the container over".into(),
            _ => format!("set any other variable whose name begins with {prefix}"),
        });
    }
    let mut templates = command.iter().chain(args).chain(scratch.values().map(|scratch| &scratch.sub_path));
    if templates.any(|template| template.contains("$(")) {
        own.host("choose what $(NAME) stands for in its command and sub-paths, if it can set NAME");
    }
    scratch.iter().for_each(|(path, scratch)| explain_scratch(path, scratch, own));
    copies.iter().for_each(|(path, copied)| explain_copy(path, copied, own));
}

/// It gives no value, since some are a Secret's.
fn explain_variables(variables: &[Variable], own: &mut Section) {
    let (mut fixed, mut expanded) = (BTreeSet::new(), BTreeSet::new());
    for Variable { name, value } in variables {
        match value {
            Value::Fixed(_) => fixed.extend([name]),
            Value::Expanded(_) => expanded.extend([name]),
            Value::Secret(secret) => own.fact(format!("{name} is the secret {secret}.")),
            Value::Host(Shape::Name) => {
                own.host(format!("set {name} to any name of letters, digits, '.', '_' and '-'"))
            }
            Value::Host(Shape::Label) => own
                .host(format!("set {name} to any name of letters, digits, '.', '_' and '-', or to nothing")),
            Value::Host(Shape::Addresses) => own.host(format!("set {name} to any IP addresses")),
            Value::Host(Shape::Number) => own.host(format!("set {name} to any number")),
            Value::Host(Shape::Any) => own.host(format!("set {name} to anything, or leave it out")),
        }
    }
    if !fixed.is_empty() {
        own.fact(format!("These variables are fixed: {}.", listed(fixed)));
    }
    if !expanded.is_empty() {
        own.fact(format!("These are fixed but for the variables that they refer to: {}.", listed(expanded)));
    }
}

fn explain_scratch(path: &str, scratch: &Scratch, own: &mut Section) {
    let Scratch { volume, sub_path, read_only, memory, group } = scratch;
    let part = if sub_path.is_empty() { String::new() } else { format!("{sub_path} in ") };
    let medium = match memory {
        None => "on its encrypted disk".into(),
        Some(0) => "in its memory".into(),
        Some(bytes) => format!("in up to {bytes} bytes of its memory"),
    };
    own.fact(format!(
        "{path} is {part}the emptyDir {volume}, private to the VM and {medium}{}{}.",
        group.map(|group| format!(", of group {group}")).unwrap_or_default(),
        if *read_only { ", read-only" } else { "" }
    ));
}

pub fn explain_secret(path: &str, SecretFile { secret, mode, group }: &SecretFile, own: &mut Section) {
    own.fact(format!("{path} is the secret {secret}, in the VM's memory (mode {mode:04o}, group {group})."));
}

fn explain_copy(path: &str, copied: &Copied, own: &mut Section) {
    let Copied { pinned, hosts, any, secrets } = copied;
    let whole = |name: &String| if name.is_empty() { path.into() } else { format!("{path}/{name}") };
    for (name, Pin { digest, mode, group }) in pinned {
        own.fact(format!(
            "{} is pinned (SHA-256 {}, mode {mode:04o}, group {group}).",
            whole(name),
            digest.short()
        ));
    }
    secrets.iter().for_each(|(name, file)| explain_secret(&whole(name), file, own));
    match hosts.iter().collect::<Vec<_>>()[..] {
        [] => {}
        [only] => own.host(format!("choose, change or leave out {}", whole(only))),
        _ => own.host(format!("choose, change or leave out these files in {path}: {}", listed(hosts))),
    }
    if *any {
        own.host(format!("add, change and remove any file in {path} that is not pinned"));
    }
    if *copied == Copied::default() {
        own.fact(format!("{path} is empty."));
    }
}

//! What a grant says of any container.

use tcx_policy::{
    ContainerGrant, Share, Ulimit, capabilities,
    secrets::{self, Secrets},
    signals,
    volumes::Mount,
};

use super::{Section, listed, member};

pub fn section(container: &ContainerGrant, reference: Option<&str>) -> Section {
    let ContainerGrant {
        name: _,
        image,
        capabilities,
        args,
        env,
        host_env,
        user,
        groups,
        working_dir,
        volumes,
        read_only,
        no_new_privileges,
        seccomp,
        stdin,
        terminal,
        signals,
        exec,
        tmpfs,
        ulimits,
        init,
        sysctls,
        shares,
        member,
        persistent,
        secrets: Secrets { variables: secret_variables, args: secret_args, files: secret_files },
    } = container;
    let mut own = Section::default();
    own.fact(format!(
        "Its image is {}{}.",
        image.short(),
        reference.map(|name| format!(", from {name}")).unwrap_or_default()
    ));
    own.fact(match member.as_ref().map(|member| &member.command).filter(|command| !command.is_empty()) {
        Some(command) => format!("It runs {:?}.", [&command[..], args].concat()),
        None if args.is_empty() => "It runs the image's command.".into(),
        None => format!("It runs the image's entry point with {args:?}."),
    });
    own.fact(format!(
        "It runs as {}{}, in {}.",
        user.as_ref().map_or_else(|| "the image's user".into(), |user| format!("user {user}")),
        if groups.is_empty() {
            String::new()
        } else {
            format!(" with the further groups {}", listed(groups))
        },
        working_dir.as_deref().unwrap_or("the image's working directory")
    ));
    own.fact(match capabilities {
        all if *all == capabilities::default_set() => "It has the default capabilities.".into(),
        none if none.is_empty() => "It has no capabilities.".into(),
        some => format!("It has the capabilities {}.", listed(some)),
    });
    let escaping = capabilities::escaping(capabilities);
    let names = env.iter().map(|variable| variable.split_once('=').map_or(&**variable, |(name, _)| name));
    let limits = ulimits.iter().map(|(name, Ulimit { soft, hard })| format!("{name}={soft}:{hard}"));
    let facts = [
        (
            !escaping.is_empty(),
            format!("With {}, it can take over its VM, and read its keys.", listed(&escaping)),
        ),
        (*no_new_privileges, "It cannot gain privileges.".into()),
        (seccomp.is_some(), "It has a seccomp profile of its own.".into()),
        (*read_only, "Its root is read-only.".into()),
        (*init, "Its first process is the guest's init.".into()),
        (!env.is_empty(), format!("These variables are fixed: {}.", listed(names))),
        (!volumes.is_empty(), format!("These directories are private to the VM: {}.", listed(volumes))),
        (!ulimits.is_empty(), format!("Its limits are {}.", listed(limits))),
    ];
    own.facts.extend(facts.into_iter().filter(|(is_so, _)| *is_so).map(|(_, fact)| fact));
    own.facts
        .extend(tmpfs.iter().map(|(path, options)| format!("{path} is in the VM's memory ({options}).")));
    own.facts.extend(sysctls.iter().map(|(name, value)| format!("The kernel's {name} is {value:?}.")));

    own.facts.extend(secret_variables.iter().map(|(name, secret)| format!("{name} is the secret {secret}.")));
    own.facts.extend(secret_args.iter().map(|secret| format!("The secret {secret} is among its arguments.")));
    for (name, file) in secret_files {
        member::explain_secret(&format!("{}/{name}", secrets::DIRECTORY), file, &mut own);
    }
    if !container.secret_names().is_empty() {
        own.host("learn its secrets' names and rough sizes, and hold back a new value while it runs");
    }

    for (path, Mount { volume, per_replica, read_only, accepts_rollback, .. }) in persistent {
        let (suffix, access) = (
            if *per_replica { "-N, for replica N" } else { "" },
            if *read_only { ", read-only" } else { "" },
        );
        own.fact(format!("{path} is the encrypted volume {volume}{suffix}{access}."));
        own.host(format!("destroy the volume at {path}, and see which of its blocks are used when"));
        if *accepts_rollback {
            own.host(format!("crash the VM, and then give it any older copy of the volume at {path}"));
        }
    }

    let signals = signals.iter().map(|signal| format!(", {}", signals::name(*signal)));
    own.host(format!("send its stop signal{} or SIGKILL at any time", signals.collect::<String>()));
    for command in exec {
        own.host(format!("run {command:?} at any time, cut it short or skip it, and learn its exit status"));
    }
    let powers = [
        (*stdin, "write to its standard input".into()),
        (*terminal, "give it a terminal, and resize that".into()),
        (!host_env.is_empty(), format!("set {} to anything", listed(host_env))),
    ];
    own.host.extend(powers.into_iter().filter(|(is_so, _)| *is_so).map(|(_, power)| power));
    for (path, Share { writable, trusted }) in shares {
        own.host(format!(
            "choose and change all that is at {path}{}, or leave that mount out{}",
            if *writable { ", read what is written there" } else { "" },
            if *trusted {
                "; its programs run, and its links can lead to the container's private files"
            } else {
                ""
            }
        ));
    }
    member.iter().for_each(|member| member::explain(member, args, &mut own));
    own
}

//! What a caller asks to run, and its comparison with the grant.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tcx_layer::PLACEHOLDER_COMMAND;

use crate::{ContainerGrant, Tmpfs, Ulimit, is_host_name, pod::MemberRequest, volumes::Mounts};

/// What Docker and containerd set when an image has no `PATH`, as a sealed one has not.
pub const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub(crate) const DEFAULT_TERM: &str = "TERM=xterm";

/// A request. It is compared with the grant, and never run: an unset field means "as granted".
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ContainerRequest {
    pub args: Vec<String>,
    pub env: Vec<String>,
    /// `UID:GID`.
    pub user: Option<String>,
    /// Without the primary one.
    pub groups: Vec<u32>,
    pub working_dir: Option<String>,
    /// The bounding set.
    pub capabilities: BTreeSet<String>,
    pub stdin: bool,
    pub terminal: bool,
    pub read_only: bool,
    pub no_new_privileges: bool,
    pub volumes: Vec<String>,
    pub tmpfs: BTreeMap<String, Tmpfs>,
    pub ulimits: BTreeMap<String, Ulimit>,
    pub init: bool,
    pub sysctls: BTreeMap<String, String>,
    /// Whether each is writable. One that is left out is not mounted.
    pub shares: BTreeMap<String, bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<MemberRequest>,
    #[serde(skip_serializing_if = "Mounts::is_empty")]
    pub persistent: Mounts,
}

pub(crate) fn name_of(variable: &str) -> &str {
    variable.split_once('=').map_or(variable, |(name, _)| name)
}

impl ContainerRequest {
    /// The first thing asked for that `grant` does not allow, with the cure. It quotes the
    /// request alone: the host does not learn what the grant holds.
    pub(crate) fn excess(&self, grant: &ContainerGrant) -> Option<String> {
        let common = self.excess_setting(grant).map(str::to_owned).or_else(|| self.excess_share(grant));
        let Some(member) = &grant.member else {
            let in_pod = self.member.as_ref().map(|_| "a pod (member); grant it with `tcx grant -f`".into());
            return in_pod.or(common).or_else(|| self.excess_variable(grant));
        };
        member.excess(grant, self).or(common).map(|excess| for_pod(&excess))
    }

    fn excess_setting(&self, grant: &ContainerGrant) -> Option<&'static str> {
        // A pod's arguments are compared once they are expanded.
        let as_granted = self.args.is_empty() || self.args == [PLACEHOLDER_COMMAND] || grant.member.is_some();
        let is_in_groups =
            grant.member.is_some() && self.groups.iter().all(|group| grant.groups.contains(group));
        let is_user = |asked: &String| {
            grant.user.as_ref().is_some_and(|user| user == asked || format!("{user}:0") == *asked)
        };
        // A request cannot say "as granted" for these, so Docker's defaults stand for it.
        let default_capabilities = self.capabilities == crate::capabilities::default_set();
        let checks = [
            (
                as_granted || self.args == grant.args,
                "these arguments (args); give none, or those after `--` in `tcx grant`",
            ),
            (self.user.as_ref().is_none_or(is_user), "this user (user); leave out --user"),
            (
                self.groups.is_empty() || self.groups == grant.groups || is_in_groups,
                "these groups (groups); leave out --group-add",
            ),
            (
                self.working_dir.is_none() || self.working_dir == grant.working_dir,
                "this working directory (working_dir); leave out --workdir",
            ),
            (
                default_capabilities || self.capabilities == grant.capabilities,
                "these capabilities (capabilities); leave out --cap-add and --cap-drop",
            ),
            (
                !self.stdin || grant.stdin,
                "stdin (stdin); leave out -i (with ctr, use --null-io or --log-uri), or grant it with `tcx grant --stdin`",
            ),
            (
                !self.terminal || grant.terminal,
                "a terminal (terminal); leave out -t, or grant it with `tcx grant --tty`",
            ),
            (
                !self.read_only || grant.read_only,
                "a read-only root (read_only); leave out --read-only, or grant it with `tcx grant --read-only`",
            ),
            (
                !self.no_new_privileges || grant.no_new_privileges,
                "no-new-privileges (no_new_privileges); leave it out (with ctr, use --allow-new-privs), or grant it with `tcx grant --no-new-privileges`",
            ),
            (
                self.volumes.iter().all(|path| grant.volumes.contains(path)),
                "these volumes (volumes); leave out --volume",
            ),
            (
                self.persistent.iter().all(|(path, mount)| grant.persistent.get(path) == Some(mount)),
                "these volumes (persistent); leave out io.tcx.volume, as the grant mounts its own",
            ),
            (
                self.tmpfs.iter().all(|(path, tmpfs)| grant.tmpfs.get(path) == Some(tmpfs)),
                "these mounts (tmpfs); leave out --tmpfs and --shm-size",
            ),
            (
                self.ulimits.iter().all(|(name, limit)| grant.ulimits.get(name) == Some(limit)),
                "these limits (ulimits); leave out --ulimit, and any default-ulimits of the daemon",
            ),
            (
                !self.init || grant.init,
                "an init (init); leave out --init, or grant it with `tcx grant --init`",
            ),
            (
                self.sysctls.iter().all(|(name, value)| grant.sysctls.get(name) == Some(value)),
                "these kernel settings (sysctls); leave out --sysctl and --domainname",
            ),
        ];
        checks.into_iter().find(|(allowed, _)| !allowed).map(|(_, excess)| excess)
    }

    fn excess_share(&self, grant: &ContainerGrant) -> Option<String> {
        self.shares.iter().find_map(|(path, &writable)| match grant.shares.get(path) {
            None => Some(format!("the host's files at {path:?} (shares); leave the mount out, or grant it with `tcx grant --share`")),
            Some(share) if writable && !share.writable => Some(format!("writing to the host's files at {path:?} (shares); mount them with `:ro`, or grant `--share PATH:rw`")),
            Some(_) => None,
        })
    }

    /// The same for a command that the host asks to run. The rest of the request is compared with the
    /// one that `created` the container and not with the grant, so that it is no way to test guesses.
    pub(crate) fn excess_in_exec(&self, grant: &ContainerGrant, created: &Self) -> Option<&'static str> {
        let is_as_created = self.env.iter().all(|variable| created.env.contains(variable))
            && (&self.user, &self.groups, &self.working_dir)
                == (&created.user, &created.groups, &created.working_dir);
        let checks = [
            (
                grant.exec.contains(&self.args),
                "this command (exec); grant it with `tcx grant --exec`, as a JSON array unless it is run by /bin/sh -c",
            ),
            (
                !self.stdin && !self.terminal,
                "stdin or a terminal for a command (exec); leave out -i and -t (with ctr, use --log-uri)",
            ),
            (
                is_as_created,
                "another environment, user or directory for a command (exec); leave out -e, -u and -w",
            ),
        ];
        checks.into_iter().find(|(allowed, _)| !allowed).map(|(_, excess)| excess)
    }

    fn excess_variable(&self, grant: &ContainerGrant) -> Option<String> {
        let mut seen = BTreeSet::new();
        self.env.iter().find_map(|variable| {
            let name = name_of(variable);
            let automatic = variable == DEFAULT_PATH || (self.terminal && variable == DEFAULT_TERM);
            if !seen.insert(name) {
                Some(format!("the variable {name:?} twice (env); give it once"))
            } else if automatic || grant.env.contains(variable) || chosen_by_host(variable, grant) {
                None
            } else {
                Some(format!("this value of the variable {name:?} (env); leave it out, or grant it with `tcx grant --env` or `--host-env`"))
            }
        })
    }
}

/// An excess with a pod's cure in place of Docker's.
fn for_pod(excess: &str) -> String {
    let what = excess.rsplit_once("); ").map_or(excess.into(), |(what, _)| format!("{what})"));
    format!("{what}; apply the pod as `tcx grant -f` printed it, or grant it again")
}

/// Whether this is a variable that the host may set, to this value.
pub(crate) fn chosen_by_host(variable: &str, grant: &ContainerGrant) -> bool {
    !variable.contains('\0')
        && variable.split_once('=').is_some_and(|(name, value)| {
            grant.host_env.contains(name) || (name == "HOSTNAME" && is_host_name(value))
        })
}

//! One container of a pod against the same of its grant. No value is quoted, as some are a Secret's.

use std::collections::{BTreeMap, BTreeSet};

use tcx_policy::{
    ContainerGrant,
    pod::{Copied, Member, Shape, Value},
};

use crate::{field::Field, workload::Container};

const UNKNOWN: &str = "add the ConfigMaps and Secrets that it uses to the input";

struct Pair<'a> {
    own: (&'a ContainerGrant, &'a Member),
    granted: (&'a ContainerGrant, &'a Member),
    field: &'a Field<'a>,
    name: &'a str,
}

pub(super) fn compare(
    (own, field): (&Container, &Field<'_>),
    (granted, digests): (&ContainerGrant, Option<&BTreeSet<String>>),
    name: &str,
) {
    let image = field.get("image");
    match (own.image.split_once('@'), digests.filter(|digests| !digests.is_empty())) {
        (Some((_, digest)), Some(digests)) if digests.contains(digest) => {}
        (Some(_), Some(_)) => image.refuse(format!("{name} has another image than was granted")),
        (None, _) => {
            image.refuse(format!("{name} names its image by no digest, and the grant is for one image"))
        }
        (_, None) => {
            image.warn(format!("{name}: the file has no digest of its image, so that was not compared"))
        }
    }
    if let Some((own, granted)) = with_member(&own.grant).zip(with_member(granted)) {
        let pair = Pair { own, granted, field, name };
        pair.settings();
        pair.variables();
        pair.mounts();
    }
}

fn with_member(container: &ContainerGrant) -> Option<(&ContainerGrant, &Member)> {
    container.member.as_ref().map(|member| (container, member))
}

impl Pair<'_> {
    fn settings(&self) {
        let ((own, member), (granted, its)) = (self.own, self.granted);
        let settings = [
            ("command", "command", member.command == its.command),
            ("args", "args", own.args == granted.args),
            ("workingDir", "workingDir", own.working_dir == granted.working_dir),
            ("securityContext", "runAsUser or runAsGroup", own.user == granted.user),
            ("securityContext", "supplementalGroups or fsGroup", own.groups == granted.groups),
            ("securityContext", "capabilities", own.capabilities == granted.capabilities),
            ("securityContext", "readOnlyRootFilesystem", own.read_only == granted.read_only),
            (
                "securityContext",
                "allowPrivilegeEscalation",
                own.no_new_privileges == granted.no_new_privileges,
            ),
            ("securityContext", "sysctls", own.sysctls == granted.sysctls),
            ("stdin", "stdin", own.stdin == granted.stdin),
            ("tty", "tty", own.terminal == granted.terminal),
            ("lifecycle", "stopSignal", own.signals.is_subset(&granted.signals)),
            ("terminationMessagePath", "terminationMessagePath", member.message == its.message),
            ("restartPolicy", "restartPolicy", member.restart == its.restart),
            ("name", "place among the init containers", member.stage == its.stage),
            ("name", "shareProcessNamespace", member.shares_pids == its.shares_pids),
            ("name", "enableServiceLinks", member.services == its.services),
        ];
        for (key, what, _) in settings.into_iter().filter(|(.., is_same)| !is_same) {
            self.field.get(key).refuse(format!("{} differs from the grant in its {what}", self.name));
        }
        for command in own.exec.difference(&granted.exec) {
            self.field.refuse(format!(
                "{}: a probe or a hook runs {command:?}, which is not in the grant",
                self.name
            ));
        }
    }

    fn variables(&self) {
        let last = |member: &'_ Member| -> BTreeMap<String, Value> {
            member.variables.iter().map(|one| (one.name.clone(), one.value.clone())).collect()
        };
        let ((_, member), (_, its), container) = (self.own, self.granted, self.name);
        let (own, granted) = (last(member), last(its));
        let is_below =
            |member: &Member, name: &str| member.host_prefixes.iter().any(|prefix| name.starts_with(prefix));
        for name in own.keys().chain(granted.keys()).collect::<BTreeSet<_>>() {
            let field = self.item("env", |item| item.get("name").text() == Some(name));
            let unknown =
                || field.warn(format!("{container}: the variable {name} was not compared; {UNKNOWN}"));
            match (own.get(name), granted.get(name)) {
                (own, granted) if own == granted => {}
                (Some(Value::Fixed(text)), Some(Value::Host(shape))) if !shape.fits(text) => field.refuse(
                    format!("{container}: the variable {name} has a value of another kind than was granted"),
                ),
                (Some(_), Some(Value::Host(_)))
                | (None | Some(Value::Host(Shape::Any)), Some(Value::Secret(_) | Value::Host(Shape::Any))) => {
                }
                (Some(_), None) if is_below(its, name) => {}
                (Some(_), None) => {
                    field.refuse(format!("{container}: the variable {name} is not in the grant"))
                }
                (Some(Value::Host(Shape::Any)), _) => unknown(),
                (None, _) if is_below(member, name) => unknown(),
                (None, _) => field.refuse(format!("{container}: the grant's variable {name} is missing")),
                _ => field
                    .refuse(format!("{container}: the variable {name} has another value than was granted")),
            }
        }
        if !member.host_prefixes.is_subset(&its.host_prefixes) {
            self.field.get("envFrom").warn(format!("{container}: its envFrom was not compared; {UNKNOWN}"));
        }
    }

    fn mounts(&self) {
        let ((own, member), (granted, its), container) = (self.own, self.granted, self.name);
        let paths = |(container, member): (&ContainerGrant, &Member)| -> BTreeSet<String> {
            let own = member.scratch.keys().chain(member.copies.keys());
            own.chain(container.shares.keys()).chain(container.persistent.keys()).cloned().collect()
        };
        let (present, expected) = (paths(self.own), paths(self.granted));
        for path in present.union(&expected) {
            let is_it = |item: &Field<'_>| {
                item.get("mountPath").text().is_some_and(|at| at.trim_end_matches('/') == path)
            };
            let field = self.item("volumeMounts", is_it);
            let differs = |how: &str| field.refuse(format!("{container}: the mount at {path} {how}"));
            // Here a claim reads as the host's files.
            let is_as_granted =
                match (own.shares.get(path), member.copies.get(path).zip(its.copies.get(path))) {
                    (Some(share), _) => {
                        granted.persistent.contains_key(path)
                            || granted.shares.get(path).is_some_and(|its| its.writable || !share.writable)
                    }
                    (_, Some((own, granted))) => {
                        self.files(own, granted, path, &field);
                        true
                    }
                    _ => member.scratch.get(path).is_some_and(|own| its.scratch.get(path) == Some(own)),
                };
            match (present.contains(path), expected.contains(path)) {
                (true, false) => differs("is not in the grant"),
                (false, _) => differs("is missing"),
                _ if !is_as_granted => differs("is not as granted"),
                _ => {}
            }
        }
    }

    fn files(&self, own: &Copied, granted: &Copied, path: &str, field: &Field<'_>) {
        let whole = |name: &str| {
            format!("{}: the file {}", self.name, format!("{path}/{name}").trim_end_matches('/'))
        };
        for (name, pin) in &granted.pinned {
            match own.pinned.get(name) {
                Some(found) if found.digest == pin.digest => {}
                Some(_) => field.refuse(format!("{} has other contents than were granted", whole(name))),
                None if own.any || own.hosts.contains(name) => {
                    field.warn(format!("{} was not compared; {UNKNOWN}", whole(name)))
                }
                None => field.refuse(format!("{} is missing", whole(name))),
            }
        }
        let is_listed = |name: &&String| {
            granted.any || granted.pinned.contains_key(*name) || granted.hosts.contains(*name)
        };
        let hosts = own.hosts.iter().filter(|name| !granted.secrets.contains_key(*name));
        for name in own.pinned.keys().chain(hosts).filter(|name| !is_listed(name)) {
            field.refuse(format!("{} is not in the grant", whole(name)));
        }
    }

    /// The last of the list under `key` that passes, or else the list.
    fn item(&self, key: &str, test: impl Fn(&Field<'_>) -> bool) -> Field<'_> {
        self.field
            .get(key)
            .items()
            .into_iter()
            .rfind(|item| test(item))
            .unwrap_or_else(|| self.field.get(key))
    }
}

//! The files of a ConfigMap, Secret, downward-API or projected volume.

use tcx_pki::Digest;
use tcx_policy::{
    pod::{Copied, Pin, Value, Variable, check_file_name},
    secrets::{SecretFile, SecretName},
};

use super::{
    Pod,
    data::{self, Data, Kind},
    mounts::clean,
    variables::{expand_fixed, from_field},
};
use crate::field::Field;

const DEFAULT_MODE: u32 = 0o644;
const MAX_MODE: u32 = 0o777;
/// What the kubelet adds to a read-only file's mode under `fsGroup`.
const GROUP_MODE: u32 = 0o440;
/// The ConfigMap that Kubernetes keeps in each namespace, and its one key.
const CLUSTER_CA: (&str, &str) = ("kube-root-ca.crt", "ca.crt");

struct Volume<'a> {
    pod: &'a Pod<'a>,
    default_mode: u32,
    /// Whether it is like the token's own volume, to which the cluster's certificate belongs.
    has_token: bool,
    files: Copied,
}

/// All of the volume `name`. None if what it holds is not known, and so was refused.
pub(super) fn review(pod: &Pod<'_>, name: &str, kind: &str, source: &Field<'_>) -> Option<Copied> {
    let default_mode = source.get("defaultMode").number(MAX_MODE).unwrap_or(DEFAULT_MODE);
    let mut parts = vec![(kind, source.clone())];
    if kind == "projected" {
        source.only("sources defaultMode");
        let sources = source.get("sources").items();
        for source in &sources {
            source.only("configMap secret downwardAPI serviceAccountToken clusterTrustBundle podCertificate");
        }
        parts = sources.iter().flat_map(Field::entries).filter(|(_, part)| part.is_set()).collect();
    }
    let has_token = parts.iter().any(|(part, _)| *part == "serviceAccountToken");
    let mut volume = Volume { pod, default_mode, has_token, files: Copied::default() };
    let mut is_known = true;
    for (part, field) in parts {
        match part {
            "configMap" => is_known &= volume.add_data(Kind::ConfigMap, &field, "name"),
            "secret" if kind == "secret" => is_known &= volume.add_data(Kind::Secret, &field, "secretName"),
            "secret" => is_known &= volume.add_data(Kind::Secret, &field, "name"),
            "downwardAPI" => {
                field.only("items defaultMode");
                field.get("items").items().iter().for_each(|item| volume.add_field(name, item));
            }
            "serviceAccountToken" => volume.add(&field.get("path"), None),
            "clusterTrustBundle" | "podCertificate" => {
                if !pod.allows("volume", name) {
                    field.refuse(format!(
                        "the host chooses a {part}; remove it, or pass `--allow volume/{name}`"
                    ));
                }
                let paths = ["path", "credentialBundlePath", "keyPath", "certificateChainPath"]
                    .map(|key| field.get(key));
                paths.iter().filter(|path| path.is_set()).for_each(|path| volume.add(path, None));
            }
            _ => is_known = false,
        }
    }
    is_known.then_some(volume.files)
}

impl Volume<'_> {
    /// Returns whether it was found.
    fn add_data(&mut self, kind: Kind, source: &Field<'_>, name_key: &str) -> bool {
        source.only(&format!("{name_key} items defaultMode optional"));
        let (name, items) = (source.get(name_key), source.get("items").items());
        items.iter().for_each(|item| item.only("key path mode"));
        let is_cluster_ca = kind == Kind::ConfigMap && name.text() == Some(CLUSTER_CA.0) && self.has_token;
        let data = if is_cluster_ca {
            Some(Data::Hosts(None))
        } else {
            data::find(self.pod, kind, source, name_key)
        };
        match data {
            None => return false,
            Some(Data::Hosts(_)) if !items.is_empty() => {
                items.iter().for_each(|item| self.add(&item.get("path"), None))
            }
            Some(Data::Hosts(_)) if is_cluster_ca => self.put(source, CLUSTER_CA.1, None),
            Some(Data::Hosts(_)) => self.files.any = true,
            Some(Data::Stored(secrets)) => {
                for item in &items {
                    let (key, path, mode) =
                        (item.get("key"), item.get("path"), item.get("mode").number(MAX_MODE));
                    match key.required_text().and_then(|key| secrets.get(key)).zip(path.required_text()) {
                        Some((secret, name)) => self.put_secret(&path, name, secret, mode),
                        None => data::not_stored(source, &key),
                    }
                }
                for (key, secret) in secrets.iter().filter(|_| items.is_empty()) {
                    self.put_secret(source, key, secret, None);
                }
            }
            Some(Data::Pinned(mut contents)) => {
                contents.values.append(&mut contents.binary);
                for item in &items {
                    let (key, mode) = (item.get("key"), item.get("mode").number(MAX_MODE));
                    match key.required_text().and_then(|key| contents.values.get(key)) {
                        Some(bytes) => self.add(&item.get("path"), Some(self.pin(bytes, mode))),
                        None => data::missing(source, &key),
                    }
                }
                for (key, bytes) in contents.values.iter().filter(|_| items.is_empty()) {
                    self.put(source, key, Some(self.pin(bytes, None)));
                }
            }
        }
        true
    }

    /// A label or an annotation of the template's is pinned, as in a variable.
    fn add_field(&mut self, volume: &str, item: &Field<'_>) {
        item.only("path mode fieldRef resourceFieldRef");
        let (path, source) = (item.get("path"), item.at(&["fieldRef", "fieldPath"]));
        if self.pod.allows("volume", volume) {
            return self.add(&path, None);
        }
        if let Some(all @ ("metadata.labels" | "metadata.annotations")) = source.text() {
            source.refuse(format!(
                "the host would choose all that this file holds; name one key, as in {all}['KEY'], or pass `--allow volume/{volume}`"
            ));
        } else if let Some(Value::Fixed(text)) =
            source.is_set().then(|| from_field(self.pod, &source)).flatten()
        {
            return self.add(&path, Some(self.pin(text.as_bytes(), item.get("mode").number(MAX_MODE))));
        } else if !self.has_token {
            item.warn(format!("the host chooses what this file of volume {volume} holds"));
        }
        self.add(&path, None);
    }

    fn pin(&self, bytes: &[u8], mode: Option<u32>) -> Pin {
        let (mode, group) = (mode.unwrap_or(self.default_mode), self.pod.fs_group);
        Pin {
            digest: Digest::of(bytes),
            mode: mode | group.map_or(0, |_| GROUP_MODE),
            group: group.unwrap_or(0),
        }
    }

    fn add(&mut self, path: &Field<'_>, pin: Option<Pin>) {
        if let Some(name) = path.required_text() {
            self.put(path, name, pin);
        }
    }

    fn put_secret(&mut self, field: &Field<'_>, name: &str, secret: &SecretName, mode: Option<u32>) {
        let Pin { mode, group, .. } = self.pin(&[], mode);
        if self.files.pinned.contains_key(&relative(name)) || self.files.hosts.contains(&relative(name)) {
            field.refuse(format!(
                "the kubelet would keep the earlier file {name:?} in this secret's place; rename one"
            ));
        }
        self.put(field, name, None);
        if let Some(name) = self.files.hosts.take(&relative(name)) {
            self.files.secrets.insert(name, SecretFile { secret: secret.clone(), mode, group });
        }
    }

    /// With no pin, it is the host's. As in the kubelet, it replaces an earlier file of its name.
    fn put(&mut self, field: &Field<'_>, name: &str, pin: Option<Pin>) {
        let name = relative(name);
        if field.check(check_file_name(if name.is_empty() { "." } else { &name })).is_some() {
            self.files.pinned.remove(&name);
            self.files.hosts.remove(&name);
            self.files.secrets.remove(&name);
            match pin {
                Some(pin) => self.files.pinned.extend([(name, pin)]),
                None => self.files.hosts.extend([name]),
            }
        }
    }
}

/// What `mount` takes of the `whole` volume, with names relative to its sub-path.
pub(super) fn part(whole: Copied, mount: &Field<'_>, variables: &[Variable]) -> Option<Copied> {
    let (plain, template) = (mount.get("subPath"), mount.get("subPathExpr"));
    let path = match template.text() {
        Some(text) => expand_fixed(text, variables).or_else(|| {
            template.refuse("the host would choose which files are mounted; use `subPath`, or only variables with fixed values");
            None
        })?,
        None => plain.text().unwrap_or_default().into(),
    };
    let path = relative(&path);
    if path.is_empty() {
        return Some(whole);
    }
    let below = |name: &String| match name.strip_prefix(&path)? {
        "" => Some(String::new()),
        rest => rest.strip_prefix('/').map(str::to_owned),
    };
    let mut part = Copied {
        pinned: whole.pinned.iter().filter_map(|(name, pin)| Some((below(name)?, *pin))).collect(),
        hosts: whole.hosts.iter().filter_map(below).collect(),
        any: false,
        secrets: whole.secrets.iter().filter_map(|(name, file)| Some((below(name)?, file.clone()))).collect(),
    };
    if part == Copied::default() {
        // It can only be one of the keys that are not known, and no key has a '/'.
        if !whole.any || path.contains('/') {
            plain
                .or(template)
                .refuse(format!("the volume has nothing at {path}; name one of its files or directories"));
            return None;
        }
        part.hosts.insert(String::new());
    }
    Some(part)
}

fn relative(path: &str) -> String {
    clean(path).split_off(1)
}

//! A container's `envFrom` and `env`.

use std::collections::BTreeMap;

use tcx_policy::pod::{Member, Shape, Value, Variable, expand};

use super::{
    Pod,
    data::{self, Data, Kind},
};
use crate::{field::Field, workload::GRANT_ANNOTATION};

const INDEX_ANNOTATION: &str = "batch.kubernetes.io/job-completion-index";

pub(super) fn review(pod: &Pod<'_>, container: &Field<'_>, member: &mut Member) {
    for source in container.get("envFrom").items() {
        from_source(pod, &source, member);
    }
    let env = container.get("env").items();
    for field in &env {
        field.only("name value valueFrom");
        if let Some((name, value)) = field.get("name").required_text().zip(value(pod, field)) {
            add(member, field, name.into(), value);
        }
    }
    if let Some(name) =
        added_by_job(pod).filter(|name| env.iter().all(|own| own.get("name").text() != Some(name)))
    {
        add(member, container, name.into(), Value::Host(Shape::Number));
    }
}

/// The variable that an Indexed Job gives each container that does not set it.
pub(super) fn added_by_job(pod: &Pod<'_>) -> Option<&'static str> {
    (pod.object.job()?.get("completionMode").text()? == "Indexed").then_some("JOB_COMPLETION_INDEX")
}

/// The guest is told only a variable's last value. So it cannot check an earlier one of the host's, nor
/// anything that was made from that.
fn add(member: &mut Member, field: &Field<'_>, name: String, value: Value) {
    let variables = &mut member.variables;
    let hosts = variables.iter().position(|old| old.name == name && matches!(old.value, Value::Host(_)));
    if hosts.is_some() && matches!(value, Value::Secret(_)) {
        field.refuse(format!("the kubelet would keep the host's value of {name} in this secret's place; give one of them another name"));
    }
    let reference = format!("$({name})");
    variables.push(Variable { name: name.clone(), value });
    if let Some(hosts) = hosts {
        variables.remove(hosts);
        if variables[hosts..]
            .iter()
            .any(|later| matches!(&later.value, Value::Expanded(text) if text.contains(&reference)))
        {
            field.refuse(format!(
                "this replaces the host's value of {name} after it was used; give one of them another name"
            ));
        }
    }
}

fn from_source(pod: &Pod<'_>, source: &Field<'_>, member: &mut Member) {
    source.only("prefix configMapRef secretRef");
    let prefix = source.get("prefix").text().unwrap_or_default();
    for (kind, key) in [(Kind::ConfigMap, "configMapRef"), (Kind::Secret, "secretRef")] {
        let reference = source.get(key);
        reference.only("name optional");
        match reference.is_set().then(|| data::find(pod, kind, &reference, "name")).flatten() {
            Some(Data::Pinned(contents)) => {
                for (key, bytes) in &contents.values {
                    add(member, source, format!("{prefix}{key}"), fixed(source, key, bytes));
                }
            }
            Some(Data::Stored(secrets)) => {
                for (key, secret) in secrets {
                    add(member, source, format!("{prefix}{key}"), Value::Secret(secret));
                }
            }
            Some(Data::Hosts(Some(contents))) => {
                for key in contents.values.keys() {
                    add(member, source, format!("{prefix}{key}"), Value::Host(Shape::Any));
                }
            }
            Some(Data::Hosts(None)) => {
                if prefix.is_empty() {
                    source.warn("the host may set any variable, such as LD_PRELOAD or PATH, and so take the container over; add a `prefix`, or name the keys in `env`");
                }
                member.host_prefixes.insert(prefix.into());
            }
            None => {}
        }
    }
}

/// None if it is refused, or if the kubelet leaves it out.
fn value(pod: &Pod<'_>, variable: &Field<'_>) -> Option<Value> {
    let (literal, from) = (variable.get("value").text(), variable.get("valueFrom"));
    from.only("fieldRef resourceFieldRef configMapKeyRef secretKeyRef");
    let sources: Vec<_> = from.entries().into_iter().filter(|(_, source)| source.is_set()).collect();
    match (literal, &sources[..]) {
        (Some(text), []) if text.contains('$') => Some(Value::Expanded(text.into())),
        (text, []) => Some(Value::Fixed(text.unwrap_or_default().into())),
        (None, [("fieldRef", source)]) => from_field(pod, &source.get("fieldPath")),
        (None, [("resourceFieldRef", _)]) => Some(Value::Host(Shape::Number)),
        (None, [("configMapKeyRef", source)]) => from_key(pod, Kind::ConfigMap, source),
        (None, [("secretKeyRef", source)]) => from_key(pod, Kind::Secret, source),
        (None, [_]) => None,
        _ => {
            variable
                .refuse("this variable has more than one value; keep `value`, or one source in `valueFrom`");
            None
        }
    }
}

fn from_key(pod: &Pod<'_>, kind: Kind, source: &Field<'_>) -> Option<Value> {
    source.only("name key optional");
    let (data, field) = (data::find(pod, kind, source, "name")?, source.get("key"));
    let key = field.required_text()?;
    let (value, lacking): (_, fn(&Field<'_>, &Field<'_>)) = match data {
        Data::Pinned(contents) => {
            (contents.values.get(key).map(|bytes| fixed(&field, key, bytes)), data::missing)
        }
        Data::Stored(mut secrets) => (secrets.remove(key).map(Value::Secret), data::not_stored),
        Data::Hosts(_) => return Some(Value::Host(Shape::Any)),
    };
    if value.is_none() {
        lacking(source, &field);
    }
    value
}

pub(super) fn from_field(pod: &Pod<'_>, field: &Field<'_>) -> Option<Value> {
    let path = field.required_text()?;
    let subscript = |map: &str| path.strip_prefix(&format!("metadata.{map}['"))?.strip_suffix("']");
    let templates = |map, key| {
        let own = pod.metadata.at(&[map, key]);
        own.is_set().then(|| Value::Fixed(own.text().unwrap_or_default().into()))
    };
    let shape = match (path, subscript("labels"), subscript("annotations")) {
        (
            "metadata.name"
            | "metadata.namespace"
            | "metadata.uid"
            | "spec.nodeName"
            | "spec.serviceAccountName",
            ..,
        ) => Shape::Name,
        ("status.podIP" | "status.podIPs" | "status.hostIP" | "status.hostIPs", ..) => Shape::Addresses,
        (_, Some(key), _) => return templates("labels", key).or(Some(Value::Host(Shape::Label))),
        // A grant cannot hold its own id.
        (_, _, Some(GRANT_ANNOTATION)) => Shape::Name,
        (_, _, Some(INDEX_ANNOTATION)) if added_by_job(pod).is_some() => Shape::Number,
        (_, _, Some(key)) if pod.allows("annotation", key) => Shape::Any,
        (_, _, Some(key)) => {
            let value = templates("annotations", key);
            if value.is_none() {
                field.refuse(format!(
                    "the pod has no annotation {key}, so the host would choose this value; add it, or pass `--allow annotation/{key}`"
                ));
            }
            return value;
        }
        _ => {
            field.refuse(format!("a pod has no field {path} to offer; check its spelling"));
            return None;
        }
    };
    Some(Value::Host(shape))
}

fn fixed(field: &Field<'_>, key: &str, bytes: &[u8]) -> Value {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    if text.is_none() {
        field.refuse(format!("the key {key:?} is not text, so it cannot be a variable; mount it as a file"));
    }
    Value::Fixed(text.unwrap_or_default().into())
}

/// None if it refers, however indirectly, to a value that the grant does not fix.
pub(super) fn expand_fixed(template: &str, variables: &[Variable]) -> Option<String> {
    // No variable can hold it, so it marks all that such a value has gone into.
    const UNKNOWN: &str = "\0";
    let with = |known: &BTreeMap<&str, String>, text: &str| {
        expand(text, |name| Some(known.get(name).map_or(UNKNOWN, String::as_str)))
    };
    let mut known = BTreeMap::new();
    for Variable { name, value } in variables {
        let value = match value {
            Value::Fixed(text) => text.clone(),
            Value::Expanded(text) => with(&known, text),
            Value::Host(_) | Value::Secret(_) => UNKNOWN.into(),
        };
        known.insert(name.as_str(), value);
    }
    Some(with(&known, template)).filter(|path| !path.contains(UNKNOWN))
}

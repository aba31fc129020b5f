//! The runtime in `daemon.json`. Every other byte of the file stays.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Value, json, value::RawValue};

const TYPE: &str = "io.containerd.tcx.v2";

/// `shim` is its path, if containerd would not find it by its name.
pub fn with(text: Option<&str>, shim: Option<&str>) -> Result<String> {
    let text = text.filter(|text| !text.trim().is_empty()).unwrap_or("{}\n");
    let entry = format!("\"tcx\": {{\"runtimeType\": {}}}", json!(shim.unwrap_or(TYPE)));
    let root = text.trim_start_matches('\u{feff}').trim();
    Ok(match members(root)?.get("runtimes").map(|runtimes| runtimes.get()) {
        None => insert(text, root, &format!("\"runtimes\": {{{entry}}}"))?,
        Some(runtimes) if members(runtimes).context("in runtimes")?.contains_key("tcx") => text.into(),
        Some(runtimes) => insert(text, runtimes, &entry)?,
    })
}

/// `None` if nothing is left.
pub fn without(text: &str) -> Result<Option<String>> {
    let root = text.trim_start_matches('\u{feff}').trim();
    let mut top = if root.is_empty() { BTreeMap::new() } else { members(root)? };
    let Some(runtimes) = top.remove("runtimes").map(RawValue::get) else { return Ok(Some(text.into())) };
    let listed = members(runtimes).context("in runtimes")?;
    let Some(entry) = listed.get("tcx") else { return Ok(Some(text.into())) };
    let default =
        top.get("default-runtime").map(|name| serde_json::from_str::<Value>(name.get())).transpose()?;
    anyhow::ensure!(
        default != Some(json!("tcx")),
        "default-runtime is tcx, and Docker would not start without it"
    );
    Ok(match listed.len() {
        1 if top.is_empty() => None,
        1 => Some(remove(text, root, runtimes)?),
        _ => Some(remove(text, runtimes, entry.get())?),
    })
}

fn members(object: &str) -> Result<BTreeMap<String, &RawValue>> {
    Ok(serde_json::from_str(object)?)
}

/// Where `part`, a slice of `text`, begins.
fn offset(text: &str, part: &str) -> usize {
    part.as_ptr().addr() - text.as_ptr().addr()
}

/// As the first member of `object`, with the spacing of the one that was first.
fn insert(text: &str, object: &str, member: &str) -> Result<String> {
    let (before, rest) = text.split_at(offset(text, object) + 1);
    let space = &rest[..rest.len() - rest.trim_start().len()];
    let comma = if members(object)?.is_empty() { "" } else { "," };
    Ok(format!("{before}{space}{member}{comma}{rest}"))
}

/// Takes the member whose value is `value` out of `object`, which has others.
fn remove(text: &str, object: &str, value: &str) -> Result<String> {
    let end_of = |part: &str| offset(text, part) + part.len();
    let ends = members(object)?.into_values().map(|other| end_of(other.get()));
    let (from, to) = match ends.filter(|end| *end < end_of(value)).max() {
        Some(previous) => (previous, end_of(value)),
        None => {
            (offset(text, object) + 1, end_of(value) + text[end_of(value)..].find(',').map_or(0, |at| at + 1))
        }
    };
    Ok([&text[..from], &text[to..]].concat())
}

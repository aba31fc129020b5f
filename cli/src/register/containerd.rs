//! The handlers in containerd's file, or in the template of k3s or RKE2: one marked block, at the end.

use anyhow::{Context, Result, bail};
use toml::{Table, Value};

const HANDLERS: &str = include_str!("../../../packaging/kubernetes/containerd.toml");
const SHIPPED_PLUGIN: &str = "io.containerd.grpc.v1.cri";
const BEGIN: &str =
    "\n# tcx: begin. `tcx register` rewrites this block, and `tcx register --undo` removes it.\n";
const END: &str = "# tcx: end\n";

/// That of the template which gave this `rendered` file.
pub fn template_name(rendered: &str) -> Result<&'static str> {
    Ok(if version(&rendered.parse()?) >= 3 { "config-v3.toml.tmpl" } else { "config.toml.tmpl" })
}

/// If `text` is a template, `rendered` is what it last gave. `shim` is its path, if containerd would not
/// find it by its name. It changes nothing where the handlers were written by hand, or CRI is off.
pub fn with(text: Option<&str>, rendered: Option<&str>, shim: Option<&str>) -> Result<Option<String>> {
    let own = without(text.unwrap_or_default())?.unwrap_or_default();
    let config: Table = rendered.map_or(Ok(own.clone()), outside_handlers)?.parse()?;
    let (opening, version) = match rendered {
        Some(_) if own.trim().is_empty() => ("{{ template \"base\" . }}\n", version(&config)),
        None if config.is_empty() => ("version = 2\n", 2),
        _ => ("", version(&config)),
    };
    let plugin = match version {
        ..=1 => "cri",
        2 => SHIPPED_PLUGIN,
        _ => "io.containerd.cri.v1.runtime",
    };
    let disabled = config.get("disabled_plugins").and_then(Value::as_array).into_iter().flatten();
    let is_off =
        disabled.filter_map(Value::as_str).any(|name| ["cri", SHIPPED_PLUGIN, plugin].contains(&name));
    let runtimes =
        config.get("plugins").and_then(|plugins| plugins.get(plugin)?.get("containerd")?.get("runtimes"));
    if is_off || runtimes.is_some_and(|runtimes| runtimes.get("tcx").is_some()) {
        return Ok(text.map(String::from));
    }

    let mut block = String::from(opening);
    if runtimes.is_none() && version < 3 {
        // containerd 1 forgets its default handler when the file names any.
        block += &format!(
            "[plugins.\"{plugin}\".containerd.runtimes.runc]\nruntime_type = \"io.containerd.runc.v2\"\n"
        );
    }
    for line in HANDLERS.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        block += &format!("{}\n", line.replace(SHIPPED_PLUGIN, plugin));
        if let (true, Some(shim)) = (line.starts_with("runtime_type"), shim) {
            block += &format!("runtime_path = {}\n", Value::from(shim));
        }
    }
    let edited = format!("{own}{BEGIN}{block}{END}");
    if rendered.is_none() {
        edited.parse::<Table>().context(
            "the handlers do not fit into it; add those of packaging/kubernetes/containerd.toml by hand",
        )?;
    }
    Ok(Some(edited))
}

/// `None` if the block was all of it.
pub fn without(text: &str) -> Result<Option<String>> {
    let (before, after) = around(text)?;
    let rest = [before, after].concat();
    if rest.len() == text.len() {
        return Ok(Some(rest));
    }
    // What has been added since stands on the block's first line, if that opened the file.
    let first = text[before.len() + BEGIN.len()..].lines().next().filter(|line| !line.starts_with('['));
    Ok(match first {
        Some(first) if !after.trim().is_empty() => Some(format!("{before}{first}\n{after}")),
        _ => Some(rest).filter(|rest| !rest.is_empty()),
    })
}

fn version(config: &Table) -> i64 {
    config.get("version").and_then(Value::as_integer).unwrap_or(1)
}

/// What comes before the block, and after it.
fn around(text: &str) -> Result<(&str, &str)> {
    let Some((before, rest)) = text.split_once(BEGIN) else { return Ok((text, "")) };
    let Some((_, after)) = rest.split_once(END) else { bail!("tcx's block has lost its last line, {END:?}") };
    Ok((before, after))
}

/// A rendered file without tcx's tables. Its block may hold all that the template's base gave.
fn outside_handlers(rendered: &str) -> Result<String> {
    let (before, after) = around(rendered)?;
    let block = &rendered[before.len()..rendered.len() - after.len()];
    let handlers = block.find(".containerd.runtimes.tcx]").and_then(|at| block[..at].rfind('\n'));
    Ok([before, &block[..handlers.unwrap_or(0)], "\n", after].concat())
}

//! `tcx-host report`. It reads no identity, disk or console, and shows no address of a collateral service.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::json;
use tcx_evidence::Platform;
use tcx_hardware::{Machine, State, Tools};
use tcx_pki::{Digest, Result};

use crate::{
    check::{self, Condition},
    config::Config,
    failures, show,
    vm::Guest,
};

/// If the configuration cannot be read, it says so, and goes on with the defaults.
pub async fn run(path: &Path, arguments: show::Arguments) -> Result<()> {
    let loaded = Config::load(path);
    let configuration = loaded.as_ref().map_or_else(ToString::to_string, |_| path.display().to_string());
    let config = &loaded.or_else(|_| tcx_daemon::config::parse(b""))?;
    let (machine, version) = (Machine::this(), env!("CARGO_PKG_VERSION"));
    let tools = Tools {
        qemu: config.qemu.clone(),
        vsock_backend: config.vsock_backend.clone(),
        guests: config.guests.clone(),
        quote_service: config.quote_service.clone(),
    };
    let platform = config.platform.or_else(|| machine.platform().ok());
    let findings = match platform {
        Some(Platform::Sim) => machine.software(Platform::Sim, &tools),
        _ => machine.examine(&tools).1,
    };
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let service = check::once(config, Condition::Ready)
        .await
        .map_or_else(|refusal| refusal.to_string(), |()| "ready".into());
    let mut guests = BTreeMap::new();
    for (platform, guest) in
        platform.iter().flat_map(|platform| [(platform, Guest::RootVm), (platform, Guest::Agent)])
    {
        for file in ["firmware.fd", "kernel", "cmdline", "root.img"] {
            let path = config.files_of(*platform, guest).join(file);
            let digest =
                fs::read(&path).map_or_else(|e| e.to_string(), |bytes| Digest::of(&bytes).to_string());
            guests.insert(path.display().to_string(), digest);
        }
    }
    let failures = failures::list(&config.state_dir);

    let mut lines = vec![
        format!("tcx-host {version} on Linux {kernel}"),
        format!("Configuration: {configuration}"),
        format!("Platform: {}", platform.map_or("none", |platform| platform.describe())),
        format!("Service: {}", printable(&service)),
        "\nThis machine:".into(),
    ];
    lines.extend(findings.iter().map(|finding| {
        let cure = if finding.state == State::Ok { String::new() } else { format!("; {}", finding.cure) };
        format!("  {}: {}{cure}", finding.name, finding.detail)
    }));
    lines.push("\nThe guests' SHA-256:".into());
    lines.extend(guests.iter().map(|(path, digest)| format!("  {digest}  {path}")));
    lines.push(if failures.is_empty() { "\nNo VM has failed." } else { "\nThe latest failures:" }.into());
    lines.extend(failures.iter().map(|failure| {
        let failures::Failure { time, vm, size, seconds, code, message, .. } = failure;
        let stage = if failure.was_attested { "attested" } else { "never attested" };
        let message = printable(message);
        format!("  {time}  {vm:.12}, {} MiB, {stage}, after {seconds} s: {message} [{code}]", size.memory_mib)
    }));
    let data = json!({
        "version": version, "kernel": kernel, "configuration": configuration, "platform": platform, "service": service,
        "findings": findings, "guests": guests, "failures": failures,
    });
    arguments.print(data, lines)
}

/// A guest chooses its refusals' words.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

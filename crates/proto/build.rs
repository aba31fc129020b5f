//! Generates the messages and services, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files =
        ["common", "agent", "deploy", "guest_host", "host", "root_vm"].map(|name| format!("{name}.proto"));
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".tcx.agent.v1.Data.data")
        .bytes(".tcx.host.v1.Tunnel.data")
        .message_attribute(".tcx.deploy.v1.HostState", "#[derive(serde::Serialize)]")
        .skip_debug([".tcx.common.v1.SecretBytes"])
        .compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}

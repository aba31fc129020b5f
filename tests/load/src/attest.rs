//! Has a simulated host's Root VM attest one new key after another, with evidence from that host's chip.

use std::{fs, path::Path, time::SystemTime};

use anyhow::Result;
use tcx_evidence::{
    Attestation, Purpose, host_data,
    measure::{CpuModel, GUEST_FEATURES, SnpFirmware},
};
use tcx_pki::{BoxKey, Digest, GuestKey, Role, Secret, SigningKey};
use tcx_proto::{
    common::Version,
    ports,
    root_vm::{CertifyRequest, root_vm_client::RootVmClient},
};
use tcx_transport::{ask, channel, greet, tls};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

const WHO: &str = "the Root VM";

pub fn run(state: &Path, firmware: &str, domain: Digest) -> Result<()> {
    let measurement =
        SnpFirmware::parse(&fs::read(firmware)?)?.digest(1, &CpuModel::default(), GUEST_FEATURES, None)?;
    let chip = tcx_sim::Chip::from_seed(&Secret::from_slice(&fs::read(state.join("sim-chip.seed"))?)?);
    let guest = chip.launch(measurement, host_data(domain, None));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    crate::repeat(|| runtime.block_on(certify(state, &guest, domain)).map(|()| 1))
}

async fn certify(state: &Path, guest: &tcx_sim::Guest, domain: Digest) -> Result<()> {
    let mut io = UnixStream::connect(state.join("root-vm/vsock/guest")).await?;
    io.write_all(format!("CONNECT {}\n", ports::ROOT_VM).as_bytes()).await?;
    while io.read_u8().await? != b'\n' {}
    let server = tls::Server { domain, role: Role::RootVm, now: Some(SystemTime::now().into()) };
    let tls::Connected { io, session, .. } = tls::connect(io, server, None).await?;
    let mut root_vm = RootVmClient::new(channel(io).await?);
    greet(WHO, root_vm.hello(Version::ours())).await?;

    let key = GuestKey {
        signing: SigningKey::generate().public(),
        encryption: BoxKey::from_seed(&Secret::random()).public(),
    };
    let evidence = guest.evidence(&Purpose::Certify { session: &session.binding }.report_data(&key))?;
    let attestation = Some(Attestation { key, pinned_grant: None, evidence }.into());
    ask(WHO, root_vm.certify(CertifyRequest { attestation, receipt: Vec::new() })).await?;
    Ok(())
}

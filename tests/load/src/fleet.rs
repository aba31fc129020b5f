//! Many simulated hosts, each with a chip of its own, that enrol, have a Root VM attested, and renew it.

use std::{path::Path, time::Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use tcx_client::{Deploy, HostIdentity};
use tcx_evidence::{Attestation, Measurement, Purpose, host_data};
use tcx_pki::{BoxKey, Document, GuestKey, Role, Secret, SigningKey, Token, statements::Voucher};
use tcx_proto::{
    common::{Empty, Version},
    deploy::{RootVmRequest, deploy_client::DeployClient},
};
use tcx_transport::{ask, channel, greet, tls};

const WHO: &str = "the Deploy Service";
const AT_ONCE: usize = 16;

struct Host {
    identity: HostIdentity,
    root_vm: tcx_sim::Guest,
    key: GuestKey,
    /// A Host Service keeps one open.
    link: Deploy,
}

/// Prints each stage's rate, and then waits for a line, with every host still connected.
pub fn run(token: &Token, count: usize, measurement: Measurement, directory: &Path) -> Result<()> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let enrol = |number| enrol(token, measurement, directory, number);
        let hosts = stage("enrolments", (0..count).map(enrol)).await?;
        for name in ["attestations", "renewals"] {
            stage(name, hosts.iter().map(|host| attest(token, host))).await?;
        }
        if let Some(Host { link, .. }) = hosts.first() {
            let listed = link.root_vms(link.now().await?).await?.keys;
            ensure!(
                hosts.iter().all(|host| listed.contains(&host.key.signing.id())),
                "a Root VM is not on the list"
            );
        }
        println!("connected");
        Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?)
    })
}

async fn stage<T>(name: &str, jobs: impl Iterator<Item = impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    let began = Instant::now();
    let done: Vec<T> = stream::iter(jobs).buffer_unordered(AT_ONCE).try_collect().await?;
    println!("{name} {}", done.len() as f64 / began.elapsed().as_secs_f64());
    Ok(done)
}

async fn enrol(token: &Token, measurement: Measurement, directory: &Path, number: usize) -> Result<Host> {
    let name = format!("node{number}").parse()?;
    let identity = HostIdentity::enrol_as(token, &directory.join(number.to_string()), Some(&name)).await?;
    Ok(Host {
        link: Deploy::connect(&token.address, &identity.credential).await?,
        identity,
        root_vm: tcx_sim::Chip::from_seed(&Secret::random())
            .launch(measurement, host_data(token.domain, None)),
        key: GuestKey {
            signing: SigningKey::generate().public(),
            encryption: BoxKey::from_seed(&Secret::random()).public(),
        },
    })
}

/// The calls that a Root VM makes.
async fn attest(token: &Token, host: &Host) -> Result<()> {
    let now = host.link.now().await?;
    let server = tls::Server { domain: token.domain, role: Role::Service, now: Some(now) };
    let tls::Connected { io, session, domain } =
        tls::connect(tcx_client::tcp(WHO, &token.address).await?, server, None).await?;
    let mut deploy = DeployClient::new(channel(io).await?);
    greet(WHO, deploy.hello(Version::ours())).await?;
    let evidence =
        host.root_vm.evidence(&Purpose::Certify { session: &session.binding }.report_data(&host.key))?;
    let request = RootVmRequest {
        attestation: Some(Attestation { key: host.key, pinned_grant: None, evidence }.into()),
        voucher: host
            .identity
            .credential
            .sign(&Voucher { version: Voucher::VERSION, root_vm: host.key.signing.id() })?,
    };
    domain.verify(&ask(WHO, deploy.attest_root_vm(request)).await?.certificates, Role::RootVm, now)?;
    ask(WHO, deploy.references(Empty {})).await?;
    Ok(())
}

//! The owner's way into a container, open only once its VM has been attested.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tcx_client::{Agent, HostIdentity, Identity};
use tcx_evidence::Outcome;
use tcx_pki::{Name, statements::Mode};
use tcx_policy::ContainerRequest;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::{expected::Expected, process::Process, table::printable, target::Target};

const MAX_COMPLAINT: u64 = 4096;

#[derive(clap::Args)]
pub struct Choice {
    /// Which of a pod's containers [default: the first that its grant names, after init containers]
    #[arg(short, long, value_name = "NAME")]
    pub container: Option<Name>,
    #[command(flatten)]
    pub expected: Expected,
}

pub struct Console {
    pub agent: Agent,
    /// As the agent knows it. Never an id, which the host would have chosen.
    pub container: String,
}

impl Console {
    /// A container in local mode is its host's own, and root there needs no other identity.
    pub async fn open(target: &Target, identity: tcx_pki::Result<Identity>, choice: &Choice) -> Result<Self> {
        let Choice { container, expected } = choice;
        expected.check()?;
        let here = target.in_local_mode_here().await;
        let identity = if here.is_some() { hosts_own_identity()? } else { identity? };
        let deploy = identity.deploy().await?;
        let place = match here {
            Some(place) => place,
            None => target.find(&identity, &deploy).await?,
        };
        let report = expected.attest(&place, &identity, &deploy, &identity.name).await?;
        if let Some(check) = report.checks.iter().find(|check| check.result != Outcome::Pass) {
            bail!(
                "the container's VM is not verified, so nothing was sent to it: {}",
                printable(&check.detail)
            );
        }
        if let (Some(Mode::Granted), Some(grant), None) = (report.mode, report.grant, &expected.grant) {
            eprintln!(
                "tcx: verified a VM of your grant {0}; add `--grant {0}` to accept no other",
                grant.short()
            );
        }
        let agent = Agent::as_owner(place.route.clone(), &identity);
        ensure!(
            place.reach(async || agent.peer().await).await? == report.key,
            "the host led to another VM than the one that was attested"
        );
        Ok(Self { agent, container: container.as_ref().map(|name| format!("/{name}")).unwrap_or_default() })
    }

    /// Runs one of the agent's tools. Fails with the tool's own words, if it fails.
    pub async fn run(
        &self,
        arguments: &[&str],
        input: Option<impl AsyncRead + Send + Unpin + 'static>,
        output: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<()> {
        let args = arguments.iter().map(|&argument| argument.into()).collect();
        let request = ContainerRequest { args, stdin: input.is_some(), ..ContainerRequest::default() };
        let tool = Process::new(self);
        tool.start(&request, true).await?;

        let (mut complaint, (complaints, to_complaints)) =
            (Vec::new(), tokio::io::duplex(MAX_COMPLAINT as usize));
        let listen = async { Ok(complaints.take(MAX_COMPLAINT).read_to_end(&mut complaint).await) };
        let (status, _) = tokio::try_join!(tool.attach(input, output, to_complaints), listen)?;
        tool.delete().await?;
        match status {
            0 => Ok(()),
            _ if complaint.is_empty() => bail!("the container ended, or ran out of memory, meanwhile"),
            _ => bail!("in the container: {}", printable(String::from_utf8_lossy(&complaint).trim())),
        }
    }
}

fn hosts_own_identity() -> Result<Identity> {
    #[derive(serde::Deserialize)]
    struct Config {
        state_dir: Option<PathBuf>,
    }
    let path = PathBuf::from(env::var_os("TCX_HOST_CONFIG").unwrap_or_else(|| "/etc/tcx/host.toml".into()));
    let read = || anyhow::Ok(toml::from_str::<Config>(&fs::read_to_string(&path)?)?);
    let config = read().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(HostIdentity::load(&config.state_dir.unwrap_or_else(|| "/var/lib/tcx".into()).join("identity"))?.owner)
}

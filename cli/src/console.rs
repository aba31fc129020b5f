//! Running one of the agent's tools in a container, as its owner, once its VM has been attested.

use std::{env, fs, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tcx_client::{Agent, HostIdentity, Identity};
use tcx_evidence::Outcome;
use tcx_pki::{random, statements::Mode};
use tcx_policy::ContainerRequest;
use tcx_proto::agent::{Exec, ProcessId, Stdio, request::Call, response::Answer};
use tcx_transport::stream::Endpoint;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::{
    attest::Expected,
    hosts::{self, Survey},
    table::printable,
};

const MAX_COMPLAINT: u64 = 4096;

pub struct Console(Agent);

impl Console {
    /// A container in local mode is its host's own, and root there needs no other identity.
    pub async fn open(
        container: &str,
        identity: tcx_pki::Result<Identity>,
        expected: &Expected,
    ) -> Result<Self> {
        let here = Survey::of(hosts::local().await.into_iter().collect()).await.find(container).await.ok();
        let (identity, route) = match here
            .filter(|found| found.vm.labels.as_ref().is_some_and(|labels| labels.mode == "local"))
        {
            Some(found) => (hosts_own_identity()?, found.route),
            None => {
                let identity = identity?;
                let survey = Survey::of(hosts::all(&identity, &identity.deploy().await?).await?).await;
                (identity, survey.find(container).await?.route)
            }
        };
        let report =
            expected.attest(&route, &identity, &identity.deploy().await?, identity.name.clone()).await?;
        if let Some(check) = report.checks.iter().find(|check| check.result != Outcome::Pass) {
            bail!(
                "the container's VM is not verified, so nothing was sent to it: {}",
                printable(&check.detail)
            );
        }
        if let (Some(Mode::Granted), Some(grant), None) = (report.mode, report.grant, &expected.grant) {
            eprintln!(
                "tcx: the host led to a VM of your grant {0}; `--grant {0}` refuses any other",
                grant.short()
            );
        }
        let agent = Agent::as_owner(route, &identity);
        ensure!(
            agent.peer().await? == report.key,
            "the host led to another VM than the one that was attested"
        );
        Ok(Self(agent))
    }

    /// Fails with the tool's own words, if it fails.
    pub async fn run(
        &self,
        arguments: &[&str],
        input: Option<impl AsyncRead + Send + Unpin + 'static>,
        output: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<()> {
        let id = ProcessId { container: String::new(), process: hex::encode(random::<16>()) };
        let args = arguments.iter().map(|&argument| argument.into()).collect();
        let request = serde_json::to_vec(&ContainerRequest {
            args,
            stdin: input.is_some(),
            ..ContainerRequest::default()
        })?;
        self.0.call(Call::Exec(Exec { id: Some(id.clone()), request, is_tool: true })).await?;

        let (complaints, to_complaints) = tokio::io::duplex(MAX_COMPLAINT as usize);
        let (stdout, stderr) = (Endpoint::sink(output), Endpoint::sink(to_complaints));
        let feed = async {
            if let Some(input) = input {
                self.0.stream(id.clone(), Stdio::Stdin, &Endpoint::source(input)).await?;
            }
            std::future::pending::<tcx_pki::Result<_>>().await
        };
        let finish = async {
            let mut complaint = Vec::new();
            let (.., exit) = tokio::try_join!(
                self.0.stream(id.clone(), Stdio::Stdout, &stdout),
                self.0.stream(id.clone(), Stdio::Stderr, &stderr),
                async { Ok(complaints.take(MAX_COMPLAINT).read_to_end(&mut complaint).await) },
                self.0.call(Call::Wait(id.clone())),
            )?;
            tcx_pki::Result::Ok((exit, complaint))
        };
        let (exit, complaint) = tokio::select! { never = feed => never, finished = finish => finished }?;
        self.0.call(Call::Delete(id)).await?;
        match exit {
            Some(Answer::Exit(exit)) if exit.status == 0 => Ok(()),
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

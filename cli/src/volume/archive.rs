//! `tcx volume import` and `export`: a VM of the owner's opens the volume, and runs no container.

use std::{
    convert::Infallible,
    fs::File,
    io::{self, IsTerminal, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use tcx_client::{
    Agent, Deploy, Identity, Route,
    host::Host,
    remote::{LOCAL, Settings},
};
use tcx_pki::{Name, random};
use tcx_policy::{ContainerRequest, Policy, volumes::Mount};
use tcx_proto::{
    agent::{Open, OpenVolume, TakeVolume, open::Archive, request::Call, response::Answer},
    common::{Empty, selector::Choice},
    deploy::volume::Condition,
    host::{AcquireRequest, AttachVolumeRequest, VmId, storage_client::StorageClient},
    refusal_of,
};
use tcx_transport::{ask, stream::Endpoint};
use tempfile::NamedTempFile;
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::{exec::interruption, hosts};

const HOST: &str = "the Host Service";
const RENEWAL: Duration = Duration::from_secs(2);
const STANDARD: &str = "-";

#[derive(clap::Args)]
pub struct Command {
    name: Name,
    /// The archive, which is not compressed; - is standard input or output
    #[arg(default_value = STANDARD)]
    file: PathBuf,
    /// One that `tcx host add` has added, or `local` [default: the volume's, else the one in use, else this machine]
    #[arg(long, value_name = "NAME")]
    host: Option<Name>,
}

struct Job<'a> {
    identity: &'a Identity,
    host: Host,
    vm: String,
    agent: Agent,
    volume: &'a Name,
}

pub async fn run(command: &Command, is_import: bool, identity: &Identity, deploy: &Deploy) -> Result<()> {
    let Command { name, file, .. } = command;
    let volume = deploy.volumes().await?.into_iter().find(|volume| volume.name == name.as_str());
    let volume =
        volume.with_context(|| format!("you have no volume {name}; `tcx volume create` makes one"))?;
    ensure!(
        volume.condition() != Condition::Open,
        "a VM has volume {name} open; stop its container, or use `tcx cp`"
    );
    let (is_standard, about) = (file == Path::new(STANDARD), || file.display().to_string());
    let is_terminal = if is_import { io::stdin().is_terminal() } else { io::stdout().is_terminal() };
    ensure!(!is_standard || !is_terminal, "an archive is not for a terminal; name a file, or use a pipe");

    let (mut reader, mut writer) = io::pipe()?;
    // An export replaces its file only when it is whole.
    let mut draft = None;
    let (copy, endpoint): (Box<dyn FnOnce() -> io::Result<u64> + Send>, _) = if is_import {
        let mut from: Box<dyn Read + Send> =
            if is_standard { Box::new(io::stdin()) } else { Box::new(File::open(file).with_context(about)?) };
        (
            Box::new(move || io::copy(&mut from, &mut writer)),
            Endpoint::source(Receiver::from_owned_fd(reader.into())?),
        )
    } else {
        let mut to: Box<dyn Write + Send> = Box::new(io::stdout());
        if !is_standard {
            let directory = std::path::absolute(file)?.parent().with_context(about)?.to_owned();
            to = Box::new(draft.insert(NamedTempFile::new_in(directory).with_context(about)?).reopen()?);
        }
        let copy = move || io::copy(&mut reader, &mut to).and_then(|bytes| to.flush().map(|()| bytes));
        (Box::new(copy), Endpoint::sink(Sender::from_owned_fd(writer.into())?))
    };
    // Not one of the runtime's threads, which a read of standard input would keep from ending.
    let (done, copied) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || done.send(copy()));

    let (host, vm) =
        (choose(command, &volume.host, identity).await?, format!("volume-{}", hex::encode(random::<8>())));
    let agent = Agent::as_owner(Route::Host { host: host.clone(), vm: vm.clone() }, identity);
    let (job, interrupted) = (Job { identity, host, vm, agent, volume: name }, interruption()?);
    job.acquire().await?;
    let work = async {
        let carry = async {
            job.open(deploy).await?;
            tokio::try_join!(job.carry(endpoint, is_import), async { copied.await?.with_context(about) })
        };
        let carried = tokio::select! { carried = carry => carried, _ = interrupted => Err(anyhow::anyhow!("interrupted")) };
        let closed = job.agent.call(Call::CloseVolumes(Empty {})).await;
        carried.and(closed.map_err(Into::into))
    };
    let outcome = tokio::select! { outcome = work => outcome, never = job.keep_leased() => match never {} };
    // Otherwise the VM ends with its lease, or with this process.
    let _ = async { ask(HOST, job.host.connect().await?.release(VmId { id: job.vm.clone() })).await }.await;
    outcome?;
    if let Some(draft) = draft {
        draft
            .as_file()
            .sync_all()
            .and_then(|()| draft.persist(file).map_err(|e| e.error))
            .with_context(about)?;
    }
    Ok(())
}

async fn choose(command: &Command, last: &str, identity: &Identity) -> Result<Host> {
    let settings = Settings::load(&Settings::path())?.unwrap_or_else(|| Settings::new(PathBuf::new()));
    let name = match &command.host {
        None if last.is_empty() => settings.in_use.as_ref(),
        None => settings.hosts.keys().find(|name| name.as_str() == last),
        Some(name) => Some(name).filter(|name| name.as_str() != LOCAL),
    };
    match name {
        Some(name) => Ok(identity.host_at(settings.address(name)?)),
        None => Ok(hosts::local().await.map(|(_, host)| host).context(
            "this needs a host: run it as root on the volume's own, or add that with `tcx host add`; for a volume on a claim, use `tcx cp`",
        )?),
    }
}

impl Job<'_> {
    async fn acquire(&self) -> Result<()> {
        let request = AcquireRequest {
            id: self.vm.clone(),
            end_with_caller: matches!(self.host, Host::Local(_)),
            attempt: random::<16>().into(),
            ..AcquireRequest::default()
        };
        self.host.connect().await?.acquire(request).await.map_err(refusal_of).context("cannot start a VM")?;
        Ok(())
    }

    async fn open(&self, deploy: &Deploy) -> Result<()> {
        let Self { identity, host, vm, agent, volume } = self;
        let request = ContainerRequest {
            persistent: [("/volume".into(), Mount::new((*volume).clone()))].into(),
            ..Default::default()
        };
        let selector = identity.one_off(Vec::new(), request, None)?.selector;
        agent.call(Call::Bind(selector.clone())).await?;
        if let (false, Some(Choice::OneOff(grant))) = (identity.name.is_host_owner(), &selector.choice) {
            let (route, key) = (
                Route::Host { host: host.clone(), vm: vm.clone() },
                agent.peer().await?.context("the VM has no key")?,
            );
            identity
                .confirm_bind(route.dial(true).await?, deploy, key, Policy::open(&deploy.domain, grant)?.id())
                .await?;
        }
        let Some(Answer::Volume(files)) =
            agent.call(Call::TakeVolume(TakeVolume { volume: volume.to_string(), replica: 0 })).await?
        else {
            bail!("the VM did not say which volume it needs");
        };
        let request = AttachVolumeRequest {
            vm: vm.clone(),
            owner: identity.name.to_string(),
            volume: Some(files),
            directory: String::new(),
        };
        let luns = ask(HOST, StorageClient::new(host.channel().await?).attach(request)).await?;
        agent
            .call(Call::OpenVolume(OpenVolume {
                volume: volume.to_string(),
                tags_lun: luns.tags,
                data_lun: luns.data,
            }))
            .await?;
        Ok(())
    }

    async fn carry(&self, endpoint: Endpoint, is_import: bool) -> Result<()> {
        let open =
            Open { archive: Some(Archive { volume: self.volume.to_string(), is_import }), ..Open::default() };
        let stream = self.agent.lane().await?.open(open).await?;
        tokio::try_join!(self.agent.call(Call::Archived(Empty {})), stream.run(&endpoint))?;
        Ok(())
    }

    async fn keep_leased(&self) -> Infallible {
        loop {
            if let (Host::Network { .. }, Ok(mut tenancy)) = (&self.host, self.host.tenancy().await) {
                // The work fails by itself if the VM ends.
                let _ = ask(HOST, tenancy.renew(VmId { id: self.vm.clone() })).await;
            }
            tokio::time::sleep(RENEWAL).await;
        }
    }
}

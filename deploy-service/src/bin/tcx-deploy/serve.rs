//! `tcx-deploy serve`.

use std::sync::Arc;

use anyhow::{Context, Result};
use tcx_daemon::monitor::{self, Monitored};
use tcx_deploy::Service;
use tokio::signal::unix::{SignalKind, signal};

use crate::{SIM_WARNING, config::Config};

pub async fn run(mut service: Service, config: Config) -> Result<()> {
    config.log.start();
    tcx_daemon::allow_many_files()?;
    service.lifetimes.root_vm = config.certificate_lifetime;
    service.calls_per_second = config.calls_per_second;
    config.acme.map(|server| service.use_acme(server)).transpose()?;
    let settings = service.settings()?;
    let listen = config
        .listen
        .unwrap_or_else(|| format!("0.0.0.0:{}", settings.address.rsplit(':').next().unwrap_or_default()));
    let listener =
        tokio::net::TcpListener::bind(&listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    if let Some(address) = &config.monitor {
        monitor::start(address, Arc::new(service.clone())).await?;
    }
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let domain = service.domain().id();
    tracing::info!(event = "serving", %domain, "serving domain {domain} on {listen}");
    if settings.acceptance.simulator_root.is_some() {
        tracing::warn!("{SIM_WARNING}");
    }
    if service.domain().is_on_one_machine() {
        tracing::warn!("{}", tcx_pki::Domain::NOT_HIDDEN);
    }
    if let Err(refusal) = service.readiness() {
        tracing::warn!("{refusal}");
    }
    tokio::select! { () = service.listen(listener) => {}, _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    Ok(())
}

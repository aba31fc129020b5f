//! `tcx grant`.

mod common;
mod expiry;
mod images;
mod list;
mod network;
mod pods;
mod secrets;
mod show;
mod terms;

use std::io::{self, Write};

use anyhow::Result;
use tcx_client::{Deploy, GrantRecord, Identity};
use tcx_pki::Digest;
use tcx_policy::{ContainerRequest, Plan, Terms, capabilities, secrets::Values};

use self::{common::Common, expiry::Expiry, terms::Request};

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    arg_required_else_help = true
)]
pub struct Command {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    request: Request,
    #[command(flatten)]
    network: network::Options,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    pods: pods::Request,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List your grants
    #[command(alias = "list")]
    Ls(list::Command),
    /// Explain a grant, and all that its host can still read or change
    Show {
        id: String,
        /// Print it as `tcx grant ls --json` does, with the values of variables
        #[arg(long)]
        json: bool,
    },
    /// Give a grant another expiry; its id stays
    Renew {
        id: String,
        /// A duration such as 30d, a time such as 2030-01-31T12:00:00Z, or never
        #[arg(long, value_name = "WHEN")]
        expires: Expiry,
    },
    /// Make a grant, and revoke another in the same step
    Replace {
        /// The grant to revoke
        id: String,
        #[command(flatten)]
        request: Box<Request>,
        #[command(flatten)]
        network: Box<network::Options>,
        #[command(flatten)]
        common: Common,
    },
    /// Stop new starts under grants; running containers go on
    #[command(alias = "rm")]
    Revoke {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

pub async fn run(command: Command, identity: &Identity) -> Result<()> {
    let deploy = identity.deploy().await?;
    let print = |id: Digest| Ok(writeln!(io::stdout(), "{id}")?);
    match command.action {
        None if command.pods.is_given() => pods::run(&command.pods, &command.common, identity, &deploy).await,
        None => {
            print(make(&command.request, &command.network, &command.common, None, identity, &deploy).await?)
        }
        Some(Action::Replace { id, request, network, common }) => {
            print(make(&request, &network, &common, Some(&id), identity, &deploy).await?)
        }
        Some(Action::Show { id, json }) => show::run(&id, json, &deploy).await,
        Some(Action::Ls(command)) => list::run(&command, &deploy).await,
        Some(Action::Renew { id, expires }) => {
            print(identity.renew_grant(&deploy, &id, expires.at(deploy.now().await?)).await?)
        }
        Some(Action::Revoke { ids }) => {
            for id in ids {
                print(deploy.revoke_grant(&id).await?)?;
            }
            Ok(())
        }
    }
}

async fn make(
    request: &Request,
    network: &network::Options,
    common: &Common,
    replaces: Option<&str>,
    identity: &Identity,
    deploy: &Deploy,
) -> Result<Digest> {
    let (location, network) = (request.location()?, network.terms()?);
    let image = identity.own_image(tcx_image::read_manifest(location).await?, location.to_string())?;
    let terms = Terms { containers: vec![request.container(image.id)?], network, ..common.terms(identity) };
    for container in &terms.containers {
        let shares = container.shares.keys().map(|path| (path.clone(), false)).collect();
        let (request, values) = (
            ContainerRequest { shares, ..ContainerRequest::default() },
            Values::blank(container.secret_names()),
        );
        let plan = Plan::with_secrets(&image.config, container, &request, &values)?;
        if terms.network.has_sockets() {
            plan.with_socket()?;
        }
        let escaping = capabilities::escaping(&container.capabilities);
        if !escaping.is_empty() {
            eprintln!(
                "tcx: warning: with {}, the container can take over its VM, and read its keys",
                escaping.join(" and ")
            );
        }
    }

    let (now, known) = (deploy.now().await?, deploy.grants_of(image.id).await?);
    let expires = common.expiry(&terms, &known, now)?;
    common::warn_if_exposed(deploy, now).await?;
    crate::secret::warn_of_unset(&terms, deploy).await?;
    crate::volume::warn_of_absent(&terms, deploy).await?;
    let id = identity.put_grant(deploy, &terms, expires, &[image], replaces).await?;

    let mut others =
        known.iter().filter(|record| record.policy.id() != id && record.policy.terms().pod.is_none());
    let is_replaced =
        |record: &GrantRecord| replaces.is_some_and(|old| record.policy.id().to_string().starts_with(old));
    if others.any(|record| list::state(record, now) == list::ACTIVE && !is_replaced(record)) {
        eprintln!(
            "tcx: the image has other grants too. A host for which several are good must name one, as in `--annotation io.tcx.grant={}`, and \
             cannot restart a container that names none",
            id.short()
        );
    }
    Ok(id)
}

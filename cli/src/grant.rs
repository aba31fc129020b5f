//! `tcx grant`.

mod check;
mod common;
mod expiry;
pub mod export;
mod images;
mod list;
mod network;
mod pods;
mod secrets;
pub mod show;
mod terms;
mod values;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use tcx_client::{Deploy, GrantRecord, Login};
use tcx_pki::{Digest, Power};
use tcx_policy::{ContainerRequest, Plan, Terms, capabilities, secrets::Values};

pub use self::expiry::Expiry;
use self::{common::Common, terms::Request};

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
    /// Print what customers and clients should expect of grants, for `tcx grant check` and `tcx verify`
    Export {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// List every way in which pods differ from their grants, offline and with no identity
    Check(check::Command),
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

pub async fn run(command: Command, login: impl Fn() -> tcx_pki::Result<Login>) -> Result<ExitCode> {
    let connect = async || {
        let login = login()?.with(Power::Grant)?;
        login.deploy().await.map(|deploy| (login, deploy))
    };
    let print = |id: Digest| writeln!(io::stdout(), "{id}");
    match command.action {
        None => {
            let (login, deploy) = connect().await?;
            match command.pods.is_given() {
                true => pods::run(&command.pods, &command.common, &login, &deploy).await?,
                false => print(
                    make(&command.request, &command.network, &command.common, None, &login, &deploy).await?,
                )?,
            }
        }
        Some(Action::Replace { id, request, network, common }) => {
            let (login, deploy) = connect().await?;
            print(make(&request, &network, &common, Some(&id), &login, &deploy).await?)?
        }
        Some(Action::Show { id, json }) => show::run(&id, json, &connect().await?.1).await?,
        Some(Action::Ls(command)) => list::run(&command, &connect().await?.1).await?,
        Some(Action::Export { ids }) => {
            io::stdout().write_all(&export::text(&ids, &connect().await?.1).await?)?
        }
        Some(Action::Check(command)) => return check::run(&command),
        Some(Action::Renew { id, expires }) => {
            let (login, deploy) = connect().await?;
            print(login.renew_grant(&deploy, &id, expires.at(deploy.now().await?)).await?)?
        }
        Some(Action::Revoke { ids }) => {
            let (_, deploy) = connect().await?;
            for id in ids {
                print(deploy.revoke_grant(&id).await?)?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn make(
    request: &Request,
    network: &network::Options,
    common: &Common,
    replaces: Option<&str>,
    identity: &Login,
    deploy: &Deploy,
) -> Result<Digest> {
    let (location, network) = (request.location()?, network.terms()?);
    let image = identity.own_image(tcx_image::read_manifest(location).await?, location.to_string())?;
    let terms =
        Terms { containers: vec![request.container(image.id)?], network, ..common.terms(identity) }.settled();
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
    let id = identity.put_grant(deploy, &terms, expires, std::slice::from_ref(&image), replaces).await?;
    export::keep_origin(image.id, tcx_image::read_origin(location, image.key()).await, deploy).await;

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

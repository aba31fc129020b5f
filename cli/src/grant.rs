//! `tcx grant`.

mod expiry;
mod list;
mod terms;

use std::io::{self, Write};

use anyhow::Result;
use tcx_client::{Deploy, Identity};
use tcx_pki::Digest;
use tcx_policy::{ContainerRequest, Plan, capabilities};

use self::{expiry::Expiry, terms::Request};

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
}

#[derive(clap::Subcommand)]
enum Action {
    /// List your grants
    #[command(alias = "list")]
    Ls(list::Command),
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
        None => print(make(command.request, None, identity, &deploy).await?),
        Some(Action::Replace { id, request }) => print(make(*request, Some(&id), identity, &deploy).await?),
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
    request: Request,
    replaces: Option<&str>,
    identity: &Identity,
    deploy: &Deploy,
) -> Result<Digest> {
    let location = request.location()?;
    let image = identity.own_image(tcx_image::read_manifest(location).await?, location.to_string())?;
    let terms = request.terms(identity, image.id)?;
    for container in &terms.containers {
        Plan::new(&image.config, container, &ContainerRequest::default())?;
        let escaping = capabilities::escaping(&container.capabilities);
        if !escaping.is_empty() {
            eprintln!(
                "tcx: warning: with {}, the container can take over its VM, and read its keys",
                escaping.join(" and ")
            );
        }
    }

    let (now, image_id) = (deploy.now().await?, image.id);
    let id = identity.put_grant(deploy, &terms, request.expires.at(now), &[image], replaces).await?;
    let live = deploy
        .grants_of(image_id)
        .await?
        .iter()
        .filter(|record| list::state(record, now) == list::ACTIVE)
        .count();
    if live > 1 {
        eprintln!(
            "tcx: the image now has {live} grants, so a host must name this one: --annotation io.tcx.grant={}",
            id.short()
        );
    }
    Ok(id)
}

//! `tcx credential`, and the variable that holds one.

use std::{
    env,
    io::{self, Write},
    path::Path,
};

use anyhow::Result;
use serde_json::json;
use tcx_client::{Identity, Login};
use tcx_pki::{Name, Power, Scope, Time, require};
use tcx_proto::deploy::credential_list::Entry;

use crate::{grant::Expiry, table};

const VARIABLE: &str = "TCX_CREDENTIAL";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make one, and print it. With that in TCX_CREDENTIAL, tcx acts as you within its limits
    Create {
        /// What the audit log calls it
        name: Name,
        /// Any of seal, grant, logs and exec
        #[arg(long, required = true, value_name = "POWER,...", value_delimiter = ',')]
        allow: Vec<Power>,
        /// A duration such as 90d, or a time such as 2030-01-31T12:00:00Z [default: ten years]
        #[arg(long, value_name = "WHEN")]
        expires: Option<Expiry>,
    },
    /// List yours
    #[command(alias = "list")]
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// End one at once, in running VMs too. The grants that it made stay
    #[command(alias = "rm")]
    Revoke { name: Name },
}

/// The credential in the environment, or else the identity in `home`.
pub fn login(home: &Path) -> tcx_pki::Result<Login> {
    let Some(text) = env::var_os(VARIABLE) else { return Login::of(Identity::load(home)?) };
    // A secret that CI lacks arrives empty, and must not make way for a stronger identity.
    require!(
        !text.is_empty(),
        BadToken,
        "{VARIABLE} is empty; set it to what `tcx credential create` printed, or unset it"
    );
    text.to_string_lossy().parse().map_err(|e: tcx_pki::Refusal| e.context(VARIABLE))
}

pub async fn run(command: Command, login: &Login) -> Result<()> {
    let (deploy, mut out) = (login.deploy().await?, io::stdout());
    let now = deploy.now().await?;
    match command {
        Command::Create { name, allow, expires } => {
            let scope = Scope { name, powers: allow.into_iter().collect() };
            writeln!(
                out,
                "{}",
                *login.create_credential(&scope, expires.and_then(|when| when.at(now))).await?
            )?;
            eprintln!("Keep this secret, and give it to tcx as {VARIABLE}. It cannot be shown again.");
        }
        Command::Ls { json: true } => {
            let object = |entry: Entry| {
                let [name, state, allow, created, expires] = row(&entry, now);
                let allow: Vec<_> = allow.split(',').collect();
                json!({"name": name, "state": state, "allow": allow, "created": created, "expires": expires, "key": entry.key})
            };
            writeln!(
                out,
                "{:#}",
                deploy.credentials().await?.into_iter().map(object).collect::<serde_json::Value>()
            )?;
        }
        Command::Ls { json: false } => {
            let entries = deploy.credentials().await?;
            table::write(
                out,
                ["NAME", "STATE", "ALLOWS", "CREATED", "EXPIRES"],
                entries.iter().map(|one| row(one, now)),
            )?;
        }
        Command::Revoke { name } => {
            deploy.revoke_credential(&name).await?;
            eprintln!(
                "Credential {name} is revoked. `tcx audit` shows what it did; any grants that it made stay."
            );
        }
    }
    Ok(())
}

fn row(Entry { name, powers, created, expires, revoked, .. }: &Entry, now: Time) -> [String; 5] {
    let state = match revoked {
        true => "revoked",
        false if Time(*expires) < now => "expired",
        false => "active",
    };
    [name.clone(), state.into(), powers.clone(), Time(*created).to_string(), Time(*expires).to_string()]
}

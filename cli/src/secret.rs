//! `tcx secret`.

use std::io::{self, IsTerminal, Read, Write};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tcx_client::{Deploy, Identity};
use tcx_policy::{
    Terms,
    secrets::{MAX_BYTES, SecretName},
};

use crate::table;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store standard input, byte for byte, under this name; a file secret changes in running containers too
    Set { name: SecretName },
    /// List your secrets' names; no command gives a value back
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove secrets; running containers keep what they have
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<SecretName>,
    },
}

pub async fn run(command: Command, identity: &Identity) -> Result<()> {
    let deploy = identity.deploy().await?;
    match command {
        Command::Set { name } => deploy.set_secret(&name, &read_value(&name)?).await?,
        Command::Ls { json: true } => {
            let all = deploy.secrets().await?.into_iter();
            let all: Vec<_> =
                all.map(|(name, time)| json!({"name": name, "changed": time.to_string()})).collect();
            writeln!(io::stdout(), "{:#}", json!(all))?
        }
        Command::Ls { json: false } => {
            let rows =
                deploy.secrets().await?.into_iter().map(|(name, time)| [name.to_string(), time.to_string()]);
            table::write(io::stdout(), ["NAME", "CHANGED"], rows)?
        }
        Command::Rm { names } => {
            for name in names {
                deploy.remove_secret(&name).await?;
            }
        }
    }
    Ok(())
}

pub async fn warn_of_unset(terms: &Terms, deploy: &Deploy) -> Result<()> {
    let wanted = terms.secret_names();
    if !wanted.is_empty() {
        let set = deploy.secrets().await?;
        for name in wanted.into_iter().filter(|name| !set.contains_key(*name)) {
            eprintln!(
                "tcx: warning: no container of this grant starts until you run `tcx secret set {name}`"
            );
        }
    }
    Ok(())
}

fn read_value(name: &SecretName) -> Result<Vec<u8>> {
    ensure!(
        !io::stdin().is_terminal(),
        "the value comes on standard input, as in `printf %s \"$VALUE\" | tcx secret set {name}` or `tcx secret set {name} <FILE`"
    );
    let mut value = Vec::new();
    io::stdin().take(MAX_BYTES as u64 + 1).read_to_end(&mut value).context("cannot read the value")?;
    // The command before it in a pipeline has probably failed.
    ensure!(!value.is_empty(), "standard input is empty, so the secret {name} is left as it was");
    if value.iter().position(|&byte| byte == b'\n') == Some(value.len() - 1) {
        eprintln!("tcx: warning: the newline at its end is part of the secret; `printf %s` adds none");
    }
    Ok(value)
}

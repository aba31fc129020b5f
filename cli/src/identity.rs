//! `tcx enrol` and `tcx identity`.

use std::{
    io::{self, Write},
    path::Path,
};

use anyhow::Result;
use serde_json::json;
use tcx_client::Identity;
use tcx_layer::OwnerSecret;
use tcx_pki::Role;

use crate::domain::note_one_machine;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show who you are, in which domain, and with which key
    Show {
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Replace your key and your secret. What you sealed and granted before still opens
    Rotate,
    /// Get a new certificate for the same key, after the domain has rotated its intermediates
    Renew,
}

/// A token as it was typed, or for `-` from standard input.
pub fn token_text(argument: String) -> io::Result<String> {
    if argument == "-" { io::read_to_string(io::stdin()) } else { Ok(argument) }
}

pub async fn enrol(token: String, home: &Path) -> Result<()> {
    let Identity { name, credential, .. } = Identity::enrol(&token_text(token)?.parse()?, home).await?;
    eprintln!("You are owner {name} in domain {}.", credential.domain.id().short());
    eprintln!(
        "Back up {}: nothing else can grant the images that you seal, or open their logs.",
        home.display()
    );
    Ok(())
}

pub async fn run(command: Command, home: &Path) -> Result<()> {
    match command {
        Command::Show { json } => return show(&crate::credential::login(home)?.into_identity(), json),
        Command::Renew => drop(Identity::renew(home).await?),
        Command::Rotate => {
            Identity::rotate(home).await?;
            eprintln!(
                "Your earlier key is retired. Back up {} again, and replace every copy of it.",
                home.display()
            );
            eprintln!(
                "If someone else had that key: check `tcx audit` and `tcx grant ls`, revoke each of `tcx credential ls`, seal and grant your images again, and restart your containers, which still obey it."
            );
        }
    }
    Ok(())
}

fn show(Identity { name, credential, secret, deploy_address, .. }: &Identity, as_json: bool) -> Result<()> {
    let own = credential.domain.verify_undated(&credential.chain, Role::Owner)?;
    let (domain, key, epoch, expires) =
        (credential.domain.id(), own.key.id(), secret.epoch & !OwnerSecret::DELEGATED, own.validity.until);
    note_one_machine(&credential.domain);
    let text = if as_json {
        let expires = expires.to_string();
        let mut data = json!({"owner": name, "domain": domain, "address": deploy_address, "key": key, "epoch": epoch, "expires": expires});
        own.scope
            .iter()
            .for_each(|scope| data["credential"] = json!({"name": scope.name, "allow": scope.listed()}));
        format!("{data:#}")
    } else {
        let scope =
            own.scope.map(|scope| format!("\ncredential\t{}\nallows\t{}", scope.name, scope.listed()));
        let scope = scope.unwrap_or_default();
        format!(
            "owner\t{name}\ndomain\t{domain}\naddress\t{deploy_address}\nkey\t{key}\nepoch\t{epoch}\nexpires\t{expires}{scope}"
        )
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

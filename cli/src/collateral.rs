//! `tcx collateral`: a bundle, for a host with no network or for `tcx verify`.

use std::{
    io::{self, Write},
    path::PathBuf,
    time::SystemTime,
};

use anyhow::{Result, anyhow};
use tcx_collateral::{Bundle, Failure, Need, Vendors};
use tcx_evidence::snp::Product;
use tcx_pki::refusal;

use crate::files;

#[derive(clap::Args)]
pub struct Command {
    /// What to fetch, as a host's message names it
    #[arg(value_name = "NAME", required_unless_present = "evidence")]
    needs: Vec<Need>,
    /// Fetch what this report or quote needs
    #[arg(long, value_name = "FILE")]
    evidence: Vec<PathBuf>,
    /// Milan, Genoa or Turin, for a report of version 2
    #[arg(long)]
    product: Option<Product>,
    /// AMD's key distribution service
    #[arg(long, value_name = "URL", default_value = Vendors::KDS)]
    kds: String,
    /// Intel's provisioning certification service, or a PCCS
    #[arg(long, value_name = "URL", default_value = Vendors::PCS)]
    pcs: String,
}

pub async fn run(Command { mut needs, evidence, product, kds, pcs }: Command) -> Result<()> {
    for path in &evidence {
        let masked =
            || Err(refusal!(Unsupported, "it names no chip; give the NAME from its host's message instead"));
        needs.extend(
            Need::of(&files::evidence(path)?, product, masked).map_err(|e| e.context(path.display()))?,
        );
    }
    // A VCEK is of no use without its chain and CRL.
    let chains: Vec<_> = needs.iter().filter_map(Need::chain).collect();
    let (vendors, mut bundle) = (Vendors::new(&kds, &pcs)?, Bundle::default());
    for need in needs.iter().chain(&chains) {
        if bundle.get(need).is_none() {
            let item = vendors.fetch(need, SystemTime::now().into()).await.map_err(
                |Failure { reason, retry_after }| {
                    let wait = retry_after
                        .map(|pause| format!("; try again in {} s", pause.as_secs()))
                        .unwrap_or_default();
                    anyhow!("cannot fetch {need}: {reason}{wait}")
                },
            )?;
            eprintln!("{need} lasts until {}", item.expires);
            bundle.items.insert(need.to_string(), item);
        }
    }
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&bundle)?)?)
}

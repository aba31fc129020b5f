//! `tcx-deploy accept`.

use std::io::Write;

use anyhow::Result;
use serde_json::json;
use tcx_deploy::Service;
use tcx_evidence::{
    Acceptance,
    snp::{Floor, Product, Tcb},
    tdx::{self, TcbStatus},
};

use crate::effects;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Choice {
    Accept,
    Refuse,
}

#[derive(clap::Args)]
pub struct Command {
    /// The oldest SEV-SNP firmware of a product, as in Milan:snp=24,microcode=213; other parts stay
    #[arg(long, value_name = "PRODUCT:LEVELS")]
    floor: Vec<Floor>,
    /// Remove a product's floor, and so refuse the product
    #[arg(long, value_name = "PRODUCT")]
    no_floor: Vec<Product>,
    /// SEV-SNP evidence that comes without AMD's CRL
    #[arg(long, value_name = "CHOICE")]
    missing_crl: Option<Choice>,
    /// SEV-SNP evidence that names no chip, only a provider's fleet
    #[arg(long, value_name = "CHOICE")]
    unnamed_chip: Option<Choice>,
    /// The whole list of TDX statuses; UpToDate is always on it
    #[arg(long, value_name = "STATUS", value_delimiter = ',', value_parser = tdx::parse_status)]
    tcb_status: Option<Vec<TcbStatus>>,
    /// Change nothing, and say which hosts it would shut out or let in
    #[arg(long)]
    dry_run: bool,
    /// Print a JSON object: `acceptance`, and after a dry run `hosts`
    #[arg(long)]
    json: bool,
}

pub fn run(command: Command, service: &Service, out: &mut impl Write) -> Result<()> {
    let change = |acceptance: &mut Acceptance| {
        acceptance.floors.retain(|product, _| !command.no_floor.contains(product));
        command.floor.iter().for_each(|floor| floor.set_in(&mut acceptance.floors));
        acceptance.require_crl =
            command.missing_crl.map_or(acceptance.require_crl, |choice| choice == Choice::Refuse);
        acceptance.allow_unnamed_chip =
            command.unnamed_chip.map_or(acceptance.allow_unnamed_chip, |choice| choice == Choice::Accept);
        if let Some(statuses) = command.tcb_status {
            acceptance.tcb_statuses =
                statuses.into_iter().filter(|status| *status != TcbStatus::UpToDate).collect();
        }
    };
    if !command.dry_run {
        let acceptance = service.accept(change)?;
        return if command.json {
            Ok(writeln!(out, "{:#}", json!({"acceptance": acceptance}))?)
        } else {
            show(&acceptance, out)
        };
    }
    let (rules, found) = service.dry_run(|rules| {
        change(&mut rules.acceptance);
        Ok(())
    })?;
    if command.json {
        return Ok(writeln!(
            out,
            "{:#}",
            json!({"acceptance": rules.acceptance, "hosts": effects::as_json(&found)})
        )?);
    }
    show(&rules.acceptance, out)?;
    Ok(effects::show(&found, out)?)
}

fn show(accepted: &Acceptance, out: &mut impl Write) -> Result<()> {
    let word = |is_accepted| if is_accepted { "accept" } else { "refuse" };
    for product in Product::ALL {
        let floor =
            accepted.floors.get(&product).map_or_else(|| "none, so it is refused".into(), Tcb::to_string);
        writeln!(out, "floor {product}\t{floor}")?;
    }
    writeln!(out, "missing-crl\t{}", word(!accepted.require_crl))?;
    writeln!(out, "unnamed-chip\t{}", word(accepted.allow_unnamed_chip))?;
    writeln!(
        out,
        "tcb-status\tUpToDate{}",
        accepted.tcb_statuses.iter().map(|status| format!(",{status}")).collect::<String>()
    )?;
    Ok(writeln!(
        out,
        "sim\t{}",
        if accepted.simulator_root.is_some() { "accept (simulated: not confidential)" } else { "refuse" }
    )?)
}

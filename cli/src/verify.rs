//! `tcx verify`: a saved report or quote, offline. Its modules check a bundle, and a service.

mod bundle;
mod fetch;
mod powers;
mod service;

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tcx_client::Identity;
use tcx_collateral::{Bundle, Need};
use tcx_evidence::{
    Acceptance, Appraisal, Check, Evidence, Format, Statement, input,
    snp::Floor,
    tdx::{self, TcbStatus},
};
use tcx_pki::{Code, Time, refusal, require};

use crate::{checklist, files};

const BOM: &[u8] = b"\xef\xbb\xbf";
const SNP: &str = "SEV-SNP";
const TDX: &str = "TDX";

#[derive(clap::Args)]
pub struct Command {
    /// An SEV-SNP report or a TDX quote, raw, in hex or in base64; or a bundle from a container's socket; - for standard input
    #[arg(long, value_name = "FILE", required_unless_present = "url", conflicts_with = "service")]
    evidence: Option<PathBuf>,
    /// AMD's certificates and CRL, in PEM or DER: files, or a directory
    #[arg(long, value_name = "PATH", num_args = 1..)]
    certs: Vec<PathBuf>,
    /// Intel's collateral as JSON, AMD's CRL, or a bundle from `tcx collateral`
    #[arg(long, value_name = "FILE")]
    collateral: Option<PathBuf>,
    /// Judge dates at this time [default: now]
    #[arg(long, value_name = "RFC3339")]
    at: Option<Time>,
    /// Accept a VM that its host can read
    #[arg(long)]
    allow_debug: bool,
    /// Require this launch digest or MRTD
    #[arg(long, value_name = "HEX")]
    measurement: Option<String>,
    /// Require this report data, padded with zeros
    #[arg(long, value_name = "HEX")]
    report_data: Option<String>,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,

    /// Require this VMPL
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=3), help_heading = SNP)]
    vmpl: Option<u32>,
    /// Require this firmware, as in Milan:snp=24,microcode=213; a product with no floor then fails
    #[arg(long, value_name = "PRODUCT:LEVELS", help_heading = SNP)]
    floor: Vec<Floor>,
    /// Fail if there is no CRL
    #[arg(long, help_heading = SNP)]
    require_crl: bool,
    /// Fail if the report names no chip
    #[arg(long, help_heading = SNP)]
    require_chip: bool,

    /// Accept these statuses besides UpToDate
    #[arg(long, value_name = "STATUS", value_delimiter = ',', value_parser = tdx::parse_status, help_heading = TDX)]
    allow_tcb_status: Vec<TcbStatus>,

    #[command(flatten)]
    bundle: bundle::Options,
    #[command(flatten)]
    service: service::Options,
}

impl Command {
    /// Whether it has an option that is only for a bare report or quote.
    fn has_own_acceptance(&self) -> bool {
        let lists = self.certs.len() + self.floor.len() + self.allow_tcb_status.len();
        let flags = self.allow_debug || self.require_crl || self.require_chip;
        lists > 0 || flags || self.collateral.is_some() || self.vmpl.is_some()
    }

    /// The checks of `--measurement` and `--report-data`, if they are given.
    fn required(
        &self,
        measurement: &[u8],
        data: &[u8],
    ) -> Result<Vec<(&'static str, tcx_pki::Result<String>)>> {
        let mut checks = Vec::new();
        for (name, wanted, found) in
            [("measurement", &self.measurement, measurement), ("report_data", &self.report_data, data)]
        {
            if let Some(wanted) = wanted {
                let wanted = input::hex(wanted).filter(|wanted| (1..=found.len()).contains(&wanted.len()));
                let wanted = wanted
                    .with_context(|| format!("the {name} must be up to {} bytes, in hex", found.len()))?;
                checks.push((name, compare(wanted, found)));
            }
        }
        Ok(checks)
    }
}

pub async fn run(command: &Command, identity: impl Fn() -> tcx_pki::Result<Identity>) -> Result<ExitCode> {
    let Some(path) = &command.evidence else { return service::run(command).await };
    let file = files::read(path);
    let text = file.as_deref().map(|file| file.strip_prefix(BOM).unwrap_or(file).trim_ascii_start());
    if let Ok(json @ [b'{', ..]) = text {
        let statement = Statement::parse(json)
            .map_err(Into::into)
            .inspect_err(|error| print_unreadable(command, error))?;
        return bundle::run(command, &statement, identity());
    }
    ensure!(
        command.bundle == bundle::Options::default(),
        "--domain, --owner, --grant and --image are for an application's bundle, and {} is none; check how it was saved",
        path.display()
    );
    let mut acceptance = Acceptance {
        allow_debug: command.allow_debug,
        vmpl: command.vmpl,

        require_floor: !command.floor.is_empty(),
        require_crl: command.require_crl,
        allow_unnamed_chip: !command.require_chip,
        tcb_statuses: command.allow_tcb_status.clone(),
        ..Acceptance::for_inspection()
    };
    command.floor.iter().for_each(|floor| floor.set_in(&mut acceptance.floors));
    let evidence = file
        .and_then(|file| gather(command, path, &file))
        .inspect_err(|error| print_unreadable(command, error))?;
    let mut appraisal =
        acceptance.appraise(&evidence, command.at.unwrap_or_else(|| SystemTime::now().into()));
    if let Some(claims) = appraisal.claims.clone() {
        for (name, result) in command.required(&claims.measurement.0, &claims.report_data)? {
            appraisal.add(name, result);
        }
    }

    let mut out = io::stdout();
    if command.json {
        writeln!(out, "{:#}", as_json(&appraisal))?;
    } else {
        describe(&appraisal, &mut out)?;
    }
    let Err(refusal) = appraisal.accepted() else { return Ok(ExitCode::SUCCESS) };
    let has_level = appraisal.tcb_status.as_deref().is_some_and(|status| tdx::parse_status(status).is_ok());
    let cure = match appraisal
        .checks()
        .iter()
        .find(|check| check.code.is_some())
        .map(|check| (check.name, refusal.code))
    {
        Some(("signature", Code::MissingCollateral)) => {
            "give it with --certs, or fetch it with `tcx collateral` for --collateral"
        }
        Some((_, Code::MissingCollateral)) => "give it with --collateral; `tcx collateral` fetches it",
        Some((_, Code::ExpiredCertificate)) => {
            "fetch current collateral with `tcx collateral`, or judge old evidence --at its own time"
        }
        Some(("debug", _)) => "--allow-debug accepts it",
        Some(("firmware", _)) => "update the host's firmware, or give another --floor",
        Some(("tcb_status", _)) if has_level => {
            "update the host's firmware, or accept the status with --allow-tcb-status"
        }
        Some(("tcb_status", _)) => "update the host's firmware",
        _ => "",
    };
    eprintln!("tcx: {refusal}");
    if !cure.is_empty() {
        eprintln!("tcx: {cure}");
    }
    Ok(ExitCode::FAILURE)
}

/// The error itself is reported too.
fn print_unreadable(command: &Command, error: &anyhow::Error) {
    if command.json {
        let checks = [Check::new("format", Err(refusal!(Malformed, "{error:#}")))];
        let _ = writeln!(io::stdout(), "{:#}", json!({"ok": false, "checks": checks}));
    }
}

fn gather(command: &Command, path: &Path, file: &[u8]) -> Result<Evidence> {
    let mut evidence = input::evidence(file).with_context(|| path.display().to_string())?;
    for path in &command.certs {
        add_certificates(&mut evidence, path)?;
    }
    if let Some(path) = &command.collateral {
        let file = files::read(path)?;
        let text = file.strip_prefix(BOM).unwrap_or(&file);
        if serde_json::from_slice::<serde_json::Value>(text).is_ok_and(|json| json.get("items").is_some()) {
            add_bundle(&mut evidence, &Bundle::parse(text)?)?;
        } else if evidence.format == Format::Tdx {
            evidence.collateral = text.into();
        } else {
            ensure!(
                evidence.add_certificates(&file),
                "{} is neither AMD's CRL nor a bundle, and the evidence is an SEV-SNP report",
                path.display()
            );
        }
    }
    Ok(evidence)
}

/// A directory may hold other files too.
fn add_certificates(evidence: &mut Evidence, path: &Path) -> Result<()> {
    let mut found = false;
    if path.is_dir() {
        let entries = fs::read_dir(path)
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>());
        let mut paths = entries.with_context(|| format!("cannot list {}", path.display()))?;
        paths.sort();
        for path in paths
            .iter()
            .filter(|path| path.metadata().is_ok_and(|file| file.is_file() && file.len() <= files::MAX_BYTES))
        {
            found |= evidence.add_certificates(&files::read(path)?);
        }
    } else {
        found = evidence.add_certificates(&files::read(path)?);
    }
    ensure!(
        found || (path.is_dir() && evidence.format == Format::Tdx),
        "{} holds no certificate or CRL, in PEM or DER",
        path.display()
    );
    Ok(())
}

/// A report may not say which product or chip it is from, so all of AMD's items that could be its own are offered.
fn add_bundle(evidence: &mut Evidence, bundle: &Bundle) -> Result<()> {
    let products = bundle.items.keys().filter_map(|name| {
        if let Ok(Need::Vcek(product, chip, _)) = name.parse() { Some((Some(product), chip)) } else { None }
    });
    let bare = evidence.clone();
    for (product, chip) in products.chain([(None, Vec::new())]) {
        let needs = Need::of(&bare, product, || Ok(chip)).unwrap_or_default();
        if let Some(items) = needs
            .iter()
            .map(|need| bundle.get(need))
            .collect::<Option<Vec<_>>>()
            .filter(|items| !items.is_empty())
        {
            items.iter().for_each(|item| item.add_to(evidence));
            return Ok(());
        }
    }
    anyhow::bail!("the bundle has nothing for this evidence; make one with `tcx collateral --evidence FILE`")
}

fn compare(mut wanted: Vec<u8>, found: &[u8]) -> tcx_pki::Result<String> {
    wanted.resize(found.len(), 0);
    require!(
        wanted == found,
        BadEvidence,
        "the evidence has {}, and {} was required",
        hex::encode(found),
        hex::encode(wanted)
    );
    Ok("as required".into())
}

fn as_json(appraisal: &Appraisal) -> serde_json::Value {
    let claims = appraisal.claims.as_ref();
    let mut json = json!({
        "ok": appraisal.accepted().is_ok(),
        "platform": appraisal.platform,
        "measurement": claims.map(|claims| claims.measurement),
        "report_data": claims.map(|claims| hex::encode(claims.report_data)),
        "host_data": claims.map(|claims| hex::encode(&claims.host_data)),
        "tcb_status": appraisal.tcb_status,
        "checks": appraisal.checks(),
    });
    appraisal.details.iter().for_each(|(name, value)| json[name] = value.clone());
    json
}

fn describe(appraisal: &Appraisal, out: &mut impl Write) -> io::Result<()> {
    checklist::write(out, appraisal.checks())?;
    if let Some(claims) = &appraisal.claims {
        writeln!(out, "Measurement: {}", claims.measurement)?;
        writeln!(out, "Report data: {}", hex::encode(claims.report_data))?;
        writeln!(out, "Host data:   {}", hex::encode(&claims.host_data))?;
    }
    let verdict = if appraisal.accepted().is_ok() { "Genuine and acceptable" } else { "NOT accepted" };
    writeln!(out, "{verdict}: {}.", appraisal.platform.describe())
}

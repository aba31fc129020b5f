//! `tcx verify URL`: a running service, by someone who is in no domain.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tcx_client::outside::{self, Demands, Finding};
use tcx_evidence::Reference;
use tcx_hardware::release::Values;
use tcx_policy::network::Door;
use url::Url;

use super::{Command, bundle, fetch, powers};
use crate::{checklist, files, grant::export};

const HEADING: &str = "A running service";

#[derive(clap::Args)]
#[group(id = "service", requires = "url")]
pub struct Options {
    /// https://HOST[:PORT][/PATH]
    #[arg(value_parser = url, requires = "expect")]
    url: Option<Url>,
    /// From its owner's `tcx grant export`. During a rollout, give both releases'
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    expect: Vec<PathBuf>,
    /// The guests that you trust, in place of those in the file: a release's directory, or what `tcx measure` printed
    #[arg(long, value_name = "PATH", help_heading = HEADING)]
    release: Option<PathBuf>,
    /// Accept a grant that leaves its owner any of exec, cp and port-forward
    #[arg(long, value_name = "WHAT,...", value_delimiter = ',', help_heading = HEADING)]
    allow_owner: Vec<Door>,
    /// Accept a domain of simulated VMs, which proves nothing
    #[arg(long, help_heading = HEADING)]
    allow_sim: bool,
    /// Connect here, in place of the URL's host and port
    #[arg(long, value_name = "HOST:PORT", value_parser = address, help_heading = HEADING)]
    connect: Option<String>,
    /// Then GET the URL on the very connection that was verified, and print the answer. The verdict goes to standard error
    #[arg(long, conflicts_with = "json", help_heading = HEADING)]
    fetch: bool,
    /// The same, but POST this file; - for standard input
    #[arg(long, value_name = "FILE", conflicts_with = "json", help_heading = HEADING)]
    post: Option<PathBuf>,
    /// For that request
    #[arg(short = 'H', long, value_name = "NAME: VALUE", value_parser = fetch::header, help_heading = HEADING)]
    header: Vec<fetch::Header>,
}

fn url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "https" && url.has_host());
    url.context("write https://HOST, or for a saved report, --evidence FILE")
}

fn address(text: &str) -> Result<String> {
    ensure!(text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()), "write HOST:PORT");
    Ok(text.into())
}

pub async fn run(command: &Command) -> Result<ExitCode> {
    let options = &command.service;
    let values = [
        command.measurement.is_some(),
        command.report_data.is_some(),
        command.collateral.is_some(),
        command.vmpl.is_some(),
    ];
    let is_for_file =
        values.contains(&true) || !command.certs.is_empty() || command.allow_debug || command.require_chip;
    ensure!(
        !is_for_file && command.bundle == bundle::Options::default(),
        "a service is judged by --expect; leave out the options that are for --evidence"
    );
    let is_fetching = options.fetch || options.post.is_some();
    ensure!(is_fetching || options.header.is_empty(), "--header is for --fetch or --post; add one");
    let (exports, body) =
        (export::read(&options.expect)?, options.post.as_deref().map(files::read).transpose()?);
    let demands = Demands {
        allow_sim: options.allow_sim,
        allow_owner: options.allow_owner.iter().copied().collect(),
        release: options.release.as_deref().map(release).transpose()?,
        floors: command.floor.clone(),
        require_crl: command.require_crl,
        tcb_statuses: command.allow_tcb_status.clone(),
    };
    let url = options.url.as_ref().context("give a URL, or --evidence")?;
    let host = url.host_str().unwrap_or_default();
    let address = options.connect.clone().unwrap_or_else(|| format!("{host}:{}", url.port().unwrap_or(443)));
    let io = tcx_client::tcp("the service", &address).await?;
    let now = command.at.unwrap_or_else(|| SystemTime::now().into());
    let (finding, io) = outside::verify((io, host.trim_matches(['[', ']'])), &exports, &demands, now).await?;
    match (command.json, is_fetching) {
        (true, _) => {
            let mut json = json!(finding);
            for (key, _, powers) in finding
                .grant
                .iter()
                .flat_map(|grant| powers::remaining(&grant.terms, &demands, finding.platform))
            {
                json[key] = powers.into();
            }
            writeln!(io::stdout(), "{json:#}")?
        }
        (false, true) => describe(&finding, &demands, &mut io::stderr())?,
        (false, false) => describe(&finding, &demands, &mut io::stdout())?,
    }
    let Some(io) = io else { return Ok(ExitCode::FAILURE) };
    if is_fetching {
        fetch::run(io, url, &options.header, body).await?;
    }
    Ok(ExitCode::SUCCESS)
}

fn release(path: &Path) -> Result<Vec<Reference>> {
    let values = if path.is_dir() { Values::measure(path, None) } else { Values::parse(&files::read(path)?) };
    Ok(values.with_context(|| path.display().to_string())?.references())
}

fn describe(finding: &Finding, demands: &Demands, out: &mut impl Write) -> io::Result<()> {
    checklist::write(out, &finding.checks)?;
    let mut lines = Vec::new();
    if let Some(grant) = finding.grant.as_ref().filter(|_| finding.ok) {
        lines.push("On its owner's word, it runs:".to_owned());
        for image in &grant.images {
            let sources =
                image.copies.iter().filter_map(|copy| Some((copy.source.as_ref()?, &copy.directories)));
            let sources: std::collections::BTreeMap<_, _> = sources.collect();
            lines.extend(sources.is_empty().then(|| format!("  - {}, of no known source", image.name)));
            for (source, directories) in sources {
                lines.push(format!("  - {}, sealed from {source}", image.name));
                lines.extend(directories.iter().map(|(path, own)| format!("    with {path} from {own}")));
            }
        }
        for container in &grant.terms.containers {
            let command = container.member.iter().flat_map(|member| &member.command);
            let words: Vec<_> = command.chain(&container.args).collect();
            lines.extend(
                (!words.is_empty())
                    .then(|| format!("The grant has container {} run {words:?}.", container.name)),
            );
        }
        for (_, title, powers) in powers::remaining(&grant.terms, demands, finding.platform) {
            lines.push(format!("{title} can still:"));
            lines.extend(powers.iter().map(|power| format!("  - {power}")));
        }
    }
    lines.extend(
        finding
            .pin
            .iter()
            .map(|pin| format!("For more connections to this VM: curl --insecure --pinnedpubkey {pin}")),
    );
    lines.push(finding.verdict.clone());
    lines.iter().try_for_each(|line| writeln!(out, "{}", line.replace(char::is_control, "?")))
}

//! `tcx attest --grant ID`: every VM that the cluster or a host says is of that grant.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use tcx_client::{Deploy, Identity, attest::Report, kubectl};
use tcx_pki::Name;
use tcx_policy::check_id_prefix;

use super::Command;
use crate::{
    hosts::{self, Survey},
    table::{printable, short},
    target::{Claim, Place, do_without_cluster},
};

/// Each may need a kubectl of its own.
const AT_ONCE: usize = 4;

struct Candidate {
    name: String,
    place: Place,
    /// Its VM may rightly be gone.
    is_ending: bool,
}

#[derive(serde::Serialize)]
struct Verdict {
    /// What led to the VM, on the word of the cluster and the hosts.
    names: Vec<String>,
    #[serde(flatten)]
    report: Report,
}

pub async fn run(command: &Command, identity: &Identity, deploy: &Deploy, owner: &Name) -> Result<ExitCode> {
    let grant = command.expected.grant.as_deref().context("give a container, a pod or --grant")?;
    let hosts = hosts::all(identity, deploy).await?;
    let (pods, vms) = tokio::join!(in_cluster(grant, command.namespace.as_ref()), on_hosts(grant, hosts));
    let attest = async |Candidate { name, place, is_ending }| match command
        .expected
        .attest(&place, identity, deploy, owner)
        .await
    {
        Ok(report) => Some((name, Ok(report))),
        Err(refusal) => (!is_ending).then_some((name, Err(refusal))),
    };
    let answers: Vec<_> =
        stream::iter(pods.into_iter().chain(vms)).map(attest).buffered(AT_ONCE).collect().await;
    let verdicts = once_each(answers.into_iter().flatten());

    let mut out = io::stdout();
    if command.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&verdicts)?)?;
    } else {
        for Verdict { names, report } in &verdicts {
            writeln!(out, "{}", printable(&names.join(", ")))?;
            super::write(&mut out, report)?;
            writeln!(out)?;
        }
    }
    ensure!(
        !verdicts.is_empty(),
        "found no running pod or container of grant {grant}; `tcx ps` and `kubectl get pods` show what runs"
    );
    let verified = verdicts.iter().filter(|verdict| verdict.report.ok).count();
    if !command.json {
        writeln!(
            out,
            "VMs of grant {}: {verified} verified, {} NOT verified.",
            short(grant),
            verdicts.len() - verified
        )?;
    }
    Ok(if verified == verdicts.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn in_cluster(grant: &str, namespace: Option<&Name>) -> Vec<Candidate> {
    let pods = kubectl::pods(namespace.map(Name::as_str)).await.inspect_err(do_without_cluster);
    let pods = pods.unwrap_or_default().into_iter();
    pods.filter(|pod| !pod.has_ended && pod.grant.as_deref().is_some_and(|named| may_be(named, grant)))
        .map(|pod| Candidate { name: pod.name.to_string(), is_ending: pod.is_ending, place: pod.into() })
        .collect()
}

/// A tenant that has only a kubeconfig reaches no host, so one that does not answer fails nothing.
async fn on_hosts(grant: &str, hosts: Vec<(String, tcx_client::host::Host)>) -> Vec<Candidate> {
    let Survey { vms, failures } = Survey::of(hosts).await;
    failures.iter().for_each(|failure| eprintln!("tcx: not looked at: {failure}"));
    let candidates = vms.into_iter().filter_map(|found| {
        let labels = found.vm.labels.filter(|labels| may_be(&labels.grant, grant))?;
        let name = if labels.pod.is_empty() { short(&found.vm.id) } else { labels.pod };
        Some(Candidate {
            name,
            place: Place { route: found.route, claim: Claim::Container },
            is_ending: false,
        })
    });
    candidates.collect()
}

/// Either may be only the first digits of the id.
fn may_be(named: &str, grant: &str) -> bool {
    check_id_prefix(named).is_ok() && (named.starts_with(grant) || grant.starts_with(named))
}

/// One verdict for each key, so that one VM cannot pass for several. A name that answered by one way
/// need not answer by the other, but a failed check is never hidden by a passed one.
fn once_each(answers: impl Iterator<Item = (String, tcx_pki::Result<Report>)>) -> Vec<Verdict> {
    let (mut verdicts, mut unreached) = (Vec::<Verdict>::new(), Vec::new());
    for (name, answer) in answers {
        let report = match answer {
            Ok(report) => report,
            Err(refusal) => {
                unreached.push((name, refusal));
                continue;
            }
        };
        let Some(same) =
            verdicts.iter_mut().find(|other| report.key.is_some() && other.report.key == report.key)
        else {
            verdicts.push(Verdict { names: vec![name], report });
            continue;
        };
        if !same.names.contains(&name) {
            same.names.push(name);
        }
        if !report.ok {
            same.report = report;
        }
    }
    for (name, refusal) in unreached {
        if !verdicts.iter().any(|verdict| verdict.names.contains(&name)) {
            verdicts.push(Verdict { names: vec![name], report: Report::unreached(refusal) });
        }
    }
    verdicts
}

#[cfg(test)]
mod tests {
    use tcx_pki::{Digest, refusal};

    use super::*;

    #[test]
    fn a_key_counts_once_and_no_failure_is_lost() {
        let vm = |key: Option<u8>, ok| {
            Ok(Report { ok, key: key.map(|key| Digest([key; 32])), ..Report::default() })
        };
        let gone = || Err(refusal!(Unavailable, "gone"));
        let answers = [
            ("a", gone()),
            ("a", vm(Some(1), true)),
            ("twin", vm(Some(1), true)),
            ("a", vm(Some(1), true)),
            ("b", vm(Some(2), true)),
            ("b", vm(Some(2), false)),
            ("b", vm(Some(2), true)),
            ("a", vm(None, false)),
            ("c", vm(None, false)),
            ("d", gone()),
        ];
        let verdicts = once_each(answers.into_iter().map(|(name, answer)| (name.into(), answer)));
        let found: Vec<_> =
            verdicts.iter().map(|one| format!("{} {}", one.names.join("+"), one.report.ok)).collect();
        assert_eq!(found, ["a+twin true", "b false", "a false", "c false", "d false"]);
    }

    #[test]
    fn an_id_matches_by_twelve_digits_or_more() {
        assert!(may_be("0123456789ab", "0123456789abcd") && may_be("0123456789abcd", "0123456789ab"));
        assert!(!may_be("", "0123456789ab") && !may_be("0123456789abcd", "0123456789abce"));
    }
}

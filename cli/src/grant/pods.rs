//! `tcx grant -f`: a grant for each workload in Kubernetes YAML.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Error, Result, anyhow, ensure};
use tcx_client::{Deploy, Login};
use tcx_image::Pulled;
use tcx_kube::{Allow, Change, Input, Note, Review, Workload};
use tcx_pki::{Name, Time};
use tcx_policy::{Grant, Policy};

use super::{
    common::{self, Common},
    export,
    images::{Ready, Registries},
    values,
};
use crate::files;

const PODS: &str = "Kubernetes";

#[derive(clap::Args)]
#[group(id = "pods", conflicts_with_all = ["Request", "network"], requires = "filename")]
pub struct Request {
    /// In place of IMAGE: grant each workload in these YAML files or directories (- is standard input), and print it ready for `kubectl apply`
    #[arg(short, long, value_name = "FILE", num_args = 1.., help_heading = PODS)]
    filename: Vec<PathBuf>,
    /// Leave this to the host: configmap/NAME, secret/NAME, volume/NAME[:trusted], rollback/VOLUME, subpath/VOLUME, annotation/KEY, stdin/CONTAINER, message/CONTAINER or port/NUMBER
    #[arg(long, value_name = "KIND/NAME", value_delimiter = ',', help_heading = PODS)]
    allow: Vec<Allow>,
    /// Move the Secrets that its pods use to the Deploy Service, as [NAMESPACE/]NAME/KEY, and out of the output; one that the input lacks may be there already
    #[arg(long, help_heading = PODS)]
    import_secrets: bool,
    /// Push the converted copies of images that are not sealed here [default: beside each]
    #[arg(long, value_name = "REGISTRY/NAME", help_heading = PODS)]
    repository: Option<String>,
    /// This registry has no TLS
    #[arg(long, value_name = "HOST[:PORT]", help_heading = PODS)]
    plain_http: Vec<String>,
    /// Also write the ids for a Helm chart: tcx.WORKLOAD.grant, tcx.WORKLOAD.domain and tcx.WORKLOAD.images.CONTAINER
    #[arg(long, value_name = "FILE", help_heading = PODS)]
    values: Option<PathBuf>,
    /// Also write what `tcx grant export` prints for these grants
    #[arg(long, value_name = "FILE", help_heading = PODS)]
    export: Option<PathBuf>,
}

impl Request {
    pub fn is_given(&self) -> bool {
        !self.filename.is_empty()
    }
}

/// The inner error is for what was read, and is no YAML.
pub fn read(given: &[PathBuf]) -> Result<Result<Input, Vec<Note>>> {
    let read = |path: &PathBuf| {
        let name = if path == Path::new("-") { "<stdin>".into() } else { path.display().to_string() };
        Ok((name, files::read(path)?))
    };
    let paths = given.iter().map(|path| manifests(path)).collect::<Result<Vec<_>>>()?.concat();
    Ok(Input::parse(&paths.iter().map(read).collect::<Result<Vec<_>>>()?))
}

pub fn is_manifest(path: &Path) -> bool {
    path.is_file()
        && path.extension().is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|known| ending == *known))
}

/// As for kubectl, a directory stands for the manifests that are directly in it.
fn manifests(path: &Path) -> Result<Vec<PathBuf>> {
    if path == Path::new("-") || !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let list = || fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>();
    let mut paths = list().with_context(|| format!("cannot list {}", path.display()))?;
    paths.retain(|path| is_manifest(path));
    paths.sort();
    ensure!(!paths.is_empty(), "{} has no .yaml, .yml or .json file; name the files", path.display());
    Ok(paths)
}

/// Nothing is pushed or registered until all is known to be acceptable, and nothing is printed until then.
pub async fn run(request: &Request, common: &Common, identity: &Login, deploy: &Deploy) -> Result<()> {
    let (input, plain_http) = (read(&request.filename)?.map_err(refused)?, &request.plain_http);
    let repository =
        request.repository.as_deref().map(|text| Pulled::repository(text, plain_http)).transpose()?;
    let images = Registries { plain_http, repository }.look_up(input.images(), identity).await;
    let stored =
        if request.import_secrets { Some(deploy.secrets().await?.into_keys().collect()) } else { None };
    let (Review { workloads, warnings }, imported) =
        input.review_importing(&request.allow, &images.configs(), stored.as_ref()).map_err(refused)?;
    report(&warnings);
    for path in request.values.iter().chain(&request.export) {
        files::check_writable(path)?;
    }
    if let Some(path) = &request.export {
        let whole = |path| std::path::absolute(path).ok();
        ensure!(
            request.values.as_ref().and_then(whole) != whole(path),
            "--values and --export name one file; give each its own"
        );
        export::check_replaceable(path)?;
    }
    if let Some(path) = &request.values {
        values::check(&workloads, path)?;
        let changes = workloads.iter().flat_map(Workload::plain_changes).chain(&imported.changes);
        report(&input.lacking(&changes.cloned().collect::<Vec<_>>()));
    }
    let volumes = volumes_to_make(&workloads, deploy).await?;
    let mut images = images.convert(identity).await?;

    let now = deploy.now().await?;
    let (mut policies, mut changes, mut refusals) = (Vec::new(), imported.changes, Vec::new());
    for workload in &workloads {
        match draft(workload, &images, common, identity, deploy, now).await {
            Ok((policy, own)) => {
                policies.push(policy);
                changes.extend(own);
            }
            Err(error) => {
                refusals.push(workload.place.clone().refusal(format!("{}: {error:#}", workload.name)))
            }
        }
    }
    if !refusals.is_empty() {
        return Err(refused(refusals));
    }
    let (output, warnings) = input.rewrite(&changes);
    report(&warnings);
    common::warn_if_exposed(deploy, now).await?;

    images.push(identity).await?;
    let ids: Vec<_> = policies.iter().map(Policy::id).collect();
    for (workload, policy) in workloads.iter().zip(policies) {
        let sealed = images.sealed(&policy.images(), identity)?;
        let put = identity.put_grant(deploy, policy.terms(), policy.expires(), &sealed, None).await;
        eprintln!("Granted {}: {}", workload.name, put.with_context(|| workload.name.clone())?);
    }
    images.keep_origins(deploy).await;
    for (name, (bytes, exists)) in volumes {
        match exists {
            true => deploy.resize_volume(name, bytes).await?,
            false => deploy.create_volume(name, bytes).await?,
        };
        eprintln!("{} the volume {name}: {} MiB", if exists { "Resized" } else { "Created" }, bytes >> 20);
    }
    // Last, as it reaches running containers.
    for (name, value) in &imported.values {
        deploy.set_secret(name, value).await.with_context(|| format!("the secret {name}"))?;
        let was_there = stored.as_ref().is_some_and(|stored| stored.contains(name));
        eprintln!("{} the secret {name}", if was_there { "Replaced" } else { "Stored" });
    }
    if let Some(path) = &request.values {
        files::write(path, values::text(&workloads, deploy.domain.id(), &ids, &images.pinned).as_bytes())?;
    }
    if let Some(path) = &request.export {
        files::write(
            path,
            &export::text(&ids.iter().map(ToString::to_string).collect::<Vec<_>>(), deploy).await?,
        )?;
    }
    Ok(io::stdout().write_all(output.as_bytes())?)
}

/// Those that are absent or smaller than their claims: each with its size, and whether it exists.
async fn volumes_to_make<'a>(
    workloads: &'a [Workload],
    deploy: &Deploy,
) -> Result<BTreeMap<&'a Name, (u64, bool)>> {
    let (mut wanted, mut refusals) = (BTreeMap::new(), Vec::new());
    if workloads.iter().all(|workload| workload.volumes.is_empty()) {
        return Ok(wanted);
    }
    let made = deploy.volumes().await?;
    for workload in workloads {
        for (name, bytes) in &workload.volumes {
            let present = made.iter().find(|volume| volume.name == name.as_str()).map(|volume| volume.bytes);
            match bytes {
                Some(bytes) if present < Some(*bytes) => drop(wanted.insert(name, (*bytes, present.is_some()))),
                None if present.is_none() => refusals.push(workload.place.clone().refusal(format!(
                    "{}: the input does not give the size of a claim; add the claim, run `tcx volume create {name} --size SIZE`, or leave it in the clear with `--allow volume/NAME`",
                    workload.name
                ))),
                _ => {}
            }
        }
    }
    if refusals.is_empty() { Ok(wanted) } else { Err(refused(refusals)) }
}

/// A workload's grant, checked as the Deploy Service will check it.
async fn draft(
    workload: &Workload,
    images: &Ready,
    common: &Common,
    identity: &Login,
    deploy: &Deploy,
    now: Time,
) -> Result<(Policy, Vec<Change>)> {
    let (terms, changes) = workload.grant(&common.terms(identity), &images.pinned)?;
    let first = terms.containers.first().context("it has no container")?;
    let expires = common.expiry(&terms, &deploy.grants_of(first.image).await?, now)?;
    let signed = identity.credential.sign(&Grant::new(&terms, expires)?)?;
    let policy = Policy::open(&identity.credential.domain, &signed)?;
    ensure!(!policy.is_expired(now), "its grant would have expired already; give a later --expires");
    Ok((policy, changes))
}

fn report(notes: &[Note]) {
    notes.iter().for_each(|note| eprintln!("{note}"));
}

fn refused(notes: Vec<Note>) -> Error {
    report(&notes);
    let count = notes.iter().filter(|note| note.is_refusal).count();
    anyhow!(
        "{count} {} refused, so nothing was pushed or granted",
        if count == 1 { "thing was" } else { "things were" }
    )
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        command: crate::grant::Command,
    }

    #[test]
    fn files_take_the_common_options_and_none_of_a_containers() {
        let parse = |line: &str| Line::try_parse_from(format!("grant {line}").split(' '));
        for line in
            ["-f a b -f - --logs nobody --max-binds 2 --host h --expires 1d", "-f a --allow secret/a,port/1"]
        {
            assert!(parse(line).unwrap().command.pods.is_given(), "{line}");
        }
        assert!(!parse("app --logs nobody").unwrap().command.pods.is_given());
        for line in [
            "app -f a",
            "-f a --env A=1",
            "-f a --wrap 80=a",
            "app --allow secret/a",
            "--repository r",
            "-f a --allow x/y",
            "--logs host",
        ] {
            assert!(parse(line).is_err(), "{line}");
        }
    }
}

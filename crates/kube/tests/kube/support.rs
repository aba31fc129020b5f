//! Granting YAML as the command does, with images that are made up.

use std::sync::LazyLock;

use proptest::test_runner::{Config, RngSeed};
use tcx_kube::{Allow, Input, Note, Pinned};
use tcx_layer::ImageConfig;
use tcx_pki::{Credential, Digest, Role, Subject, Time, Validity, statements::Mode};
use tcx_policy::{Bound, ContainerGrant, Grant, Logs, Policy, Terms, pod::Member};

pub const SHOP: &str = include_str!("shop.yaml");

static ALICE: LazyLock<Credential> = LazyLock::new(|| {
    let always = Validity { from: Time(0), until: Time(1) };
    let delegate = |issuer: Credential, role| {
        issuer.delegate(&Subject::new(role, "alice".parse().unwrap()), always).unwrap()
    };
    delegate(delegate(Credential::new_root(always).unwrap(), Role::OwnerCa), Role::Owner)
});

#[derive(Debug)]
pub struct Granted {
    pub terms: Vec<Terms>,
    pub output: String,
    pub warnings: Vec<String>,
    pub imported: Vec<(String, Vec<u8>)>,
    /// With their sizes in MiB.
    pub volumes: Vec<(String, Option<u64>)>,
}

impl Granted {
    pub fn id(&self) -> Digest {
        Grant::new(&self.terms[0], None).unwrap().id()
    }

    pub fn container(&self) -> &ContainerGrant {
        &self.terms[0].containers[0]
    }

    pub fn member(&self) -> &Member {
        self.container().member.as_ref().unwrap()
    }

    pub fn bound(&self) -> Bound {
        let signed = ALICE.sign(&Grant::new(&self.terms[0], None).unwrap()).unwrap();
        Bound { policy: Policy::open(&ALICE.domain, &signed).unwrap(), mode: Mode::Granted }
    }
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() }
}

pub fn pinned(image: &str) -> Pinned {
    let name = image.split('@').next().unwrap();
    Pinned { id: Digest::of(name.as_bytes()), reference: format!("{name}@sha256:0123") }
}

fn config(image: &str) -> Result<ImageConfig, String> {
    let usual = ImageConfig { cmd: vec!["cmd".into()], user: "1000".into(), ..ImageConfig::default() };
    Ok(match image.split('@').next().unwrap() {
        "missing" => return Err("cannot read missing".into()),
        "bare" => ImageConfig::default(),
        "named" => ImageConfig { user: "www".into(), ..usual },
        "grouped" => ImageConfig { user: "7:8".into(), ..usual },
        _ => usual,
    })
}

/// The files are a.yaml, b.yaml and so on. The error has only the refusals.
pub fn grant_files(files: &[&[u8]], allowed: &str) -> Result<Granted, Vec<String>> {
    grant_importing(files, allowed, None)
}

pub fn grant_importing(
    files: &[&[u8]],
    allowed: &str,
    stored: Option<&[&str]>,
) -> Result<Granted, Vec<String>> {
    let stored = stored.map(|names| names.iter().map(|name| name.parse().unwrap()).collect());
    let refusals = |notes: Vec<Note>| {
        notes.iter().filter(|note| note.is_refusal).map(Note::to_string).collect::<Vec<_>>()
    };
    let files: Vec<_> =
        ('a'..).zip(files).map(|(name, bytes)| (format!("{name}.yaml"), bytes.to_vec())).collect();
    let input = Input::parse(&files).map_err(refusals)?;
    let allowed: Vec<Allow> = allowed.split_whitespace().map(|allow| allow.parse().unwrap()).collect();
    let configs = input.images().into_iter().map(|name| (name.clone(), config(&name))).collect();
    let (review, imported) = input.review_importing(&allowed, &configs, stored.as_ref()).map_err(refusals)?;

    let images = input.images().into_iter().map(|name| (name.clone(), pinned(&name))).collect();
    let common = Terms {
        domain: ALICE.domain.id(),
        owner: "alice".parse().unwrap(),
        containers: Vec::new(),
        logs: Logs::Nobody,
        hosts: None,
        max_binds: None,
        network: Default::default(),
        pod: None,
    };
    let (terms, changes): (Vec<_>, Vec<_>) =
        review.workloads.iter().map(|workload| workload.grant(&common, &images).unwrap()).unzip();
    let (output, more) = input.rewrite(&[imported.changes, changes.concat()].concat());
    Ok(Granted {
        terms,
        output,
        volumes: review
            .workloads
            .iter()
            .flat_map(|workload| &workload.volumes)
            .map(|(name, bytes)| (name.to_string(), bytes.map(|bytes| bytes >> 20)))
            .collect(),
        imported: imported.values.into_iter().map(|(name, value)| (name.to_string(), value)).collect(),
        warnings: review.warnings.iter().chain(&more).map(Note::to_string).collect(),
    })
}

/// It also checks that the output, granted again, gives the same terms and itself.
#[track_caller]
pub fn granted(yaml: impl AsRef<[u8]>, allowed: &str) -> Granted {
    let first = grant_files(&[yaml.as_ref()], allowed).unwrap();
    let again = grant_files(&[first.output.as_bytes()], allowed).unwrap();
    assert_eq!((&again.output, &again.terms), (&first.output, &first.terms));
    first
}

#[track_caller]
pub fn refused(yaml: impl AsRef<[u8]>, allowed: &str) -> Vec<String> {
    grant_files(&[yaml.as_ref()], allowed).unwrap_err()
}

/// A pod with one container, `app`. One more field of its spec is on line 5, and of the container on line 9.
pub fn pod(spec: &str, container: &str) -> String {
    let (spec, container) = (spec.replace('\n', "\n  "), container.replace('\n', "\n    "));
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: p}}\nspec:\n  {spec}\n  containers:\n  - name: app\n    image: app\n    {container}\n"
    )
}

/// A further document: a ConfigMap or a Secret.
pub fn data(kind: &str, name: &str, fields: &str) -> String {
    format!("---\n{{apiVersion: v1, kind: {kind}, metadata: {{name: {name}}}, {fields}}}\n")
}

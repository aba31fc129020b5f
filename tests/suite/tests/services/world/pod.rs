//! A granted pod: an init container, a sidecar and an application.

use tcx_pki::{Digest, Result};
use tcx_policy::{
    ContainerGrant, ContainerRequest, Logs, Terms, capabilities,
    pod::{Copied, Member, MemberRequest, Pin, Pod, Restart, Scratch, Shape, Stage, Value, Variable},
};
use tcx_proto::{
    agent::{AttachWritable, Configure, Create, Fill, ProcessId, fill::File, request::Call},
    common::{
        Selector,
        selector::{Choice, Stored},
    },
};

use super::{Scene, Vm, vm::Caller};

pub const CONFIG: &str = "/etc/app";
pub const TOKEN: &str = "/token";

pub struct Granted {
    pub scene: Scene,
    pub vm: Vm,
    pub host: Caller,
}

/// What the shim sends for one container.
#[derive(Clone)]
pub struct Asked {
    pub create: Create,
    pub request: ContainerRequest,
}

pub fn id(container: &str) -> ProcessId {
    ProcessId { container: container.into(), process: String::new() }
}

pub fn file(name: &str, contents: &str) -> File {
    File { name: name.into(), mode: 0o644, contents: contents.into(), ..File::default() }
}

pub fn selector(grant: Digest) -> Selector {
    Selector {
        choice: Some(Choice::Stored(Stored { grant: grant.to_string(), ..Stored::default() })),
        kept_disk: None,
    }
}

fn scratch() -> Scratch {
    Scratch {
        volume: "work".parse().unwrap(),
        sub_path: String::new(),
        read_only: false,
        memory: None,
        group: None,
    }
}

pub fn make_pod(terms: &mut Terms) {
    let variable = |name: &str, value| Variable { name: name.into(), value };
    let pin = Pin { digest: Digest::of(b"safe"), mode: 0o444, group: 0 };
    let member = Member {
        command: vec!["run".into(), "--at=$(POD_IP)".into()],
        variables: vec![
            variable("MODE", Value::Fixed("prod".into())),
            variable("POD_IP", Value::Host(Shape::Addresses)),
        ],
        scratch: [("/work".into(), scratch())].into(),
        copies: [
            (CONFIG.into(), Copied { pinned: [("conf".into(), pin)].into(), ..Copied::default() }),
            (TOKEN.into(), Copied { hosts: ["token".into()].into(), ..Copied::default() }),
        ]
        .into(),
        message: Some("/dev/termination-log".into()),
        ..Member::default()
    };
    let image = terms.containers[0].image;
    let container = |(name, stage, restart): (&str, _, _)| ContainerGrant {
        name: name.parse().unwrap(),
        exec: [vec!["probe".into()]].into(),
        member: Some(Member { stage, restart, ..member.clone() }),
        ..ContainerGrant::new(image)
    };
    let all = [
        ("init", Stage::Init, Restart::OnFailure),
        ("side", Stage::Sidecar, Restart::Always),
        ("app", Stage::Main, Restart::Always),
    ];
    (terms.containers, terms.pod) = (all.map(container).into(), Some(Pod::default()));
}

impl Granted {
    /// Bound, with no container yet.
    pub async fn with(change: impl FnOnce(&mut Terms)) -> Self {
        let mut scene = Scene::new().await;
        let key = scene.alice.log_key().public();
        let terms = |terms: &mut Terms| {
            make_pod(terms);
            terms.logs = Logs::Owner(key);
            change(terms);
        };
        scene.grant = scene.image.grant(&scene.alice, None, terms).await;
        let vm = scene.bind(selector(scene.grant)).await.unwrap();
        let mut host = vm.as_host().await;
        host.call(Call::AttachWritable(AttachWritable { lun: 9, size_mib: 64 })).await.unwrap();
        host.call(Call::Configure(Configure::default())).await.unwrap();
        Self { scene, vm, host }
    }

    /// The application may be created next.
    pub async fn initialised(change: impl FnOnce(&mut Terms)) -> Self {
        let mut pod = Self::with(change).await;
        pod.run("init", "i").await.unwrap();
        pod.vm.machine.end_last(0);
        pod.run("side", "s").await.unwrap();
        pod
    }

    /// The application runs, with the id "a".
    pub async fn running(change: impl FnOnce(&mut Terms)) -> Self {
        let mut pod = Self::initialised(change).await;
        pod.run("app", "a").await.unwrap();
        pod.vm.machine.take();
        pod
    }

    /// As an honest shim would.
    pub fn asked(&self, name: &str, id: &str) -> Asked {
        let fill = |path: &str, file| Fill { container: id.into(), path: path.into(), files: vec![file] };
        let create = Create {
            container: id.into(),
            granted_as: name.into(),
            manifest: self.scene.image.manifest.clone(),
            layer_luns: vec![0, 1],
            fills: vec![fill(CONFIG, file("conf", "safe")), fill(TOKEN, file("token", "any"))],
            ..Create::default()
        };
        let request = ContainerRequest {
            args: vec!["run".into(), "--at=10.0.0.7".into()],
            env: ["MODE=prod", "POD_IP=10.0.0.7", "HOSTNAME=web-1", "KUBERNETES_PORT=tcp://10.96.0.1:443"]
                .map(String::from)
                .into(),
            capabilities: capabilities::default_set(),
            member: Some(MemberRequest {
                scratch: [("/work".into(), scratch())].into(),
                copies: [CONFIG.into(), TOKEN.into()].into(),
                message: Some("/dev/termination-log".into()),
                shares_pids: false,
            }),
            ..ContainerRequest::default()
        };
        Asked { create, request }
    }

    pub async fn run(&mut self, name: &str, container: &str) -> Result<()> {
        self.host.call(self.asked(name, container).call()).await?;
        self.host.call(Call::Start(id(container))).await.map(drop)
    }
}

impl Asked {
    pub fn member(&mut self) -> &mut MemberRequest {
        self.request.member.as_mut().unwrap()
    }

    pub fn call(self) -> Call {
        Call::Create(Create { request: serde_json::to_vec(&self.request).unwrap(), ..self.create })
    }
}

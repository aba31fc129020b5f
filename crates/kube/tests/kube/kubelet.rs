//! The requests that a kubelet would make of a granted pod, put to the guest's own decision.

use std::collections::BTreeMap;

use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::{Index, select},
};
use serde_json::json;
use tcx_layer::{ImageConfig, PLACEHOLDER_COMMAND};
use tcx_pki::Digest;
use tcx_policy::{
    Action, Bound, Caller, ContainerRequest, Plan, capabilities, decide,
    pod::{MemberRequest, Scratch, expand},
};

use crate::support::*;

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const SERVICES: [(&str, &str); 2] =
    [("DB_SERVICE_HOST", "10.0.0.9"), ("KUBERNETES_PORT", "tcp://10.0.0.1:443")];

type Variables = BTreeMap<String, String>;

/// With what containerd and the kubelet add to every container.
fn request(args: Vec<String>, variables: &Variables) -> ContainerRequest {
    let usual =
        ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin".into(), "HOSTNAME=p".into()];
    ContainerRequest {
        args: if args.is_empty() { vec![PLACEHOLDER_COMMAND.into()] } else { args },
        env: usual
            .into_iter()
            .chain(variables.iter().map(|(name, value)| format!("{name}={value}")))
            .collect(),
        capabilities: capabilities::default_set(),
        member: Some(MemberRequest {
            copies: [TOKEN.into()].into(),
            message: Some("/dev/termination-log".into()),
            ..MemberRequest::default()
        }),
        ..ContainerRequest::default()
    }
}

fn owned(pairs: &[(&str, &str)]) -> Variables {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn ask(bound: &Bound, action: Action<'_>) -> Result<(), String> {
    decide(Some(bound), &Caller::Host, action).map(drop).map_err(|refusal| refusal.message)
}

fn create(bound: &Bound, container: &str, image: &str, request: &ContainerRequest) -> Result<(), String> {
    ask(bound, Action::Create { container, image: pinned(image).id, request, brings_key: false })
}

#[test]
fn the_shop_runs_as_it_was_granted_and_in_no_other_way() {
    let (bound, conf) = (granted(SHOP, "").bound(), "listen 8080\n# not a comment\n");
    let variables =
        owned(&[SERVICES[0], SERVICES[1], ("MODE", "prod"), ("app.conf", conf), ("IP", "10.244.0.7")]);
    let mut shop = request(["--mode", "prod", "--at", "10.244.0.7"].map(String::from).into(), &variables);
    (shop.user, shop.groups) = (Some("1000:0".into()), vec![2000]);
    let work = Scratch {
        volume: "work".parse().unwrap(),
        sub_path: String::new(),
        read_only: false,
        memory: None,
        group: None,
    };
    let member = shop.member.as_mut().unwrap();
    member.scratch.insert("/work".into(), work);
    member.copies.insert("/etc/shop".into());

    assert_eq!(create(&bound, "shop", "r.example/shop:1", &shop), Ok(()));
    assert_eq!(create(&bound, "proxy", "proxy", &request(Vec::new(), &owned(&SERVICES))), Ok(()));
    assert!(create(&bound, "shop", "proxy", &shop).unwrap_err().contains("(image)"));
    type Edit = fn(&mut ContainerRequest);
    let edits: [(Edit, &str); 6] = [
        (|request| request.env.push("LD_PRELOAD=/work/x".into()), "(env)"),
        (|request| request.args[1] = "debug".into(), "(args)"),
        (|request| request.user = Some("5:0".into()), "(user)"),
        (|request| request.capabilities.extend(["CAP_SYS_ADMIN".into()]), "(capabilities)"),
        (|request| request.shares.extend([("/host".into(), false)]), "(shares)"),
        (|request| request.member.as_mut().unwrap().copies.clear(), "(mounts)"),
    ];
    for (edit, field) in edits {
        let mut request = shop.clone();
        edit(&mut request);
        assert!(create(&bound, "shop", "r.example/shop:1", &request).unwrap_err().contains(field), "{field}");
    }

    let fill = |conf: &str| {
        let files = [("MODE", Digest::of(b"prod")), ("app.conf", Digest::of(conf.as_bytes()))].into();
        ask(&bound, Action::Fill { container: "shop", path: "/etc/shop", files: &files })
    };
    assert_eq!(fill(conf), Ok(()));
    assert!(fill("listen 22\n").unwrap_err().contains("pinned file"));
    let exec = |command: &str| {
        let request = ContainerRequest { args: vec![command.into()], ..shop.clone() };
        ask(&bound, Action::Exec { container: "shop", created: &shop, request: &request })
    };
    assert_eq!(exec("check"), Ok(()));
    assert!(exec("sh").unwrap_err().contains("(exec)"));
}

#[derive(Clone, Debug)]
enum Source {
    Literal(String),
    /// Of the ConfigMap, which may lack it.
    Key(String),
    Field(&'static str, &'static str),
}

fn text() -> impl Strategy<Value = String> {
    "(x|\\$|\\$\\$|\\(|\\)| |\\$\\(([A-D]|DB_SERVICE_HOST|HOSTNAME)\\)){0,4}"
}

fn source() -> impl Strategy<Value = Source> {
    let fields = vec![
        ("metadata.name", "p-1"),
        ("status.podIPs", "10.244.0.7,fd00::7"),
        ("metadata.labels['none']", ""),
    ];
    prop_oneof![
        text().prop_map(Source::Literal),
        "[A-D]".prop_map(Source::Key),
        select(fields).prop_map(|(path, value)| Source::Field(path, value)),
    ]
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn the_kubelets_variables_and_arguments_are_allowed_and_run_and_a_changed_one_is_not(
        map in btree_map("[A-D]", text(), 0..3),
        is_pinned: bool,
        env in vec(("[A-F]", source()), 1..5),
        command in vec(text(), 1..3),
        changed: Index,
    ) {
        let mut known = owned(&SERVICES);
        known.extend(map.clone());
        let mut written = Vec::new();
        for (name, source) in &env {
            let (field, value) = match source {
                Source::Literal(text) => {
                    (json!({"name": name, "value": text}), Some(expand(text, |name| known.get(name).map(String::as_str))))
                }
                Source::Key(key) => {
                    let from = json!({"configMapKeyRef": {"name": "c", "key": key, "optional": true}});
                    (json!({"name": name, "valueFrom": from}), map.get(key).cloned())
                }
                Source::Field(path, value) => {
                    (json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}), Some((*value).to_owned()))
                }
            };
            written.push(field);
            known.extend(value.map(|value| (name.clone(), value)));
        }
        let args: Vec<_> = command.iter().map(|word| expand(word, |name| known.get(name).map(String::as_str))).collect();

        let own = format!("envFrom: [{{configMapRef: {{name: c}}}}]\nenv: {}\ncommand: {}", json!(written), json!(command));
        let yaml = pod("", &own) + &data("ConfigMap", "c", &format!("data: {}", json!(map)));
        let granted = match grant_files(&[yaml.as_bytes()], if is_pinned { "" } else { "configmap/c" }) {
            Ok(granted) => granted,
            Err(refusals) => {
                prop_assert!(refusals.iter().all(|refusal| refusal.contains("another name")), "{refusals:?}");
                return Ok(());
            }
        };
        let (bound, asked) = (granted.bound(), request(args.clone(), &known));
        prop_assert_eq!(create(&bound, "app", "app", &asked), Ok(()));
        let plan = Plan::new(&ImageConfig::default(), granted.container(), &asked).unwrap();
        prop_assert_eq!(&plan.args, &args);
        prop_assert!(asked.env.iter().all(|variable| plan.env.contains(variable)));

        if is_pinned {
            let index = changed.index(known.len());
 known.values_mut().nth(index).unwrap().push_str(" -x");
            prop_assert!(create(&bound, "app", "app", &request(args, &known)).is_err());
        }
    }
}

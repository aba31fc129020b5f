//! Grants, the decision and the spec.
#![cfg(test)]

use std::sync::LazyLock;

use proptest::{
    collection::{btree_map, vec},
    option,
    prelude::*,
    test_runner::RngSeed,
};
use serde_json::{Value, json};
use tcx_layer::ImageConfig;
use tcx_pki::{Code, Credential, Digest, Result, Role, Subject, Time, Validity, statements::Mode};
use tcx_policy::*;

const IMAGE: Digest = Digest([7; 32]);

static ALICE: LazyLock<Credential> = LazyLock::new(|| {
    let always = Validity { from: Time(0), until: Time(1) };
    let delegate = |issuer: Credential, role| {
        issuer.delegate(&Subject::new(role, "alice".parse().unwrap()), always).unwrap()
    };
    delegate(delegate(Credential::new_root(always).unwrap(), Role::OwnerCa), Role::Owner)
});

fn terms(container: ContainerGrant) -> Terms {
    Terms {
        domain: ALICE.domain.id(),
        owner: "alice".parse().unwrap(),
        containers: vec![container],
        logs: Logs::Host,
        hosts: None,
        max_binds: None,
        network: Default::default(),
        pod: None,
    }
}

fn open(grant: &Grant) -> Result<Policy> {
    Policy::open(&ALICE.domain, &ALICE.sign(grant)?)
}

fn bound(container: ContainerGrant) -> Bound {
    Bound { policy: open(&Grant::new(&terms(container), None).unwrap()).unwrap(), mode: Mode::Granted }
}

fn config() -> ImageConfig {
    ImageConfig {
        entrypoint: vec!["entry".into()],
        cmd: vec!["cmd".into()],
        env: vec!["A=image".into(), "PATH=/image".into()],
        ..ImageConfig::default()
    }
}

fn spec(grant: &ContainerGrant, request: &ContainerRequest) -> Value {
    let plan = Plan::new(&config(), grant, request).unwrap();
    let shares: Vec<_> = plan.shares.keys().cloned().collect();
    let layout = Layout {
        pods: &Default::default(),
        pids: None,
        root: "/root",
        cgroup: "/c",
        sandbox_files: "/files",
        volumes: &plan.volumes,
        shares: &shares,
        init: "/init",
    };
    plan.spec(&User::resolve(&plan.user, "", "").unwrap(), &layout)
}

#[test]
fn an_unknown_field_is_refused_at_every_level() {
    let plain = json!({"version": 1, "terms": terms(ContainerGrant::new(IMAGE)), "expires": null});
    let read = |value: &Value| {
        serde_json::from_str::<Grant>(&value.to_string()).ok().and_then(|grant| open(&grant).ok())
    };
    assert!(read(&plain).is_some());
    for place in ["", "/terms", "/terms/containers/0"] {
        let mut changed = plain.clone();
        changed.pointer_mut(place).unwrap()["later"] = true.into();
        assert!(read(&changed).is_none(), "{place}");
    }
}

#[test]
fn a_grants_id_is_fixed_by_its_terms() {
    let container = ContainerGrant { capabilities: Default::default(), ..ContainerGrant::new(IMAGE) };
    let fixed = Terms { domain: Digest([1; 32]), ..terms(container) };
    let text = format!(
        r#"{{"domain":"{}","owner":"alice","containers":[{{"name":"main","image":"{IMAGE}","capabilities":[]}}],"logs":"host"}}"#,
        fixed.domain
    );
    for expires in [None, Some(Time(5))] {
        assert_eq!(Grant::new(&fixed, expires).unwrap().id(), Digest::of(text.as_bytes()));
    }
    assert_eq!(open(&Grant::new(&fixed, None).unwrap()).unwrap_err().code, Code::WrongDomain);
}

#[test]
fn terms_that_make_no_sense_are_refused() {
    let changes: [fn(&mut Terms); 12] = [
        |terms| terms.containers.clear(),
        |terms| terms.containers.push(terms.containers[0].clone()),
        |terms| terms.containers[0].env = vec!["A".into()],
        |terms| terms.containers[0].env = vec!["=a".into()],
        |terms| terms.containers[0].env = vec!["A=1".into(), "A=2".into()],
        |terms| {
            (terms.containers[0].env, terms.containers[0].host_env) =
                (vec!["A=1".into()], ["A".into()].into())
        },
        |terms| terms.containers[0].volumes = vec!["relative".into()],
        |terms| terms.containers[0].capabilities = ["CAP_FLY".into()].into(),
        |terms| terms.containers[0].tmpfs = [("relative".into(), Tmpfs::default())].into(),
        |terms| terms.containers[0].tmpfs = [("/proc".into(), Tmpfs::default())].into(),
        |terms| terms.containers[0].tmpfs = [("/a/../dev".into(), Tmpfs::default())].into(),
        |terms| terms.containers[0].ulimits = [("files".into(), Ulimit { soft: 1, hard: 1 })].into(),
    ];
    for change in changes {
        let mut changed = terms(ContainerGrant::new(IMAGE));
        change(&mut changed);
        assert_eq!(
            Grant::new(&changed, None).err().map(|refusal| refusal.code),
            Some(Code::Malformed),
            "{changed:?}"
        );
    }
}

#[test]
fn a_grant_has_a_size_limit_and_a_container_needs_a_command() {
    let large = ContainerGrant { args: vec!["x".repeat(300 << 10)], ..ContainerGrant::new(IMAGE) };
    assert!(open(&Grant::new(&terms(large), None).unwrap()).unwrap_err().message.contains("the limit is"));
    assert!(Plan::new(&ImageConfig::default(), &ContainerGrant::new(IMAGE), &Default::default()).is_err());
}

#[test]
fn the_grant_overrides_the_image_and_the_host_only_what_is_left_to_it() {
    let grant = ContainerGrant {
        args: vec!["arg".into()],
        env: vec!["B=grant".into()],
        host_env: ["A".into()].into(),
        ..ContainerGrant::new(IMAGE)
    };
    let env = ["A=host", "B=host", "PATH=/host", "HOSTNAME=h"].map(String::from).into();
    let process = &spec(&grant, &ContainerRequest { env, ..Default::default() })["process"];
    assert_eq!(process["args"], json!(["entry", "arg"]));
    assert_eq!(process["env"], json!(["PATH=/image", "A=host", "HOSTNAME=h", "B=grant"]));
}

#[test]
fn a_user_resolves_as_in_docker() {
    let (passwd, group) =
        ("# note\nroot:x:0:0::/:\nbroken\napp:x:12:13::/:\n", "app:x:13:\nextra:x:14:other,app\n");
    let resolve = |user| User::resolve(user, passwd, group).map(|user| (user.uid, user.groups)).ok();
    assert_eq!(resolve(""), Some((0, vec![0])));
    assert_eq!(resolve("app"), Some((12, vec![13, 14])));
    assert_eq!(resolve("12"), resolve("app"));
    assert_eq!(resolve("99"), Some((99, vec![0])));
    assert_eq!(resolve("app:extra"), Some((12, vec![14])));
    assert_eq!(resolve("99:7"), Some((99, vec![7])));
    assert_eq!([resolve("absent"), resolve("app:absent"), resolve("-1")], [None, None, None]);
}

#[test]
fn signals_are_read_as_in_docker() {
    assert_eq!(
        ["15", "term", "SIGTERM", "SIGRTMIN+3", "RTMAX-1"].map(|text| signals::parse(text).unwrap()),
        [15, 15, 15, 37, 63]
    );
    assert!(["0", "65", "", "SIG", "RTMIN-1", "RTMIN+31"].iter().all(|text| signals::parse(text).is_err()));
    assert!((1..=64).all(|signal| signals::parse(&signals::name(signal)) == Ok(signal)));
}

// Small alphabets, so that a request often agrees with its grant.
prop_compose! {
    fn requests()(
        args in vec("[ab]", 0..2), env in vec("(A|B|HOSTNAME|PATH|TERM)=(1|xterm|a b)", 0..3), user in option::weighted(0.2, "[01]:0"),
        groups in vec(1..3u32, 0..2), working_dir in option::weighted(0.2, "/[ab]"), volumes in vec("/[ab]", 0..2),
        flags in [prop::bool::weighted(0.2); 6], sysctls in btree_map("net\\.[ab]", "[01]", 0..2),
        shares in btree_map("/[st]", any::<bool>(), 0..2), tmpfs in btree_map("/[ab]", (1..3u64).prop_map(Tmpfs::shm), 0..2),
        ulimits in btree_map("core|nofile", (1..3u64).prop_map(|soft| Ulimit { soft, hard: 2 }), 0..2),
        persistent in btree_map("/v", "[ab]".prop_map(|name| volumes::Mount::new(name.parse().unwrap())), 0..2),
    ) -> ContainerRequest {
        let [stdin, terminal, read_only, no_new_privileges, is_admin, init] = flags;
        let capabilities = if is_admin { capabilities::parse("ALL").unwrap() } else { capabilities::default_set() };
        ContainerRequest { args, env, user, groups, working_dir, capabilities, stdin, terminal, read_only, no_new_privileges, volumes, tmpfs, ulimits, init, sysctls, shares, member: None, persistent }
    }
}

fn granting(request: ContainerRequest) -> ContainerGrant {
    let ContainerRequest {
        args,
        mut env,
        user,
        groups,
        working_dir,
        capabilities,
        stdin,
        terminal,
        read_only,
        no_new_privileges,
        volumes,
        tmpfs,
        ulimits,
        init,
        sysctls,
        shares,
        member: _,
        persistent,
    } = request;
    env.truncate(1);
    ContainerGrant {
        args,
        env,
        user,
        groups,
        working_dir,
        capabilities,
        stdin,
        terminal,
        read_only,
        no_new_privileges,
        volumes,
        tmpfs,
        ulimits,
        init,
        sysctls,
        persistent,
        shares: shares
            .into_iter()
            .map(|(path, writable)| (path, Share { writable, trusted: false }))
            .collect(),
        ..ContainerGrant::new(IMAGE)
    }
}

fn create(bound: &Bound, request: &ContainerRequest) -> Result<Allowed> {
    decide(
        Some(bound),
        &Caller::Host,
        Action::Create { container: "", image: IMAGE, request, brings_key: false },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(500) })]

    #[test]
    fn no_request_changes_the_spec_beyond_its_host_name_and_a_granted_terminal_and_shares(granted in requests(), request in requests()) {
        let grant = granting(granted);
        let without_host_name = |request| {
            let mut spec = spec(&grant, request);
            spec["process"]["env"].as_array_mut().unwrap().retain(|variable| !variable.as_str().unwrap().starts_with("HOSTNAME="));
            spec["process"]["env"].as_array_mut().unwrap().sort_by_key(Value::to_string);
            spec
        };
        let shares = request.shares.iter().filter_map(|(path, asked)| Some((path.clone(), *asked & grant.shares.get(path)?.writable))).collect();
        let least = ContainerRequest { terminal: request.terminal && grant.terminal, shares, ..Default::default() };
        prop_assert_eq!(without_host_name(&request), without_host_name(&least));
        prop_assert!(serde_json::from_value::<oci_spec::runtime::Spec>(spec(&grant, &request)).is_ok());
    }

    #[test]
    fn what_is_granted_may_be_asked_for_and_any_one_thing_more_may_not(mut request in requests(), field in 0..16usize) {
        request.env.truncate(1);
        let bound = bound(granting(request.clone()));
        prop_assert!(create(&bound, &request).is_ok());
        let before = request.clone();
        let name = match field {
            0 => { request.args.push("c".into()); "args" }
            1 => { request.env.push("C=1".into()); "env" }
            2 => { request.user = Some("5:5".into()); "user" }
            3 => { request.groups.push(9); "groups" }
            4 => { request.working_dir = Some("/c".into()); "working_dir" }
            5 => { request.capabilities.insert("CAP_BPF".into()); "capabilities" }
            6 => { request.stdin = true; "stdin" }
            7 => { request.terminal = true; "terminal" }
            8 => { request.read_only = true; "read_only" }
            9 => { request.no_new_privileges = true; "no_new_privileges" }
            10 => { request.tmpfs.insert("/a".into(), Tmpfs::shm(9)); "tmpfs" }
            11 => { request.ulimits.insert("core".into(), Ulimit { soft: 9, hard: 9 }); "ulimits" }
            12 => { request.init = true; "init" }
            13 => { request.sysctls.insert("net.a".into(), "9".into()); "sysctls" }
            14 => { request.shares.insert("/s".into(), true); "shares" }
            _ => { request.volumes.push("/c".into()); "volumes" }
        };
        if request != before {
            let message = create(&bound, &request).unwrap_err().message;
            prop_assert!(message.contains(&format!("({name})")) && message.contains(&bound.policy.id().short()), "{}", message);
        }
    }

    #[test]
    fn the_host_sends_only_the_stop_signal_sigkill_and_what_is_granted(signal in 0..20u32, stop_signal in 1..20u32, granted in vec(1..20u32, 0..3)) {
        let bound = bound(ContainerGrant { signals: granted.iter().copied().collect(), ..ContainerGrant::new(IMAGE) });
        let allowed = decide(Some(&bound), &Caller::Host, Action::Kill { container: "main", signal, stop_signal, all: false }).is_ok();
        prop_assert_eq!(allowed, signal == 9 || signal == stop_signal || granted.contains(&signal));
    }

    #[test]
    fn no_hosts_file_moves_localhost(lines in vec("(10.0.0.1|::2|junk)([ \t\r\x0b\0#.]{1,2}(?i-u:localhost|ip6-localhost|db)\\.?){0,3}", 0..4)) {
        let file = String::from_utf8(with_own_localhost(format!("{}\n10.0.0.9 kept LocalHost.\n", lines.join("\n")).as_bytes())).unwrap();
        let (own, rest): (Vec<_>, Vec<_>) = file.lines().partition(|line| line.to_lowercase().contains("localhost"));
        prop_assert_eq!(own.iter().map(|line| line.split('\t').next().unwrap()).collect::<Vec<_>>(), ["127.0.0.1", "::1"]);
        prop_assert_eq!(rest.last(), Some(&"10.0.0.9\tkept"));
    }

    #[test]
    fn any_account_files_give_a_user_with_its_group_first(user in "[ab01:]{0,4}", passwd in "[ab01:,#\n]{0,40}", group in "[ab01:,#\n]{0,40}") {
        if let Ok(user) = User::resolve(&user, &passwd, &group) {
            prop_assert_eq!(user.groups[0], user.gid);
        }
    }
}

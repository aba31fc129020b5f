use tcx_pki::{Credential, Digest, Role, Subject, Validity};
use tcx_policy::{ContainerGrant, Grant, Policy, Share, pod::*};

use super::*;

/// The explanation of a grant of `container`, split into what is fixed and what the host can do.
fn shown(container: ContainerGrant, logs: Logs) -> (String, String) {
    let (always, owner) =
        (Validity { from: Time(0), until: Time(1) }, "alice".parse::<tcx_pki::Name>().unwrap());
    let delegate =
        |issuer: Credential, role| issuer.delegate(&Subject::new(role, owner.clone()), always).unwrap();
    let alice = delegate(delegate(Credential::new_root(always).unwrap(), Role::OwnerCa), Role::Owner);
    let pod = container.member.as_ref().map(|_| Pod { forwards: [8080].into(), is_open: false });
    let terms = Terms {
        domain: alice.domain.id(),
        owner,
        containers: vec![container],
        logs,
        hosts: None,
        max_binds: None,
        network: Default::default(),
        pod,
    };
    let policy =
        Policy::open(&alice.domain, &alice.sign(&Grant::new(&terms, None).unwrap()).unwrap()).unwrap();
    let record =
        GrantRecord { policy, revoked: false, binds: 0, references: vec!["r.example/app\x1b".into()] };
    let text = explain(&record, Time(0), false);
    assert!(text.contains("from r.example/app?.") && !text.contains("hunter2"), "{text}");
    let (host, facts): (Vec<_>, Vec<_>) = text.lines().partition(|line| line.starts_with("    - "));
    (facts.join("\n"), host.join("\n"))
}

#[test]
fn a_containers_host_is_said_to_have_what_it_is_given_and_no_more() {
    let plain = ContainerGrant { env: vec!["KEY=hunter2".into()], ..ContainerGrant::new(Digest([1; 32])) };
    let generous = ContainerGrant {
        stdin: true,
        terminal: true,
        signals: [1].into(),
        exec: [vec!["check".into()]].into(),
        host_env: ["ZONE".into()].into(),
        shares: [("/out".into(), Share { writable: true, trusted: true })].into(),
        ..plain.clone()
    };
    let ((facts, little), (_, much)) = (shown(plain, Logs::Nobody), shown(generous, Logs::Host));
    assert!(facts.contains("thrown away") && facts.contains("fixed: KEY."), "{facts}");
    for power in [
        "in the clear",
        "standard input",
        "terminal",
        "SIGHUP",
        "[\"check\"]",
        "ZONE",
        "/out, read what",
        "its links",
    ] {
        assert!(much.contains(power) && !little.contains(power), "{power}");
    }
}

#[test]
fn so_is_a_pods() {
    let variable = |name: &str, value| Variable { name: name.into(), value };
    let pin = Pin { digest: Digest([2; 32]), mode: 0o644, group: 0 };
    let member = Member {
        variables: vec![
            variable("KEY", Value::Fixed("hunter2".into())),
            variable("IP", Value::Host(Shape::Addresses)),
        ],
        services: Services::All,
        host_prefixes: [String::new()].into(),
        copies: [(
            "/conf".into(),
            Copied {
                pinned: [("a".into(), pin)].into(),
                hosts: ["b".into()].into(),
                any: true,
                ..Copied::default()
            },
        )]
        .into(),
        message: Some("/last".into()),
        host_reads_message: true,
        ..Member::default()
    };
    let (facts, host) =
        shown(ContainerGrant { member: Some(member), ..ContainerGrant::new(Digest([1; 32])) }, Logs::Nobody);
    assert!(facts.contains("/conf/a is pinned") && facts.contains("fixed: KEY."), "{facts}");
    for power in [
        "loopback: 8080",
        "set IP",
        "any Service",
        "LD_PRELOAD",
        "/conf/b",
        "any file in /conf",
        "/last",
        "start it again",
        "DNS",
    ] {
        assert!(host.contains(power), "{power} in {host}");
    }
}

//! Rules for channels and ports, as they are typed and stored.
#![cfg(test)]

use proptest::{prelude::*, test_runner::RngSeed};
use tcx_layer::ImageConfig;
use tcx_pki::{Digest, Result};
use tcx_policy::{
    ContainerGrant, ContainerRequest, Grant, Logs, Plan, Share, Terms,
    network::{CLIENT_KEYS, KEYS, Network, Pattern},
};

fn network(rules: &[(&str, &str)]) -> Result<Network> {
    let mut network = Network::default();
    rules.iter().try_for_each(|(key, value)| network.add(key, value))?;
    network.validate().map(|()| network)
}

fn terms(network: Network, container: ContainerGrant) -> Terms {
    let (domain, owner) = (Digest([0; 32]), "alice".parse().unwrap());
    Terms {
        domain,
        owner,
        containers: vec![container],
        logs: Logs::Host,
        hosts: None,
        max_binds: None,
        pod: None,
        network,
    }
}

#[test]
fn the_stored_form_stays_and_a_grant_without_it_keeps_its_id() {
    let all = network(&[
        ("name", "db, cache"),
        ("channels", "true"),
        ("wrap", "80=web, bob/*;80=grant:0123456789ab\n443=*"),
        ("wrap-out", "80:8080=bob/image:0123456789ab"),
        ("probe", "80=/up?a=1"),
        ("proxy-in", "1,2"),
        ("proxy-out", "3"),
    ]);
    let stored = r#"{"names":["cache","db"],"channels":true,"inbound":{"80":["web","grant:0123456789ab","bob/*"],"443":["*"]},"outbound":{"80":{"to":["bob/image:0123456789ab"],"port":8080}},"probes":{"80":{"/up?a=1":[]}},"proxy_in":[1,2],"proxy_out":[3]}"#;
    assert_eq!(serde_json::to_string(all.as_ref().unwrap()).unwrap(), stored);
    assert_eq!(serde_json::from_str::<Network>(stored).unwrap(), all.unwrap());
    let plain = terms(Network::default(), ContainerGrant::new(Digest([1; 32])));
    assert!(!serde_json::to_string(&plain).unwrap().contains("network"));
}

#[test]
fn mistakes_and_ways_around_a_wrapped_port_are_refused() {
    let wrapped = ("wrap", "80=*");
    for (rules, words) in [
        (&[("wrap", "80")][..], "write PORT=PEER"),
        (&[("wrap", "80=")], "is not a peer"),
        (&[("wrap", "80=*/db")], "is not a peer"),
        (&[("wrap", "80=grant:0123")], "is not a peer"),
        (&[("wrap", " ")], "no value"),
        (&[("wrap", "65536=*")], "not a port"),
        (&[("wrap", "65443=*")], "choose another"),
        (&[("wrap-out", "80=a 80:81=b")], "two ports"),
        (&[("channels", "yes")], "true or false"),
        (&[("name", "Db")], "is not a name"),
        (&[("probe", "80=/up")], "is not wrapped"),
        (&[wrapped, ("probe", "80=up")], "begin it with"),
        (&[wrapped, ("proxy-in", "80")], "let the host past"),
        (&[("wrap-out", "80=*"), ("proxy-out", "80")], "let the host past"),
        (&[("proxy-in", "80"), ("proxy-out", "80")], "both in and out"),
    ] {
        assert!(network(rules).is_err_and(|refusal| refusal.message.contains(words)), "{rules:?}");
    }
    let mut probed = network(&[wrapped]).unwrap();
    assert!(probed.add_probe(80, "/".into(), vec![("A".into(), "b\r\n\r\nGET".into())]).is_err());

    let sysctls = [("net.ipv4.conf.eth0.route_localnet".into(), "1".into())].into();
    let container = ContainerGrant { sysctls, ..ContainerGrant::new(Digest([1; 32])) };
    assert!(Grant::new(&terms(Network::default(), container.clone()), None).is_ok());
    assert!(Grant::new(&terms(probed.clone(), container), None).is_err());

    let pod = Some(tcx_policy::pod::Pod { forwards: [80].into(), is_open: false });
    let forwarded = Terms { pod, ..terms(probed, ContainerGrant::new(Digest([1; 32]))) };
    assert!(Grant::new(&forwarded, None).is_err_and(|refusal| refusal.message.contains("--allow port/80")));
}

#[test]
fn the_host_cannot_put_its_own_files_in_the_sockets_place() {
    let config = ImageConfig { cmd: vec!["a".into()], ..ImageConfig::default() };
    for (path, is_allowed) in
        [("/run", false), ("/run/tcx", false), ("/run/tcx/channels.sock", false), ("/run/a", true)]
    {
        let shares = [(path.into(), Share { writable: false, trusted: false })].into();
        let grant = ContainerGrant { shares, ..ContainerGrant::new(Digest([1; 32])) };
        let request =
            ContainerRequest { shares: [(path.into(), false)].into(), ..ContainerRequest::default() };
        assert_eq!(Plan::new(&config, &grant, &request).unwrap().with_socket().is_ok(), is_allowed, "{path}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_pattern_is_stored_as_it_was_typed(text in "(a|b|/|\\*|:|grant:|image:|0123456789ab){1,4}") {
        if let Ok(pattern) = text.parse::<Pattern>() {
            prop_assert_eq!(pattern.to_string(), text);
        }
    }

    #[test]
    fn any_rule_is_refused_or_comes_back_whole(key in proptest::sample::select([&KEYS[..], &CLIENT_KEYS].concat()), text in "(80|0|=|80=|:|,|;| |a|/|\\*|true|all|cp|é){0,6}") {
        if let Ok(parsed) = network(&[(key, &text)]) {
            prop_assert_eq!(serde_json::from_str::<Network>(&serde_json::to_string(&parsed).unwrap()).unwrap(), parsed);
        }
    }
}

#[test]
fn what_clients_rely_on_is_stored_as_it_was() {
    let all = network(&[
        ("tls", "443, 8443"),
        ("tls-name", "API.example. b"),
        ("acme", "true"),
        ("deny-owner", "all"),
        ("verifiable", "true"),
        ("probe", "443=/up"),
    ]);
    let stored = r#"{"probes":{"443":{"/up":[]}},"tls":{"ports":[443,8443],"names":["api.example","b"],"acme":true},"deny_owner":["exec","cp","port-forward","logs"],"verifiable":true}"#;
    assert_eq!(serde_json::to_string(all.as_ref().unwrap()).unwrap(), stored);
    assert_eq!(serde_json::from_str::<Network>(stored).unwrap(), all.unwrap());
}

#[test]
fn mistakes_and_ways_around_a_tls_port_are_refused() {
    let (port, name) = (("tls", "443"), ("tls-name", "a"));
    for (rules, words) in [
        (&[port][..], "both a port and a name"),
        (&[name], "both a port and a name"),
        (&[("acme", "true")], "both a port and a name"),
        (&[port, ("tls-name", "*.example")], "no wildcard"),
        (&[port, ("tls-name", "10.0.0.1")], "give a DNS name"),
        (&[port, ("tls-name", "a..b")], "give a DNS name"),
        (&[("tls", "65443"), name], "choose another"),
        (&[port, name, ("wrap", "443=*")], "choose one"),
        (&[port, name, ("proxy-in", "443")], "let the host past"),
        (&[("deny-owner", "shell")], "is not exec, cp"),
    ] {
        assert!(network(rules).is_err_and(|refusal| refusal.message.contains(words)), "{rules:?}");
    }
    let pod = Some(tcx_policy::pod::Pod { forwards: [443].into(), is_open: false });
    let forwarded =
        Terms { pod, ..terms(network(&[port, name]).unwrap(), ContainerGrant::new(Digest([1; 32]))) };
    assert!(Grant::new(&forwarded, None).is_err_and(|refusal| refusal.message.contains("--allow port/443")));
}

#[test]
fn no_output_is_encrypted_to_an_owner_who_is_denied_it() {
    let logs = Logs::Owner(tcx_pki::BoxKey::from_seed(&tcx_pki::Secret::random()).public());
    let denied = Terms {
        logs,
        ..terms(network(&[("deny-owner", "logs")]).unwrap(), ContainerGrant::new(Digest([1; 32])))
    };
    assert!(Grant::new(&denied, None).is_err_and(|refusal| refusal.message.contains("who is denied it")));
    assert_eq!(denied.settled().logs, Logs::Nobody);
}

#[test]
fn nothing_is_mounted_over_a_sealed_directory() {
    let config = ImageConfig {
        cmd: vec!["a".into()],
        directories: [("/m/odel".into(), 0)].into(),
        ..ImageConfig::default()
    };
    for (path, is_allowed) in [("/m", false), ("/m/odel", false), ("/m/odel/a", false), ("/m/odel2", true)] {
        let container = ContainerGrant {
            shares: [(path.into(), Share::default())].into(),
            ..ContainerGrant::new(Digest([1; 32]))
        };
        let request =
            ContainerRequest { shares: [(path.into(), false)].into(), ..ContainerRequest::default() };
        assert_eq!(Plan::new(&config, &container, &request).is_ok(), is_allowed, "{path}");
    }
}

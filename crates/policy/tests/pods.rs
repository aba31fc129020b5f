//! A pod's variables and arguments.
#![cfg(test)]

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tcx_layer::ImageConfig;
use tcx_pki::{Digest, Result};
use tcx_policy::{pod::*, *};

fn plan(member: Member, env: &[&str]) -> Result<Plan> {
    let config = ImageConfig {
        entrypoint: vec!["entry".into()],
        cmd: vec!["cmd".into()],
        env: vec!["DB_PORT=5432".into(), "A=image".into()],
        ..ImageConfig::default()
    };
    let request =
        ContainerRequest { env: env.iter().map(|&variable| variable.into()).collect(), ..Default::default() };
    Plan::new(
        &config,
        &ContainerGrant { member: Some(member), ..ContainerGrant::new(Digest([7; 32])) },
        &request,
    )
}

fn with(variables: &[(&str, Value)]) -> Member {
    let variables =
        variables.iter().map(|(name, value)| Variable { name: (*name).into(), value: value.clone() });
    Member { variables: variables.collect(), services: Services::All, ..Member::default() }
}

#[test]
fn references_expand_as_the_kubelets_do() {
    for (template, text) in [
        ("$(A)-$(A)", "1-1"),
        ("$$(A) $$$(A)", "$(A) $1"),
        ("$(B) $() $A $", "$(B) $() $A $"),
        ("$(A $(A", "$(A $(A"),
        ("$($(A))", "$($(A))"),
    ] {
        assert_eq!(expand(template, |name| (name == "A").then_some("1")), text);
    }
}

#[test]
fn the_pods_variables_replace_the_images_and_a_services_do_not() {
    let member = Member {
        command: vec!["$(A)".into()],
        ..with(&[
            ("NAME", Value::Host(Shape::Name)),
            ("A", Value::Expanded("$(NAME)@$(DB_SERVICE_HOST)".into())),
        ])
    };
    let env = ["NAME=web-0", "A=web-0@10.0.0.1", "DB_SERVICE_HOST=10.0.0.1", "DB_PORT=tcp://10.0.0.1:1"];
    let plan = plan(member, &env).unwrap();
    assert_eq!(plan.args, ["web-0@10.0.0.1"]);
    assert!(
        ["DB_PORT=5432", env[0], env[1], env[2]]
            .iter()
            .all(|variable| plan.env.contains(&(*variable).into()))
    );
    assert_eq!(plan.env.len(), 5);
}

#[test]
fn only_a_services_own_kinds_of_variable_are_the_hosts() {
    let is_allowed = |variable| plan(with(&[]), &[variable]).is_ok();
    let good = "W_SERVICE_HOST=::1 W_SERVICE_PORT=80 W_SERVICE_PORT_HTTP_ALT=81 W_PORT=udp://[::1]:53 W_PORT_80_TCP=tcp://1.2.3.4:80 \
        W_PORT_80_TCP_PROTO=tcp W_PORT_80_TCP_PORT=80 W_PORT_80_TCP_ADDR=1.2.3.4";
    let bad = "W_SERVICE_HOST=evil.example W_PORT=80 PORT=tcp://1.2.3.4:80 W_PORT=file://1.2.3.4:80 W_SERVICE_PORT=+80 \
        w_SERVICE_PORT=80 W_PORT_80_TCP_PROTO=x HTTP_PROXY=tcp://1.2.3.4:80 PATH=/tmp HOSTNAME=a/b";
    good.split(' ').for_each(|variable| assert!(is_allowed(variable), "{variable}"));
    bad.split(' ').for_each(|variable| assert!(!is_allowed(variable), "{variable}"));
    let prefixed = Member { host_prefixes: ["APP_".into()].into(), ..Member::default() };
    assert!(plan(prefixed.clone(), &["APP_X=a b"]).is_ok() && plan(prefixed, &["LD_X=a"]).is_err());
}

#[test]
fn a_name_is_never_empty_and_a_label_may_be() {
    let fits = |shape| plan(with(&[("V", Value::Host(shape))]), &["V="]).is_ok();
    assert!(fits(Shape::Label) && !fits(Shape::Name));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn escaped_text_expands_to_itself(text in "[$()A]{0,12}") {
        prop_assert_eq!(expand(&text.replace('$', "$$"), |_| Some("x")), text);
    }

    #[test]
    fn a_value_of_the_hosts_is_one_harmless_word(value in "[-a1.:,;/ $\n]{0,6}", shape in 0..4usize) {
        let shape = [Shape::Name, Shape::Label, Shape::Addresses, Shape::Number][shape];
        if plan(with(&[("V", Value::Host(shape))]), &[&format!("V={value}")]).is_ok() {
            prop_assert!(!value.starts_with(['-', '.']) && !value.contains([';', '/', ' ', '$', '\n']));
        }
    }

    #[test]
    fn whatever_the_host_sends_a_fixed_variable_is_as_granted(env in vec("(A|B|B_SERVICE_PORT)=(1|2)", 0..4)) {
        let env: Vec<_> = env.iter().map(String::as_str).collect();
        if let Ok(plan) = plan(with(&[("A", Value::Fixed("1".into()))]), &env) {
            prop_assert!(env.contains(&"A=1") && plan.env.contains(&"A=1".into()));
            prop_assert!(!plan.env.iter().any(|variable| variable == "A=2" || variable.starts_with("B=")));
        }
    }
}

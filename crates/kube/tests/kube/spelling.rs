//! However the YAML is written, its grant is the same.

use proptest::{collection::vec, prelude::*, sample::Index};
use tcx_policy::pod::Value;

use crate::support::*;

fn anchored() -> String {
    SHOP.replacen("matchLabels:", "matchLabels: &labels", 1)
        .replacen("      labels:\n        app: shop", "      labels: *labels", 1)
        .replacen(
            "- name: prepare\n        image: r.example/shop:1",
            "- <<: &base {image: r.example/shop:1}\n        name: prepare",
            1,
        )
        .replacen("        image: r.example/shop:1\n", "        <<: [*base, {image: other}]\n", 1)
        .replacen("- {name: work, mountPath: /work}", "- &work {name: work, mountPath: /work}", 1)
        .replacen("- {name: work, mountPath: /work}", "- *work", 1)
}

fn commented(yaml: &str) -> String {
    let is_literal = |line: &str| line.starts_with("    listen") || line.starts_with("    # not");
    let line = |line: &str| {
        if is_literal(line) { format!("{line}\n") } else { format!("# é: [\n{line}  # image: x\n") }
    };
    yaml.lines().map(line).collect()
}

fn padded(yaml: &str) -> String {
    format!(
        "---\n---\n# Source: chart/empty.yaml\n---\n{}...\n---\nnull\n---\n",
        yaml.replace("\n---\n", "\n---\n\n---\n")
    )
}

#[test]
fn crlf_a_byte_order_mark_comments_anchors_and_empty_documents_give_the_same_grant() {
    let plain = granted(SHOP, "");
    let wide: Vec<u8> = format!("\u{feff}{SHOP}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(granted(wide, "").id(), plain.id());
    for (name, yaml) in [
        ("CRLF", SHOP.replace('\n', "\r\n")),
        ("CR", SHOP.replace('\n', "\r")),
        ("a mark", format!("\u{feff}{SHOP}")),
        ("comments", commented(SHOP)),
        ("anchors", anchored()),
        ("empty documents", padded(SHOP)),
        ("all", format!("\u{feff}{}", padded(&commented(&anchored()))).replace('\n', "\r\n")),
        ("no last line feed", SHOP.trim_end().into()),
        ("replicas", SHOP.replace("replicas: 2", "replicas: 9")),
        ("a decimal mode", SHOP.replace("0400", "256")),
    ] {
        assert_ne!(yaml, SHOP, "{name}");
        let variant = granted(&yaml, "");
        assert_eq!((variant.id(), &variant.warnings), (plain.id(), &Vec::new()), "{name}");
        assert_eq!(variant.output.matches('#').count(), yaml.matches('#').count(), "{name}");
    }
}

#[test]
fn what_the_container_would_notice_gives_another() {
    for (old, new) in
        [("listen 8080", "listen 8081"), ("shop:1", "shop:2"), ("0400", "0444"), ("[check]", "[other]")]
    {
        assert_ne!(granted(SHOP.replace(old, new), "").id(), granted(SHOP, "").id(), "{new}");
    }
}

#[test]
fn files_are_read_together_in_any_order() {
    let (settings, rest) = SHOP.split_once("---\n").unwrap();
    let both = grant_files(&[rest.trim_end().as_bytes(), b"# nothing", settings.as_bytes()], "").unwrap();
    assert_eq!(both.id(), granted(SHOP, "").id());
    assert_eq!(granted(&both.output, "").output, both.output);
}

#[test]
fn scalars_and_merges_mean_what_they_do_to_kubectl() {
    assert!(granted(pod("", "securityContext: {readOnlyRootFilesystem: yes}"), "").container().read_only);
    for (written, user) in [("010", "8"), ("0x10", "16"), ("1_000", "1000"), ("1e+06", "1000000")] {
        let granted = granted(pod("", &format!("securityContext: {{runAsUser: {written}}}")), "");
        assert_eq!(granted.container().user.as_deref(), Some(user));
    }
    let args = granted(pod("", "args: [1.2.3, 10s, 2030-01-31, '1', !!str on, -x, 0x, -inf, .]"), "");
    assert_eq!(args.container().args, ["1.2.3", "10s", "2030-01-31", "1", "on", "-x", "0x", "-inf", "."]);
    for unquoted in ["600", "no", "1.5", "0o7"] {
        assert_eq!(
            refused(pod("", &format!("args: [{unquoted}]")), ""),
            ["a.yaml:9: each of `args` must be text; put it in quotes"]
        );
    }
    for (fields, value) in
        [("<<: {value: merged}, value: own", "own"), ("value: own, <<: {value: merged}", "merged")]
    {
        let granted = granted(pod("", &format!("env: [{{name: A, {fields}}}]")), "");
        assert_eq!(granted.member().variables[0].value, Value::Fixed(value.into()));
    }
    let twice = granted(pod("", "args: [a]\nargs: [b]"), "");
    assert_eq!(twice.container().args, ["b"]);
    assert_eq!(twice.warnings, ["a.yaml:9: warning: a later `args` replaces this one; remove one"]);
}

#[test]
fn what_cannot_be_read_is_refused_with_its_line() {
    let level = |n: usize| format!("k{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(", "));
    let bomb = format!("k0: &a0 x\n{}", (1..30).map(level).collect::<String>());
    let deep = (1..999).map(|n| format!("k{n}: &a{n} [*a{}]\n", n - 1)).collect::<String>();
    for (yaml, start) in [
        (bomb.as_bytes(), "a.yaml:7: the aliases stand for more than 16 MiB"),
        (format!("k0: &a0 x\n{deep}").as_bytes(), "a.yaml:129: this is nested more than"),
        (format!("{}{}", "[".repeat(200), "]".repeat(200)).as_bytes(), "a.yaml:1: this is nested more than"),
        (b"a: &a [*a]", "a.yaml:1: this alias is inside"),
        (b"a: &a 1\n---\nb: *a", "a.yaml:3: this is not YAML"),
        (b"a: 1\n b: 2", "a.yaml:2: this is not YAML"),
        (b"a: 1\nb: \xff", "a.yaml:2: this is not UTF-8"),
        (b"a: 1\n\0b: 2", "a.yaml:2: YAML holds no NUL"),
        (b"a: 1\nb: {{ .Values.b }}", "a.yaml:2: a key must be text"),
        (b"a: !!binary aGk=", "a.yaml:1: tcx does not read !!binary"),
        (b"<<: 1", "a.yaml:1: `<<` takes a map"),
        (b"", "the input has no Pod"),
    ] {
        let refusals = refused(yaml, "");
        assert!(refusals[0].starts_with(start), "{start}: {refusals:?}");
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn damaged_yaml_is_refused_or_gives_output_that_grants_the_same(
        damage in vec((any::<Index>(), 0..6usize, "[-:&*#\\[\\]{}'\"|>!?$ \n\ré~a0]{0,2}"), 1..3),
    ) {
        let mut yaml: Vec<char> = anchored().chars().collect();
        for (at, length, text) in damage {
            let at = at.index(yaml.len());
            yaml.splice(at..(at + length).min(yaml.len()), text.chars());
        }
        let yaml = String::from_iter(yaml);
        match grant_files(&[yaml.as_bytes()], "") {
            Ok(first) => prop_assert_eq!(granted(&yaml, "").terms, first.terms),
            Err(refusals) => prop_assert!(!refusals.is_empty()),
        }
    }
}

#[test]
fn json_objects_in_a_row_are_read_as_kubectl_prints_them() {
    let settings = serde_json::json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}});
    let app =
        serde_json::json!({"name": "app", "image": "app", "envFrom": [{"configMapRef": {"name": "c"}}]});
    let pod = serde_json::json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [app]}});
    let in_a_row = granted(format!("{settings:#}\n{pod:#}\n"), "");
    assert_eq!(in_a_row.id(), granted(format!("{settings}\n---\n{pod}\n"), "").id());
    assert!(
        refused(format!("{settings:#}\n\n{pod}").replacen("\"c\"", "\"d\"", 1), "")[0]
            .starts_with("a.yaml:9: ")
    );
    assert!(refused(format!("{settings}\n{pod}\nrest"), "")[0].contains("not YAML"));
}

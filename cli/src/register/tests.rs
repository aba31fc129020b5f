use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use toml::Table;

use super::{containerd, docker};

const CRI_2: &str = "io.containerd.grpc.v1.cri";
const CRI_3: &str = "io.containerd.cri.v1.runtime";

fn handlers(text: &str, plugin: &str) -> Table {
    text.parse::<Table>().unwrap()["plugins"][plugin]["containerd"]["runtimes"].as_table().unwrap().clone()
}

fn names(handlers: &Table) -> Vec<&str> {
    handlers.keys().map(String::as_str).collect()
}

fn parsed(text: &str) -> Value {
    serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn dockers_file_gains_only_the_runtime_and_comes_back_byte_for_byte(
        others in prop::collection::btree_map("[a-z,{}\"é]{1,4}", "[a-z,{}\" ]{0,4}", 1..4),
        runtimes in prop::collection::btree_map("[a-su-z,]{1,3}", "[a-z,}]{0,3}", 0..3),
        (is_pretty, is_windows) in any::<(bool, bool)>(),
    ) {
        let mut config = json!(others);
        if !runtimes.is_empty() {
            config["runtimes"] = json!(runtimes);
        }
        let mut text = if is_pretty { format!("{config:#}\n") } else { config.to_string() };
        if is_windows {
            text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        }
        let with = docker::with(Some(&text), None).unwrap();
        let mut expected = config.clone();
        expected["runtimes"]["tcx"] = json!({"runtimeType": "io.containerd.tcx.v2"});
        prop_assert_eq!(&parsed(&with), &expected);
        prop_assert_eq!(&docker::with(Some(&with), None).unwrap(), &with);
        prop_assert_eq!(docker::without(&with).unwrap(), Some(text.clone()));
        prop_assert_eq!(docker::without(&text).unwrap(), Some(text));
        // As another tool may have sorted it.
        prop_assert_eq!(parsed(&docker::without(&format!("{expected:#}")).unwrap().unwrap()), config);
    }
}

#[test]
fn a_file_that_tcx_made_for_docker_goes_with_it() {
    for before in [None, Some(""), Some("{ }")] {
        let with = docker::with(before, Some("/opt/t\"cx/shim")).unwrap();
        assert_eq!(parsed(&with), json!({"runtimes": {"tcx": {"runtimeType": "/opt/t\"cx/shim"}}}));
        assert_eq!(docker::without(&with).unwrap(), None);
    }
}

#[test]
fn docker_is_never_left_unable_to_start() {
    for bad in ["{", "[]", "{\"runtimes\": 1}", "{\"a\": 1,}"] {
        assert!(docker::with(Some(bad), None).is_err() && docker::without(bad).is_err(), "{bad}");
    }
    let error = docker::without(r#"{"default-runtime": "tcx", "runtimes": {"tcx": {}}}"#).unwrap_err();
    assert!(error.to_string().contains("default-runtime"));
}

#[test]
fn containerds_file_gains_the_handlers_of_its_version_and_comes_back_byte_for_byte() {
    let with_crun =
        format!("version = 2\r\n[plugins.'{CRI_2}'.containerd.runtimes.crun]\r\na = 1 # no last newline");
    for (before, plugin, expected) in [
        (None, CRI_2, &["runc", "tcx", "tcx-local"][..]),
        (Some("# only a comment\n"), CRI_2, &["runc", "tcx", "tcx-local"]),
        (Some("root = '/a'\n"), "cri", &["runc", "tcx", "tcx-local"]),
        (Some("version = 2\n[debug]\nlevel = 'info'\n"), CRI_2, &["runc", "tcx", "tcx-local"]),
        (Some(&with_crun), CRI_2, &["crun", "tcx", "tcx-local"]),
        (Some("version = 3\n"), CRI_3, &["tcx", "tcx-local"]),
    ] {
        let with = containerd::with(before, None, Some("/opt/shim")).unwrap().unwrap();
        let found = handlers(&with, plugin);
        assert_eq!(names(&found), expected, "{with}");
        assert_eq!(found["tcx-local"]["options"]["local"].as_bool(), Some(true));
        assert_eq!(found["tcx"]["runtime_path"].as_str(), Some("/opt/shim"));
        assert_eq!(containerd::with(Some(&with), None, Some("/opt/shim")).unwrap().as_ref(), Some(&with));
        assert_eq!(containerd::without(&with).unwrap().as_deref(), before);
    }
}

#[test]
fn what_was_added_to_a_file_that_tcx_made_keeps_its_version() {
    let edited = containerd::with(None, None, None).unwrap().unwrap() + "[debug]\nlevel = 'info'\n";
    let left = containerd::without(&edited).unwrap().unwrap();
    assert_eq!(left, "version = 2\n[debug]\nlevel = 'info'\n");
    assert_eq!(
        names(&handlers(&containerd::with(Some(&edited), None, None).unwrap().unwrap(), CRI_2)).len(),
        3
    );
}

#[test]
fn containerds_file_stays_if_it_has_no_use_for_the_block_or_no_room() {
    let by_hand = format!("version = 2\n[plugins.'{CRI_2}'.containerd.runtimes.tcx]\n");
    for text in ["disabled_plugins = ['cri']\n", &by_hand] {
        assert_eq!(containerd::with(Some(text), None, None).unwrap().as_deref(), Some(text));
    }
    let inline = format!("version = 2\n[plugins.'{CRI_2}'.containerd]\nruntimes = {{ runc = {{}} }}\n");
    let cut = containerd::with(None, None, None).unwrap().unwrap().replace("# tcx: end", "");
    for bad in ["version = ", &inline, &cut] {
        assert!(containerd::with(Some(bad), None, None).is_err(), "{bad}");
    }
}

#[test]
fn a_template_of_k3s_extends_its_base_and_stays_the_same_once_it_is_rendered() {
    for (version, plugin, name) in [(2, CRI_2, "config.toml.tmpl"), (3, CRI_3, "config-v3.toml.tmpl")] {
        let base = format!("version = {version}\n[plugins.'{plugin}'.containerd.runtimes.runc]\n");
        let render = |template: &str| template.replace("{{ template \"base\" . }}", &base);
        for before in [None, Some("{{ template \"base\" . }}\n[debug]\n")] {
            let template = containerd::with(before, Some(&base), None).unwrap().unwrap();
            let rendered = render(&template);
            assert_eq!(containerd::template_name(&rendered).unwrap(), name);
            assert_eq!(names(&handlers(&rendered, plugin)), ["runc", "tcx", "tcx-local"]);
            assert_eq!(
                containerd::with(Some(&template), Some(&rendered), None).unwrap().as_ref(),
                Some(&template)
            );
            assert_eq!(containerd::without(&template).unwrap().as_deref(), before);
        }
    }
}

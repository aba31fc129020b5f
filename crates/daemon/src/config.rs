//! A daemon's TOML file.

use std::{fs, path::Path, time::Duration};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use tcx_pki::{Result, refusal};

pub fn load<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = fs::read(path).map_err(|e| {
        refusal!(
            NotFound,
            "cannot read {}: {e}; write it, or name another file with --config",
            path.display()
        )
    })?;
    parse(&bytes).map_err(|e| e.context(path.display()))
}

/// An error gives the line's number and key. It does not quote the line, which may hold a password.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let text = str::from_utf8(bytes).map_err(|e| {
        refusal!(Malformed, "{}: it is not UTF-8; save it as that", place(bytes, e.valid_up_to()))
    })?;
    let text = text.trim_start_matches('\u{feff}');
    toml::from_str(text).map_err(|e| {
        let at = e.span().map_or(0, |span| span.start);
        refusal!(Malformed, "{}: {}", place(text.as_bytes(), at), e.message().trim_end())
    })
}

fn place(text: &[u8], offset: usize) -> String {
    let number = text.iter().take(offset).filter(|&&byte| byte == b'\n').count();
    let line = String::from_utf8_lossy(text.split(|&byte| byte == b'\n').nth(number).unwrap_or_default());
    let is_key = |key: &&str| key.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    match line.split_once('=').map(|(key, _)| key.trim()).filter(is_key) {
        Some(key) => format!("line {}, {key}", number + 1),
        None => format!("line {}", number + 1),
    }
}

pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a number of seconds, or a duration such as \"90s\"")]
    enum Written {
        Seconds(u32),
        Text(String),
    }
    match Written::deserialize(deserializer)? {
        Written::Seconds(seconds) => Ok(Duration::from_secs(seconds.into())),
        Written::Text(text) => humantime::parse_duration(&text).map_err(D::Error::custom),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Sample {
        name: String,
        #[serde(deserialize_with = "duration")]
        wait: Duration,
    }

    fn error(text: &[u8]) -> String {
        parse::<Sample>(text).unwrap_err().message
    }

    #[test]
    fn an_error_names_the_file_the_line_and_the_key() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.toml");
        let says = |words: &str| {
            let message = load::<Sample>(&path).unwrap_err().message;
            assert!(message.contains("a.toml") && message.contains(words), "{message}");
        };
        says("cannot read");
        fs::write(&path, "name = 'a'\n\nwait = 'soon'").unwrap();
        says("line 3, wait: ");
        fs::write(&path, b"\xff\xfen\0").unwrap();
        says("line 1: it is not UTF-8");
    }

    #[test]
    fn a_broken_line_is_not_quoted() {
        for line in ["name = \"postgres://a:hunter2@b", "nam = 'password=hunter2'", "a:hunter2@b?c=d"] {
            assert!(!error(line.as_bytes()).contains("hunter2"), "{line}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(10), ..ProptestConfig::default() })]

        #[test]
        fn line_ends_and_a_mark_change_nothing(mark in "\u{feff}?", end in "\r?\n", remarks in 0..5usize) {
            let text = format!("{mark}{}name = 'é'{end}wait = 2{end}", format!("# é{end}").repeat(remarks));
            let expected = Sample { name: "é".into(), wait: Duration::from_secs(2) };
            prop_assert_eq!(parse(text.as_bytes()), Ok(expected));
            let found = error(format!("{text}other = 1{end}").as_bytes());
            prop_assert!(found.starts_with(&format!("line {}, other: unknown field", remarks + 3)), "{}", found);
        }

        #[test]
        fn any_bytes_give_a_line(bytes in prop::collection::vec(prop::sample::select(&b"a=\"'[]{}.#\n\r \xc3\xa9"[..]), 0..30)) {
            prop_assert!(error(&bytes).starts_with("line "));
        }
    }
}

//! Evidence from real machines, which lies outside this repository.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde_json::Value;

/// The entries of one kind, from `TCX_VECTORS` or from `shared/vectors` beside the checkout. Where
/// there are none, it says that the test is skipped.
pub fn entries(kind: &str) -> Vec<PathBuf> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .find(|dir| dir.join("Cargo.lock").exists())
        .unwrap();
    let dir = env::var_os("TCX_VECTORS").map_or(checkout.join("../shared/vectors"), PathBuf::from).join(kind);
    let Ok(entries) = fs::read_dir(&dir) else {
        // Past the test harness, which would hide it.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        writeln!(io::stderr(), "skipped {test}: there are no vectors in {}", dir.display()).unwrap();
        return Vec::new();
    };
    let is_case = |path: &PathBuf| {
        path.join("expected.json").exists() || path.extension().is_some_and(|extension| extension == "json")
    };
    let mut cases: Vec<_> = entries.map(|entry| entry.unwrap().path()).filter(is_case).collect();
    assert!(!cases.is_empty(), "{} is empty", dir.display());
    cases.sort();
    cases
}

pub fn json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

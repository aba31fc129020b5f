//! What was installed with this program. It is in `PREFIX/bin`, and the prefix may be any directory.
#![forbid(unsafe_code)]

use std::{env, path::PathBuf};

/// Where the packages put the guests.
pub const GUESTS: &str = "/usr/share/tcx/guests";

/// Another's program: the copy that came with tcx, or else its bare name, for `PATH`.
pub fn helper(name: &str) -> PathBuf {
    under_prefix(&format!("lib/tcx/{name}")).unwrap_or_else(|| name.into())
}

/// The release of the guests that came with this program, or else [`GUESTS`].
pub fn guests() -> PathBuf {
    under_prefix("share/tcx/guests").unwrap_or_else(|| GUESTS.into())
}

/// The program of this name beside this one, or else on `PATH`.
pub fn program(name: &str) -> Option<PathBuf> {
    let beside = env::current_exe().ok().map(|own| own.with_file_name(name));
    let on_path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&on_path).filter(|dir| dir.is_absolute()).map(|dir| dir.join(name));
    beside.into_iter().chain(on_path).find(|path| path.is_file())
}

fn under_prefix(path: &str) -> Option<PathBuf> {
    let own = env::current_exe().ok()?;
    let bin = own.parent().filter(|dir| dir.ends_with("bin"))?;
    Some(bin.parent()?.join(path)).filter(|path| path.exists())
}

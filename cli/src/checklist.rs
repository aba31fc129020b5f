//! Checks, one on each line.

use std::io::{self, Write};

use tcx_evidence::{Check, Outcome};

pub fn write(out: &mut impl Write, checks: &[Check]) -> io::Result<()> {
    checks.iter().try_for_each(|check| {
        let title = if check.name == "root_vm" { "Root VM" } else { check.name };
        let code = check.code.map(|code| format!(" [{code}]")).unwrap_or_default();
        line(out, check.result, title, &format!("{}{code}", check.detail))
    })
}

pub fn line(out: &mut impl Write, result: Outcome, title: &str, detail: &str) -> io::Result<()> {
    let mark = match result {
        Outcome::Pass => "[ ok ]",
        Outcome::Fail => "[FAIL]",
        Outcome::Info => "[note]",
        Outcome::Skipped => "[ -- ]",
    };
    writeln!(out, "{mark} {title:11}  {}", detail.replace(char::is_control, " "))
}

//! Columns of text that others have chosen.

use std::io::{self, Write};

const MAX_CELL: usize = 200;

/// `text`, cut short, and with nothing in it that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.chars().take(MAX_CELL).map(|c| if c.is_control() { '?' } else { c }).collect()
}

/// The first 12 characters of an id, as Docker shows it.
pub fn short(id: &str) -> String {
    let is_digest = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_digest { id[..12].into() } else { id.into() }
}

pub fn write<const N: usize>(
    mut out: impl Write,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = [titles.map(String::from)]
        .into_iter()
        .chain(rows.map(|row| row.map(|cell| printable(&cell))))
        .collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   ")).collect();
        writeln!(out, "{}", line.trim_end())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_hold_no_control_character() {
        let mut out = Vec::new();
        write(&mut out, ["A", "B"], [["é\x1b[H".into(), "x\ny".into()]].into_iter()).unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), "A      B\né?[H   x?y\n");
    }
}

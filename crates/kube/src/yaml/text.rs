//! From a file's bytes to the text that kubectl would parse.

use serde_json::{Deserializer, Map, Value};

use super::Fault;

/// With no byte-order mark, and a line feed at the end of each line. Like kubectl, it takes UTF-16 that
/// has a mark, which is what PowerShell writes.
pub fn decode(bytes: &[u8]) -> Result<String, Fault> {
    let wide = |unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty()).ok_or(1)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => str::from_utf8(bytes)
            .map(str::to_owned)
            .map_err(|error| bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count()),
    };
    let text = text.map_err(|line| (line, "this is not UTF-8; save the file as UTF-8".to_owned()))?;
    // The parser would take it for the end, and what follows would pass unread.
    if let Some((before, _)) = text.split_once('\0') {
        return Err((before.split('\n').count(), "YAML holds no NUL; save the file as UTF-8".into()));
    }
    let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
    Ok(lines.flat_map(|line| [line, "\n"]).collect())
}

/// Each of several JSON objects in a row, as kubectl prints them, or else all of `text`. Each comes with the
/// number of lines above it.
pub fn pieces(text: String) -> Vec<(usize, String)> {
    let mut objects = Deserializer::from_str(&text).into_iter::<Map<String, Value>>();
    let (mut pieces, mut start, mut above) = (Vec::new(), 0, 0);
    while let Some(Ok(_)) = objects.next() {
        let spaced = &text[start..objects.byte_offset()];
        let object = spaced.trim_start();
        above += spaced.matches('\n').count();
        pieces.push((above - object.matches('\n').count(), format!("{object}\n")));
        start = objects.byte_offset();
    }
    if pieces.len() > 1 && text[start..].trim().is_empty() { pieces } else { vec![(0, text)] }
}

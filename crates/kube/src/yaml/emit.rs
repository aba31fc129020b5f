//! Writing values as YAML.

use super::{Node, Value, scalar};

/// On one line, and as JSON, since the text around it may be.
pub fn flow(value: &Value) -> String {
    match value {
        Value::Null => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Integer(number) => number.to_string(),
        Value::Float(text) => text.clone(),
        Value::Text(text) => quoted(text),
        Value::List(items) => {
            format!("[{}]", items.iter().map(|item| flow(&item.value)).collect::<Vec<_>>().join(", "))
        }
        Value::Map(map) => format!("{{{}}}", flow_entries(&map.entries)),
    }
}

pub fn flow_entries(entries: &[(String, Node)]) -> String {
    let entries = entries.iter().map(|(key, node)| format!("{}: {}", quoted(key), flow(&node.value)));
    entries.collect::<Vec<_>>().join(", ")
}

/// It begins in column `indent`, where the caller is, and ends with no line feed.
pub fn block(value: &Value, indent: usize) -> String {
    match value {
        Value::Text(text) => word(text),
        Value::List(items) if !items.is_empty() => {
            let items = items.iter().map(|item| format!("- {}", block(&item.value, indent + 2)));
            items.collect::<Vec<_>>().join(&new_line(indent))
        }
        Value::Map(map) if !map.entries.is_empty() => block_entries(&map.entries, indent),
        _ => flow(value),
    }
}

pub fn block_entries(entries: &[(String, Node)], indent: usize) -> String {
    let entries = entries.iter().map(|(key, node)| {
        let gap = match &*node.value {
            Value::List(items) if !items.is_empty() => new_line(indent + 2),
            Value::Map(map) if !map.entries.is_empty() => new_line(indent + 2),
            _ => " ".into(),
        };
        format!("{}:{gap}{}", word(key), block(&node.value, indent + 2))
    });
    entries.collect::<Vec<_>>().join(&new_line(indent))
}

pub fn new_line(indent: usize) -> String {
    format!("\n{:indent$}", "")
}

fn word(text: &str) -> String {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && !text.ends_with(':')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c))
        && matches!(scalar::resolve(text), Value::Text(_));
    if is_plain { text.into() } else { quoted(text) }
}

fn quoted(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".into(),
        _ if c.is_control() || "\u{2028}\u{2029}\u{feff}\u{fffe}\u{ffff}".contains(c) => {
            format!("\\u{:04x}", u32::from(c))
        }
        _ => c.into(),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

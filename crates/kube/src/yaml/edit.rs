//! Changing a document's text as little as will give it new values.

use std::{collections::BTreeSet, rc::Rc};

use super::{Document, Node, Opening, Value, emit, parse};

/// The start and the end of some text, and what takes its place.
type Splice = (usize, usize, String);

/// The text of `document`, which is in `file`, with the values of `wanted`. Where a changed value has an
/// alias that must not change, no small edit will do: the error is then the document written afresh.
pub fn rewrite(file: &str, document: &Document, wanted: &Node) -> Result<String, String> {
    let mut splices = BTreeSet::new();
    compare(file, &document.root, wanted, false, &mut splices);
    let is_right = |text: &String| {
        document.root == *wanted
            || parse(text, 0).is_ok_and(|read| matches!(&read[..], [only] if only.root == *wanted))
    };
    (spliced(file, document, splices).filter(is_right))
        .ok_or_else(|| format!("---\n{}\n", emit::block(&wanted.value, 0)))
}

fn spliced(file: &str, document: &Document, splices: BTreeSet<Splice>) -> Option<String> {
    let (mut text, mut done) = (String::new(), document.span.start);
    for (start, end, new) in splices {
        text.extend([file.get(done..start)?, &new]);
        done = end;
    }
    Some(text + file.get(done..document.span.end)?)
}

/// `new` is `old` after [`Node::set`], so it has all of the same keys, in order, and then its own.
fn compare(file: &str, old: &Node, new: &Node, in_flow: bool, splices: &mut BTreeSet<Splice>) {
    match (&*old.value, &*new.value) {
        _ if Rc::ptr_eq(&old.value, &new.value) => {}
        (Value::List(olds), Value::List(news)) => {
            olds.iter().zip(news).for_each(|(old, new)| compare(file, old, new, in_flow, splices));
        }
        (Value::Map(olds), Value::Map(news)) => {
            let in_flow = matches!(olds.opening, Opening::Flow { .. });
            for ((_, old), (_, new)) in olds.entries.iter().zip(&news.entries) {
                compare(file, old, new, in_flow, splices);
            }
            let added = news.entries.get(olds.entries.len()..).unwrap_or_default();
            let (at, text) = match olds.opening {
                _ if added.is_empty() => return,
                Opening::None => return,
                Opening::Flow { at } if olds.entries.is_empty() => (at, emit::flow_entries(added)),
                Opening::Flow { at } => (at, emit::flow_entries(added) + ", "),
                Opening::Before { at, indent } => {
                    (at, emit::block_entries(added, indent) + &emit::new_line(indent))
                }
                Opening::After { at, indent } => {
                    (at, emit::new_line(indent) + &emit::block_entries(added, indent))
                }
            };
            splices.insert((at, at, text));
        }
        (same, value) if same == value => {}
        (_, value) => {
            let was_quoted = file.get(old.span.clone()).is_some_and(|text| text.starts_with(['"', '\'']));
            let is_plain = !in_flow && !was_quoted && matches!(value, Value::Text(_));
            let text = if is_plain { emit::block(value, 0) } else { emit::flow(value) };
            let gap = if old.span.is_empty() { " " } else { "" };
            splices.insert((old.span.start, old.span.end, format!("{gap}{text}")));
        }
    }
}

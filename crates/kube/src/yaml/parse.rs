//! From the parser's events to trees, with aliases and merges resolved.

use std::{collections::HashMap, rc::Rc};

use granit_parser::{Event, Marker, Parser, ScalarStyle, Span, StrInput, StructureStyle, Tag};

use super::{Document, Fault, Map, Node, Opening, Value, scalar};

/// How much a file's aliases may stand for, in bytes of text and [`NODE_WEIGHT`] for each node.
const MAX_ALIASED: usize = 16 << 20;
const NODE_WEIGHT: usize = 32;
const MAX_DEPTH: usize = 128;

/// A node, and how large and how deep it is with its aliases expanded.
#[derive(Clone)]
struct Built {
    node: Node,
    weight: usize,
    depth: usize,
}

struct Reader<'a> {
    text: &'a str,
    above: usize,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Built>,
    aliased: usize,
    replaced: Vec<(usize, String)>,
}

/// `above` is the number of lines of its file before `text`.
pub fn parse(text: &str, above: usize) -> Result<Vec<Document>, Fault> {
    let parser = Parser::new_from_str(text);
    let mut reader =
        Reader { text, above, parser, anchors: HashMap::new(), aliased: 0, replaced: Vec::new() };
    let mut documents: Vec<Document> = Vec::new();
    loop {
        match reader.next()? {
            (Event::StreamEnd { .. }, _) => return Ok(documents),
            (Event::DocumentStart { .. }, span) => {
                let start = documents.last_mut().map_or(0, |previous| {
                    previous.span.end = offset(span.start);
                    previous.span.end
                });
                let (event, span) = reader.next()?;
                let root = reader.node(event, span, 0)?.node;
                let replaced = std::mem::take(&mut reader.replaced);
                documents.push(Document { root, span: start..text.len(), replaced });
            }
            _ => {}
        }
    }
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, Span), Fault> {
        let event = self.parser.next_event().ok_or((1, "the YAML ends too soon".to_owned()))?;
        event.map_err(|error| {
            (self.above + error.marker().line(), format!("this is not YAML: {}", error.info()))
        })
    }

    fn node(&mut self, event: Event<'a>, span: Span, level: usize) -> Result<Built, Fault> {
        let (line, range) = (self.above + span.start.line(), offset(span.start)..offset(span.end));
        let too_deep = || (line, format!("this is nested more than {MAX_DEPTH} deep; flatten it"));
        if level > MAX_DEPTH {
            return Err(too_deep());
        }
        let mut built =
            Built { node: Node { value: Rc::default(), line, span: range }, weight: NODE_WEIGHT, depth: 0 };
        let (value, anchor) = match event {
            Event::Alias { anchor_id, .. } => {
                let target = self.anchors.get(&anchor_id);
                let target =
                    target.ok_or((line, "this alias is inside its own anchor; write it out".to_owned()))?;
                self.aliased += target.weight;
                if self.aliased > MAX_ALIASED {
                    let most = MAX_ALIASED >> 20;
                    return Err((line, format!("the aliases stand for more than {most} MiB; use fewer")));
                }
                let node = Node { value: target.node.value.clone(), ..built.node };
                return (level + target.depth <= MAX_DEPTH)
                    .then_some(Built { node, ..*target })
                    .ok_or_else(too_deep);
            }
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                built.weight += value.len();
                (typed(&value, &style, tag.as_deref()).map_err(|why| (line, why))?, anchor_id)
            }
            Event::SequenceStart { anchor_id, .. } => {
                let mut items = Vec::new();
                while let Some(item) = self.child(&mut built, level)? {
                    items.push(item);
                }
                (Value::List(items), anchor_id)
            }
            Event::MappingStart { style, anchor_id, .. } => {
                (Value::Map(self.map(&mut built, style, level)?), anchor_id)
            }
            _ => return Err((line, "this is not YAML: a value is missing".into())),
        };
        built.node.value = Rc::new(value);
        if anchor != 0 {
            self.anchors.insert(anchor, built.clone());
        }
        Ok(built)
    }

    /// The next node of a list or a map, or none at its end.
    fn child(&mut self, parent: &mut Built, level: usize) -> Result<Option<Node>, Fault> {
        let (event, span) = self.next()?;
        if matches!(event, Event::SequenceEnd { .. } | Event::MappingEnd { .. }) {
            return Ok(None);
        }
        let child = self.node(event, span, level + 1)?;
        parent.weight += child.weight;
        parent.depth = parent.depth.max(child.depth + 1);
        Ok(Some(child.node))
    }

    /// As in kubectl, the later of two keys wins, even if it comes from a merge.
    fn map(&mut self, built: &mut Built, style: StructureStyle, level: usize) -> Result<Map, Fault> {
        let mut map = Map::default();
        if style == StructureStyle::Flow {
            map.opening = Opening::Flow { at: built.node.span.start + 1 };
        }
        // For each key, its place, and whether it was written here.
        let mut places: HashMap<String, (usize, bool)> = HashMap::new();
        while let Some(key) = self.child(built, level)? {
            let mut value = self.child(built, level)?.unwrap_or_default();
            map.opening = self.opening(map.opening, &key, &value);
            value.line = key.line;
            if *value.value == Value::Null && !matches!(self.source(&value), "~" | "null" | "Null" | "NULL") {
                value.span = key.span.end + 1..key.span.end + 1;
            }
            let is_own = self.source(&key) != "<<";
            let entries = if is_own { vec![(name(&key)?, value)] } else { merged(&value)? };
            for (name, value) in entries {
                let next = map.entries.len();
                let (place, was_own) = places.entry(name.clone()).or_insert((next, false));
                match map.entries.get_mut(*place) {
                    Some((_, old)) => {
                        if *was_own && *old != value {
                            self.replaced.push((old.line, name));
                        }
                        *old = value;
                    }
                    None => map.entries.push((name, value)),
                }
                *was_own = is_own;
            }
        }
        Ok(map)
    }

    /// The best place so far for a new entry: after one that takes a single line, or else first.
    fn opening(&self, so_far: Opening, key: &Node, value: &Node) -> Opening {
        let indent = match so_far {
            Opening::Flow { .. } | Opening::After { .. } => return so_far,
            Opening::Before { indent, .. } => indent,
            Opening::None => {
                let before = self.text.get(..key.span.start).unwrap_or_default();
                before.chars().rev().take_while(|&c| c != '\n').count()
            }
        };
        let is_scalar = !matches!(*value.value, Value::Null | Value::List(_) | Value::Map(_));
        let end =
            self.text.get(key.span.start..).and_then(|rest| rest.find('\n')).map(|end| key.span.start + end);
        match (end, so_far) {
            (Some(at), _) if is_scalar && !value.span.is_empty() && value.span.end <= at => {
                Opening::After { at, indent }
            }
            (_, Opening::None) => Opening::Before { at: key.span.start, indent },
            _ => so_far,
        }
    }

    fn source(&self, node: &Node) -> &str {
        self.text.get(node.span.clone()).unwrap_or_default()
    }
}

fn offset(marker: Marker) -> usize {
    marker.byte_offset().unwrap_or(marker.index())
}

fn typed(text: &str, style: &ScalarStyle, tag: Option<&Tag>) -> Result<Value, String> {
    let is_resolved = match tag {
        Some(tag) if tag.suffix() == "binary" => {
            return Err("tcx does not read !!binary; write text, or use binaryData".into());
        }
        Some(tag) => matches!(tag.core_suffix(), Some("null" | "bool" | "int" | "float")),
        None => matches!(style, ScalarStyle::Plain { .. }),
    };
    let text = if matches!(style, ScalarStyle::Plain { implicit: true, .. }) { "" } else { text };
    Ok(if is_resolved { scalar::resolve(text) } else { Value::Text(text.into()) })
}

/// A key, as it is in the JSON that kubectl sends.
fn name(key: &Node) -> Result<String, Fault> {
    match &*key.value {
        Value::Text(text) | Value::Float(text) => Ok(text.clone()),
        Value::Bool(flag) => Ok(flag.to_string()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Null | Value::List(_) | Value::Map(_) => {
            Err((key.line, "a key must be text; if this is a template, render it first".into()))
        }
    }
}

/// What `<<` adds. Of several maps, the first wins, and so comes last.
fn merged(value: &Node) -> Result<Vec<(String, Node)>, Fault> {
    let maps = match &*value.value {
        Value::List(maps) => &maps[..],
        _ => std::slice::from_ref(value),
    };
    let mut entries = Vec::new();
    for map in maps.iter().rev() {
        let Value::Map(map) = &*map.value else {
            return Err((value.line, "`<<` takes a map, or a list of maps".into()));
        };
        entries.extend_from_slice(&map.entries);
    }
    Ok(entries)
}

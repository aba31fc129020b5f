//! YAML as kubectl reads it, with the place of each value, so that a few can be changed in the text.

mod edit;
mod emit;
mod parse;
mod scalar;
mod text;

use std::{ops::Range, rc::Rc};

pub use self::{
    edit::rewrite,
    emit::flow,
    parse::parse,
    text::{decode, pieces},
};

/// What is wrong, and on which line.
pub type Fault = (usize, String);

pub struct Document {
    pub root: Node,
    /// From its `---` to the next.
    pub span: Range<usize>,
    /// The keys that a later one of the same name replaces with another value, and their lines.
    pub replaced: Vec<(usize, String)>,
}

/// Nodes are equal if their values are, wherever and however they were written.
#[derive(Clone, Debug, Default)]
pub struct Node {
    pub value: Rc<Value>,
    /// That of its key, if it has one.
    pub line: usize,
    /// Of a scalar or an alias. A value that was left out is the empty span after its colon.
    span: Range<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Integer(i64),
    /// As it was written.
    Float(String),
    Text(String),
    List(Vec<Node>),
    Map(Map),
}

#[derive(Clone, Debug, Default)]
pub struct Map {
    /// With merges made, and each key once.
    pub entries: Vec<(String, Node)>,
    opening: Opening,
}

/// Where the text of a map has room for another entry.
#[derive(Clone, Copy, Debug, Default)]
enum Opening {
    /// It is not in the text.
    #[default]
    None,
    /// After its `{`.
    Flow { at: usize },
    /// Before its first key.
    Before { at: usize, indent: usize },
    /// At the end of an entry's only line.
    After { at: usize, indent: usize },
}

/// One step from a node to a node inside it.
#[derive(Clone, Debug)]
pub enum Step {
    Key(String),
    Index(usize),
}

impl Node {
    /// Makes the maps on the way. No alias of what changes is changed with it.
    pub fn set(&mut self, path: &[Step], value: Value) {
        let own = Rc::make_mut(&mut self.value);
        match (path.split_first(), own) {
            (None, own) => *own = value,
            (Some((Step::Index(index), rest)), own) => {
                if let Value::List(items) = own
                    && let Some(item) = items.get_mut(*index)
                {
                    item.set(rest, value);
                }
            }
            (Some((Step::Key(key), rest)), Value::Map(Map { entries, .. })) => {
                let index = entries.iter().position(|(name, _)| name == key).unwrap_or_else(|| {
                    entries.push((key.clone(), Self::default()));
                    entries.len() - 1
                });
                entries[index].1.set(rest, value);
            }
            (Some(_), own) => {
                *own = Value::Map(Map::default());
                self.set(path, value);
            }
        }
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.value, &other.value) || self.value == other.value
    }
}

impl Map {
    pub fn get(&self, key: &str) -> Option<&Node> {
        self.entries.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    fn sorted(&self) -> Vec<&(String, Node)> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_by_key(|(key, _)| key);
        entries
    }
}

impl PartialEq for Map {
    fn eq(&self, other: &Self) -> bool {
        self.sorted() == other.sorted()
    }
}

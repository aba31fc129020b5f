//! Reading a field as the type that Kubernetes gives it. One of another type is refused, and reads as
//! unset, so that one pass finds every mistake.

use std::fmt::Display;

use crate::{
    Place,
    note::Notes,
    yaml::{Node, Step, Value},
};

/// A place in a document, where there may be no value. As in Kubernetes, null is none.
#[derive(Clone)]
pub struct Field<'a> {
    value: &'a Value,
    file: &'a str,
    /// If it is not there, that of the nearest thing around it that is.
    line: usize,
    notes: &'a Notes,
    /// The number of its document in the whole input.
    pub document: usize,
    pub path: Vec<Step>,
}

impl<'a> Field<'a> {
    pub fn root(node: &'a Node, file: &'a str, document: usize, notes: &'a Notes) -> Self {
        Self { value: &node.value, file, line: node.line, notes, document, path: Vec::new() }
    }

    pub fn value(&self) -> &'a Value {
        self.value
    }

    pub fn is_set(&self) -> bool {
        *self.value != Value::Null
    }

    /// This one if it is set, or else `other`.
    pub fn or(self, other: Self) -> Self {
        if self.is_set() { self } else { other }
    }

    pub fn get(&self, key: &str) -> Self {
        let node = match self.value {
            Value::Map(map) => map.get(key),
            _ => self.mistyped("a map"),
        };
        self.child(Step::Key(key.into()), node)
    }

    pub fn at(&self, keys: &[&str]) -> Self {
        keys.iter().fold(self.clone(), |field, key| field.get(key))
    }

    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        let entries = match self.value {
            Value::Map(map) => Some(&map.entries),
            _ => self.mistyped("a map"),
        };
        let entry =
            |(key, node): &'a (String, Node)| (key.as_str(), self.child(Step::Key(key.clone()), Some(node)));
        entries.into_iter().flatten().map(entry).collect()
    }

    pub fn items(&self) -> Vec<Self> {
        let items = match self.value {
            Value::List(items) => Some(items),
            _ => self.mistyped("a list"),
        };
        items
            .into_iter()
            .flatten()
            .enumerate()
            .map(|(index, node)| self.child(Step::Index(index), Some(node)))
            .collect()
    }

    /// The empty text is none, too.
    pub fn text(&self) -> Option<&'a str> {
        match self.value {
            Value::Text(text) => Some(text.as_str()).filter(|text| !text.is_empty()),
            _ => self.mistyped("text; put it in quotes"),
        }
    }

    pub fn required_text(&self) -> Option<&'a str> {
        if !self.is_set() || *self.value == Value::Text(String::new()) {
            self.refuse(format!("`{}` is missing; add it", self.name()));
        }
        self.text()
    }

    pub fn texts(&self) -> Vec<String> {
        self.items().iter().map(|item| item.text().unwrap_or_default().into()).collect()
    }

    pub fn flag(&self) -> Option<bool> {
        match self.value {
            Value::Bool(flag) => Some(*flag),
            _ => self.mistyped("true or false, without quotes"),
        }
    }

    pub fn is_true(&self) -> bool {
        self.flag() == Some(true)
    }

    pub fn number(&self, most: u32) -> Option<u32> {
        let number = match self.value {
            Value::Integer(number) => u32::try_from(*number).ok(),
            // Helm writes a million as 1e+06.
            Value::Float(text) => text.parse::<f64>().ok().and_then(|number| number.to_string().parse().ok()),
            _ => None,
        };
        number
            .filter(|number| *number <= most)
            .or_else(|| self.mistyped(&format!("a whole number from 0 to {most}, without quotes")))
    }

    /// Refuses every field but these, which are between spaces: it might affect the container.
    pub fn only(&self, known: &str) {
        for (key, field) in self.entries() {
            if field.is_set() && !known.split(' ').any(|name| name == key) {
                field.refuse(format!(
                    "tcx does not know the field `{key}` in `{}`; check its spelling and its indentation, or remove it",
                    self.name()
                ));
            }
        }
    }

    /// The last key on the way to it.
    pub fn name(&self) -> &str {
        let mut keys = self.path.iter().filter_map(|step| match step {
            Step::Key(key) => Some(key.as_str()),
            Step::Index(_) => None,
        });
        keys.next_back().unwrap_or("the document")
    }

    pub fn place(&self) -> Place {
        Place { file: self.file.into(), line: self.line }
    }

    pub fn refuse(&self, text: impl Display) {
        self.notes.add(self.place().refusal(text));
    }

    pub fn warn(&self, text: impl Display) {
        self.notes.add(self.place().warning(text));
    }

    /// Refuses it if `result` is an error.
    pub fn check<T>(&self, result: tcx_pki::Result<T>) -> Option<T> {
        result.map_err(|refusal| self.refuse(refusal.message)).ok()
    }

    fn child(&self, step: Step, node: Option<&'a Node>) -> Self {
        let (value, line) = node.map_or((&Value::Null, self.line), |node| (&*node.value, node.line));
        Self { value, line, path: [&self.path[..], &[step]].concat(), ..*self }
    }

    fn mistyped<T>(&self, wanted: &str) -> Option<T> {
        if self.is_set() {
            let whole = if matches!(self.path.last(), Some(Step::Index(_))) { "each of " } else { "" };
            self.refuse(format!("{whole}`{}` must be {wanted}", self.name()));
        }
        None
    }
}

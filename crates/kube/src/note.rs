//! Refusals and warnings, each with its place in the input.

use std::{cell::RefCell, collections::BTreeSet, fmt};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub file: String,
    pub line: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Note {
    /// None if it is about the input as a whole.
    pub place: Option<Place>,
    pub is_refusal: bool,
    pub text: String,
}

/// In the order of their places, and each once, however many aliases or containers lead to it.
#[derive(Default)]
pub(crate) struct Notes(RefCell<BTreeSet<Note>>);

impl Notes {
    pub fn add(&self, note: Note) {
        self.0.borrow_mut().insert(note);
    }

    pub fn to_vec(&self) -> Vec<Note> {
        self.0.borrow().iter().cloned().collect()
    }
}

impl Place {
    pub fn refusal(self, text: impl fmt::Display) -> Note {
        Note { place: Some(self), is_refusal: true, text: text.to_string() }
    }

    pub fn warning(self, text: impl fmt::Display) -> Note {
        Note { is_refusal: false, ..self.refusal(text) }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place.iter().try_for_each(|place| write!(f, "{place}: "))?;
        // It may quote the input, which a terminal must not obey.
        let text = self.text.replace(char::is_control, "?");
        write!(f, "{}{text}", if self.is_refusal { "" } else { "warning: " })
    }
}

//! A daemon's log, on its standard error.

use std::io;

use serde::Deserialize;
use tracing_subscriber::fmt::format::debug_fn;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Log {
    /// The time, the level and a sentence, which says all that the event's fields do.
    #[default]
    Text,
    /// One object for each line, with the fields beside the sentence.
    Json,
}

impl Log {
    pub fn start(self) {
        let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false);
        match self {
            Self::Json => log.json().flatten_event(true).init(),
            Self::Text => log
                .fmt_fields(debug_fn(|out, field, value| match field.name() {
                    "message" => out.write_str(&format!("{value:?}").replace(char::is_control, " ")),
                    _ => Ok(()),
                }))
                .init(),
        }
    }
}

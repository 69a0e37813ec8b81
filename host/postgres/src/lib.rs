//! A node's port for PostgreSQL's clients.
//!
//! `port` accepts a connection and hands it to an I/O thread, where one task serves it. `login` sets up TLS and checks
//! a password or certificate. The `session` then takes messages from the `wire`. It runs each `command` that is about
//! itself, such as `BEGIN` and `SET`, and gives all other statements to the SQL engine. `value` reads parameters and
//! writes cells, and `copy` has the formats of `COPY`.

mod command;
mod copy;
pub mod limits;
mod login;
mod port;
mod session;
mod settings;
mod value;
mod wire;

use wasmgrid_model::{Error, SqlState};

pub use self::port::{Listener, Observer, Port};

/// The name of the one database.
pub const DATABASE: &str = "wasmgrid";

fn refused(state: SqlState, message: impl Into<String>) -> Error {
    Error::refused(message).with_state(state)
}

fn unsupported(what: &str, instead: &str) -> Error {
    refused(SqlState::FEATURE_NOT_SUPPORTED, format!("{what} is not supported; {instead}"))
}

/// The start of something that a client wrote, short enough for a message.
fn brief(text: &str) -> &str {
    const BYTES_MAX: usize = 60;
    &text[..text.floor_char_boundary(BYTES_MAX)]
}

/// Whether PostgreSQL takes this name of an encoding for UTF-8, or for bytes that it checks as such.
fn is_utf8(name: &str) -> bool {
    let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "").to_ascii_lowercase();
    ["utf8", "unicode", "sqlascii"].contains(&&*name)
}

//! Bounds on what a client can make a node hold.

use std::time::Duration;

/// Connections to one node that have logged in. It is less if the process may not open twice as many files.
pub const CONNECTIONS_MAX: usize = 4096;
/// Those that are logging in. Others wait to be accepted.
pub const LOGINS_MAX: usize = 256;
/// From being accepted to having logged in.
pub const LOGIN_TIME_MAX: Duration = Duration::from_secs(10);
/// How long a failed login waits for its answer, in one of the places for logins.
pub const LOGIN_PENALTY: Duration = Duration::from_secs(1);
/// A message before the login.
pub const LOGIN_MESSAGE_BYTES_MAX: usize = 10_000;
/// A message after it, and a row of `COPY`.
pub const MESSAGE_BYTES_MAX: usize = 32 << 20;
/// An array that is a parameter. The I/O thread reads it without a pause.
pub const ARRAY_BYTES_MAX: usize = 8 << 20;
/// A statement that is about the session, or a `COPY`.
pub const COMMAND_BYTES_MAX: usize = 1 << 20;
/// A connection's prepared statements.
pub const STATEMENTS_MAX: usize = 4096;
/// Its portals.
pub const PORTALS_MAX: usize = 64;
/// A transaction's savepoints.
pub const SAVEPOINTS_MAX: usize = 1024;
/// The names and values of a connection's settings, together.
pub const SETTINGS_BYTES_MAX: usize = 16 << 10;
/// The items of a list in a statement that is about the session, or a `COPY`.
pub const LIST_ITEMS_MAX: usize = 2048;

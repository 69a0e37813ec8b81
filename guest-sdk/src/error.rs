//! A job's error.

use std::fmt;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job, or something that it asked for, failed. `?` and `into` make one from text or any other error.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What a job can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No cache or column has that name.
    NotFound,
    /// The key exists. Read that row, or `put` instead.
    AlreadyExists,
    /// The request is outside the scope, of the wrong type, not allowed or past a limit.
    Refused,
    /// Anything else, including the job's own errors.
    Failed,
}

impl Error {
    /// An error of this kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What a job can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause and the fix, for people.
    pub fn message(&self) -> &str {
        &self.message
    }

    pub(crate) fn refused(message: impl ToString) -> Self {
        Self::new(ErrorKind::Refused, message.to_string())
    }
}

// This is why `Error` is not a `std::error::Error` itself: the conversion would overlap with `From<T> for T`.
impl<E: Into<Box<dyn std::error::Error>>> From<E> for Error {
    fn from(error: E) -> Self {
        Self::new(ErrorKind::Failed, error.into().to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

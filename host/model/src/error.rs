//! The one error type, with a kind for each thing that a caller can do about it.

use std::fmt;

use wasmgrid_record::ValueError;

use crate::SqlState;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Decide by its [`kind`](Error::kind); show its message, which names the cause and the fix.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Error {
    kind: ErrorKind,
    retry: Retry,
    state: Option<SqlState>,
    message: String,
}

/// What the caller should do next.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A cache, column, node or job has no such name. Correct the name, or create the thing. Nothing changed.
    NotFound,
    /// The key or name is taken. Use the existing one, or pick another. Nothing changed.
    AlreadyExists,
    /// The request is wrong, not allowed, or past a limit. Change it before trying again. Nothing changed.
    Refused,
    /// The job or query failed, ran out of time or memory, or was cancelled. Fix it or its limits. Nothing changed.
    JobFailed,
    /// The cluster cannot serve this now. Try again later. Nothing changed.
    Unavailable,
    /// The write may or may not have been applied. Read to find out, or repeat it if that is harmless.
    OutcomeUnknown,
    /// A write to several partitions was applied to some only; the message says which. Repeat it to finish.
    Partial,
    /// A transaction lost its locks, to an older one or with a partition's primary. Run it again. Nothing changed.
    Conflict,
}

/// Whether the client's own retry loop may repeat the request.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    serde::Serialize,
    serde::Deserialize,
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
)]
pub enum Retry {
    /// The answer is final.
    No,
    /// Yes, soon, by the newest map.
    Soon,
    /// The write's timestamp is outside what the partition remembers. If no attempt went unanswered,
    /// repeat it under a new id with this timestamp.
    Restamp(u64),
    /// The snapshot that the read named cannot be served. Only the whole read may be repeated, at a new one.
    Anew,
}

impl Error {
    /// A final error of this kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, retry: Retry::No, state: None, message: message.into() }
    }

    /// See [`ErrorKind::NotFound`].
    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    /// See [`ErrorKind::Refused`].
    pub fn refused(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    /// See [`ErrorKind::JobFailed`].
    pub fn job_failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::JobFailed, message)
    }

    /// See [`ErrorKind::Conflict`].
    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    /// Unavailable, in a way that retrying at once will not mend.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// Nothing happened, and a retry may well succeed: the primary moved, say.
    pub fn transient(message: impl Into<String>) -> Self {
        Self::unavailable(message).with_retry(Retry::Soon)
    }

    /// The request may have taken effect. A retry under the same id is safe.
    pub fn unanswered(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::OutcomeUnknown, message).with_retry(Retry::Soon)
    }

    /// What the caller should do next.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause and the fix, for people.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Whether the client's own retry loop may repeat the request.
    pub fn retry(&self) -> Retry {
        self.retry
    }

    /// PostgreSQL's code for it: the one that it was given, or else the nearest to its kind.
    pub fn state(&self) -> SqlState {
        match (self.kind, self.state) {
            // These two say what became of the data, which matters more than why.
            (ErrorKind::Conflict, _) => SqlState::SERIALIZATION_FAILURE,
            (ErrorKind::OutcomeUnknown | ErrorKind::Partial, _) => SqlState::STATEMENT_COMPLETION_UNKNOWN,
            (_, Some(state)) => state,
            (ErrorKind::NotFound, None) => SqlState::UNDEFINED_OBJECT,
            (ErrorKind::AlreadyExists, None) => SqlState::DUPLICATE_OBJECT,
            (ErrorKind::Refused, None) => SqlState::SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION,
            (ErrorKind::JobFailed, None) => SqlState::DATA_EXCEPTION,
            (ErrorKind::Unavailable, None) => SqlState::INSUFFICIENT_RESOURCES,
        }
    }

    /// The same error, with this code for PostgreSQL's clients.
    pub fn with_state(self, state: SqlState) -> Self {
        Self { state: Some(state), ..self }
    }

    /// The same error, retried differently.
    pub fn with_retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// The same error, of another kind.
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// This error, as it ends an attempt at a transaction: what a retry could have mended, another attempt can.
    pub fn into_conflict(self) -> Self {
        if self.retry == Retry::No { self } else { Self::conflict(self.message) }
    }

    /// The same error, with `context: ` before its message.
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<ValueError> for Error {
    fn from(error: ValueError) -> Self {
        Self::refused(error.to_string())
    }
}

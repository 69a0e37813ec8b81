//! The failures that are the engine's own fault.

use std::any::Any;
use std::fmt::Display;

use wasmgrid_model::Error;

/// The error for what no query should be able to cause.
pub fn fault(cause: impl Display) -> Error {
    Error::job_failed(format!("the SQL engine had an internal fault on this query, and gave no answer: {cause}"))
}

/// The error for a query that panicked.
pub fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    fault(message.unwrap_or("it gave no reason"))
}

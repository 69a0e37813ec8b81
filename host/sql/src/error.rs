//! Errors on their way into and out of DataFusion.

use std::any::Any;

use datafusion::arrow::error::ArrowError;
use datafusion::common::{Column, DataFusionError, SchemaError};
use wasmgrid_model::{Error, unknown_name};

/// The result of code that DataFusion calls.
pub type Fused<T> = Result<T, DataFusionError>;

/// Wraps an error so that [`unwrap`] gives it back as it was.
pub fn wrap(error: impl Into<Error>) -> DataFusionError {
    DataFusionError::External(Box::new(error.into()))
}

/// The error as the user gets it.
pub fn unwrap(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::External(cause) => match cause.downcast_ref::<Error>() {
            Some(own) => own.clone(),
            None => Error::job_failed(cause.to_string()),
        },
        DataFusionError::SchemaError(cause, _) => match &**cause {
            SchemaError::FieldNotFound { field, valid_fields } => unknown_column(field, valid_fields),
            other => Error::refused(other.to_string()),
        },
        DataFusionError::Plan(message) => Error::refused(message),
        DataFusionError::SQL(cause, _) => Error::refused(cause.to_string()),
        DataFusionError::NotImplemented(message) => Error::refused(format!("this is not supported: {message}")),
        DataFusionError::ArrowError(cause, _) => Error::job_failed(match &**cause {
            ArrowError::DivideByZero => "division by zero; guard the divisor with `nullif(x, 0)`".to_owned(),
            ArrowError::ArithmeticOverflow(message) => format!("arithmetic overflow: {message}"),
            ArrowError::CastError(message) if message.contains("out of range") || message.contains("Overflowing") => {
                format!("arithmetic overflow: {message}; cast the operands to a wider decimal, or to float")
            }
            other => other.to_string(),
        }),
        other if other.message().contains("recursion limit reached") => {
            Error::refused("the query is too deeply nested to send between nodes; split it, or flatten its expressions")
        }
        other => Error::job_failed(other.message()),
    }
}

/// The error for a query that panicked.
pub fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    Error::job_failed(format!("the SQL engine failed on this query: {}", message.unwrap_or("it gave no reason")))
}

fn unknown_column(column: &Column, known: &[Column]) -> Error {
    let show = |other: &Column| if column.relation.is_some() { other.flat_name() } else { other.name.clone() };
    let known: Vec<String> = known.iter().map(show).collect();
    unknown_name("column", &show(column), known.iter().map(String::as_str))
}

//! Turns a command's result into a message and an exit code.

use std::process::ExitCode;
use std::{fmt, io};

use wasmgrid_model::ErrorKind;

use crate::output::note;

/// The command worked and its answer is no: a row is missing, or faults were found. Exit code 4.
#[derive(Debug)]
pub struct Negative(pub String);

/// The command line is wrong in a way that clap cannot see. Exit code 2.
#[derive(Debug)]
pub struct Usage(pub String);

/// Prints the error, if there is one, and picks the exit code.
pub fn report(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let code = code(&error);
    match code {
        0 => {}
        4 => note(error),
        _ => note(format_args!("error: {error:#}")),
    }
    code.into()
}

fn code(error: &anyhow::Error) -> u8 {
    let of_cause = |cause: &(dyn std::error::Error + 'static)| {
        if let Some(error) = cause.downcast_ref::<wasmgrid_model::Error>() {
            return matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Partial).then_some(3);
        }
        // Whoever read our output has all that they want.
        let closed = cause.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        closed.then_some(0).or(cause.is::<Usage>().then_some(2)).or(cause.is::<Negative>().then_some(4))
    };
    error.chain().find_map(of_cause).unwrap_or(1)
}

impl fmt::Display for Negative {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Negative {}
impl std::error::Error for Usage {}

#[cfg(test)]
mod tests {
    use anyhow::Error;

    use super::*;

    #[test]
    fn the_code_is_found_under_any_context() {
        let grid = |kind| Error::from(wasmgrid_model::Error::new(kind, "cause"));
        for (error, wanted) in [
            (Error::from(io::Error::from(io::ErrorKind::BrokenPipe)), 0),
            (Error::from(io::Error::from(io::ErrorKind::StorageFull)), 1),
            (grid(ErrorKind::Refused), 1),
            (Error::from(Usage("cause".into())), 2),
            (grid(ErrorKind::Partial), 3),
            (grid(ErrorKind::OutcomeUnknown), 3),
            (Error::from(Negative("cause".into())), 4),
        ] {
            assert_eq!(code(&error.context("while testing")), wanted);
        }
    }
}

//! What is wrong with an input: the first few faults, and a count of the rest.

use std::fmt::{Display, Write};

use wasmgrid_model::count;

const SHOWN_MAX: usize = 10;

/// The faults with the lowest line numbers, in whatever order they were found.
#[derive(Debug, Default)]
pub struct Faults {
    /// Each fault's line, and what follows the line's number in its message.
    first: Vec<(u64, String)>,
    count: u64,
}

impl Faults {
    /// Adds a fault of a whole line. The message is formatted only if it will be shown.
    #[cold]
    pub fn add(&mut self, line: u64, message: impl Display) {
        self.insert(line, format_args!(": {message}"));
    }

    /// Adds a fault of one cell.
    #[cold]
    pub fn add_cell(&mut self, line: u64, column: &str, message: impl Display) {
        self.insert(line, format_args!(", column `{}`: {message}", column.escape_debug()));
    }

    /// Counts faults that come after those that are shown.
    pub fn add_unseen(&mut self, count: u64) {
        self.count += count;
    }

    pub fn merge(&mut self, other: Self) {
        self.count += other.count - other.first.len() as u64;
        other.first.into_iter().for_each(|(line, text)| self.insert(line, text));
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Refuses the input `name` if it has a fault. Its rows are counted in `unit`s.
    pub fn refuse(&self, name: &str, unit: &str) -> anyhow::Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let mut message = format!("{name} has {}, so nothing was written:", count(self.count, "fault"));
        self.first.iter().try_for_each(|(line, text)| write!(message, "\n  {unit} {line}{text}"))?;
        match self.count - self.first.len() as u64 {
            0 => Err(anyhow::anyhow!(message)),
            more => Err(anyhow::anyhow!("{message}\n  and {more} more")),
        }
    }

    fn insert(&mut self, line: u64, text: impl Display) {
        self.count += 1;
        let at = self.first.partition_point(|(other, _)| *other <= line);
        if at < SHOWN_MAX {
            self.first.insert(at, (line, text.to_string()));
            self.first.truncate(SHOWN_MAX);
        }
    }
}

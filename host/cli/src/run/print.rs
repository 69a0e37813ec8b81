//! Shows what a call gives: its results, and the rows that it emits.

use std::time::Instant;

use anyhow::Result;
use bytesize::ByteSize;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use serde_json::json;
use serde_json::value::RawValue;
use wasmgrid_client::{ColumnDef, Error, ErrorKind, JobInfo, Part, QueryRows};
use wasmgrid_model::list_numbers;

use crate::export::{Destination, Export};
use crate::output::{Format, Output, count, note};
use crate::session::Session;

/// What a call gives.
pub type Outputs = BoxStream<'static, Result<wasmgrid_client::Output<Box<RawValue>>, Error>>;

/// Standard output has either the rows or the results, so that a program can read it.
pub struct Printer<'a> {
    session: &'a Session,
    destination: &'a Destination,
    info: &'a JobInfo,
    /// Whether any rows would go to standard output. The results then wait to see if some do.
    shares_output: bool,
    waiting: Vec<Part<Box<RawValue>>>,
    results: Option<Output>,
    rows: Option<Export>,
}

impl<'a> Printer<'a> {
    /// For a call whose rows go to `destination`, unless they are `loaded` into a cache.
    pub fn new(session: &'a Session, destination: &'a Destination, info: &'a JobInfo, loaded: bool) -> Result<Self> {
        if destination.output.is_some() {
            // A file that cannot be made must be known before a writer runs.
            drop(destination.open(session, &[])?);
        }
        let shares_output = info.may_emit && !loaded && destination.output.is_none();
        Ok(Self { session, destination, info, shares_output, waiting: Vec::new(), results: None, rows: None })
    }

    /// Prints them as they come, and returns what they cost.
    pub async fn print(mut self, outputs: Outputs) -> Result<String> {
        let summary = self.print_all(outputs).await;
        let wants_rows = self.destination.output.is_some() || self.shares_output && !self.info.emits.is_empty();
        if self.rows.is_none() && wants_rows && summary.is_ok() {
            let columns: Vec<_> = self.info.emits.iter().map(|(name, ty)| ColumnDef::new(name.clone(), *ty)).collect();
            self.rows = Some(self.destination.open(self.session, &columns)?);
        }
        let has_rows = self.rows.is_some();
        // What a writer's first partitions emitted is committed, so it is shown even if others failed.
        if let Some(rows) = self.rows.take().filter(|rows| summary.is_ok() || matches!(rows, Export::Printed(_))) {
            rows.finish().map_err(|error| self.lost_rows(error))?;
        }
        self.show_waiting(has_rows)?;
        let summary = summary?;
        self.results.map_or(Ok(()), Output::finish)?;
        Ok(summary)
    }

    async fn print_all(&mut self, mut outputs: Outputs) -> Result<String> {
        let (start, mut parts, mut read, mut bytes, mut emitted) = (Instant::now(), 0, 0, 0, 0);
        while let Some(output) = outputs.try_next().await? {
            let part = match output {
                wasmgrid_client::Output::Result(part) => part,
                wasmgrid_client::Output::Rows(rows) => {
                    self.write(rows).await.map_err(|error| self.lost_rows(error))?;
                    continue;
                }
            };
            (parts, emitted) = (parts + 1, emitted + part.rows_emitted);
            (read, bytes) = (read + part.rows_read, bytes + part.bytes_read);
            if self.shares_output {
                self.waiting.push(part);
            } else {
                self.show(part)?;
            }
        }
        let (parts, read) = (count(parts, "result"), count(read, "row"));
        let emitted =
            if self.info.may_emit { format!(", and emitted {}", count(emitted, "row")) } else { String::new() };
        Ok(format!("{parts} in {:.1?}; the job read {read} ({}){emitted}", start.elapsed(), ByteSize(bytes)))
    }

    async fn write(&mut self, rows: QueryRows) -> Result<()> {
        let export = self.rows.take().map_or_else(|| self.destination.open(self.session, rows.columns()), Ok)?;
        self.rows = Some(export.send(rows.into_batch()).await?);
        Ok(())
    }

    /// A job that only emits has nothing to add, and its standard output is empty if it finds no rows.
    fn show_waiting(&mut self, has_rows: bool) -> Result<()> {
        let is_null = |part: &Part<Box<RawValue>>| part.result.get() == "null";
        let waiting = std::mem::take(&mut self.waiting);
        if !has_rows && !waiting.iter().all(is_null) {
            return waiting.into_iter().try_for_each(|part| self.show(part));
        }
        for part in waiting.iter().filter(|part| !is_null(part)) {
            note(format_args!("[{}] result: {}", part.nodes.join(", "), part.result));
        }
        Ok(())
    }

    fn show(&mut self, part: Part<Box<RawValue>>) -> Result<()> {
        let session = self.session;
        let output = self.results.get_or_insert_with(|| session.output(["nodes", "partitions", "result"]));
        let (nodes, partitions) = match session.format {
            Format::Json => (json!(part.nodes), json!(part.partitions)),
            _ => (json!(part.nodes.join(", ")), json!(list_numbers(part.partitions))),
        };
        // In valid JSON a line break can only be white space.
        output.json_row(&[nodes.to_string(), partitions.to_string(), part.result.get().replace(['\n', '\r'], " ")])?;
        if session.format != Format::Table {
            output.flush()?;
        }
        Ok(())
    }

    /// A failure to write rows out. A writer has committed by then, and is stopped where it has not.
    fn lost_rows(&self, error: anyhow::Error) -> anyhow::Error {
        if !self.info.writes {
            return error;
        }
        Error::new(ErrorKind::Partial, format!("the job wrote, but not all its rows were taken: {error:#}")).into()
    }
}

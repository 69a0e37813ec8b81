//! `watch`: prints a cache's changes, and positions to go on from.

use std::io;
use std::time::Duration;

use anyhow::Result;
use futures::{FutureExt, StreamExt};
use wasmgrid_client::{ChangedRows, Position, UntypedEvent};
use wasmgrid_files::{Cell, RowEncoder};
use wasmgrid_record::ValueRef;

use crate::output::{Format, Output, note};
use crate::session::Session;
use crate::signal::stop_requested;

/// The events that have arrived are printed together, up to so many.
const EVENTS_AT_ONCE: usize = 64;
/// After Ctrl-C, how long it waits for a reader that takes no more output.
const LAST_LINES_TIME_MAX: Duration = Duration::from_secs(2);

/// Print a cache's changes as they commit, each once, until Ctrl-C
///
/// The cache must have --keep-changes. With --format json a line is {"change": "put", "row": {...}}, where a change may
/// also be delete, expire or evict, or it is {"position": "..."}, which comes at least once a second and at the end. The
/// other formats print only the last position, on standard error.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  wasmgrid watch orders
  wasmgrid watch orders --initial --where 'total > 100' --format json
  wasmgrid watch orders --from \"$position\" --format json")]
pub struct Args {
    /// The cache
    cache: String,
    /// First print the rows of one snapshot, as puts
    #[arg(long, conflicts_with = "from")]
    initial: bool,
    /// Go on exactly after a position that was printed
    #[arg(long, value_name = "POSITION")]
    from: Option<Position>,
    /// Only rows that meet a condition in SQL; one that stops meeting it is a delete
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    filter: Option<String>,
    /// How long to wait for a partition that is unavailable
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    timeout: humantime::Duration,
}

struct Printer {
    format: Format,
    /// The columns that the output has now.
    names: Vec<String>,
    output: Option<Output>,
    /// The last position, if no change has been printed since.
    position: Option<Position>,
}

pub async fn run(args: Args, session: &Session) -> Result<()> {
    let cache = session.connect().await?.untyped(&args.cache).await?.with_timeout(args.timeout.into());
    let stop = stop_requested()?.shared();
    let mut watch = cache.watch().until(stop.clone());
    watch = match args.from {
        Some(position) => watch.from(position),
        None if args.initial => watch.initial(),
        None => watch,
    };
    if let Some(filter) = args.filter {
        watch = watch.filter(filter);
    }
    let print = async {
        let mut events = watch.start().await?.ready_chunks(EVENTS_AT_ONCE);
        let mut printer = Printer { format: session.format, names: Vec::new(), output: None, position: None };
        let mut outcome = Ok(());
        while let Some(some) = events.next().await {
            let some: Vec<_> =
                some.into_iter().map_while(|event| event.map_err(|error| outcome = Err(error)).ok()).collect();
            // On another thread: a reader may hold the write up, and connections need tending meanwhile.
            printer = tokio::task::spawn_blocking(move || printer.print(some).map(|()| printer)).await??;
        }
        if let Some(position) = printer.position.filter(|_| printer.format != Format::Json) {
            note(format_args!("The last position is {position}"));
        }
        Ok(outcome?)
    };
    tokio::select! {
        outcome = print => outcome,
        () = stop.then(|()| tokio::time::sleep(LAST_LINES_TIME_MAX)) => anyhow::bail!("stopped before a last position"),
    }
}

impl Printer {
    fn print(&mut self, events: Vec<UntypedEvent>) -> io::Result<()> {
        for event in events {
            self.position = None;
            match event {
                UntypedEvent::Changes(changed) => self.print_changes(&changed)?,
                UntypedEvent::Position(position) if self.format == Format::Json => {
                    let text = position.to_string();
                    self.output(vec!["position".into()])?.push([Cell::Value(ValueRef::Text(&text))].into_iter())?;
                }
                UntypedEvent::Position(position) => self.position = Some(position),
            }
        }
        self.output.as_mut().map_or(Ok(()), Output::flush)
    }

    fn print_changes(&mut self, ChangedRows { effects, rows, columns, cache }: &ChangedRows) -> io::Result<()> {
        let names = columns.iter().map(|&at| cache.schema.column(at).name.clone());
        let cells = |row| rows.columns.iter().map(move |column| Cell::Value(column.get(row)));
        let mut changes = effects.iter().map(|effect| Cell::Value(ValueRef::Text(effect.name()))).enumerate();
        if self.format != Format::Json {
            let output = self.output(["change".into()].into_iter().chain(names).collect())?;
            return changes.try_for_each(|(row, change)| output.push([change].into_iter().chain(cells(row))));
        }
        let (encoder, mut line) = (RowEncoder::json_lines(names), Vec::new());
        let output = self.output(vec!["change".into(), "row".into()])?;
        changes.try_for_each(|(row, change)| {
            line.clear();
            encoder.push(&mut line, cells(row));
            let json = str::from_utf8(line.trim_ascii_end()).map_err(io::Error::other)?;
            output.push([change, Cell::Json(json)].into_iter())
        })
    }

    /// An output for these columns. If they are new, a table or CSV gets a new header.
    fn output(&mut self, names: Vec<String>) -> io::Result<&mut Output> {
        if names != self.names {
            self.output.take().map(Output::finish).transpose()?;
            self.names = names;
        }
        Ok(self.output.get_or_insert_with(|| Output::stdout(self.format, &self.names)))
    }
}

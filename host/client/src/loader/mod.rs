//! Bulk writes, in batches per partition.

mod window;

use std::ops::Range;

use tokio::task::JoinSet;
use tokio::time::Instant;
use wasmgrid_model::{Change, ChangeKind, Error, ErrorKind, Result, list_numbers};
use wasmgrid_record::{Batch, Values};

use self::window::{Flight, Window};
use crate::UntypedCache;

/// A partition's rows are sent once they take this much.
const BATCH_BYTES_MIN: usize = 128 << 10;
/// While a partition has a batch in flight its next one grows, up to about this size.
const BATCH_BYTES_MAX: usize = 1 << 20;
/// The rows that a loader holds, waiting or in flight.
const HELD_BYTES_MAX: usize = 32 << 20;
/// Batches in flight, in all partitions together.
const IN_FLIGHT_MAX: usize = 64;

/// Writes many rows fast. It keeps one batch in flight per partition, so rows of one key are applied in order, and it
/// makes its caller wait when the cluster falls behind. It has only so much in flight as gets through in a fraction of
/// the time-out, and a batch times out only once no other has been applied for that long either.
///
/// Rows wait until their partition has a batch's worth, so end with [`finish`](Self::finish): dropping the loader
/// drops the rows that it holds. A batch is applied whole or not at all. After one fails the loader sends no more, and
/// its error tells of every batch that failed, as does [`failures`](Self::failures).
#[must_use = "rows are not all written until `finish`"]
#[derive(Debug)]
pub struct UntypedLoader {
    cache: UntypedCache,
    kind: ChangeKind,
    columns: Vec<u16>,
    queues: Vec<Queue>,
    in_flight: JoinSet<Landed>,
    window: Window,
    held_bytes: usize,
    /// The rows of the batches that were applied, and how many of those changed something.
    applied: u64,
    written: u64,
    failures: Vec<LoadFailure>,
}

/// A batch that was not applied, or may not have been.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadFailure {
    /// The partition that it was for.
    pub partition: u32,
    /// Its rows, in the loader's columns.
    pub rows: Batch,
    /// Why it failed.
    pub error: Error,
}

/// One partition's rows that are yet to be sent.
#[derive(Debug, Default)]
struct Queue {
    rows: Batch,
    bytes: usize,
    has_batch_in_flight: bool,
}

/// A batch that is no longer in flight.
#[derive(Debug)]
struct Landed {
    partition: u32,
    rows: Batch,
    flight: Flight,
    outcome: Result<u64>,
    at: Instant,
}

impl UntypedCache {
    /// A loader that puts, inserts or deletes rows that hold these `columns`.
    pub fn loader(&self, kind: ChangeKind, columns: &[u16]) -> UntypedLoader {
        let mut cache = self.clone();
        cache.grid.router = self.grid.router.sharing_progress();
        UntypedLoader {
            cache,
            kind,
            columns: columns.to_vec(),
            queues: (0..self.partition_count()).map(|_| Queue::default()).collect(),
            in_flight: JoinSet::new(),
            window: Window::new(self.grid.timeout()),
            held_bytes: 0,
            applied: 0,
            written: 0,
            failures: Vec::new(),
        }
    }
}

impl UntypedLoader {
    /// Takes some rows, of any partitions. It waits while the loader is full, and fails once any batch has.
    pub async fn send(&mut self, rows: Batch) -> Result<()> {
        if !self.failures.is_empty() {
            return self.drain(true).await;
        }
        let change = Change { cache: self.cache.definition().id, kind: self.kind, columns: self.columns.clone(), rows };
        let affinity = self.cache.affinity_cells(&change)?;
        let mut start = 0;
        while start < affinity.len() {
            let slice = next_slice(&change.rows, start, BATCH_BYTES_MAX);
            start = slice.end;
            for (number, rows) in self.cache.place(affinity, slice) {
                self.add(number, &change.rows, &rows);
            }
            self.drain(false).await?;
        }
        Ok(())
    }

    /// Sends all the rows that it holds, and waits for them. Returns how many rows it has written or removed so far.
    pub async fn flush(&mut self) -> Result<u64> {
        self.drain(true).await?;
        Ok(self.written)
    }

    /// As [`flush`](Self::flush), for the last time.
    pub async fn finish(mut self) -> Result<u64> {
        self.flush().await
    }

    /// The rows that the cluster has acknowledged writing or removing so far.
    pub fn written(&self) -> u64 {
        self.written
    }

    /// Every batch that failed.
    pub fn failures(&self) -> &[LoadFailure] {
        &self.failures
    }

    fn add(&mut self, number: u32, source: &Batch, rows: &[u32]) {
        let queue = &mut self.queues[number as usize];
        if queue.rows.columns.is_empty() {
            queue.rows = source.empty_like();
        }
        queue.rows.gather_from(source, rows);
        let bytes = queue.rows.bytes();
        self.held_bytes += bytes - queue.bytes;
        queue.bytes = bytes;
    }

    /// Sends the batches that are due, and waits until there is room for more rows or, with `all`, until none is left.
    async fn drain(&mut self, all: bool) -> Result<()> {
        while let Some(landed) = self.in_flight.try_join_next() {
            self.land(landed);
        }
        loop {
            let pressed = all || self.held_bytes > HELD_BYTES_MAX;
            if self.failures.is_empty() {
                self.send_due(if pressed { 1 } else { BATCH_BYTES_MIN });
                if !pressed && self.queues.iter().all(|queue| queue.bytes < BATCH_BYTES_MAX) {
                    // On a single thread, the batches go nowhere unless the caller gives way.
                    tokio::task::yield_now().await;
                    return Ok(());
                }
            }
            match self.in_flight.join_next().await {
                Some(landed) => self.land(landed),
                None => return self.outcome(),
            }
        }
    }

    /// Sends the fullest batches of at least `bytes_min` whose partitions have none in flight, as far as there is room.
    fn send_due(&mut self, bytes_min: usize) {
        let is_due = |(_, queue): &(u32, &mut Queue)| !queue.has_batch_in_flight && queue.bytes >= bytes_min;
        let mut due: Vec<_> = (0..).zip(&mut self.queues).filter(is_due).collect();
        due.sort_by_key(|(_, queue)| std::cmp::Reverse(queue.bytes));
        for (partition, queue) in due.into_iter().take(IN_FLIGHT_MAX - self.in_flight.len()) {
            if !self.window.is_open() {
                break;
            }
            let before = queue.bytes;
            let rows = queue.take(self.window.batch_bytes());
            let flight = self.window.start(rows.bytes(), Instant::now());
            // Two parts of a batch take a little more than the whole.
            self.held_bytes = self.held_bytes - before + queue.bytes + flight.bytes;
            let cache = self.cache.with_timeout(self.cache.grid.timeout() + self.window.allowance(flight.bytes));
            let (kind, columns) = (self.kind, self.columns.clone());
            self.in_flight.spawn(async move {
                let outcome = cache.write_with(kind, &columns, || Ok(rows.clone())).await;
                Landed { partition, rows, flight, outcome, at: Instant::now() }
            });
        }
    }

    fn land(&mut self, landed: Result<Landed, tokio::task::JoinError>) {
        let Landed { partition, rows, flight, outcome, at } =
            landed.expect("a batch's task neither panics nor is aborted");
        self.queues[partition as usize].has_batch_in_flight = false;
        self.held_bytes -= flight.bytes;
        match outcome {
            Ok(written) => {
                self.window.applied(&flight, at);
                (self.applied, self.written) = (self.applied + rows.len() as u64, self.written + written);
            }
            Err(error) => {
                self.window.failed(&flight);
                self.failures.push(LoadFailure { partition, rows, error });
            }
        }
    }

    /// What became of the load, now that nothing is in flight.
    fn outcome(&self) -> Result<()> {
        let Some(first) = self.failures.first() else { return Ok(()) };
        let is_unknown = |failure: &LoadFailure| failure.error.kind() == ErrorKind::OutcomeUnknown;
        let kind = match self.written {
            _ if self.failures.iter().any(is_unknown) => ErrorKind::OutcomeUnknown,
            0 => first.error.kind(),
            _ => ErrorKind::Partial,
        };
        let mut tally = vec![format!("{} applied", self.applied)];
        for (what, unknown) in [("of unknown outcome", true), ("failed", false)] {
            let failures = || self.failures.iter().filter(|failure| is_unknown(failure) == unknown);
            let rows: usize = failures().map(|failure| failure.rows.len()).sum();
            let partitions = list_numbers(failures().map(|failure| failure.partition));
            tally.extend((rows > 0).then(|| format!("{rows} {what} (partitions {partitions})")));
        }
        let unsent: usize = self.queues.iter().map(|queue| queue.rows.len()).sum();
        tally.extend((unsent > 0).then(|| format!("{unsent} not sent")));
        let causes = wasmgrid_routing::list_causes(self.failures.iter().map(|failure| &failure.error));
        let name = &self.cache.definition().name;
        Err(Error::new(kind, format!("{causes}\nthe load of `{name}` stopped; rows: {}", tally.join(", "))))
    }
}

impl Queue {
    /// Its first rows as a batch of at most about `bytes_max`, or of one row.
    fn take(&mut self, bytes_max: usize) -> Batch {
        let (count, mut rows) = (next_slice(&self.rows, 0, bytes_max).end, std::mem::take(&mut self.rows));
        (self.bytes, self.has_batch_in_flight) = (0, true);
        if count < rows.len() {
            self.rows = rows.empty_like();
            self.rows.extend_from(&rows, count..rows.len());
            self.bytes = self.rows.bytes();
            rows.truncate(count);
        }
        rows
    }
}

/// The rows from `start` that take at most `bytes_max`, or one row.
fn next_slice(rows: &Batch, start: usize, bytes_max: usize) -> Range<usize> {
    let mut count = rows.len() - start;
    while count > 1 && slice_bytes(rows, start..start + count) > bytes_max {
        count /= 2;
    }
    start..start + count
}

fn slice_bytes(rows: &Batch, slice: Range<usize>) -> usize {
    let bytes = rows.columns.iter().map(|column| match column.values() {
        Values::Text { offsets, .. } | Values::Bytes { offsets, .. } => {
            (offsets[slice.end] - offsets[slice.start]) as usize + size_of_val(&offsets[slice.clone()])
        }
        _ => size_of::<i64>() * slice.len(),
    });
    bytes.sum()
}

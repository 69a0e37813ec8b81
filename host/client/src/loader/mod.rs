//! Bulk writes, in batches per partition.

mod batch;
mod window;

use std::ops::Range;

use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::Instant;
use wasmgrid_model::{ChangeKind, Error, ErrorKind, Result, list_numbers};
use wasmgrid_record::{Batch, Values};
use wasmgrid_store::{SEGMENT_ROWS, Segment};

use self::batch::{SEALED_ROWS_MIN, Writer, Written};
use self::window::{Flight, Window};
use crate::parcel::CORES;
use crate::{Parcel, UntypedCache};

/// A partition's rows are sent once they take this much, unless they will be sealed. Those wait for the largest batch
/// that there is room for, since the nodes must merge small segments.
const BATCH_BYTES_MIN: usize = 128 << 10;
/// While a partition has a batch in flight its next one grows, up to about this size.
const BATCH_BYTES_MAX: usize = 2 << 20;
/// Rows are sorted into partitions this many bytes at a time, which the processor's cache holds.
const SLICE_BYTES_MAX: usize = 512 << 10;
/// The rows that a loader holds, waiting or in flight.
const HELD_BYTES_MAX: usize = 32 << 20;
/// Past this the fullest partitions are sent whatever their size, so that the caller goes on while they travel.
const WAITING_BYTES_MAX: usize = HELD_BYTES_MAX / 4 * 3;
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
    writer: Writer,
    /// How many of the writer's columns the caller gives. The rest are made for the key.
    given: usize,
    queues: Vec<Queue>,
    in_flight: JoinSet<Landed>,
    window: Window,
    /// The size of the rows in `queues`.
    waiting_bytes: usize,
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
    rows: usize,
    flight: Flight,
    outcome: Result<Written, (Error, Batch)>,
    at: Instant,
}

impl UntypedCache {
    /// A loader that puts, inserts or deletes rows that hold these `columns`.
    pub fn loader(&self, kind: ChangeKind, columns: &[u16]) -> UntypedLoader {
        let mut cache = self.clone();
        cache.grid.router = self.grid.router.sharing_progress();
        let made = self.definition().key_left_out(columns).filter(|_| kind.adds());
        let (kind, all) = (self.kind_for(kind, columns), columns.iter().copied().chain(made).collect());
        UntypedLoader {
            writer: Writer { cache, kind, columns: all, cores: Semaphore::new(*CORES).into() },
            given: columns.len(),
            queues: (0..self.partition_count()).map(|_| Queue::default()).collect(),
            in_flight: JoinSet::new(),
            window: Window::new(self.grid.timeout()),
            waiting_bytes: 0,
            applied: 0,
            written: 0,
            failures: Vec::new(),
        }
    }
}

impl UntypedLoader {
    /// Takes some rows, of any partitions. It waits while the loader is full, and fails once any batch has.
    pub async fn send(&mut self, mut rows: Batch) -> Result<()> {
        if self.given < self.writer.columns.len() {
            self.writer.cache.complete_key(&mut self.writer.columns[..self.given].to_vec(), &mut rows).await?;
        }
        self.send_keyed(rows).await
    }

    async fn send_keyed(&mut self, rows: Batch) -> Result<()> {
        if !self.failures.is_empty() {
            return self.drain(true).await;
        }
        let change = self.writer.change(rows);
        let affinity = self.writer.cache.affinity_cells(&change)?;
        let mut start = 0;
        while start < affinity.len() {
            let slice = next_slice(&change.rows, start, SLICE_BYTES_MAX);
            start = slice.end;
            for (number, rows) in self.writer.cache.place(affinity, slice) {
                self.add(number, &change.rows, &rows);
            }
            self.drain(false).await?;
        }
        Ok(())
    }

    /// As [`send`](Self::send), for rows as [`Grid::scan_parcels`](crate::Grid::scan_parcels) gives them. A segment's
    /// columns are found by their positions. One that belongs in one partition here is sent as it is, where it can be.
    pub async fn send_parcel(&mut self, rows: Parcel) -> Result<()> {
        let segment = match rows {
            Parcel::Plain(rows) => return self.send(rows).await,
            Parcel::Sealed(segment) => segment.without_dead(),
        };
        segment.check(self.writer.cache.definition())?;
        let Some(partition) = self.partition_to_take(&segment)? else {
            return self.send_keyed(self.writer.unseal(&segment)?).await;
        };
        while self.failures.is_empty() && !self.may_launch(partition) {
            let landed = self.in_flight.join_next().await.expect("only batches in flight hold another back");
            self.land(landed);
        }
        if self.failures.is_empty() {
            self.launch(partition, Parcel::Sealed(segment));
        }
        self.drain(false).await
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
        wasmgrid_store::gather(source, rows, &mut queue.rows);
        let bytes = queue.rows.bytes();
        self.waiting_bytes += bytes - queue.bytes;
        queue.bytes = bytes;
    }

    /// The partition of all the segment's rows, unless it must go as plain rows.
    fn partition_to_take(&self, segment: &Segment) -> Result<Option<u32>> {
        let cache = &self.writer.cache;
        if !self.writer.replaces_rows()
            || segment.len() < SEALED_ROWS_MIN
            || segment.bytes() > self.window.batch_bytes()
        {
            return Ok(None);
        }
        let affinities = segment.rows(cache.schema(), &[cache.schema().affinity])?;
        let placed = cache.place(&affinities.columns[0], 0..affinities.len());
        let partition = placed.keys().next().copied().filter(|_| placed.len() == 1);
        // It must not overtake rows that came before it.
        Ok(partition.filter(|&number| self.queues[number as usize].bytes == 0))
    }

    fn may_launch(&self, partition: u32) -> bool {
        let has_room = self.in_flight.len() < IN_FLIGHT_MAX && self.window.is_open() && !self.is_full();
        !self.queues[partition as usize].has_batch_in_flight && (has_room || self.in_flight.is_empty())
    }

    fn is_full(&self) -> bool {
        self.waiting_bytes + self.window.in_flight() > HELD_BYTES_MAX
    }

    /// Sends the batches that are due, and waits until there is room for more rows or, with `all`, until none is left.
    async fn drain(&mut self, all: bool) -> Result<()> {
        while let Some(landed) = self.in_flight.try_join_next() {
            self.land(landed);
        }
        loop {
            if self.failures.is_empty() {
                self.send_due(all);
                if !all && !self.is_full() && self.queues.iter().all(|queue| queue.bytes < BATCH_BYTES_MAX) {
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

    /// Sends the fullest batches that are due, as far as there is room.
    fn send_due(&mut self, all: bool) {
        let bytes_max = self.window.batch_bytes().min(BATCH_BYTES_MAX);
        let bytes_min = if self.writer.replaces_rows() { bytes_max } else { BATCH_BYTES_MIN };
        let is_due = |queue: &Queue, waiting_bytes| {
            all || waiting_bytes > WAITING_BYTES_MAX || queue.bytes >= bytes_min || queue.rows.len() >= SEGMENT_ROWS
        };
        let is_ready =
            |queue: &Queue| queue.bytes > 0 && !queue.has_batch_in_flight && is_due(queue, self.waiting_bytes);
        let mut ready: Vec<u32> =
            (0..).zip(&self.queues).filter(|(_, queue)| is_ready(queue)).map(|(at, _)| at).collect();
        ready.sort_by_key(|&at| std::cmp::Reverse(self.queues[at as usize].bytes));
        for partition in ready.into_iter().take(IN_FLIGHT_MAX - self.in_flight.len()) {
            let queue = &mut self.queues[partition as usize];
            if self.window.is_open() && is_due(queue, self.waiting_bytes) {
                self.waiting_bytes -= queue.bytes;
                let rows = queue.take(bytes_max);
                self.waiting_bytes += queue.bytes;
                self.launch(partition, Parcel::Plain(rows));
            }
        }
    }

    fn launch(&mut self, partition: u32, parcel: Parcel) {
        self.queues[partition as usize].has_batch_in_flight = true;
        let (flight, rows) = (self.window.start(parcel.bytes(), Instant::now()), parcel.len());
        let mut writer = self.writer.clone();
        writer.cache = writer.cache.with_timeout(writer.cache.grid.timeout() + self.window.allowance(flight.bytes));
        self.in_flight.spawn(async move {
            let outcome = writer.write(partition, parcel).await;
            Landed { partition, rows, flight, outcome, at: Instant::now() }
        });
    }

    fn land(&mut self, landed: Result<Landed, tokio::task::JoinError>) {
        let Landed { partition, rows, flight, outcome, at } =
            landed.expect("a batch's task neither panics nor is aborted");
        self.queues[partition as usize].has_batch_in_flight = false;

        match outcome {
            Ok(Written { rows: written, sent_bytes }) => {
                self.window.applied(&flight, sent_bytes, at);
                (self.applied, self.written) = (self.applied + rows as u64, self.written + written);
            }
            Err((error, mut rows)) => {
                rows.columns.truncate(self.given);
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
        let name = &self.writer.cache.definition().name;
        Err(Error::new(kind, format!("{causes}\nthe load of `{name}` stopped; rows: {}", tally.join(", "))))
    }
}

impl Queue {
    /// Its first rows as a batch that fits a segment and about `bytes_max`, or of one row.
    fn take(&mut self, bytes_max: usize) -> Batch {
        // A queue is due once it has passed that size by a little, which is no reason to cut it.
        let count = next_slice(&self.rows, 0, bytes_max + bytes_max / 4).end.min(SEGMENT_ROWS);
        let mut rows = std::mem::take(&mut self.rows);
        self.bytes = 0;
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

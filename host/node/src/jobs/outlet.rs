//! Where the rows that a job emits go: to the caller, or into a cache.

use std::sync::Arc;

use tokio::sync::{Mutex, oneshot};
use wasmgrid_client::{UntypedCache, UntypedLoader};
use wasmgrid_model::{ChangeKind, Emitted, Error, ErrorKind, Reservation, Result, count};
use wasmgrid_net::message::{JobPart, JobResponse, RowsTo};
use wasmgrid_sandbox::{LocalCall, Outcome};

use super::{Line, Lines, Running};
use crate::Services;

/// What a loader may hold.
const LOADER_BYTES: u64 = 32 << 20;

/// Takes the rows of all the instances of one request.
pub(super) struct Outlet {
    call: Arc<LocalCall>,
    to: To,
}

enum To {
    Caller(Lines),
    Cache(UntypedCache, Mutex<Loading>),
}

struct Loading {
    /// Made for the columns of the first rows.
    loader: Option<(Vec<u16>, Box<UntypedLoader>)>,
    memory: Reservation,
    /// Set once the request has ended. Its instances may run on for a moment.
    closed: bool,
}

impl Running<'_> {
    /// Sends the rows that a run over these partitions still holds, and returns its result.
    pub(super) async fn deliver(&self, partitions: Vec<u32>, outcome: Outcome) -> Result<JobPart> {
        let Outcome { result, read, mut held, .. } = outcome;
        let mut part = self.part(result, partitions, read);
        if let Some(outlet) = &self.outlet {
            (part.rows_emitted, part.changed) = (held.count, held.count > 0 && outlet.loads());
            for rows in std::mem::take(&mut held.batches) {
                Box::pin(outlet.send(part.partitions.clone(), rows)).await?;
            }
        }
        Ok(part)
    }

    /// The same for a writer that has committed, and perhaps `changed` rows by that. It is too late to try again.
    pub(super) async fn deliver_committed(
        &self,
        partitions: Vec<u32>,
        outcome: Outcome,
        changed: bool,
    ) -> Result<JobPart> {
        let mut part = self.deliver(partitions, outcome).await.map_err(lost_rows)?;
        if let Some(outlet) = self.outlet.as_ref().filter(|_| part.changed) {
            Box::pin(outlet.flush()).await.map_err(lost_rows)?;
        }
        part.changed |= changed;
        Ok(part)
    }

    /// Sends the caller a result or a failure. Where rows may have put the caller behind, the wait is not the job's.
    pub(super) async fn tell(&self, response: JobResponse) -> Result<()> {
        match self.outlet {
            Some(_) => self.call.watch.excuse(self.reply.send(response)).await,
            None => self.reply.send(response).await,
        }
    }

    /// Ends a reader's request, once its rows are in their cache.
    pub(super) async fn close<T>(&self, outcome: Result<T>) -> Result<T> {
        match &self.outlet {
            Some(outlet) => Box::pin(outlet.close(outcome)).await,
            None => outcome,
        }
    }
}

impl Outlet {
    /// None if nobody asked for rows.
    pub async fn open(
        services: &Services,
        call: &Arc<LocalCall>,
        to: &RowsTo,
        lines: Lines,
    ) -> Result<Option<Arc<Self>>> {
        let to = match to {
            RowsTo::Nobody => return Ok(None),
            RowsTo::Caller => To::Caller(lines),
            RowsTo::Cache(name) => {
                let loading = Loading { loader: None, memory: call.memory.reservation(), closed: false };
                To::Cache(Box::pin(services.grid.untyped(name)).await?, Mutex::new(loading))
            }
        };
        Ok(Some(Arc::new(Self { call: call.clone(), to })))
    }

    /// Whether the rows go into a cache.
    pub fn loads(&self) -> bool {
        matches!(self.to, To::Cache(..))
    }

    /// Gives rows their types as they are emitted, so that a writer fails before it commits if they do not fit.
    pub fn admit(&self, rows: &mut Emitted, held_bytes: u64) -> Result<()> {
        let export = self.call.export();
        if export.writes && held_bytes + rows.bytes() as u64 > self.call.memory_bytes_max {
            return Err(Error::job_failed(format!(
                "a writer's rows are held until it commits, and these pass its limit of {:.1} MiB; raise that with \
                 --memory, or emit them from a job that only reads",
                self.call.memory_bytes_max as f64 / f64::from(1 << 20)
            )));
        }
        if !export.emits.is_empty() {
            rows.fit(&export.emits)?;
        }
        if let To::Cache(cache, _) = &self.to {
            rows.fit_cache(cache.definition())?;
        }
        Ok(())
    }

    /// Passes on admitted rows of these partitions, and waits while they cannot be taken.
    pub async fn send(&self, partitions: Vec<u32>, rows: Emitted) -> Result<()> {
        match &self.to {
            To::Caller(lines) => {
                let (sent, was_sent) = oneshot::channel();
                lines.send(Line::Rows(Box::new((partitions, rows)), sent)).ok();
                let was_sent = async { was_sent.await.map_err(|_| Error::unavailable("the caller has gone away")) };
                self.call.watch.excuse(was_sent).await
            }
            To::Cache(cache, loading) => {
                self.call.watch.guard(async { loading.lock().await.send(cache, rows).await }).await
            }
        }
    }

    /// Waits until the rows so far are in their cache.
    async fn flush(&self) -> Result<()> {
        let To::Cache(_, loading) = &self.to else { return Ok(()) };
        let mut loading = loading.lock().await;
        let Some((_, loader)) = &mut loading.loader else { return Ok(()) };
        loader.flush().await.map(drop)
    }

    /// A failure may be retried only if no row has been put into the cache, and says if any has.
    async fn close<T>(&self, outcome: Result<T>) -> Result<T> {
        let To::Cache(cache, loading) = &self.to else { return outcome };
        let mut loading = loading.lock().await;
        loading.closed = true;
        let Some((_, loader)) = &mut loading.loader else { return outcome };
        match (outcome, loader.flush().await) {
            (Ok(value), Ok(_)) => Ok(value),
            (Err(error), Ok(0)) | (Ok(_), Err(error)) => Err(error),
            (Err(error), Ok(written)) => {
                let (rows, name) = (count(written, "row"), &cache.definition().name);
                Err(Error::new(ErrorKind::Partial, format!("{error}; by then that node had put {rows} into `{name}`")))
            }
            (Err(error), Err(load)) if error.message().contains(load.message()) => Err(load),
            (Err(error), Err(load)) => Err(Error::new(load.kind(), format!("{error}\n{load}"))),
        }
    }
}

impl Loading {
    async fn send(&mut self, cache: &UntypedCache, mut rows: Emitted) -> Result<()> {
        if self.closed {
            return Err(Error::job_failed("the call has ended"));
        }
        let columns = rows.fit_cache(cache.definition())?;
        self.memory.grow((rows.bytes() as u64).min(LOADER_BYTES - self.memory.bytes()))?;
        let new = || (columns.clone(), Box::new(cache.loader(ChangeKind::Put, &columns)));
        let (first, loader) = self.loader.get_or_insert_with(new);
        if *first != columns {
            return Err(Error::job_failed("it emitted rows with different columns"));
        }
        loader.send(rows.rows).await
    }
}

fn lost_rows(error: Error) -> Error {
    Error::new(ErrorKind::Partial, format!("the job's writes were applied, but not all its rows were taken: {error}"))
}

//! One instance of a module: its limits, one call of an export, and the words for its failure.

use std::sync::Arc;

use serde::de::IgnoredAny;
use tokio_util::sync::CancellationToken;
use wasmgrid_model::{Error, Memory, Reservation, Result};
use wasmgrid_scope::{Scope, Session, Surroundings};
use wasmtime::{ResourceLimiter, Store, Trap, UpdateDeadline};

use crate::engine::Engine;
use crate::host::bindings::ModulePre;
use crate::host::bindings::exports::wasmgrid::job::jobs::{Guest, Job};
use crate::limits::{LIST_TIME_MAX, MESSAGE_BYTES_MAX, RESULT_BYTES_MAX, WRITER_RESULT_BYTES_MAX};
use crate::{LocalCall, Outcome, Watch, workers};

/// The memory of an instance that only lists its jobs.
const LIST_MEMORY_BYTES_MAX: u64 = 256 << 20;
/// What a guest may hand the host at once. It is above the limit on a result, which has the clearer error.
const HANDED_BYTES_MAX: usize = 4 * RESULT_BYTES_MAX;

/// The host's side of an instance.
pub(crate) struct State {
    pub engine: Arc<Engine>,
    /// None while it lists its jobs.
    pub call: Option<Arc<LocalCall>>,
    /// Only `run` has one.
    pub session: Option<Session>,
    pub watch: Watch,
    memory_bytes_max: u64,
    of_node: Reservation,
    of_guests: Reservation,
}

impl LocalCall {
    pub(crate) fn run(self: &Arc<Self>, scope: Scope, surroundings: Arc<dyn Surroundings>) -> Result<Outcome> {
        let only = matches!(scope.partitions[..], [_] if scope.keys.is_empty()).then(|| scope.partitions[0].0);
        let bytes_max = if scope.writes { WRITER_RESULT_BYTES_MAX } else { RESULT_BYTES_MAX };
        let session = Session::new(scope, surroundings, &self.memory);
        let state = State { session: Some(session), ..self.state() };
        let outcome = state.enter(&self.module.linked, |jobs, store| {
            let result = json(jobs.call_run(&mut *store, self.job as u32, &self.args)?, bytes_max)?;
            let session = store.data_mut().session.take().expect("it was set above");
            Ok(Outcome { result, read: session.read(), changes: session.into_changes() })
        });
        let place = || only.map(|number| format!(", in partition {number}")).unwrap_or_default();
        outcome.map_err(|error| self.blame("job", &place(), error))
    }

    pub(crate) fn reduce(self: &Arc<Self>, parts: Vec<String>) -> Result<String> {
        let parts: Vec<Vec<u8>> = parts.into_iter().map(String::into_bytes).collect();
        let total = self.state().enter(&self.module.linked, |jobs, store| {
            Ok(json(jobs.call_reduce(store, self.job as u32, &self.args, &parts)?, RESULT_BYTES_MAX)?)
        });
        total.map_err(|error| self.blame("the `reduce` of job", "", error))
    }

    pub(crate) fn finish(self: &Arc<Self>, total: String) -> Result<String> {
        let result = self.state().enter(&self.module.linked, |jobs, store| {
            Ok(json(jobs.call_finish(store, self.job as u32, &self.args, &total.into_bytes())?, RESULT_BYTES_MAX)?)
        });
        result.map_err(|error| self.blame("the `finish` of job", "", error))
    }

    fn state(self: &Arc<Self>) -> State {
        let state = State::new(&self.module.engine, &self.memory, self.watch.clone(), self.memory_bytes_max);
        State { call: Some(Arc::clone(self)), ..state }
    }

    fn blame(&self, what: &str, place: &str, error: Error) -> Error {
        error.context(format_args!("{what} `{}` failed on node {}{place}", self.export().name, self.module.engine.node))
    }
}

pub(crate) fn list_jobs(engine: &Arc<Engine>, linked: &ModulePre<State>) -> Result<Vec<Job>> {
    let watch = Watch::start(LIST_TIME_MAX, CancellationToken::new());
    let state = State::new(engine, &engine.node_memory, watch, LIST_MEMORY_BYTES_MAX);
    let jobs = state.enter(linked, |jobs, store| jobs.call_list_jobs(store));
    jobs.map_err(|error| error.context("the component could not list its jobs"))
}

impl State {
    fn new(engine: &Arc<Engine>, memory: &Memory, watch: Watch, memory_bytes_max: u64) -> Self {
        let (of_node, of_guests) = (memory.reservation(), engine.guests_memory.reservation());
        Self { engine: Arc::clone(engine), call: None, session: None, watch, memory_bytes_max, of_node, of_guests }
    }

    /// Makes a fresh instance for `work`.
    fn enter<T>(
        self,
        linked: &ModulePre<Self>,
        work: impl FnOnce(&Guest, &mut Store<Self>) -> wasmtime::Result<T>,
    ) -> Result<T> {
        self.watch.check()?;
        let (engine, is_run) = (Arc::clone(&self.engine), self.session.is_some());
        let _ticking = engine.ticker.keep_going();
        let mut store = Store::new(&engine.wasm, self);
        store.limiter(|state| state);
        store.set_hostcall_fuel(HANDED_BYTES_MAX);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|store| Ok(store.data().watch.check().map(|()| UpdateDeadline::Continue(1))?));
        let instance = linked.instantiate(&mut store);
        let value = instance.and_then(|instance| work(instance.wasmgrid_job_jobs(), &mut store)).map_err(explain)?;
        if is_run {
            // The caller need not wait while the instance's memory is wiped.
            store.data_mut().call = None;
            workers::drop_later(store);
        }
        Ok(value)
    }

    fn take_memory(&mut self, bytes: u64) -> Result<()> {
        let mebibytes = |bytes: u64| bytes as f64 / f64::from(1 << 20);
        if bytes > self.memory_bytes_max {
            return Err(Error::job_failed(format!(
                "it needs {:.1} MiB of memory, past its limit of {:.1} MiB; raise that with --memory",
                mebibytes(bytes),
                mebibytes(self.memory_bytes_max)
            )));
        }
        if bytes > self.engine.slot_bytes {
            return Err(Error::job_failed(format!(
                "it needs {:.1} MiB of memory, but the node has address space for only {:.0} MiB a job; raise `ulimit \
                 -v`, or use a kernel with 48-bit addresses",
                mebibytes(bytes),
                mebibytes(self.engine.slot_bytes)
            )));
        }
        let more = bytes.saturating_sub(self.of_guests.bytes());
        self.of_guests.grow(more).map_err(|_| {
            Error::unavailable(format!(
                "the node's jobs together would pass their {:.0} MiB of memory; run fewer at once, or raise --max-memory",
                mebibytes(self.engine.guests_memory.max())
            ))
        })?;
        self.of_node.grow(more)
    }
}

impl ResourceLimiter for State {
    fn memory_growing(&mut self, _current: usize, desired: usize, _maximum: Option<usize>) -> wasmtime::Result<bool> {
        // An error rather than `false`, which the guest would turn into an abort that names no cause.
        self.take_memory(desired as u64)?;
        Ok(true)
    }

    fn table_growing(&mut self, _current: usize, _desired: usize, _maximum: Option<usize>) -> wasmtime::Result<bool> {
        // The pool bounds each table.
        Ok(true)
    }
}

/// The result of an export, if it is JSON of a size that may travel.
fn json(returned: Result<Vec<u8>, String>, bytes_max: usize) -> Result<String> {
    let bytes = returned.map_err(|message| Error::job_failed(shorten(&message)))?;
    if bytes.len() > bytes_max {
        return Err(Error::job_failed(format!(
            "its result of {} KiB is past the size limit of {} KiB; return less",
            bytes.len().div_ceil(1024),
            bytes_max >> 10
        )));
    }
    let not_json = |error: &dyn std::error::Error| Error::job_failed(format!("its result is not JSON: {error}"));
    let text = String::from_utf8(bytes).map_err(|error| not_json(&error))?;
    serde_json::from_str::<IgnoredAny>(&text).map_err(|error| not_json(&error))?;
    Ok(text)
}

/// As much of a guest's message as is passed on.
pub(crate) fn shorten(message: &str) -> &str {
    &message[..message.floor_char_boundary(MESSAGE_BYTES_MAX)]
}

fn explain(error: wasmtime::Error) -> Error {
    if let Some(error) = error.downcast_ref::<Error>() {
        return error.clone();
    }
    Error::job_failed(match error.downcast_ref::<Trap>() {
        Some(Trap::StackOverflow) => "it ran out of stack; look for endless recursion".to_owned(),
        Some(Trap::MemoryOutOfBounds) => {
            "it reached outside its memory, which in safe Rust means that it ran out of stack; look for endless \
             recursion or very large locals"
                .to_owned()
        }
        Some(trap) => trap.to_string(),
        None => format!("it passed the host a malformed value, or one past the size limit: {error:#}"),
    })
}

//! Calling a job's exports, in place or on a worker, and the words for its failure.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use serde::de::IgnoredAny;
use wasmgrid_model::{Error, Group, Result};
use wasmgrid_record::{Batch, Value};
use wasmgrid_scope::{Scope, Session, Surroundings, Table};
use wasmgrid_store::Snapshot;
use wasmtime::Store;

use crate::host::bindings::exports::wasmgrid::job::jobs::Guest;
use crate::in_place::{self, Pace};
use crate::instance::{State, Terms, shorten};
use crate::limits::{IN_PLACE_TIMEOUT_MIN, RESULT_BYTES_MAX, WRITER_RESULT_BYTES_MAX};
use crate::module::Work;
use crate::{Export, LocalCall, Module, Outcome};

/// A call that is neither listed nor watched, and so may run only in place.
#[derive(Clone, Copy)]
pub struct ShortCall<'a> {
    /// The module.
    pub module: &'a Module,
    /// The job's place among the module's exports.
    pub job: usize,
    /// Its arguments, as JSON.
    pub args: &'a Vec<u8>,
    /// The memory that its instance may take.
    pub memory_bytes_max: u64,
    /// Its time limit.
    pub timeout: Duration,
}

/// A call, wherever it runs.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    short: ShortCall<'a>,
    /// None while it runs in place.
    on_worker: Option<&'a LocalCall>,
}

/// The surroundings of a [`ShortCall`].
struct Nowhere;

thread_local! {
    static NOWHERE: Arc<dyn Surroundings> = Arc::new(Nowhere);
}

impl<'a> ShortCall<'a> {
    /// Whether its calls for affinity keys have lately been short.
    pub fn is_short(&self) -> bool {
        self.pace(Work::Keys).is_short()
    }

    /// Runs the job on this thread. None means that it must go to [`Sandbox::run`](crate::Sandbox::run), and that
    /// nothing has happened.
    pub fn run(self, scope: Scope) -> Option<Result<Outcome>> {
        self.in_place(Work::of(&scope), |call| call.run(scope, NOWHERE.with(Arc::clone)))
    }

    fn in_place<T>(self, work: Work, call: impl FnOnce(Call<'a>) -> T) -> Option<T> {
        let patient = self.timeout >= IN_PLACE_TIMEOUT_MIN;
        patient.then(|| self.pace(work).attempt(|| call(Call { short: self, on_worker: None })))?
    }

    fn export(&self) -> &'a Export {
        &self.module.exports()[self.job]
    }

    fn pace(&self, work: Work) -> &'a Pace {
        &self.export().paces[work as usize]
    }
}

impl LocalCall {
    /// A call that has been stopped is left to a worker, which says why.
    pub(crate) fn in_place<T>(&self, work: Work, call: impl FnOnce(Call<'_>) -> T) -> Option<T> {
        if self.watch.is_stopped() { None } else { self.short().in_place(work, call) }
    }

    fn short(&self) -> ShortCall<'_> {
        let Self { module, job, args, memory_bytes_max, watch, .. } = self;
        ShortCall { module, job: *job, args, memory_bytes_max: *memory_bytes_max, timeout: watch.timeout() }
    }

    pub(crate) fn on_worker<T>(&self, work: Work, call: impl FnOnce(Call<'_>) -> T) -> T {
        let short = self.short();
        short.pace(work).time(|| call(Call { short, on_worker: Some(self) }))
    }
}

impl Call<'_> {
    pub fn run(self, scope: Scope, surroundings: Arc<dyn Surroundings>) -> Result<Outcome> {
        let (ShortCall { module, job, args, .. }, work) = (self.short, Work::of(&scope));
        let only = matches!(scope.partitions[..], [_] if work == Work::Partitions).then(|| scope.partitions[0].0);
        let bytes_max = if scope.writes { WRITER_RESULT_BYTES_MAX } else { RESULT_BYTES_MAX };
        let memory = self.on_worker.map_or(&module.engine.node_memory, |call| &call.memory);
        let called = self.enter(work, |jobs, store| {
            let state = store.data_mut();
            state.session.insert(Session::new(scope, surroundings, memory)).reuse(take(&mut state.opened));
            let returned = jobs.call_run(&mut *store, job as u32, args)?;
            let state = store.data_mut();
            let mut session = state.session.take().expect("it was set above");
            state.opened = session.close_all();
            Ok((returned, session.read(), session.take_held(), session.into_changes()))
        });
        let outcome = called.and_then(|(returned, read, held, changes)| {
            Ok(Outcome { result: json(returned, bytes_max)?, read, changes, held })
        });
        let place = || only.map(|number| format!(", in partition {number}")).unwrap_or_default();
        outcome.map_err(|error| self.blame("job", &place(), error))
    }

    /// Reduces one or more results to one, and passes that through `finish` if told to.
    pub fn merge(self, parts: &[Vec<u8>], finish: bool) -> Result<String> {
        let (job, args) = (self.short.job as u32, self.short.args);
        let step = |what, called: Result<_>| {
            called.and_then(|returned| json(returned, RESULT_BYTES_MAX)).map_err(|error| self.blame(what, "", error))
        };
        let reduce = || {
            step(
                "the `reduce` of job",
                self.enter(Work::Merge, |jobs, store| jobs.call_reduce(store, job, args, parts)),
            )
        };
        let total = match parts {
            _ if !finish => return reduce(),
            [only] => only,
            _ => &reduce()?.into_bytes(),
        };
        step("the `finish` of job", self.enter(Work::Merge, |jobs, store| jobs.call_finish(store, job, args, total)))
    }

    /// Lends `call` an instance that is in its first state.
    fn enter<T>(self, work: Work, call: impl FnOnce(&Guest, &mut Store<State>) -> wasmtime::Result<T>) -> Result<T> {
        let mut terms = Terms { memory_bytes_max: self.short.memory_bytes_max, ..Terms::default() };
        if let Some(LocalCall { watch, log, memory, .. }) = self.on_worker {
            watch.check()?;
            (terms.watch, terms.log, terms.growth) =
                (Some(watch.clone()), Some(log.clone()), Some(memory.reservation()));
        }
        let module = self.short.module;
        let _ticking = module.engine.ticker.keep_going();
        let mut instance = module.take_instance(work, terms)?;
        let value = instance.call(call)?;
        module.keep_warm(work, instance);
        Ok(value)
    }

    fn blame(self, what: &str, place: &str, error: Error) -> Error {
        let (name, node) = (&self.short.export().name, &self.short.module.engine.node);
        error.context(format_args!("{what} `{name}` failed on node {node}{place}"))
    }
}

impl Nowhere {
    fn leave<T>() -> Result<T> {
        in_place::need_worker_this_time()?;
        Err(Error::unavailable("a short call runs only in place"))
    }
}

impl Surroundings for Nowhere {
    fn replicated(&self, _: &Group) -> Result<Snapshot> {
        Self::leave()
    }

    fn sql(
        &self,
        _: &str,
        _: &[Value],
        _: &mut dyn FnMut(&str) -> Result<Table>,
        _: &dyn wasmgrid_scope::Writes,
    ) -> Result<(Vec<String>, Vec<Batch>)> {
        in_place::need_worker().and_then(|()| Self::leave())
    }
}

/// The result of an export, if it is JSON of a size that may travel.
fn json(returned: Result<Vec<u8>, String>, bytes_max: usize) -> Result<String> {
    let bytes = returned.map_err(|message| Error::job_failed(shorten(&message)))?;
    if bytes.len() > bytes_max {
        return Err(Error::job_failed(format!(
            "its result of {} KiB is past the size limit of {} KiB; return less, or emit rows",
            bytes.len().div_ceil(1024),
            bytes_max >> 10
        )));
    }
    let not_json = |error: &dyn std::error::Error| Error::job_failed(format!("its result is not JSON: {error}"));
    let text = String::from_utf8(bytes).map_err(|error| not_json(&error))?;
    serde_json::from_str::<IgnoredAny>(&text).map_err(|error| not_json(&error))?;
    Ok(text)
}

//! One instance of a module: its limits, its calls, and putting it back to its first state between them.

use std::collections::BTreeMap;
use std::sync::Arc;

use wasmgrid_model::{Error, Memory, Reservation, Result};
use wasmgrid_record::Type;
use wasmgrid_scope::{Opened, Session};
use wasmtime::component::TypedFunc;
use wasmtime::{ResourceLimiter, Store, Trap, UpdateDeadline};

use crate::engine::Engine;
use crate::host::bindings;
use crate::host::bindings::exports::wasmgrid::job::jobs::Guest;
use crate::limits::{
    CORE_INSTANCES_MAX, IN_PLACE_GROWTH_BYTES_MAX, MESSAGE_BYTES_MAX, RESULT_BYTES_MAX, TABLE_ELEMENTS_MAX, TABLES_MAX,
};
use crate::template::Template;
use crate::warm::{Image, Pages, Watching};
use crate::wasi::Io;
use crate::{Log, Watch, in_place};

/// What a guest may hand the host at once. It is above the limit on a result, which has the clearer error.
const HANDED_BYTES_MAX: usize = 4 * RESULT_BYTES_MAX;
/// Code with no loop and no function of its own is never interrupted, so the host looks too, after this many calls.
const HOST_CALLS_PER_CHECK: u32 = 32;
const WASM_PAGE_BYTES: usize = 64 << 10;

/// The columns that jobs emit, by their places in the module.
pub(crate) type Declared = BTreeMap<u32, Vec<(String, Type)>>;

/// A component, instantiated.
pub(crate) struct Instance {
    store: Store<State>,
    exports: bindings::Module,
    /// None if it serves one call only.
    warm: Option<Warm>,
}

struct Warm {
    pages: Arc<Pages>,
    resets: Vec<TypedFunc<(u32,), (u32,)>>,
    /// Its part of what warm instances may take.
    share: Reservation,
}

/// The host's side of an instance.
pub(crate) struct State {
    pub engine: Arc<Engine>,
    /// Only `run` has one.
    pub session: Option<Session>,
    /// What the last `run` opened. A guest cannot tell that it is there.
    pub opened: Opened,
    pub io: Io,
    /// Only `list-jobs` has this.
    pub declared: Option<Declared>,
    terms: Terms,
    host_calls: u32,
    table_bytes: u64,
    of_node: Reservation,
    of_guests: Reservation,
}

/// What one call is allowed. A call in place has only the first, since it ends too soon to need the others.
#[derive(Default)]
pub(crate) struct Terms {
    pub memory_bytes_max: u64,
    pub watch: Option<Watch>,
    pub log: Option<Log>,
    /// Takes what the memory grows by, so that the node can tell which call is the largest.
    pub growth: Option<Reservation>,
}

impl Instance {
    /// Instantiates a component for a call on these terms.
    pub fn new(engine: &Arc<Engine>, template: &Template, terms: Terms) -> Result<Box<Self>> {
        let (of_node, of_guests) = (engine.node_memory.reservation(), engine.guests_memory.reservation());
        let state = State {
            engine: Arc::clone(engine),
            session: None,
            opened: Opened::default(),
            io: Io::default(),
            declared: None,
            terms,
            host_calls: 0,
            table_bytes: 0,
            of_node,
            of_guests,
        };
        let mut store = Store::new(&engine.wasm, state);
        store.limiter(|state| state);
        store.set_hostcall_fuel(HANDED_BYTES_MAX);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|store| Ok(store.data().check().map(|()| UpdateDeadline::Continue(1))?));
        let instance = template.linked.instance_pre().instantiate(&mut store);
        let pages = Pages::take_last_mapped();
        let instance = instance.map_err(explain_instantiation)?;
        let exports = bindings::Module::new(&mut store, &instance).map_err(explain_instantiation)?;
        let resets = template.resets.iter().map(|reset| instance.get_typed_func(&mut store, reset).ok());
        let resets = resets.collect::<Option<Vec<_>>>().filter(|resets| !resets.is_empty());
        let warm =
            pages.zip(resets).map(|(pages, resets)| Warm { pages, resets, share: engine.warm_memory.reservation() });
        match (&template.script, warm.as_ref().zip(template.image.as_ref())) {
            (None, _) => {}
            (Some(_), Some((warm, image))) => {
                let more = (image.size() - warm.pages.first_size()) / WASM_PAGE_BYTES;
                warm.reset(&mut store, Some(more as u32)).map_err(explain)?;
                // SAFETY: no guest is running, and the memory is not protected yet.
                if !unsafe { warm.pages.adopt(image) } {
                    return Err(Error::refused("its memory did not grow as it had before"));
                }
            }
            (Some((prepare, script)), None) => {
                let prepare = instance.get_typed_func::<(&[u8],), (Result<(), String>,)>(&mut store, prepare);
                let (prepared,) = prepare.and_then(|prepare| prepare.call(&mut store, (script,))).map_err(explain)?;
                prepared.map_err(|message| Error::job_failed(shorten(&message)))?;
            }
        }
        if let Some(warm) = &warm {
            warm.pages.start_here();
            warm.pages.protect().map_err(|error| no_memory(&error))?;
        }
        Ok(Box::new(Self { store, exports, warm }))
    }

    /// Its memory, if instances of its module can be kept warm. It must not have been called yet.
    pub fn image(&mut self) -> Option<Image> {
        // SAFETY: a guest runs only within `call`, which also takes `&mut self`.
        self.warm.as_ref().filter(|_| !self.store.data().io.was_used()).and_then(|warm| unsafe { warm.pages.image() })
    }

    /// Readies a warm instance for another call.
    pub fn renew(&mut self, terms: Terms) -> Result<()> {
        self.store.set_epoch_deadline(1);
        let state = self.store.data_mut();
        state.terms = terms;
        state.check_size(self.warm.as_ref().map_or(0, |warm| warm.pages.first_size() as u64))
    }

    /// Calls its exports. After a failure it must be dropped.
    pub fn call<T>(&mut self, work: impl FnOnce(&Guest, &mut Store<State>) -> wasmtime::Result<T>) -> Result<T> {
        let _watching = self.warm.as_ref().map(|warm| Watching::start(&warm.pages));
        let outcome = work(self.exports.wasmgrid_job_jobs(), &mut self.store).map_err(explain);
        let printed = self.store.data_mut().end_lines();
        outcome.and_then(|value| printed.map(|()| value))
    }

    /// The instance in its first state, unless it cannot be put back or warm instances have no room for it.
    pub fn reset(mut self: Box<Self>, image: &Image) -> Option<Box<Self>> {
        let warm = self.warm.as_mut()?;
        let Warm { pages, share, .. } = warm;
        let state = self.store.data_mut();
        if state.io.was_used() {
            return None;
        }
        (state.session, state.terms, state.host_calls) = (None, Terms::default(), 0);
        let grown = pages.has_grown();
        // SAFETY: no guest runs outside `call`, and `reset` runs `memory.grow` if it is told that the memory has shrunk.
        if !unsafe { pages.restore(image) } {
            return None;
        }
        let bytes = pages.resident_bytes() as u64;
        state.of_guests.set(bytes);
        state.of_node.set(bytes + state.table_bytes);
        let least = state.engine.warm_share_min * pages.weight();
        let owed = (bytes + state.table_bytes).max(least).saturating_sub(share.bytes());
        if owed > 0 {
            share.grow(owed).ok()?;
        }
        self.store.set_epoch_deadline(u64::from(u32::MAX));
        let size = warm.reset(&mut self.store, grown.then_some(0)).ok()?;
        (size == warm.pages.first_size()).then_some(self)
    }
}

impl Warm {
    /// Puts back the globals, grows the memory by so many of Wasm's pages, and gives its size.
    fn reset(&self, store: &mut Store<State>, growth: Option<u32>) -> wasmtime::Result<usize> {
        let growth = growth.map_or(0, |pages| pages + 1);
        self.resets.iter().map(|reset| Ok(reset.call(&mut *store, (growth,))?.0 as usize * WASM_PAGE_BYTES)).sum()
    }
}

impl State {
    /// Fails once the call must stop.
    pub fn check(&self) -> Result<()> {
        self.terms.watch.as_ref().map_or_else(in_place::check, Watch::check)
    }

    /// As [`State::check`], at one in so many of the guest's calls.
    #[inline]
    pub fn count_host_call(&mut self) -> Result<()> {
        self.host_calls = self.host_calls.wrapping_add(1);
        if self.host_calls.is_multiple_of(HOST_CALLS_PER_CHECK) { self.check() } else { Ok(()) }
    }

    /// The session, for a function that the guest has called.
    #[inline]
    pub fn session(&mut self) -> Result<&mut Session> {
        self.count_host_call()?;
        let no_rows = || Error::refused("only the job itself can read rows; its `reduce` and `finish` cannot");
        self.session.as_mut().ok_or_else(no_rows)
    }

    /// Sends a line to the caller.
    pub fn write_log(&self, line: String) -> Result<()> {
        in_place::need_worker()?;
        self.terms.log.as_ref().map_or(Ok(()), |log| log.write(line))
    }

    fn check_size(&self, bytes: u64) -> Result<()> {
        if bytes > self.terms.memory_bytes_max {
            return Err(Error::job_failed(format!(
                "it needs {:.1} MiB of memory, past its limit of {:.1} MiB; raise that with --memory",
                mebibytes(bytes),
                mebibytes(self.terms.memory_bytes_max)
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
        Ok(())
    }

    fn reserve(&mut self, bytes: u64) -> Result<()> {
        let held = self.of_guests.bytes();
        let more = bytes.saturating_sub(held);
        self.of_guests.grow(more).map_err(|_| too_many(&self.engine.guests_memory))?;
        let of_node = self.terms.growth.as_mut().unwrap_or(&mut self.of_node);
        of_node.grow(more).inspect_err(|_| self.of_guests.set(held))
    }
}

impl ResourceLimiter for State {
    /// Gives an error rather than `false`, which the guest would turn into an abort that names no cause.
    fn memory_growing(&mut self, _current: usize, desired: usize, maximum: Option<usize>) -> wasmtime::Result<bool> {
        let bytes = desired as u64;
        self.check_size(bytes)?;
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        if bytes > self.of_guests.bytes() + IN_PLACE_GROWTH_BYTES_MAX {
            in_place::need_worker()?;
        }
        if self.reserve(bytes).is_err() {
            in_place::need_worker()?;
            self.engine.drop_warm_instances();
            self.reserve(bytes)?;
        }
        Ok(true)
    }

    fn memory_grow_failed(&mut self, error: wasmtime::Error) -> wasmtime::Result<()> {
        error.downcast_ref::<std::io::Error>().map_or(Ok(()), |error| Err(no_memory(error).into()))
    }

    fn table_growing(&mut self, current: usize, desired: usize, _maximum: Option<usize>) -> wasmtime::Result<bool> {
        let allowed = desired <= TABLE_ELEMENTS_MAX;
        self.table_bytes += if allowed { ((desired - current) * size_of::<usize>()) as u64 } else { 0 };
        Ok(allowed)
    }

    fn instances(&self) -> usize {
        CORE_INSTANCES_MAX
    }

    fn tables(&self) -> usize {
        TABLES_MAX
    }

    fn memories(&self) -> usize {
        1
    }
}

/// As much of a guest's message as is passed on.
pub(crate) fn shorten(message: &str) -> &str {
    &message[..message.floor_char_boundary(MESSAGE_BYTES_MAX)]
}

fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

fn too_many(guests: &Memory) -> Error {
    Error::unavailable(format!(
        "the node's jobs together would pass their {:.0} MiB of memory; run fewer at once, or raise --max-memory",
        mebibytes(guests.max())
    ))
}

fn no_memory(cause: &std::io::Error) -> Error {
    Error::unavailable(format!("the system gave it no memory ({cause}); see `ulimit -v` and `vm.max_map_count`"))
}

fn explain_instantiation(error: wasmtime::Error) -> Error {
    if error.is::<Error>() || error.is::<Trap>() {
        return explain(error);
    }
    Error::refused(format!("it is past a limit, or the node cannot map its memory: {error:#}"))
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

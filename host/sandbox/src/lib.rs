//! Runs jobs: wasmtime, the module cache, limits and host functions.
//!
//! A node has one [`Sandbox`]. It gives out a [`Module`] by hash, from memory, from disk or from the caller, and runs
//! each [`LocalCall`] of it in instances that are in their first state: on the caller's thread if the job has lately
//! been short, and otherwise on a worker. What a guest may read and write is decided by `wasmgrid_scope`.

mod call;
mod compiler;
mod engine;
mod host;
mod in_place;
mod instance;
pub mod limits;
mod module;
mod module_folder;
mod modules;
mod template;
mod ticker;
mod warm;
mod wasi;
mod watch;
mod workers;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub use call::ShortCall;
pub use in_place::need_worker;
pub use module::{Export, Module};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use wasmgrid_model::{Change, Emitted, Error, Memory, NodeId, Result};
use wasmgrid_scope::{Held, Read, Scope, Surroundings};
pub use watch::{Watch, block_on};

use crate::compiler::Interpreters;
use crate::engine::Engine;
use crate::limits::{
    COMPILES_MAX, GUESTS_MEMORY_DIVISOR, MODULES_IN_MEMORY_MAX, MODULES_MEMORY_DIVISOR, MODULES_ON_DISK_BYTES_MAX,
    SEATS_MAX,
};
use crate::module::Work;
use crate::module_folder::ModuleFolder;
use crate::modules::Modules;
use crate::workers::Workers;

/// The SHA-256 of a module's bytes.
pub type Hash = [u8; 32];

/// What a sandbox knows of its node.
pub struct Config {
    /// The node's id.
    pub node: NodeId,
    /// The node's name.
    pub name: String,
    /// Where modules are kept, if anywhere.
    pub folder: Option<PathBuf>,
    /// What instances and modules count against.
    pub memory: Memory,
    /// The cores to run guests on. With none they run on the calling task, which suits a simulation that owns time.
    pub cores: usize,
    /// The longest call that is short: [`limits::SHORT_TIME`] on a node.
    pub short_time: Duration,
}

/// Runs a node's jobs. It starts no thread and maps no memory before the first. Clones share everything.
#[derive(Clone)]
pub struct Sandbox(Arc<Shared>);

struct Shared {
    config: Config,
    guests_memory: Memory,
    engine: OnceLock<Result<Arc<Engine>>>,
    folder: OnceLock<Option<ModuleFolder>>,
    modules: Arc<Modules>,
    interpreters: Interpreters,
    workers: Workers,
    compiles: Semaphore,
    completions: Arc<Semaphore>,
    modules_received: AtomicU64,
}

/// One node's part in a call of a job. All its instances share the time limit and the log.
#[derive(Clone)]
pub struct LocalCall {
    /// The module.
    pub module: Arc<Module>,
    /// The job's place among the module's exports.
    pub job: usize,
    /// Its arguments, as JSON.
    pub args: Vec<u8>,
    /// The memory that each instance may take.
    pub memory_bytes_max: u64,
    /// The node's memory, through which all that it holds is reserved.
    pub memory: Memory,
    /// When to stop.
    pub watch: Watch,
    /// Where its log lines go.
    pub log: Log,
}

/// Takes a call's log lines, up to the limit.
#[derive(Clone)]
pub struct Log {
    sink: Arc<dyn Fn(String) + Send + Sync>,
    bytes: Arc<AtomicUsize>,
}

/// What one run of a job came to.
#[derive(Debug)]
pub struct Outcome {
    /// Its result, which is JSON.
    pub result: String,
    /// How much it read.
    pub read: Read,
    /// What it wrote, for each partition that it changed, in rising order. The caller commits it.
    pub changes: Vec<(u32, Vec<Change>)>,
    /// The rows that it emitted and that have not left. The caller sends them, after any commit.
    pub held: Held,
}

impl Sandbox {
    /// A sandbox with no modules in memory.
    pub fn new(mut config: Config) -> Self {
        config.cores = config.cores.min(SEATS_MAX);
        Self(Arc::new(Shared {
            guests_memory: Memory::new(config.memory.max() / GUESTS_MEMORY_DIVISOR),
            engine: OnceLock::new(),
            folder: OnceLock::new(),
            modules: Arc::new(Modules::new(MODULES_IN_MEMORY_MAX, config.memory.max() / MODULES_MEMORY_DIVISOR)),
            interpreters: Interpreters::default(),
            workers: Workers::new(config.cores),
            compiles: Semaphore::new(COMPILES_MAX),
            completions: Semaphore::new(COMPILES_MAX).into(),
            modules_received: AtomicU64::new(0),
            config,
        }))
    }

    /// How many short calls it runs at once.
    pub fn cores(&self) -> usize {
        self.0.config.cores.max(1)
    }

    /// The part of the node's memory that guests may take.
    pub fn guests_memory(&self) -> &Memory {
        &self.0.guests_memory
    }

    /// How many times [`Sandbox::receive`] was called.
    pub fn modules_received(&self) -> u64 {
        self.0.modules_received.load(Relaxed)
    }

    /// The module with this hash, if it is in memory.
    pub fn ready(&self, hash: &Hash) -> Option<Arc<Module>> {
        self.0.modules.ready(hash)
    }

    /// The module with this hash. If the node lacks it, just one of the calls that want it awaits its `ask`, which
    /// should lead to [`Sandbox::receive`].
    pub async fn module(&self, hash: Hash, ask: impl Future<Output = Result<()>>) -> Result<Arc<Module>> {
        match self.ready(&hash) {
            Some(module) => Ok(module),
            None => Box::pin(self.0.modules.wait_for(hash, self.seek(hash, ask))).await,
        }
    }

    /// Makes these the modules that stay in memory once they are there.
    pub fn keep(&self, hashes: Vec<Hash>) {
        self.0.modules.keep(hashes);
    }

    /// Takes a module's bytes, whose hash the caller has computed. They are dropped unless a call waits for them.
    pub fn receive(&self, hash: Hash, source: Vec<u8>) {
        self.0.modules_received.fetch_add(1, Relaxed);
        self.prepare(hash, source, None);
    }

    /// As [`Sandbox::receive`], for the module of at most `bytes_max` that ends with this
    /// [`Script`](wasmgrid_model::Script). Says whether the node has its interpreter.
    pub async fn receive_script(&self, section: Vec<u8>, bytes_max: usize) -> Result<bool> {
        // A short request makes a large module, so few are made at once, even if their callers go away.
        let (permit, sandbox) = (Arc::clone(&self.0.completions).acquire_owned().await, self.clone());
        let complete = move || {
            workers::step_aside()?;
            Ok((sandbox.0.complete(&section, bytes_max)?, permit))
        };
        let (module, _permit) = self.0.workers.run(complete).await?;
        Ok(module.map(|(hash, source)| self.receive(hash, source)).is_some())
    }

    /// Runs a job over a scope: on this thread if it has lately been short, and otherwise on a worker.
    pub async fn run(
        &self,
        call: &Arc<LocalCall>,
        scope: Scope,
        surroundings: Arc<dyn Surroundings>,
    ) -> Result<Outcome> {
        let work = Work::of(&scope);
        if let Some(outcome) = call.in_place(work, |call| call.run(scope.clone(), surroundings.clone())) {
            return outcome;
        }
        let call = Arc::clone(call);
        self.0.workers.run(move || call.on_worker(work, |call| call.run(scope, surroundings))).await
    }

    /// Has one worker run a job over the next of `scopes`, and over more of them while its results can wait and no
    /// other work does. Returns the partitions of each with its outcome, and nothing once no scope is left.
    pub async fn run_next(
        &self,
        call: &Arc<LocalCall>,
        scopes: &Arc<Mutex<std::vec::IntoIter<Scope>>>,
        surroundings: Arc<dyn Surroundings>,
        patience: Duration,
    ) -> Result<Vec<(Vec<u32>, Outcome)>> {
        const HELD_BYTES_MAX: usize = 1 << 20;
        if scopes.lock().len() == 0 {
            return Ok(Vec::new());
        }
        let (call, scopes) = (Arc::clone(call), Arc::clone(scopes));
        let work = move || {
            let (started, mut outcomes, mut bytes) = (Instant::now(), Vec::new(), 0);
            let next = || scopes.lock().next();
            while let Some(scope) = next() {
                let numbers = scope.partitions.iter().map(|(number, _)| *number).collect();
                let outcome = call.on_worker(Work::Partitions, |call| call.run(scope, surroundings.clone()))?;
                bytes += outcome.result.len() + outcome.held.batches.iter().map(Emitted::bytes).sum::<usize>();
                outcomes.push((numbers, outcome));
                if bytes > HELD_BYTES_MAX || started.elapsed() >= patience || !workers::carry_on() {
                    break;
                }
            }
            Ok(outcomes)
        };
        self.0.workers.run(work).await
    }

    /// Merges one or more results into one, and passes that through the job's `finish` if it is the `last`.
    /// It gets the time limit anew, since the results may have waited for other nodes.
    pub async fn reduce(&self, call: &LocalCall, mut parts: Vec<String>, last: bool) -> Result<String> {
        let finish = last && call.export().finishes;
        if !finish && let [only] = &mut parts[..] {
            return Ok(std::mem::take(only));
        }
        let parts: Vec<Vec<u8>> = parts.into_iter().map(String::into_bytes).collect();
        if let Some(total) = call.in_place(Work::Merge, |call| call.merge(&parts, finish)) {
            return total;
        }
        let call = LocalCall { watch: call.watch.restarted(), ..call.clone() };
        self.0.workers.run(move || call.on_worker(Work::Merge, |call| call.merge(&parts, finish))).await
    }

    async fn seek(&self, hash: Hash, ask: impl Future<Output = Result<()>>) -> Result<()> {
        let shared = Arc::clone(&self.0);
        let load = move || workers::step_aside().map(|()| shared.folder().and_then(|folder| folder.load(&hash)));
        let Some(stored) = self.0.workers.run(load).await? else { return ask.await };
        self.prepare(hash, stored.source, Some(stored.code));
        Ok(())
    }

    /// Compiles a module in a task of its own, so that the work is not lost when one of its callers goes away.
    fn prepare(&self, hash: Hash, source: Vec<u8>, code: Option<Vec<u8>>) {
        let Some(claim) = self.0.modules.claim(hash) else { return };
        let shared = Arc::clone(&self.0);
        let mut memory = shared.config.memory.reservation();
        memory.set(source.len() as u64);
        tokio::spawn(async move {
            let (_permit, _memory) = (shared.compiles.acquire().await, memory);
            let theirs = Arc::clone(&shared);
            claim.deliver(shared.workers.run(move || theirs.take_in(&hash, source, code)).await);
        });
    }
}

impl Shared {
    fn take_in(&self, hash: &Hash, source: Vec<u8>, code: Option<Vec<u8>>) -> Result<Module> {
        workers::step_aside()?;
        let start = || Engine::new(&self.config, &self.guests_memory, &self.modules).map(Arc::new);
        let engine = self.engine.get_or_init(start).clone()?;
        // Only now, because the engine starts a thread, which takes its priority from this one.
        workers::lower_priority()?;
        self.build(engine, hash, source.into(), code)
    }

    fn folder(&self) -> Option<&ModuleFolder> {
        let open = || {
            ModuleFolder::open(self.config.folder.as_ref()?, self.config.node, MODULES_ON_DISK_BYTES_MAX)
                .inspect_err(|error| tracing::warn!(%error, "cannot open the modules' folder, so none is kept on disk"))
                .ok()
        };
        self.folder.get_or_init(open).as_ref()
    }
}

impl LocalCall {
    /// What the module says of the job.
    pub fn export(&self) -> &Export {
        &self.module.exports()[self.job]
    }
}

impl Log {
    /// A log that hands each line to `sink`, on the guest's thread.
    pub fn new(sink: impl Fn(String) + Send + Sync + 'static) -> Self {
        Self { sink: Arc::new(sink), bytes: Arc::default() }
    }

    fn write(&self, line: String) -> Result<()> {
        let bytes = line.len() + limits::LOG_LINE_OVERHEAD_BYTES;
        if self.bytes.fetch_add(bytes, Relaxed) + bytes > limits::LOG_BYTES_MAX {
            return Err(Error::job_failed(format!(
                "it logged more than the limit of {} KiB; log less, or emit the data as rows",
                limits::LOG_BYTES_MAX >> 10
            )));
        }
        (self.sink)(line);
        Ok(())
    }
}

/// A small number that is this thread's own, to spread threads over the copies of something.
fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number)
}

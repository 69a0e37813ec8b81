//! The module cache: each module is asked for once and compiled once, however many calls want it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard};
use dashmap::DashMap;
use foldhash::HashMap;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;
use wasmgrid_model::{Error, Result};

use crate::limits::{COMPILE_TIME_MAX, MODULE_ARRIVAL_TIME_MAX, MODULES_ARRIVING_MAX};
use crate::{Hash, Module};

/// The modules in memory, and those on their way.
pub(crate) struct Modules {
    /// Threads read it through locks of their own.
    ready: ShardedLock<HashMap<Hash, Ready>>,
    arriving: DashMap<Hash, Arc<Arrival>>,
    /// Counts arrivals. A module is as recent as the last arrival before its last use, so a use seldom writes.
    arrivals: AtomicU64,
    /// Those that are never dropped, and do not count towards the limits.
    kept: parking_lot::Mutex<Vec<Hash>>,
    count_max: usize,
    bytes_max: u64,
}

struct Ready {
    module: Arc<Module>,
    last_use: AtomicU64,
}

#[derive(Default)]
struct Arrival {
    /// Held by the one call that is looking for the bytes. If its caller goes away, the next call takes over.
    seeker: Mutex<()>,
    stage: watch::Sender<Stage>,
}

#[derive(Default)]
enum Stage {
    #[default]
    Missing,
    Compiling,
    Done(Result<Arc<Module>>),
}

/// A share in an [`Arrival`], which is forgotten with the last.
pub(crate) struct Interest {
    modules: Arc<Modules>,
    hash: Hash,
    arrival: Option<Arc<Arrival>>,
}

impl Modules {
    pub fn new(count_max: usize, bytes_max: u64) -> Self {
        Self {
            ready: ShardedLock::default(),
            arriving: DashMap::new(),
            arrivals: AtomicU64::new(0),
            kept: Default::default(),
            count_max,
            bytes_max,
        }
    }

    /// The module, if it is in memory.
    pub fn ready(&self, hash: &Hash) -> Option<Arc<Module>> {
        let (modules, now) = (self.read(), 2 * self.arrivals.load(Relaxed) + 1);
        let ready = modules.get(hash)?;
        if ready.last_use.load(Relaxed) != now {
            ready.last_use.store(now, Relaxed);
        }
        Some(Arc::clone(&ready.module))
    }

    /// Makes these the modules that stay in memory once they are there.
    pub fn keep(&self, hashes: Vec<Hash>) {
        *self.kept.lock() = hashes;
    }

    /// Drops the warm instances that were not used since the last sweep, or `all`. Says whether any is left.
    pub fn sweep(&self, all: bool) -> bool {
        let modules: Vec<_> = self.read().values().map(|ready| Arc::clone(&ready.module)).collect();
        modules.iter().filter(|module| module.sweep(all)).count() > 0
    }

    /// Waits for the module. One waiter at a time runs `seek`, after which someone must [`claim`](Self::claim) it.
    pub async fn wait_for(self: &Arc<Self>, hash: Hash, seek: impl Future<Output = Result<()>>) -> Result<Arc<Module>> {
        if self.arriving.len() >= MODULES_ARRIVING_MAX && !self.arriving.contains_key(&hash) {
            return Err(Error::transient(format!(
                "the node is already taking in its limit of {MODULES_ARRIVING_MAX} new modules; try again"
            )));
        }
        let arrival = Arc::clone(&self.arriving.entry(hash).or_default());
        let interest = Interest { modules: Arc::clone(self), hash, arrival: Some(arrival) };
        // An earlier arrival may have ended since the caller looked.
        if let Some(module) = self.ready(&hash) {
            return Ok(module);
        }
        interest.arrival().wait_for_bytes(seek).await?;
        interest.arrival().wait_for_code().await
    }

    /// Takes on the compiling of a module, if calls wait for it and nobody else has.
    pub fn claim(self: &Arc<Self>, hash: Hash) -> Option<Interest> {
        let arrival = Arc::clone(&*self.arriving.get(&hash)?);
        let interest = Interest { modules: Arc::clone(self), hash, arrival: Some(arrival) };
        let claimed = interest.arrival().stage.send_if_modified(|stage| {
            let missing = matches!(stage, Stage::Missing);
            if missing {
                *stage = Stage::Compiling;
            }
            missing
        });
        claimed.then_some(interest)
    }

    fn read(&self) -> ShardedLockReadGuard<'_, HashMap<Hash, Ready>> {
        self.ready.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn insert(&self, hash: Hash, module: Arc<Module>) {
        // Declared first, so that their instances are dropped after the lock is free.
        let mut evicted = Vec::new();
        let mut modules = self.ready.write().unwrap_or_else(PoisonError::into_inner);
        let kept = self.kept.lock().clone();
        while !kept.contains(&hash) {
            let others = modules.iter().filter(|(other, _)| !kept.contains(other));
            let bytes = others.clone().map(|(_, ready)| ready.module.memory_bytes()).sum::<u64>();
            let is_full = others.clone().count() >= self.count_max || bytes + module.memory_bytes() > self.bytes_max;
            let uses = others.map(|(other, ready)| (ready.last_use.load(Relaxed), *other));
            let Some((_, oldest)) = uses.min().filter(|_| is_full) else { break };
            evicted.push(modules.remove(&oldest));
        }
        let last_use = (2 * (self.arrivals.fetch_add(1, Relaxed) + 1)).into();
        modules.insert(hash, Ready { module, last_use });
    }
}

impl Arrival {
    async fn wait_for_bytes(&self, seek: impl Future<Output = Result<()>>) -> Result<()> {
        let _seeker = self.seeker.lock().await;
        let mut stage = self.stage.subscribe();
        if matches!(*stage.borrow(), Stage::Missing) {
            seek.await?;
        }
        match timeout(MODULE_ARRIVAL_TIME_MAX, stage.wait_for(|stage| !matches!(stage, Stage::Missing))).await {
            Ok(_) => Ok(()),
            Err(_) => Err(Error::unavailable(format!(
                "the module did not arrive within {MODULE_ARRIVAL_TIME_MAX:?} of the node's asking for it; check the network"
            ))),
        }
    }

    async fn wait_for_code(&self) -> Result<Arc<Module>> {
        let mut stage = self.stage.subscribe();
        let done = timeout(COMPILE_TIME_MAX, stage.wait_for(|stage| matches!(stage, Stage::Done(_)))).await;
        match done.ok().and_then(Result::ok).as_deref() {
            Some(Stage::Done(module)) => module.clone(),
            _ => Err(Error::refused(format!(
                "the module took more than the time limit of {COMPILE_TIME_MAX:?} to compile; build it optimised, or split it"
            ))),
        }
    }
}

impl Interest {
    /// Hands the outcome of a claim to the calls that wait for it.
    pub fn deliver(self, module: Result<Module>) {
        let module = module.map(Arc::new);
        if let Ok(module) = &module {
            self.modules.insert(self.hash, Arc::clone(module));
        }
        self.arrival().stage.send_replace(Stage::Done(module));
    }

    fn arrival(&self) -> &Arrival {
        self.arrival.as_ref().expect("it is taken only on drop")
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.arrival = None;
        self.modules.arriving.remove_if(&self.hash, |_, arrival| Arc::strong_count(arrival) == 1);
    }
}

//! wasmtime, and what its instances count against.

use std::sync::{Arc, Weak};

use wasmgrid_model::{Error, Memory, Result};
use wasmtime::component::{Component, HasSelf, Linker};

use crate::host::bindings::{self, ModulePre};
use crate::instance::State;
use crate::limits::{
    GUEST_STACK_BYTES, WARM_INSTANCES_CRAMPED_MAX, WARM_INSTANCES_MAX, WARM_MEMORY_DIVISOR, long_calls_max,
};
use crate::modules::Modules;
use crate::ticker::Ticker;
use crate::warm::{Mapper, add_reset, has_address_space, watch_writes};
use crate::{Config, wasi};

/// The address space for an instance's memory, the guard on each side of that, and how many may be kept warm. In the
/// first, no address that a guest can form needs checking; but a hundred of those do not fit the 39 bits that some ARM
/// kernels give a process.
const LAYOUTS: [(u64, u64, u64); 5] = [
    (4 << 30, 32 << 20, WARM_INSTANCES_MAX),
    (4 << 30, 32 << 20, WARM_INSTANCES_CRAMPED_MAX),
    (1 << 30, 1 << 20, WARM_INSTANCES_CRAMPED_MAX),
    (256 << 20, 1 << 20, WARM_INSTANCES_CRAMPED_MAX),
    (64 << 20, 1 << 20, WARM_INSTANCES_CRAMPED_MAX),
];

/// The compiler, and what instances count against.
pub(crate) struct Engine {
    pub wasm: wasmtime::Engine,
    pub ticker: Ticker,
    pub node: String,
    pub node_memory: Memory,
    /// The part of the node's memory that guests may take.
    pub guests_memory: Memory,
    /// The part of that which may be kept warm.
    pub warm_memory: Memory,
    /// The least that an instance counts for there, which bounds their number too.
    pub warm_share_min: u64,
    /// The most memory that one instance can have.
    pub slot_bytes: u64,
    /// Whether this system tells which of a memory's pages are written.
    pub can_keep_warm: bool,
    modules: Weak<Modules>,
    linker: Linker<State>,
}

impl Engine {
    /// Starts with the best layout for which the system has the address space.
    pub fn new(config: &Config, guests_memory: &Memory, modules: &Arc<Modules>) -> Result<Self> {
        let running = (config.cores + long_calls_max(config.cores)) as u64;
        let fits =
            |(slot, guard, warm): &(u64, u64, u64)| has_address_space(((running + warm) * (slot + 2 * guard)) as usize);
        let Some(layout) = LAYOUTS.into_iter().find(fits) else {
            return Err(Error::unavailable(format!(
                "node {} cannot start its sandbox, which needs 7 GiB or more of address space (see `ulimit -v`)",
                config.name
            )));
        };
        if layout.0 < LAYOUTS[0].0 {
            tracing::warn!("address space is short, so jobs run slower, and in at most {} MiB each", layout.0 >> 20);
        }
        Self::start(config, guests_memory, Arc::downgrade(modules), layout)
            .map_err(|error| Error::unavailable(format!("node {} cannot start its sandbox: {error:#}", config.name)))
    }

    fn start(
        config: &Config,
        guests_memory: &Memory,
        modules: Weak<Modules>,
        (slot_bytes, guard_bytes, warm_max): (u64, u64, u64),
    ) -> wasmtime::Result<Self> {
        let mut settings = wasmtime::Config::new();
        settings
            .with_host_memory(Arc::new(Mapper))
            .memory_init_cow(false)
            .memory_reservation(slot_bytes)
            .memory_guard_size(guard_bytes)
            .memory_may_move(false)
            .epoch_interruption(true)
            .max_wasm_stack(GUEST_STACK_BYTES)
            .wasm_memory64(false)
            .wasm_backtrace_max_frames(None)
            .generate_address_map(false)
            .native_unwind_info(false);
        let wasm = wasmtime::Engine::new(&settings)?;
        let mut linker = Linker::new(&wasm);
        bindings::Module::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
        // What a simulated node holds must not depend on the real time.
        let swept = if config.cores == 0 { Weak::new() } else { modules.clone() };
        let warm_memory = Memory::new(config.memory.max() / WARM_MEMORY_DIVISOR);
        Ok(Self {
            ticker: Ticker::start(wasm.clone(), move || swept.upgrade().is_some_and(|modules| modules.sweep(false)))?,
            can_keep_warm: watch_writes(&wasm),
            warm_share_min: warm_memory.max() / warm_max,
            warm_memory,
            modules,
            wasm,
            node: config.name.clone(),
            node_memory: config.memory.clone(),
            guests_memory: guests_memory.clone(),
            slot_bytes,
            linker,
        })
    }

    /// Frees the memory of every instance that is not running.
    pub fn drop_warm_instances(&self) {
        self.modules.upgrade().inspect(|modules| _ = modules.sweep(true));
    }

    /// Compiles a component, with exports named after `reset` if its instances can be put back to their first state.
    pub fn compile(&self, source: &[u8], reset: &str) -> Result<Component> {
        const BUILD_IT: &str = "`wasmgrid job build` makes one";
        if let Some(component) =
            add_reset(source, reset).and_then(|with| Component::from_binary(&self.wasm, &with).ok())
        {
            return Ok(component);
        }
        match source {
            [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => {
                Err(Error::refused(format!("the file is a core WebAssembly module, not a component; {BUILD_IT}")))
            }
            [0, b'a', b's', b'm', ..] => Component::from_binary(&self.wasm, source)
                .map_err(|error| Error::refused(format!("the component is damaged or past a limit: {error:#}"))),
            _ => Err(Error::refused(format!("the file is not a WebAssembly component; {BUILD_IT}"))),
        }
    }

    /// Loads compiled code, unless it was made by another release or for another processor.
    ///
    /// # Safety
    ///
    /// `code` runs unchecked, so it must be what `Component::serialize` gave.
    pub unsafe fn load(&self, code: &[u8]) -> Option<Component> {
        // SAFETY: the caller's promise is the one that wasmtime asks for.
        unsafe { Component::deserialize(&self.wasm, code) }.ok()
    }

    /// Ties a component to the host's functions, unless it is of another world.
    pub fn link(&self, component: &Component) -> Result<ModulePre<State>> {
        let mut linker = self.linker.clone();
        let linked = wasi::link(&mut linker, component).and_then(|()| linker.instantiate_pre(component));
        linked.and_then(ModulePre::new).map_err(|error| {
            Error::refused(format!(
                "the component is not a module of wasmgrid jobs, or is for a later release: {error:#}"
            ))
        })
    }
}

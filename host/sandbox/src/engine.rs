//! wasmtime, set up for many short-lived instances.

use wasmgrid_model::{Error, Memory, Result};
use wasmtime::component::{Component, HasSelf, Linker};
use wasmtime::{Enabled, PoolingAllocationConfig};

use crate::Config;
use crate::host::bindings::{self, ModulePre};
use crate::instance::State;
use crate::limits::{GUEST_STACK_BYTES, GUESTS_MEMORY_DIVISOR, long_calls_max};
use crate::ticker::Ticker;

/// A component's core instances: the guest's own, and the shims that toolchains add.
const CORE_INSTANCES_MAX: u32 = 16;
const TABLES_MAX: u32 = 4;
const TABLE_ELEMENTS_MAX: usize = 100_000;
/// How much of a used memory is wiped rather than given back, which spares the next instance its page faults.
const RESIDENT_BYTES_MAX: u64 = 16 << 20;
/// What all slots together keep that way is at most one part in this many of the node's memory.
const RESIDENT_DIVISOR: u64 = 8;
const RESIDENT_TABLE_BYTES: usize = 16 << 10;
/// Free slots that stay mapped for the module that used them last.
const WARM_SLOTS_MAX: u32 = 16;

/// The compiler, the pool of instances and what they count against.
pub(crate) struct Engine {
    pub wasm: wasmtime::Engine,
    pub ticker: Ticker,
    pub node: String,
    pub node_memory: Memory,
    /// The part of the node's memory that guests may take.
    pub guests_memory: Memory,
    linker: Linker<State>,
}

impl Engine {
    pub fn new(config: &Config) -> Result<Self> {
        Self::start(config).map_err(|error| {
            Error::unavailable(format!(
                "node {} cannot start its sandbox, which reserves 400 GiB or more of address space (see `ulimit -v`): {error:#}",
                config.name
            ))
        })
    }

    fn start(config: &Config) -> wasmtime::Result<Self> {
        let wasm = wasmtime::Engine::new(
            wasmtime::Config::new()
                .allocation_strategy(pool(config))
                .epoch_interruption(true)
                .max_wasm_stack(GUEST_STACK_BYTES)
                .wasm_memory64(false)
                .wasm_backtrace_max_frames(None)
                .generate_address_map(false)
                .native_unwind_info(false),
        )?;
        let mut linker = Linker::new(&wasm);
        bindings::Module::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
        Ok(Self {
            ticker: Ticker::start(wasm.clone())?,
            wasm,
            node: config.name.clone(),
            node_memory: config.memory.clone(),
            guests_memory: Memory::new(config.memory.max() / GUESTS_MEMORY_DIVISOR),
            linker,
        })
    }

    pub fn compile(&self, source: &[u8]) -> Result<Component> {
        const BUILD_IT: &str = "`wasmgrid job build` makes one";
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
        let ty = component.component_type();
        if let Some((name, _)) = ty.imports(&self.wasm).find(|(name, _)| name.starts_with("wasi:")) {
            return Err(Error::refused(format!(
                "the component imports `{name}`, but a job has no WASI; build it for wasm32-unknown-unknown, as \
                 `wasmgrid job build` does"
            )));
        }
        self.linker.instantiate_pre(component).and_then(ModulePre::new).map_err(|error| {
            Error::refused(format!(
                "the component is not a module of wasmgrid jobs, or is for a later release: {error:#}"
            ))
        })
    }
}

/// A slot for each thread that can be running a guest.
fn pool(config: &Config) -> PoolingAllocationConfig {
    let slots = (config.cores + long_calls_max(config.cores)) as u32;
    let resident_bytes = RESIDENT_BYTES_MAX.min(config.memory.max() / RESIDENT_DIVISOR / u64::from(slots));
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(slots)
        .total_core_instances(slots * CORE_INSTANCES_MAX)
        .total_memories(slots)
        .total_tables(slots * TABLES_MAX)
        .max_core_instances_per_component(CORE_INSTANCES_MAX)
        .max_memories_per_component(1)
        .max_tables_per_component(TABLES_MAX)
        .max_tables_per_module(TABLES_MAX)
        .table_elements(TABLE_ELEMENTS_MAX)
        .max_unused_warm_slots(WARM_SLOTS_MAX)
        .linear_memory_keep_resident(resident_bytes as usize)
        .table_keep_resident(RESIDENT_TABLE_BYTES)
        .pagemap_scan(Enabled::Auto);
    pool
}

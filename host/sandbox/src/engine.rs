//! wasmtime, set up for many short-lived instances.

use wasmgrid_model::{Error, Memory, Result};
use wasmtime::component::{Component, HasSelf, Linker};
use wasmtime::{Enabled, PoolingAllocationConfig};

use crate::Config;
use crate::host::bindings::{self, ModulePre};
use crate::instance::State;
use crate::limits::{GUEST_STACK_BYTES, long_calls_max};
use crate::ticker::Ticker;

/// The address space for an instance's memory. In the first, no address that a guest can form needs checking; but a
/// hundred of those do not fit the 39 bits that some ARM kernels give a process.
const SLOT_SIZES: [u64; 4] = [4 << 30, 1 << 30, 256 << 20, 64 << 20];
const SMALL_GUARD_BYTES: u64 = 1 << 20;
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
    /// The most memory that one instance can have.
    pub slot_bytes: u64,
    linker: Linker<State>,
}

impl Engine {
    /// Starts with the largest slots for which the system has the address space.
    pub fn new(config: &Config, guests_memory: &Memory) -> Result<Self> {
        let mut failure = None;
        for slot_bytes in SLOT_SIZES {
            match Self::start(config, guests_memory, slot_bytes) {
                Ok(engine) => {
                    if failure.is_some() {
                        let mebibytes = slot_bytes >> 20;
                        tracing::warn!(
                            "address space is short, so jobs run slower, and in at most {mebibytes} MiB each"
                        );
                    }
                    return Ok(engine);
                }
                Err(error) => failure = Some(error),
            }
        }
        Err(Error::unavailable(format!(
            "node {} cannot start its sandbox, which reserves 7 GiB or more of address space (see `ulimit -v`): {:#}",
            config.name,
            failure.expect("a size was tried")
        )))
    }

    fn start(config: &Config, guests_memory: &Memory, slot_bytes: u64) -> wasmtime::Result<Self> {
        let mut settings = wasmtime::Config::new();
        settings
            .allocation_strategy(pool(config, slot_bytes))
            .epoch_interruption(true)
            .max_wasm_stack(GUEST_STACK_BYTES)
            .wasm_memory64(false)
            .wasm_backtrace_max_frames(None)
            .generate_address_map(false)
            .native_unwind_info(false);
        if slot_bytes < SLOT_SIZES[0] {
            settings.memory_reservation(slot_bytes).memory_guard_size(SMALL_GUARD_BYTES).memory_may_move(false);
        }
        let wasm = wasmtime::Engine::new(&settings)?;
        let mut linker = Linker::new(&wasm);
        bindings::Module::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
        Ok(Self {
            ticker: Ticker::start(wasm.clone())?,
            wasm,
            node: config.name.clone(),
            node_memory: config.memory.clone(),
            guests_memory: guests_memory.clone(),
            slot_bytes,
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
fn pool(config: &Config, slot_bytes: u64) -> PoolingAllocationConfig {
    let slots = (config.cores + long_calls_max(config.cores)) as u32;
    let resident_bytes = RESIDENT_BYTES_MAX.min(config.memory.max() / RESIDENT_DIVISOR / u64::from(slots));
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(slots)
        .total_core_instances(slots * CORE_INSTANCES_MAX)
        .total_memories(slots)
        .max_memory_size(slot_bytes as usize)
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

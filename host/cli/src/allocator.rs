//! The allocator, and how a node keeps it within its budget.

use std::ptr::null_mut;
use std::time::Duration;

use libmimalloc_sys::{mi_arenas_purge, mi_collect, mi_option_purge_delay, mi_option_set, mi_process_info};
use tokio::runtime::Handle;

#[global_allocator]
static GLOBAL: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The allocator, as a node watches it.
pub const ALLOCATOR: wasmgrid_node::Allocator = wasmgrid_node::Allocator { held, release };

/// The allocator keeps freed memory for a second, to use it again. Under overload that took a node with 256 MiB
/// to 1.45 times its budget; giving it back at once keeps it to 1.03. Call this before any thread starts.
pub fn tune(max_memory: u64) {
    const SMALL_BUDGET_BYTES: u64 = 2 << 30;
    if max_memory <= SMALL_BUDGET_BYTES {
        // SAFETY: it writes a global setting, and no other thread exists yet to read it.
        unsafe { mi_option_set(mi_option_purge_delay, 0) };
    }
}

/// The allocator hands freed memory back only in the course of later work, so a node that fell quiet after a load would
/// keep nearly twice what its rows take.
pub async fn keep_releasing(io_threads: Vec<Handle>) {
    /// While the count moves by this much it looks more often, so that it follows the end of the work closely.
    const BUSY_BYTES: u64 = 1 << 20;
    let mut before = held();
    loop {
        let now = held();
        let is_busy = now.abs_diff(std::mem::replace(&mut before, now)) > BUSY_BYTES;
        tokio::time::sleep(Duration::from_millis(if is_busy { 250 } else { 1000 })).await;
        for thread in &io_threads {
            // SAFETY: it takes no pointer, and touches only memory of its own thread that is free.
            let _ = thread.spawn(async { unsafe { mi_collect(false) } }).await;
        }
        wasmgrid_cluster::background(release).await;
    }
}

/// The allocator counts this anyway, as it takes and returns whole pages, so no allocation pays for it.
fn held() -> u64 {
    let (mut committed, skip) = (0, null_mut());
    // SAFETY: it writes through each pointer that is not null.
    unsafe { mi_process_info(skip, skip, skip, skip, skip, &raw mut committed, skip, skip) };
    committed as u64
}

fn release() {
    // SAFETY: it takes no pointer and touches only memory that is free, and any thread may call it.
    unsafe { mi_arenas_purge() };
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Other tests allocate meanwhile, so the block is large and the margins are wide.
    #[test]
    fn the_count_follows_what_is_allocated_and_released() {
        const BYTES: u64 = 512 << 20;
        release();
        let before = held();
        let blocks: Vec<_> = (0..64).map(|_| Vec::<u8>::with_capacity(BYTES as usize / 64)).collect();
        let during = held();
        drop(std::hint::black_box(blocks));
        release();
        assert!(during > before + BYTES / 2 && held() < during - BYTES / 2, "{before}, {during}, {}", held());
    }
}

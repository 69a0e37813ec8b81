//! An allocator that lets a short call finish without growing its memory.
//!
//! The standard one grows the memory at its first allocation. The host then changes the protection of those pages
//! twice, and interrupts its other cores each time, which costs more than all the rest of a short call.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;

const ARENA_BYTES: usize = 128 << 10;

/// Hands out the arena once from start to end, never taking any back, and leaves the rest to `System`.
struct Allocator {
    arena: UnsafeCell<MaybeUninit<[u8; ARENA_BYTES]>>,
    used: Cell<usize>,
}

#[global_allocator]
static ALLOCATOR: Allocator = Allocator { arena: UnsafeCell::new(MaybeUninit::zeroed()), used: Cell::new(0) };

// SAFETY: this module is compiled only where there are no threads.
unsafe impl Sync for Allocator {}

impl Allocator {
    #[inline]
    fn take(&self, layout: Layout) -> Option<*mut u8> {
        let (arena, used) = (self.arena.get().cast::<u8>(), self.used.get());
        let padding = arena.addr().wrapping_add(used).wrapping_neg() & (layout.align() - 1);
        let start = used.checked_add(padding)?;
        self.used.set(start.checked_add(layout.size()).filter(|&end| end <= ARENA_BYTES)?);
        Some(arena.wrapping_add(start))
    }

    #[inline]
    fn owns(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.arena.get().addr()) < ARENA_BYTES
    }
}

// SAFETY: `take` gives aligned parts of the arena that never overlap, and are still zero since none is given twice.
// Every other block comes from `System`, and only those go back to it.
unsafe impl GlobalAlloc for Allocator {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for, here and below.
        self.take(layout).unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        self.take(layout).unwrap_or_else(|| unsafe { System.alloc_zeroed(layout) })
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if !self.owns(block) {
            // SAFETY: as above.
            unsafe { System.dealloc(block, layout) }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above. The caller vouches for the new layout, and the two blocks are distinct and large enough.
        unsafe {
            if !self.owns(block) {
                return System.realloc(block, old, size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, old.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, old.size().min(size));
            }
            moved
        }
    }
}

//! An allocator that is quick for a row's text, and lets most calls finish without growing their memory.
//!
//! The standard one grows the memory at its first allocation. The host then changes the protection of those pages
//! twice, and interrupts its other cores each time, which costs more than all the rest of a short call.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

/// Only the pages that a call touches cost it anything.
const ARENA_BYTES: usize = 1 << 20;
/// The smallest block, and the alignment of all.
const BLOCK_BYTES_MIN: usize = 16;
/// A column of a batch usually fits this.
const BLOCK_BYTES_MAX: usize = 256 << 10;

/// Cuts blocks from the arena, each a power of two, and keeps a freed one for the next request of its size.
/// What is too large, or comes when the arena is spent, is left to `System`.
struct Allocator {
    arena: UnsafeCell<MaybeUninit<Arena>>,
    used: Cell<usize>,
    /// By the logarithm of their size, the first of the free blocks. Each begins with the address of the next.
    free: [Cell<*mut u8>; usize::BITS as usize],
}

#[repr(align(16))]
struct Arena(#[expect(dead_code, reason = "it is reached by address")] [u8; ARENA_BYTES]);

#[global_allocator]
static ALLOCATOR: Allocator = Allocator {
    arena: UnsafeCell::new(MaybeUninit::zeroed()),
    used: Cell::new(0),
    free: [const { Cell::new(null_mut()) }; _],
};

// SAFETY: this module is compiled only where there are no threads.
unsafe impl Sync for Allocator {}

impl Allocator {
    #[inline]
    fn take(&self, layout: Layout) -> Option<*mut u8> {
        if layout.size() > BLOCK_BYTES_MAX || layout.align() > BLOCK_BYTES_MIN {
            return None;
        }
        let class = class(layout.size());
        let block = self.free[class].get();
        if !block.is_null() {
            // SAFETY: `dealloc` wrote that address in the block, and no one has had the block since.
            self.free[class].set(unsafe { block.cast::<*mut u8>().read() });
            return Some(block);
        }
        let start = self.used.get();
        self.used.set(Some(start + (1 << class)).filter(|&end| end <= ARENA_BYTES)?);
        Some(self.arena.get().cast::<u8>().wrapping_add(start))
    }

    #[inline]
    fn owns(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.arena.get().addr()) < ARENA_BYTES
    }
}

/// The logarithm of the size of the block that holds this many bytes.
#[inline]
fn class(bytes: usize) -> usize {
    ((bytes.wrapping_sub(1) | (BLOCK_BYTES_MIN - 1)).ilog2() as usize + 1) % usize::BITS as usize
}

// SAFETY: `take` gives aligned parts of the arena that are large enough and never overlap, and gives one again only
// after it was freed. A block keeps its class, since `realloc` leaves it in place only within that. Every other block
// comes from `System`, and only those go back to it.
unsafe impl GlobalAlloc for Allocator {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for, here and below.
        self.take(layout).unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above, and a block from `take` has room for the layout.
        unsafe {
            let Some(block) = self.take(layout) else { return System.alloc_zeroed(layout) };
            block.write_bytes(0, layout.size());
            block
        }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above, and each of the arena's blocks has the room and alignment for an address.
        unsafe {
            if self.owns(block) {
                block.cast::<*mut u8>().write(self.free[class(layout.size())].replace(block));
            } else {
                System.dealloc(block, layout);
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above. The caller vouches for the new layout, and the two blocks are distinct and large enough.
        unsafe {
            if !self.owns(block) {
                return System.realloc(block, old, size);
            }
            if class(size) == class(old.size()) {
                return block;
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, old.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, old.size().min(size));
                self.dealloc(block, old);
            }
            moved
        }
    }
}

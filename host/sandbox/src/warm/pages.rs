//! An instance's memory, which knows the pages that may have been written.
//!
//! Once it is [protected](Pages::protect), the first write to a page faults, whether the guest makes it or the host.
//! That page then stays writable, and is restored after every call. A job's calls write much the same few pages, so
//! after the first they cost no fault and no system call, and the guest's code is not slowed at all.

use std::cell::Cell;
use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use wasmtime::{LinearMemory, MemoryCreator, MemoryType};

use crate::limits::{WARM_MEMORY_BYTES_MAX, WIPED_BYTES_MAX};

/// A memory may have a run of writable pages for every so many bytes, within these bounds, since each costs the kernel
/// two mappings. After that the nearest run is stretched. An interpreter writes a little all over its heap.
const BYTES_PER_RUN: usize = 96 << 10;
const RUNS_MIN: usize = 12;
const RUNS_MAX: usize = 128;
/// After this much restoring the runs are learned anew, so that one large call does not slow the small ones for good.
const RELEARN_BYTES: usize = 64 << 20;

/// Memory is compared and put back in pieces of this size.
const WRITE_BYTES_MAX: usize = 1 << 10;

const READ_WRITE: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::WRITE);

/// Address space: a guard, the most that the memory may grow to, and another guard.
///
/// Only the thread that has the instance uses it. The fields are atomic because its signal handler does too.
pub(crate) struct Pages {
    base: usize,
    capacity: usize,
    guard: usize,
    page: usize,
    first_size: AtomicUsize,
    size: AtomicUsize,
    /// How far the pages past the first size may be resident. They are zero between calls.
    resident: AtomicUsize,
    /// The start and end of each run, all within the first size. They may overlap.
    runs: Box<[[AtomicUsize; 2]]>,
    run_count: AtomicUsize,
    restored_bytes: AtomicUsize,
}

/// A module's memory in its first state. All but these bytes are zero.
pub(crate) struct Image {
    size: usize,
    start: usize,
    bytes: Box<[u8]>,
}

/// Gives wasmtime [`Pages`] for each memory.
pub(crate) struct Mapper;

struct Lent(Arc<Pages>);

thread_local! {
    static LAST_MAPPED: Cell<Option<Arc<Pages>>> = const { Cell::new(None) };
}

/// Whether the process could map this much more.
pub(crate) fn has_address_space(bytes: usize) -> bool {
    Pages::map(0, bytes, 0).is_ok()
}

impl Pages {
    /// The memory that this thread's last instantiation made. wasmtime's components do not give theirs out.
    pub fn take_last_mapped() -> Option<Arc<Self>> {
        LAST_MAPPED.take()
    }

    fn map(size: usize, capacity: usize, guard: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe { reserve(std::ptr::null_mut(), capacity + 2 * guard, MapFlags::empty()) }?;
        let pages = Self {
            base: start.expose_provenance() + guard,
            capacity,
            guard,
            page: rustix::param::page_size(),
            first_size: size.into(),
            size: 0.into(),
            resident: size.into(),
            runs: (0..(size / BYTES_PER_RUN).clamp(RUNS_MIN, RUNS_MAX)).map(|_| Default::default()).collect(),
            run_count: 0.into(),
            restored_bytes: 0.into(),
        };
        pages.grow_to(size)?;
        Ok(pages)
    }

    /// Its size in its first state.
    pub fn first_size(&self) -> usize {
        self.first_size.load(Relaxed)
    }

    /// Makes its size now the first.
    pub fn start_here(&self) {
        self.first_size.store(self.size.load(Relaxed), Relaxed);
        self.resident.store(self.first_size(), Relaxed);
    }

    /// How many of the smallest memories have as many mappings as it may.
    pub fn weight(&self) -> u64 {
        (self.runs.len() / RUNS_MIN) as u64
    }

    /// Takes the bytes of an image, and says whether it did. It does not if their sizes differ.
    ///
    /// # Safety
    ///
    /// Its guest must not be running, and it must not be protected.
    pub unsafe fn adopt(&self, image: &Image) -> bool {
        let fits = self.size.load(Relaxed) == image.size;
        if fits {
            // SAFETY: the caller's promise.
            unsafe { self.put_back(0..image.size, image) };
        }
        fits
    }

    /// Whether it is larger than that.
    pub fn has_grown(&self) -> bool {
        self.size.load(Relaxed) > self.first_size()
    }

    /// The most memory that it holds between calls.
    pub fn resident_bytes(&self) -> usize {
        self.resident.load(Relaxed)
    }

    /// Its bytes, unless it is too large to be kept warm.
    ///
    /// # Safety
    ///
    /// Its guest must not be running.
    pub unsafe fn image(&self) -> Option<Image> {
        if self.first_size() > WARM_MEMORY_BYTES_MAX {
            return None;
        }
        // SAFETY: the first size is always readable, and nothing is writing it.
        let bytes = unsafe { std::slice::from_raw_parts(self.at(0), self.first_size()) };
        let zeros = vec![0; self.page];
        let start = bytes.chunks(self.page).position(|page| page != zeros).unwrap_or(0) * self.page;
        let end = bytes.chunks(self.page).rposition(|page| page != zeros).map_or(0, |last| last + 1) * self.page;
        Some(Image { size: bytes.len(), start, bytes: bytes[start..end].into() })
    }

    /// Makes every page fault when it is next written. From now on it may be written only while it is
    /// [watched](super::Watching).
    pub fn protect(&self) -> io::Result<()> {
        self.run_count.store(0, Relaxed);
        self.restored_bytes.store(0, Relaxed);
        self.allow(0..self.first_size(), MprotectFlags::READ)
    }

    /// Makes the page at this address writable, if it is one of the protected. Called from a signal handler.
    pub(super) fn admit_write(&self, address: usize) -> bool {
        let offset = address.wrapping_sub(self.base);
        if offset >= self.first_size() || self.runs().any(|run| run.contains(&offset)) {
            return false;
        }
        let (page, count) = (offset - offset % self.page, self.run_count.load(Relaxed));
        // A run grows by half, so that a heap or a stack that is filled from one end takes few faults.
        let step = |run: &Range<usize>| (run.len() / 2).next_multiple_of(self.page);
        let neighbour = self.runs().enumerate().find(|(_, run)| run.end == page || run.start == page + self.page);
        let (at, run, count) = match neighbour {
            Some((at, run)) if run.end == page => (at, run.start..(page + step(&run)).min(self.first_size()), count),
            Some((at, run)) => (at, run.start.saturating_sub(step(&run))..run.end, count),
            None if count < self.runs.len() => (count, page..page + self.page, count + 1),
            None => {
                let distance = |(_, run): &(usize, Range<usize>)| run.start.abs_diff(page).min(run.end.abs_diff(page));
                let Some((at, run)) = self.runs().enumerate().min_by_key(distance) else { return false };
                (at, run.start.min(page)..run.end.max(page + self.page), count)
            }
        };
        self.runs[at][0].store(run.start, Relaxed);
        self.runs[at][1].store(run.end, Relaxed);
        self.run_count.store(count, Relaxed);
        self.allow(run, READ_WRITE).is_ok()
    }

    /// Puts back its bytes and its size, and says whether it did. It does not if a new memory would be cheaper.
    ///
    /// # Safety
    ///
    /// Its guest must not be running, and must run `memory.grow` next if it [has grown](Self::has_grown): wasmtime
    /// reads a memory's size only then, and until it has, it would reach past the end.
    pub unsafe fn restore(&self, image: &Image) -> bool {
        let bytes = self.runs().map(|run| run.len()).sum::<usize>();
        if bytes > WIPED_BYTES_MAX {
            return false;
        }
        // SAFETY: a run is writable, and the caller says that nothing is using it.
        self.runs().for_each(|run| unsafe { self.put_back(run, image) });
        let restored = self.restored_bytes.load(Relaxed) + bytes;
        self.restored_bytes.store(restored, Relaxed);
        // SAFETY: the caller's promise.
        (!self.has_grown() || unsafe { self.shrink() }.is_ok()) && (restored < RELEARN_BYTES || self.protect().is_ok())
    }

    unsafe fn put_back(&self, range: Range<usize>, image: &Image) {
        let within = |offset: usize| offset.clamp(range.start, range.end);
        let copied = within(image.start)..within(image.start + image.bytes.len());
        // SAFETY: these three parts divide the range, which the caller says is writable and unused.
        unsafe {
            self.zero(range.start..copied.start);
            self.zero(copied.end..range.end);
            if !copied.is_empty() {
                let source = &image.bytes[copied.start - image.start..copied.end - image.start];
                self.write(copied.start, source);
            }
        }
    }

    /// Puts what it grew by out of reach. The start of that stays resident, which spares the next call its page faults.
    unsafe fn shrink(&self) -> io::Result<()> {
        let size = self.size.swap(self.first_size(), Relaxed);
        let kept = size.min(self.first_size() + WIPED_BYTES_MAX);
        self.resident.fetch_max(kept, Relaxed);
        // SAFETY: all that it grew by is writable and its own, and the caller says that nothing is using it.
        unsafe {
            self.zero(self.first_size()..kept);
            if kept < size {
                reserve(self.at(kept).cast(), size - kept, MapFlags::FIXED)?;
            }
        }
        self.allow(self.first_size()..kept, MprotectFlags::empty())
    }

    fn grow_to(&self, size: usize) -> io::Result<()> {
        if size > self.capacity {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        // A failure may leave some of the pages writable, but no guest goes on after one: see `memory_grow_failed`.
        self.allow(self.size.load(Relaxed)..size, READ_WRITE)?;
        self.size.store(size, Relaxed);
        Ok(())
    }

    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        self.runs[..self.run_count.load(Relaxed)].iter().map(|[start, end]| start.load(Relaxed)..end.load(Relaxed))
    }

    fn allow(&self, range: Range<usize>, access: MprotectFlags) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        // SAFETY: every caller's range is within the capacity, which is this mapping's own.
        Ok(unsafe { mprotect(self.at(range.start).cast(), range.len(), access) }?)
    }

    unsafe fn zero(&self, range: Range<usize>) {
        static ZEROS: [u8; WRITE_BYTES_MAX] = [0; _];
        for start in range.clone().step_by(ZEROS.len()) {
            // SAFETY: the caller says that the range is writable.
            unsafe { self.write(start, &ZEROS[..ZEROS.len().min(range.end - start)]) };
        }
    }

    /// Leaves alone what is right already, which is most of each page that a call has written.
    unsafe fn write(&self, start: usize, bytes: &[u8]) {
        // SAFETY: the caller says that these bytes are writable, and that nothing else is using them.
        let memory = unsafe { std::slice::from_raw_parts_mut(self.at(start), bytes.len()) };
        for (now, first) in memory.chunks_mut(WRITE_BYTES_MAX).zip(bytes.chunks(WRITE_BYTES_MAX)) {
            if now != first {
                now.copy_from_slice(first);
            }
        }
    }

    fn at(&self, offset: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.base + offset)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` made, and wasmtime has given up its share in it.
        unsafe { munmap(self.at(0).wrapping_sub(self.guard).cast(), self.capacity + 2 * self.guard) }.ok();
    }
}

impl Image {
    /// The size of the memory.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }
}

// SAFETY: each memory is a new, zeroed mapping, with the reservation and the guard that wasmtime asks for.
unsafe impl MemoryCreator for Mapper {
    fn new_memory(
        &self,
        _: MemoryType,
        size: usize,
        _maximum: Option<usize>,
        reservation: Option<usize>,
        guard: usize,
    ) -> Result<Box<dyn LinearMemory>, String> {
        let pages = Pages::map(size, reservation.unwrap_or(size), guard).map_err(|error| error.to_string())?;
        let pages = Arc::new(pages);
        LAST_MAPPED.set(Some(Arc::clone(&pages)));
        Ok(Box::new(Lent(pages)))
    }
}

// SAFETY: the memory is aligned to a page and never moves, and all between its size and the guard's end faults.
unsafe impl LinearMemory for Lent {
    fn byte_size(&self) -> usize {
        self.0.size.load(Relaxed)
    }

    fn byte_capacity(&self) -> usize {
        self.0.capacity
    }

    fn grow_to(&mut self, size: usize) -> wasmtime::Result<()> {
        Ok(self.0.grow_to(size)?)
    }

    fn as_ptr(&self) -> *mut u8 {
        self.0.at(0)
    }
}

/// Maps address space that is zero, and cannot be reached yet.
unsafe fn reserve(address: *mut c_void, bytes: usize, flags: MapFlags) -> io::Result<*mut c_void> {
    // SAFETY: the caller vouches for the address.
    Ok(unsafe { mmap_anonymous(address, bytes, ProtFlags::empty(), MapFlags::PRIVATE | MapFlags::NORESERVE | flags) }?)
}

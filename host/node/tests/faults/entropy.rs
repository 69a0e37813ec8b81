//! Takes the place of the system's random bytes, so that a seed also fixes what libraries leave to chance: Raft's
//! election timers, QUIC's choices, and the order in which tokio polls.

use std::cell::RefCell;

thread_local! {
    static SOURCE: RefCell<fastrand::Rng> = const { RefCell::new(fastrand::Rng::with_seed(0)) };
}

/// Libraries draw once for each thread, so this fixes their choices only on a thread that has not used them yet.
pub fn seed(seed: u64) {
    SOURCE.set(fastrand::Rng::with_seed(seed));
}

/// The standard library and the `getrandom` crate look this function up by name, and so find it before the C library's.
///
/// # Safety
///
/// `buffer` must be valid for writing `length` bytes.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: u32) -> isize {
    for at in 0..length {
        // SAFETY: it is within the caller's buffer.
        unsafe { buffer.add(at).write(SOURCE.with_borrow_mut(|source| source.u8(..))) };
    }
    length as isize
}

//! State of which each thread has its own, so that busy threads share no lock and no cache line.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

thread_local!(static NUMBER: Cell<Option<usize>> = const { Cell::new(None) });

/// Some values, of which a thread always gets the same. Threads share them once there are more threads than values.
#[derive(Debug)]
pub struct PerThread<T>(Box<[Apart<T>]>);

/// Processors fetch cache lines in pairs.
#[derive(Debug)]
#[repr(align(128))]
struct Apart<T>(T);

/// Gives the calling thread this position in every [`PerThread`]. Other threads are numbered as they come.
pub fn number_thread(number: usize) {
    NUMBER.set(Some(number));
}

impl<T> PerThread<T> {
    /// This many values, and at least one, each made from its position.
    pub fn new(count: usize, make: impl FnMut(usize) -> T) -> Self {
        Self((0..count.max(1)).map(make).map(Apart).collect())
    }

    /// The calling thread's.
    #[inline]
    pub fn mine(&self) -> &T {
        match &*self.0 {
            [only] => &only.0,
            all => &all[thread_number() % all.len()].0,
        }
    }

    /// Those of all threads.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|apart| &apart.0)
    }
}

fn thread_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NUMBER.get().unwrap_or_else(|| {
        let number = NEXT.fetch_add(1, Relaxed);
        number_thread(number);
        number
    })
}

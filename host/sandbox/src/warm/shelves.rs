//! Where a module's warm instances wait.

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::instance::Instance;
use crate::thread_number;

/// A place for each thread. A thread looks in its own first, so busy threads share no lock and no instance.
pub(crate) struct Shelves(Box<[CachePadded<Mutex<Option<Shelved>>>]>);

struct Shelved {
    instance: Box<Instance>,
    /// Whether it has lain here since the last sweep.
    dusty: bool,
}

impl Shelves {
    pub fn new(threads: usize) -> Self {
        Self((0..threads).map(|_| CachePadded::default()).collect())
    }

    pub fn take(&self) -> Option<Box<Instance>> {
        self.nearest().find_map(|shelf| shelf.try_lock()?.take()).map(|shelved| shelved.instance)
    }

    /// Keeps an instance, if there is a place for it.
    pub fn put(&self, instance: Box<Instance>) {
        if let Some(mut shelf) = self.nearest().filter_map(Mutex::try_lock).find(|shelf| shelf.is_none()) {
            *shelf = Some(Shelved { instance, dusty: false });
        }
    }

    /// Drops the instances that were not used since the last sweep, or `all`. Says whether any is left.
    pub fn sweep(&self, all: bool) -> bool {
        let mut left = false;
        for shelf in &self.0 {
            let mut shelf = shelf.lock();
            let swept = shelf.take_if(|shelved| std::mem::replace(&mut shelved.dusty, true) || all);
            left |= shelf.is_some();
            drop((shelf, swept));
        }
        left
    }

    fn nearest(&self) -> impl Iterator<Item = &Mutex<Option<Shelved>>> {
        let (before, from_own) = self.0.split_at(thread_number() % self.0.len());
        from_own.iter().chain(before).map(|shelf| &**shelf)
    }
}

//! The jobs and queries that a node can stop, to get their memory back.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};

use crate::Error;

/// Those that [`Memory::enlist`](crate::Memory::enlist) has listed.
#[derive(Default)]
pub struct Consumers(Mutex<List>);

/// A place among the [`Consumers`], which is left when this is dropped.
#[must_use = "the work is enlisted only until this is dropped"]
pub struct Enlisted {
    consumers: Arc<Consumers>,
    number: u64,
}

#[derive(Default)]
struct List {
    running: BTreeMap<u64, Arc<dyn Consumer>>,
    /// How many were stopped, and have not left yet.
    stopping: usize,
    added: u64,
    waiting: Option<Thread>,
}

trait Consumer: Send + Sync {
    fn size(&self) -> u64;
    fn stop(&self, error: Error);
}

impl<Size: Fn() -> u64 + Send + Sync, Stop: Fn(Error) + Send + Sync> Consumer for (Size, Stop) {
    fn size(&self) -> u64 {
        self.0()
    }

    fn stop(&self, error: Error) {
        self.1(error);
    }
}

impl Consumers {
    pub(crate) fn add(
        self: &Arc<Self>,
        size: impl Fn() -> u64 + Send + Sync + 'static,
        stop: impl Fn(Error) + Send + Sync + 'static,
    ) -> Enlisted {
        let mut list = self.list();
        list.added += 1;
        let number = list.added;
        list.running.insert(number, Arc::new((size, stop)));
        list.waiting.take().inspect(Thread::unpark);
        Enlisted { consumers: self.clone(), number }
    }

    /// Parks the thread, unless one is running. The next to be enlisted unparks it.
    pub fn park_while_none(&self) {
        let mut list = self.list();
        if list.running.is_empty() {
            list.waiting = Some(thread::current());
            drop(list);
            thread::park();
        }
    }

    /// Whether one that was stopped has yet to give its memory back.
    pub fn is_stopping(&self) -> bool {
        self.list().stopping > 0
    }

    /// Stops the largest, or of equals the oldest, and returns its size.
    pub fn stop_largest(&self, error: Error) -> Option<u64> {
        // Their own code runs without the lock, since it may take locks under which others enlist.
        let running = self.list().running.clone();
        let sized = running.into_iter().rev().map(|(number, consumer)| (consumer.size(), number, consumer));
        let (bytes, number, largest) = sized.max_by_key(|(bytes, ..)| *bytes)?;
        let mut list = self.list();
        list.running.remove(&number)?;
        list.stopping += 1;
        drop(list);
        largest.stop(error);
        Some(bytes)
    }

    fn list(&self) -> MutexGuard<'_, List> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Consumers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumers").finish_non_exhaustive()
    }
}

impl Drop for Enlisted {
    fn drop(&mut self) {
        let mut list = self.consumers.list();
        let running = list.running.remove(&self.number);
        list.stopping -= usize::from(running.is_none());
        // Before `running`, whose own code may run as it is dropped.
        drop(list);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::Memory;

    #[test]
    fn each_is_stopped_once_and_the_largest_first() {
        let (memory, (sender, stopped)) = (Memory::new(100), mpsc::channel());
        let enlist = |(name, size): (char, u64)| {
            let sender = sender.clone();
            memory.enlist(move || size, move |_| sender.send(name).unwrap())
        };
        let [a, b, c, d] = [('a', 5), ('b', 9), ('c', 5), ('d', 20)].map(enlist);
        drop(d);
        let stop = || memory.consumers().stop_largest(Error::unavailable("out of memory"));
        assert!(!memory.consumers().is_stopping());
        assert_eq!([stop(), stop(), stop(), stop()], [Some(9), Some(5), Some(5), None]);
        assert_eq!(stopped.try_iter().collect::<String>(), "bac");
        drop((a, b));
        assert!(memory.consumers().is_stopping());
        drop(c);
        assert!(!memory.consumers().is_stopping());
    }
}

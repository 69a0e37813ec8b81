//! The map that requests go by.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use wasmgrid_model::{ClusterMap, PerThread};

/// Each I/O thread reads a copy of its own, since even counting the readers of one would have the cores take turns.
pub(super) struct Published {
    newest: watch::Sender<Arc<ClusterMap>>,
    copies: PerThread<Mutex<Copied>>,
}

struct Copied {
    map: Arc<ClusterMap>,
    newest: watch::Receiver<Arc<ClusterMap>>,
}

impl Published {
    pub fn new(map: Arc<ClusterMap>, threads: usize) -> Self {
        let newest = watch::Sender::new(map.clone());
        let copies = PerThread::new(threads, |_| Mutex::new(Copied { map: map.clone(), newest: newest.subscribe() }));
        Self { newest, copies }
    }

    pub fn get(&self) -> Arc<ClusterMap> {
        let Copied { map, newest } = &mut *self.copies.mine().lock();
        if newest.has_changed().unwrap_or(false) {
            let shared = newest.borrow_and_update().clone();
            *map = if self.copies.iter().count() > 1 { Arc::new(ClusterMap::clone(&shared)) } else { shared };
        }
        map.clone()
    }

    pub fn set(&self, map: Arc<ClusterMap>) {
        self.newest.send_replace(map);
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<ClusterMap>> {
        self.newest.subscribe()
    }
}

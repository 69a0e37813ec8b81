//! The latest changes to the map, which spare clients the whole of it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use wasmgrid_model::{ClusterMap, MapChange, MapUpdate};

/// As JSON. A client that has missed more gets the whole map.
const KEPT_BYTES_MAX: usize = 256 << 10;

/// Clones share them.
#[derive(Clone, Default)]
pub(super) struct Recent(Arc<Mutex<Kept>>);

#[derive(Default)]
struct Kept {
    /// Every change after the map with this index is here.
    since: u64,
    changes: VecDeque<(Arc<MapChange>, usize)>,
    bytes: usize,
}

impl Recent {
    pub fn push(&self, change: MapChange, bytes: usize) {
        let kept = &mut *self.0.lock();
        kept.changes.push_back((Arc::new(change), bytes));
        kept.bytes += bytes;
        while let Some((oldest, bytes)) = kept.changes.pop_front_if(|_| kept.bytes > KEPT_BYTES_MAX) {
            (kept.since, kept.bytes) = (oldest.index(), kept.bytes - bytes);
        }
    }

    /// For a map that came about in some other way.
    pub fn start_at(&self, index: u64) {
        *self.0.lock() = Kept { since: index, ..Kept::default() };
    }

    /// What brings the map with the index `known` up to `map`, if that is newer.
    pub fn update(&self, known: u64, map: &ClusterMap) -> Option<MapUpdate> {
        if map.index <= known {
            return None;
        }
        let changes = {
            let kept = self.0.lock();
            let missed = kept.changes.iter().filter(|(change, _)| (known + 1..=map.index).contains(&change.index()));
            (known > 0 && known >= kept.since).then(|| missed.map(|(change, _)| change.clone()).collect())
        };
        Some(changes.map_or_else(|| MapUpdate::Whole(Box::new(map.clone())), |all| MapUpdate::Changes(map.index, all)))
    }
}

//! What a change feed says of a row, and whether a cache has one.

use crate::{CacheDef, Error, Result, SqlState};

/// What happened to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Effect {
    /// It was made or changed.
    Put,
    /// It was deleted, or has stopped matching the watcher's filter.
    Delete,
    /// Its time ran out.
    Expire,
    /// It was dropped to keep its cache small.
    Evict,
}

impl Effect {
    /// `put`, `delete`, `expire` or `evict`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Put => "put",
            Self::Delete => "delete",
            Self::Expire => "expire",
            Self::Evict => "evict",
        }
    }
}

impl CacheDef {
    /// Refuses unless the cache keeps its changes, and has done so without a break since its feed had this generation.
    pub fn check_feed(&self, generation: u32) -> Result<()> {
        let name = &self.name;
        let message = match self.keep_changes {
            Some(_) if generation == self.feed_generation => return Ok(()),
            Some(_) => format!(
                "the feed of `{name}` has ended: it lost partitions and was recovered, or stopped keeping changes for a \
                 while; watch again with --initial"
            ),
            None => format!("`{name}` keeps no changes; run `wasmgrid cache alter {name} --keep-changes 10m`"),
        };
        Err(Error::refused(message).with_state(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE))
    }
}

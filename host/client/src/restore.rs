//! Caches that nobody else can open until they are filled.

use wasmgrid_model::{CacheId, CacheSpec, Error, RestoreStep, Result};
use wasmgrid_net::message::AdminRequest;

use crate::{Grid, UntypedCache};

/// A node takes up one step on an I/O thread, so that must not be long.
const CREATED_AT_ONCE: usize = 64;

/// Creates caches that others can open only after [`finish`](Self::finish), and then all at once.
///
/// If it is dropped before that, its caches stay behind, closed, until they are dropped or
/// [`Grid::abandon_restore_of`] clears them away.
#[must_use = "its caches stay closed until `finish`"]
#[derive(Debug)]
pub struct Restore {
    grid: Grid,
    id: u64,
    caches: Vec<CacheId>,
}

impl Grid {
    /// A restore with no caches yet. Its steps need an admin's credentials.
    pub fn restore(&self) -> Restore {
        let id = u64::from_le_bytes(crate::random_bytes());
        Restore { grid: self.clone(), id, caches: Vec::new() }
    }

    /// Drops all the caches of the unfinished restore that holds this name, if one does. Returns whether one did.
    pub async fn abandon_restore_of(&self, name: &str) -> Result<bool> {
        let map = self.refresh().await?;
        let Some(&id) = map.find_cache(name).and_then(|cache| map.restoring.get(&cache.id)) else { return Ok(false) };
        self.change(AdminRequest::Restore(id, RestoreStep::Abandon)).await.map(|_| true)
    }
}

impl Restore {
    /// Creates a cache, and gives the only handle to it. Parents come before their children.
    pub async fn create(&mut self, spec: &CacheSpec) -> Result<UntypedCache> {
        Ok(self.create_all(std::slice::from_ref(spec)).await?.remove(0))
    }

    /// The same for many, in few steps.
    pub async fn create_all(&mut self, specs: &[CacheSpec]) -> Result<Vec<UntypedCache>> {
        let mut caches = Vec::new();
        for specs in specs.chunks(CREATED_AT_ONCE) {
            self.take(RestoreStep::Create(specs.to_vec())).await?;
            let map = self.grid.refresh().await?;
            for CacheSpec { name, .. } in specs {
                let own = map.find_cache(name).filter(|cache| map.restoring.get(&cache.id) == Some(&self.id));
                let lost = || Error::not_found(format!("`{name}` was dropped at once, perhaps by another restore"));
                let cache = own.ok_or_else(lost)?;
                self.caches.push(cache.id);
                caches.push(self.grid.open_untyped(cache.clone())?);
            }
        }
        Ok(caches)
    }

    /// Lets its caches be opened.
    pub async fn finish(&self) -> Result<()> {
        self.take(RestoreStep::Finish(self.caches.clone())).await
    }

    /// Drops its caches, unless it has finished.
    pub async fn abandon(&self) -> Result<()> {
        self.take(RestoreStep::Abandon).await
    }

    async fn take(&self, step: RestoreStep) -> Result<()> {
        self.grid.change(AdminRequest::Restore(self.id, step)).await.map(drop)
    }
}

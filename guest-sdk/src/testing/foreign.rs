//! The test grid, for a guest library in another language.

use std::sync::{Arc, Mutex};

use wasmgrid_model::{CacheDef, CacheSpec, Emitted};
use wasmgrid_record::{Batch, Type};
use wasmgrid_scope::Session;

use super::host::Gathered;
use super::{Grid, NewCache, Scope};
use crate::Result;

/// One run of a job. Dropping it keeps none of its writes.
pub struct Run {
    /// The host's functions.
    pub session: Session,
    rows: Arc<Gathered>,
}

#[doc(hidden)]
impl Grid {
    pub fn create(&mut self, spec: CacheSpec, columns: &str) -> Result<()> {
        NewCache::new(self, "", columns).with(|all| *all = spec).create()
    }

    pub fn cache(&self, name: &str) -> Result<Arc<CacheDef>> {
        self.definition(name).cloned()
    }

    pub fn load_columns(&mut self, cache: &CacheDef, columns: &[u16], rows: &Batch) -> Result<()> {
        self.write(cache, columns, rows)
    }

    /// `emits` is empty unless the job declares its columns.
    pub fn begin(&self, cache: &str, scope: Scope, writes: bool, emits: Vec<(String, Type)>) -> Result<Run> {
        let rows = Arc::new(Gathered { columns: emits, batches: Mutex::default() });
        Ok(Run { session: self.session(cache, scope, writes, Some(rows.clone()))?, rows })
    }

    /// Commits, and gives the rows that it emitted.
    pub fn end(&self, Run { mut session, rows }: Run) -> Result<Vec<Emitted>> {
        rows.add(session.take_held().batches);
        self.commit_session(session)?;
        Ok(std::mem::take(&mut *rows.batches.lock().expect("nothing panics under this lock")))
    }
}

//! Reading a cache's rows from snapshots.

use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use wasmgrid_model::Result;
use wasmgrid_record::Batch;
use wasmgrid_store::{BATCH_BYTES, Cursor, LocalTable};

use super::rows::filtered;
use super::{CHUNK_ROWS, Chunk, Env, Operator, Rows};
use crate::access::Access;
use crate::plan::{Plan, Scan};

struct Reading {
    /// Its snapshots are those that have not been opened.
    table: LocalTable,
    access: Access,
    columns: Vec<u16>,
    /// What is left of the snapshot that is open.
    cursors: Vec<Cursor>,
    env: Env,
}

pub fn open<'a>(plan: &Plan, scan: &Scan, env: &Env) -> Result<Rows<'a>> {
    let filters = scan.filters.iter().map(|filter| env.resolve(filter)).collect::<Result<Vec<_>>>()?;
    let (read, columns): (Vec<_>, _) = scan.read.iter().copied().unzip();
    let (table, access) = (env.site.table(&scan.cache)?, Access::new(scan, &filters));
    let reading = Reading { table, access, columns, cursors: Vec::new(), env: env.clone() };
    filtered(Box::new(reading), &read, &filters, &plan.columns, env)
}

#[async_trait]
impl Operator for Reading {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        self.env.pause().await;
        let chunk = if self.columns.is_empty() { self.count()? } else { Chunk::of_batch(self.take()?) };
        self.env.run.rows_read.fetch_add(chunk.rows as u64, Relaxed);
        Ok(Some(chunk).filter(|chunk| chunk.rows > 0))
    }
}

impl Reading {
    /// The next rows, from as many snapshots as it takes to fill a chunk.
    fn take(&mut self) -> Result<Batch> {
        self.fill(self.columns.clone())
    }

    /// The next rows, with no columns. A batch knows its length only by one.
    fn count(&mut self) -> Result<Chunk> {
        Ok(Chunk { columns: Vec::new(), rows: self.fill(vec![self.table.cache.schema.affinity])?.len() })
    }

    fn fill(&mut self, columns: Vec<u16>) -> Result<Batch> {
        let mut rows = self.table.cache.schema.batch(&columns)?;
        loop {
            if let Some(cursor) = self.cursors.last_mut() {
                let room = CHUNK_ROWS - rows.len();
                if rows.bytes() >= BATCH_BYTES || cursor.fill(&mut rows, room) {
                    return Ok(rows);
                }
                self.cursors.pop();
            } else if let Some(snapshot) = self.table.snapshots.pop() {
                let wanted = match self.table.affinity.pop() {
                    Some(keys) => keys.into_iter().map(wasmgrid_store::Rows::Affinity).collect(),
                    None => self.access.rows(&self.table.cache, &snapshot)?,
                };
                let open = |rows| snapshot.scan(self.table.cache.id, &columns, rows);
                self.cursors = wanted.into_iter().rev().map(open).collect::<Result<_>>()?;
            } else {
                return Ok(rows);
            }
        }
    }
}

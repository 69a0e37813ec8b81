//! Reading a cache's rows from snapshots.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow_array::ArrayRef;
use async_trait::async_trait;
use wasmgrid_expr::{SqlType, from_stored};
use wasmgrid_model::Result;
use wasmgrid_store::arrow::Form;
use wasmgrid_store::{BATCH_BYTES, Condition, Cursor, LocalTable, Snapshot};

use super::chunk::concat;
use super::coded::{codes, expand, suits};
use super::env::too_slow;
use super::rows::filtered;
use super::{CHUNK_ROWS, Chunk, Env, Operator, Rows};
use crate::access::{Access, conditions};
use crate::plan::{ColumnSet, ExprExt, Plan, Scan};

/// Pieces with fewer rows than this, as small partitions and single keys give, are put together.
const PIECE_ROWS_MIN: usize = 512;
/// The rows of a snapshot that a run in a hurry may look at, since it cannot pause within the store.
const HURRIED_ROWS_MAX: u64 = 4096;

struct Reading {
    /// Its snapshots are those that have not been opened.
    table: LocalTable,
    access: Access,
    conditions: Vec<Condition>,
    positions: Vec<u16>,
    forms: Vec<Form>,
    columns: Vec<Reader>,
    /// What is left of the snapshot that is open.
    cursors: Vec<Cursor>,
    /// A large piece that came after small ones.
    ahead: Option<Chunk>,
    env: Env,
}

/// Turns one column's stored arrays into ours.
struct Reader {
    ty: SqlType,
    /// The last dictionary, as it is stored and as we use it, and whether its codes can be passed on.
    dictionary: Option<(ArrayRef, ArrayRef, bool)>,
}

pub fn open<'a>(plan: &Plan, scan: &Scan, env: &Env) -> Result<Rows<'a>> {
    let mut filters = scan.filters.iter().map(|filter| env.resolve(filter)).collect::<Result<Vec<_>>>()?;
    let (access, conditions) = (Access::new(scan, &filters), conditions(scan, &mut filters));
    let tested: ColumnSet = filters.iter().flat_map(ExprExt::columns).collect();
    let needed = scan.read.iter().filter(|(column, _)| plan.columns.contains(column) || tested.contains(&column.id));
    let (read, positions): (Vec<_>, Vec<_>) = needed.copied().unzip();
    let reading = Reading {
        table: env.site.table(&scan.cache, env.partition)?,
        access,
        conditions,
        positions,
        forms: vec![Form { dictionary: true, narrow: false }; read.len()],
        columns: read.iter().map(|column| Reader { ty: column.ty, dictionary: None }).collect(),
        cursors: Vec::new(),
        ahead: None,
        env: env.clone(),
    };
    filtered(Box::new(reading), &read, &filters, &plan.columns, env)
}

#[async_trait]
impl Operator for Reading {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        let (mut pieces, mut rows, mut bytes) = (Vec::new(), 0, 0);
        while rows < 4 * PIECE_ROWS_MIN
            && bytes < BATCH_BYTES
            && let Some(piece) = self.piece().await?
        {
            if piece.rows >= PIECE_ROWS_MIN {
                if pieces.is_empty() {
                    return Ok(Some(piece));
                }
                self.ahead = Some(piece);
                break;
            }
            (rows, bytes) = (rows + piece.rows, bytes + piece.copied_bytes());
            pieces.push(piece);
        }
        if pieces.len() <= 1 {
            return Ok(pieces.pop());
        }
        let pieces = pieces.into_iter().map(Chunk::plain).collect::<Result<Vec<_>>>()?;
        let column = |at| concat(&pieces.iter().map(|it| ArrayRef::clone(&it.columns[at])).collect::<Vec<_>>());
        Ok(Some(Chunk { columns: (0..self.columns.len()).map(column).collect::<Result<_>>()?, rows }))
    }
}

impl Reading {
    /// The next rows, as the store gives them.
    async fn piece(&mut self) -> Result<Option<Chunk>> {
        while self.ahead.is_none() {
            self.env.pause().await;
            let Some(cursor) = self.cursors.last_mut() else {
                let Some(snapshot) = self.table.snapshots.pop() else { break };
                self.start(&snapshot)?;
                continue;
            };
            let (before, next) = (cursor.examined(), cursor.next_arrays(&self.forms, CHUNK_ROWS));
            self.env.run.rows_read.fetch_add(cursor.examined() - before, Relaxed);
            if let Some((rows, arrays)) = next {
                let columns = self.columns.iter_mut().zip(&arrays).map(|(column, array)| column.convert(array));
                return Ok(Some(Chunk { columns: columns.collect::<Result<_>>()?, rows }));
            }
            self.cursors.pop();
        }
        Ok(self.ahead.take())
    }

    fn start(&mut self, snapshot: &Snapshot) -> Result<()> {
        let cache = &self.table.cache;
        let wanted: Vec<_> = match self.table.affinity.pop() {
            Some(keys) => keys.into_iter().map(wasmgrid_store::Rows::Affinity).collect(),
            None => self.access.rows(cache, snapshot)?,
        };
        // With its whole key given, a scan has one row to look at for each.
        let is_few = self.access.keys.is_some() && cache.schema.key.len() == 1;
        if self.env.run.hurry.is_some() && !is_few {
            let examined = wanted.iter().map(|rows| snapshot.rows_examined(cache.id, rows.clone()));
            if examined.sum::<Result<u64>>()? > HURRIED_ROWS_MAX {
                return Err(too_slow());
            }
        }
        let open = |rows| snapshot.scan_where(cache.id, &self.positions, rows, &self.conditions);
        self.cursors = wanted.into_iter().rev().map(open).collect::<Result<_>>()?;
        Ok(())
    }
}

impl Reader {
    fn convert(&mut self, stored: &ArrayRef) -> Result<ArrayRef> {
        let Some(stored) = codes(stored) else { return Ok(from_stored(stored, self.ty)) };
        self.dictionary.take_if(|(last, ..)| !Arc::ptr_eq(last, stored.values()));
        let (_, values, passes_on) = self.dictionary.get_or_insert_with(|| {
            let values = from_stored(stored.values(), self.ty);
            (stored.values().clone(), values.clone(), suits(&values))
        });
        if *passes_on { Ok(Arc::new(stored.with_values(values.clone()))) } else { expand(stored.keys(), values) }
    }
}

//! A watcher's condition, tested on rows that come from no scan. It means what it would after `WHERE`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use arrow_array::BooleanArray;
use arrow_array::cast::AsArray;
use tokio_util::task::AbortOnDropHandle;
use wasmgrid_expr::{Expr, Function, Meter, Program, Session, from_stored};
use wasmgrid_model::{CacheDef, ColumnDef, Error, Memory, Result};
use wasmgrid_record::Batch;
use wasmgrid_store::LocalTable;
use wasmgrid_store::arrow::to_array;

use crate::bind::Catalog;
use crate::budget::Budget;
use crate::error::{fault, panicked};
use crate::exec::{Chunk, Env, Evaluator, Run, Site, all_of, too_slow};
use crate::plan::{Column, ExprExt, Op, ids};
use crate::prepare::Prepared;
use crate::threads::THREADS;

/// A longer condition is never planned or tested on an I/O thread.
const SHORT_TEXT_BYTES_MAX: usize = 256;
const SHORT_STACK_BYTES: usize = 4 << 20;
/// Nor is one that builds more than this.
const SHORT_BUILT_BYTES_MAX: usize = 1 << 20;
/// What testing one batch of rows may take elsewhere.
const TIME_MAX: Duration = Duration::from_secs(5);
const MEMORY_BYTES_MAX: u64 = 256 << 20;

/// A condition on one row of a cache, whose answer for that row never changes.
pub struct RowFilter {
    planned: Arc<Planned>,
    memory: Memory,
}

struct Planned {
    condition: Expr,
    columns: Vec<Column>,
    positions: Vec<u16>,
    /// If the text is short.
    program: Option<Program>,
}

/// All that a condition can name.
struct Only(Arc<CacheDef>);

/// Where a condition runs.
struct Nowhere;

impl RowFilter {
    /// Plans a condition, or refuses one that depends on more than the row.
    pub async fn new(text: &str, cache: &Arc<CacheDef>, memory: &Memory) -> Result<Self> {
        let planned = if text.len() <= SHORT_TEXT_BYTES_MAX {
            let plan = || catch_unwind(AssertUnwindSafe(|| Planned::new(text, cache)));
            stacker::maybe_grow(SHORT_STACK_BYTES, SHORT_STACK_BYTES, plan).unwrap_or_else(|cause| Err(panicked(cause)))
        } else {
            let (text, cache) = (text.to_owned(), cache.clone());
            elsewhere(async move { Planned::new(&text, &cache) }).await
        };
        Ok(Self { planned: Arc::new(planned.map_err(in_filter)?), memory: memory.clone() })
    }

    /// The positions of the columns that it reads.
    pub fn columns(&self) -> &[u16] {
        &self.planned.positions
    }

    /// For each of `rows` rows, which are given in those columns, whether the condition is true.
    pub async fn test(&self, cells: Batch, rows: usize) -> Result<Vec<bool>> {
        if rows == 0 {
            return Ok(Vec::new());
        }
        let typed = cells.columns.into_iter().zip(&self.planned.columns);
        let chunk = Chunk { columns: typed.map(|(cells, it)| from_stored(&to_array(cells), it.ty)).collect(), rows };
        let list = |passed: &BooleanArray| passed.iter().map(|passed| passed == Some(true)).collect();
        // The meter's first check comes after well under a millisecond of work.
        let quickly = |program: &Program| {
            let meter = Meter { bytes_max: SHORT_BUILT_BYTES_MAX, check: &|| Err(too_slow()) };
            program.run(&chunk.columns, rows, &meter).ok()
        };
        if let Some(values) = self.planned.program.as_ref().and_then(quickly) {
            return Ok(list(values[0].as_boolean()));
        }
        let (planned, budget) = (self.planned.clone(), Budget::new(&self.memory, MEMORY_BYTES_MAX));
        let test = async move {
            let env = Env::new(Run::new(budget, Vec::new(), 0, None), Arc::new(Nowhere));
            let mut evaluator = Evaluator::new([&planned.condition], &planned.columns, &env)?;
            evaluator.passed(&chunk).await
        };
        elsewhere(test).await.map(|passed| list(&passed)).map_err(in_filter)
    }
}

impl Planned {
    fn new(text: &str, cache: &Arc<CacheDef>) -> Result<Self> {
        // On a line of its own, so that an error's column is the user's.
        let query = format!("select true from \"{}\" where\n{text}", cache.name.replace('"', "\"\""));
        let Prepared { plan, assumed, .. } = Prepared::new(&query, &[], &[], &mut Only(cache.clone()))?;
        let (mut conditions, mut read) = (Vec::new(), Vec::new());
        for node in plan.nodes() {
            let varies =
                |expr: &Expr| expr.is_volatile() || expr.any(&mut |it| matches!(it, Expr::Call(Function::Now, ..)));
            if !assumed.holds(Session::usual()) || node.op.exprs().into_iter().any(varies) {
                return Err(Error::refused("it must always give one answer for a row, so not use the time or chance"));
            }
            match &node.op {
                Op::Compute(columns) if columns.iter().all(|(_, value)| value.is_true()) => {}
                Op::Filter(more) => conditions.extend_from_slice(more),
                Op::Scan(scan) => read.clone_from(&scan.read),
                _ => return Err(not_of_one_row()),
            }
        }
        let condition = all_of(&conditions).resolve(&[], 0, &|_| None)?;
        let used = condition.columns();
        let (columns, positions): (Vec<_>, _) = read.into_iter().filter(|(it, _)| used.contains(&it.id)).unzip();
        let program = Program::new(std::slice::from_ref(&condition), &ids(&columns))?;
        Ok(Self { condition, columns, positions, program: (text.len() <= SHORT_TEXT_BYTES_MAX).then_some(program) })
    }
}

impl Catalog for Only {
    fn cache(&mut self, name: &str) -> Result<Arc<CacheDef>> {
        if name.eq_ignore_ascii_case(&self.0.name) { Ok(self.0.clone()) } else { Err(not_of_one_row()) }
    }

    fn view(&mut self, _: &str) -> Result<Vec<ColumnDef>> {
        Err(not_of_one_row())
    }
}

impl Site for Nowhere {
    fn table(&self, _: &Arc<CacheDef>, _: Option<usize>) -> Result<LocalTable> {
        Err(fault("a filter reads no table"))
    }
}

/// Does some work on SQL's threads, for as long as the caller waits.
async fn elsewhere<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let too_long = |_| Error::job_failed(format!("it takes over {TIME_MAX:?} for one batch of rows; simplify it"));
    let task = THREADS.spawn(async move { tokio::time::timeout(TIME_MAX, work).await.map_err(too_long)? });
    AbortOnDropHandle::new(task).await.map_err(|error| panicked(error.try_into_panic().unwrap_or(Box::new(()))))?
}

fn not_of_one_row() -> Error {
    Error::refused("it is one condition on the columns of a row, such as `total > 100`, with no subquery or clause")
}

fn in_filter(error: Error) -> Error {
    error.context("the watcher's filter")
}

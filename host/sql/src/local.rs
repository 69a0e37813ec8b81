//! A job's query, over the job's own snapshots.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;

use futures::StreamExt;
use tokio::time::{Instant, interval_at};
use wasmgrid_model::{CacheDef, Error, Memory, Result};
use wasmgrid_record::Batch;
use wasmgrid_store::{BATCH_BYTES, LocalQuery, LocalTable};

use crate::budget::Budget;
use crate::error::{panicked, unwrap};
use crate::logical::{Logical, Name};
use crate::output::{Output, slices};
use crate::parameters::{Parameters, scalar};
use crate::parse::Mode;
use crate::plans::{Plans, Source};
use crate::scan::{FAMILY_ROWS, Sources};
use crate::session::{self, Exec, THREADS};
use crate::table::CacheTable;

/// How often a query that is waiting for other threads asks whether to stop.
const ASK_EVERY: Duration = Duration::from_millis(10);

static PLANS: LazyLock<Plans<Arc<Plan>>> = LazyLock::new(Plans::default);

struct Plan {
    exec: Exec,
    output: Output,
    caches: Vec<Arc<CacheDef>>,
}

/// Runs a query on this thread, charging its memory to `memory`. Returns the columns' names and at least one batch.
///
/// It blocks, so call it from no async task.
pub fn run_local(memory: &Memory, mut query: LocalQuery<'_>) -> Result<(Vec<String>, Vec<Batch>)> {
    let run = || {
        let parameters = query.params.iter().map(|value| scalar(value.as_ref())).collect::<Result<Parameters>>()?;
        // Outside the runtime, since a job may itself block to pin a table.
        let (plan, tables) = prepare(&mut query, &parameters)?;
        let sources = Sources { tables, parameters, rows_read: Arc::default() };
        Ok((plan.output.names.clone(), THREADS.handle().block_on(execute(&plan, sources, memory, &query))?))
    };
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|payload| Err(panicked(payload)))
}

/// The plan and its tables. A plan that was kept is used only if the job may read the very same caches.
fn prepare(query: &mut LocalQuery<'_>, parameters: &[ScalarValue]) -> Result<(Arc<Plan>, Vec<LocalTable>)> {
    let source = Source::new(query.text, parameters);
    if let Some(plan) = PLANS.get(&source) {
        let open = |cache: &Arc<CacheDef>| (query.tables)(&cache.name.to_ascii_lowercase());
        let tables = plan.caches.iter().map(open).collect::<Result<Vec<_>>>()?;
        if tables.iter().map(|table| &table.cache).eq(&plan.caches) {
            return Ok((plan, tables));
        }
    }
    let mut tables = Vec::new();
    let logical = Logical::new(query.text, parameters, &mut |name| match name {
        Name::Cache(name) => Ok(provider(tables.push_mut((query.tables)(name)?))),
        Name::View(name) => Err(Error::refused(format!(
            "a job's query cannot read `sys.{name}`, which is outside its scope; ask with `wasmgrid sql`"
        ))),
    })?;
    if logical.mode != Mode::Run {
        return Err(Error::refused("a job cannot run EXPLAIN; ask with `wasmgrid sql`"));
    }
    let exec = THREADS.handle().block_on(session::single_stream(&logical.plan)).map_err(unwrap)?;
    let plan = Arc::new(Plan { output: Output::new(logical.names, &exec.schema()), exec, caches: logical.caches });
    if logical.reusable {
        PLANS.keep(source, plan.clone());
    }
    Ok((plan, tables))
}

fn provider(table: &LocalTable) -> Arc<dyn TableProvider> {
    let rows = match table.affinity {
        Some(_) => FAMILY_ROWS,
        None => table.snapshots.iter().map(|snapshot| snapshot.len(table.cache.id)).sum(),
    };
    Arc::new(CacheTable::new(table.cache.clone(), rows))
}

async fn execute(plan: &Plan, sources: Sources, memory: &Memory, query: &LocalQuery<'_>) -> Result<Vec<Batch>> {
    let budget = Budget::new(memory, query.memory_bytes);
    let mut stream = sources.run(&plan.exec, budget.environment()).map_err(unwrap)?;
    let mut ticks = interval_at(Instant::now() + ASK_EVERY, ASK_EVERY);
    let (mut batches, mut last, mut held) = (Vec::new(), plan.output.empty(), memory.reservation());
    // Scans and joins pause often, so even a query that gives no rows for long comes through here.
    while let Some(rows) = poll_fn(|context| {
        (query.stop)()?;
        let next = stream.poll_next_unpin(context).map_err(|error| budget.explain(error)).map(Option::transpose);
        while next.is_pending() && ticks.poll_tick(context).is_ready() {}
        next
    })
    .await?
    {
        for rows in slices(rows) {
            if last.bytes() >= BATCH_BYTES {
                batches.push(std::mem::replace(&mut last, plan.output.empty()));
            }
            let before = last.bytes();
            plan.output.append(&mut last, &rows)?;
            held.grow(last.bytes().saturating_sub(before) as u64)?;
            if held.bytes() > query.result_bytes_max as u64 {
                return Err(Error::job_failed(format!(
                    "the result of a job's query takes at most {} bytes; filter or aggregate it, or scan the cache",
                    query.result_bytes_max
                )));
            }
        }
    }
    batches.push(last);
    Ok(batches)
}

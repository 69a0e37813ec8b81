//! A job's statement, over the job's own snapshots.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, interval_at};
use wasmgrid_expr::{Expr, Session};
use wasmgrid_model::{CacheDef, ClusterMap, ColumnDef, Error, ErrorKind, Memory, Result, ViewDef, lexer};
use wasmgrid_record::{Batch, Type, ValueRef};
use wasmgrid_store::{BATCH_BYTES, LocalQuery, LocalTable};

use crate::bind::Catalog;
use crate::budget::Budget;
use crate::error::{fault, panicked};
use crate::exec::{Chunk, Env, Gathering, Ready, Run, Site, now_micros, open_as};
use crate::optimize::{FAMILY_ROWS, Facts, Size};
use crate::parse::Mode;
use crate::plan::{Plan, ids};
use crate::plans::{Plans, Source};
use crate::prepare::Prepared;
use crate::threads::THREADS;
use crate::write::{Write, write_in_job};

/// How often a query that is waiting for a slow expression asks whether to stop.
const ASK_EVERY: Duration = Duration::from_millis(10);

/// A plan can be as deep as its text is long, so a long one gets a stack of its own. Only the pages that it touches take memory.
const STACK_BYTES_PER_BYTE: usize = 16 << 10;
const STACK_BYTES_MAX: usize = 128 << 20;

static PLANS: LazyLock<Plans<Arc<Planned>>> = LazyLock::new(Plans::default);

struct Planned {
    query: Prepared,
    caches: Vec<Arc<CacheDef>>,
    views: Vec<Arc<ViewDef>>,
}

/// Runs a query on this thread, charging its memory to `memory`. Returns the columns' names and at least one batch.
///
/// A write with no `RETURNING` gives how many rows it changed, in a column with no name.
///
/// It blocks, so call it from no async task.
pub fn run_local(memory: &Memory, mut query: LocalQuery<'_>) -> Result<(Vec<String>, Vec<Batch>)> {
    let stack_bytes = if may_use_view(&query) { usize::MAX } else { query.text.len() * STACK_BYTES_PER_BYTE };
    let stack_bytes = stack_bytes.min(STACK_BYTES_MAX);
    let run = || {
        let parameters = query.params.iter().map(|value| Expr::value(value.as_ref())).collect::<Result<Vec<_>>>()?;
        // Outside the runtime, since a job may itself block to pin a table.
        let (plan, tables) = prepare(&mut query, &parameters)?;
        let run = Run::new(Budget::new(memory, query.memory_bytes), parameters, now_micros(), None);
        let env = Env::new(run, Arc::new(Snapshots(tables)));
        let written = plan.query.write.as_ref().map(|it| write(it, &plan.query.plan, &env, &query)).transpose()?;
        if let Some(written) = written.as_ref().filter(|written| written.columns.is_empty()) {
            let mut count = Batch::new([Type::Int]);
            count.columns[0].push(ValueRef::Int(written.rows as i64))?;
            return Ok((vec![String::new()], vec![count]));
        }
        let rows = gather(&plan.query, written, &env, memory, query.result_bytes_max);
        Ok((plan.query.output.names.clone(), THREADS.handle().block_on(until_stopped(rows, query.stop))?))
    };
    let outcome = stacker::maybe_grow(stack_bytes, stack_bytes, || catch_unwind(AssertUnwindSafe(run)));
    outcome.unwrap_or_else(|payload| Err(panicked(payload)))
}

/// A view makes a query longer than its text.
fn may_use_view(query: &LocalQuery<'_>) -> bool {
    let Some(map) = query.views.filter(|map| !map.views.is_empty()) else { return false };
    lexer::tokens(query.text).any(|token| map.find_view(token.text.trim_matches('"')).is_some())
}

/// Writes the rows of a plan, and gives what is returned.
fn write(write: &Write, plan: &Plan, env: &Env, query: &LocalQuery<'_>) -> Result<Chunk> {
    let scope = query.writes.ok_or_else(|| Error::refused("this job may only read"))?;
    scope.permit(&write.cache)?;
    let columns = write.source();
    let source = async { Gathering::all(open_as(plan, &ids(&columns), env).await?, env.budget()).await };
    let source = THREADS.handle().block_on(until_stopped(source, query.stop))?;
    let source = source.finish(columns.iter().map(|column| column.ty), env.budget())?;
    // The rows as columns, and again as changes.
    let _copies = env.budget().hold(2 * source.chunk.copied_bytes())?;
    let check_size = |returned: &Chunk| check_size(returned.copied_bytes(), query.result_bytes_max);
    write_in_job(write, source.chunk, (&env.table(&write.cache)?, scope), &env.run, query.stop, check_size)
}

/// The plan and its tables. A plan that was kept is used only if the job may read the very same caches.
fn prepare(query: &mut LocalQuery<'_>, parameters: &[Expr]) -> Result<(Arc<Planned>, Vec<LocalTable>)> {
    let source = Source::new(query.text, parameters);
    let map = query.views;
    let is_current = |view: &Arc<ViewDef>| map.and_then(|map| map.find_view(&view.name)) == Some(view);
    let holds = |plan: &Arc<Planned>| plan.query.assumed.holds(Session::usual()) && plan.views.iter().all(is_current);
    if let Some(plan) = PLANS.get(&source).filter(holds) {
        let open = |cache: &Arc<CacheDef>| (query.tables)(&cache.name.to_ascii_lowercase());
        // A cache that is gone may have left its name to a view.
        let tables: Vec<LocalTable> = match plan.caches.iter().map(open).collect::<Result<_>>() {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            tables => tables?,
        };
        if tables.iter().map(|table| &table.cache).eq(&plan.caches) {
            return Ok((plan, tables));
        }
    }
    let mut scope = Opened { open: query.tables, tables: Vec::new(), map, views: Vec::new() };
    let prepared = Prepared::new(query.text, parameters, &[], &mut scope)?;
    if prepared.mode != Mode::Run {
        return Err(Error::refused("a job cannot run EXPLAIN; ask with `wasmgrid sql`"));
    }
    let size = |cache: &CacheDef| match scope.tables.iter().find(|table| table.cache.id == cache.id) {
        Some(LocalTable { affinity, snapshots, .. }) if affinity.is_empty() => {
            let rows = snapshots.iter().map(|snapshot| snapshot.len(cache.id)).sum();
            Size { rows, everywhere: true, sample: snapshots.first().cloned() }
        }
        _ => Size { rows: FAMILY_ROWS as u64, everywhere: true, sample: None },
    };
    let caches = scope.tables.iter().map(|table| table.cache.clone()).collect();
    let plan = Arc::new(Planned {
        query: prepared.optimized(&Facts { size: &size, nodes: 1, parameters }),
        caches,
        views: scope.views,
    });
    PLANS.keep(source, plan.clone());
    Ok((plan, scope.tables))
}

/// The tables that a query has named so far.
struct Opened<'a, 'b> {
    open: &'a mut (dyn FnMut(&str) -> Result<LocalTable> + 'b),
    tables: Vec<LocalTable>,
    map: Option<&'a ClusterMap>,
    views: Vec<Arc<ViewDef>>,
}

impl Catalog for Opened<'_, '_> {
    fn cache(&mut self, name: &str) -> Result<Arc<CacheDef>> {
        Ok(self.tables.push_mut((self.open)(name)?).cache.clone())
    }

    fn created_view(&mut self, name: &str) -> Option<Arc<ViewDef>> {
        Some(self.views.push_mut(self.map?.find_view(name)?.clone()).clone())
    }

    fn view(&mut self, name: &str) -> Result<Vec<ColumnDef>> {
        Err(Error::refused(format!(
            "a job's query cannot read `sys.{name}`, which is outside its scope; ask with `wasmgrid sql`"
        )))
    }
}

struct Snapshots(Vec<LocalTable>);

impl Site for Snapshots {
    fn table(&self, cache: &Arc<CacheDef>, _: Option<usize>) -> Result<LocalTable> {
        let table =
            self.0.iter().find(|table| table.cache.id == cache.id).ok_or_else(|| fault("a cache is not open"))?;
        Ok(LocalTable { cache: cache.clone(), snapshots: table.snapshots.clone(), affinity: table.affinity.clone() })
    }
}

/// Every operator pauses often, so even a query that gives no rows for long comes through here.
async fn until_stopped<T>(work: impl Future<Output = Result<T>>, stop: &dyn Fn() -> Result<()>) -> Result<T> {
    let (mut work, mut ticks) = (pin!(work), None);
    poll_fn(|context| {
        stop()?;
        let Poll::Ready(outcome) = work.as_mut().poll(context) else {
            let ticks = ticks.get_or_insert_with(|| interval_at(Instant::now() + ASK_EVERY, ASK_EVERY));
            while ticks.poll_tick(context).is_ready() {}
            return Poll::Pending;
        };
        Poll::Ready(outcome)
    })
    .await
}

async fn gather(
    query: &Prepared,
    written: Option<Chunk>,
    env: &Env,
    memory: &Memory,
    bytes_max: usize,
) -> Result<Vec<Batch>> {
    let mut rows = match written {
        Some(written) => Ready::of(written, env.budget().nothing()),
        None => query.output.open(&query.plan, env).await?,
    };
    let (mut batches, mut last, mut held) = (Vec::new(), query.output.empty(), memory.reservation());
    while let Some(chunk) = rows.next().await? {
        for slice in chunk.slices(BATCH_BYTES) {
            if last.bytes() >= BATCH_BYTES {
                batches.push(std::mem::replace(&mut last, query.output.empty()));
            }
            let before = last.bytes();
            query.output.append(&mut last, &slice)?;
            held.grow(last.bytes().saturating_sub(before) as u64)?;
            check_size(held.bytes() as usize, bytes_max)?;
        }
    }
    batches.push(last);
    Ok(batches)
}

fn check_size(bytes: usize, bytes_max: usize) -> Result<()> {
    if bytes > bytes_max {
        return Err(Error::job_failed(format!(
            "the result of a job's query takes at most {bytes_max} bytes; filter or aggregate it, or scan the cache"
        )));
    }
    Ok(())
}

//! Runs a plan. Each operator pulls chunks of rows from its inputs.
//!
//! Three rules keep a query within its limits. What grows with the rows is reserved before it is allocated. What copies
//! cells takes a bounded number of bytes at a time, since a chunk's text is only views and can stand for far more than it
//! takes. And every loop pauses, so that dropping the future stops the query.

mod aggregate;
mod chunk;
mod coded;
mod env;
mod evaluate;
mod expand;
mod hash;
mod join;
mod recursive;
mod rows;
mod scan;
mod sort;
mod window;
mod write;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use wasmgrid_expr::ColumnId;
use wasmgrid_model::Result;

pub use self::chunk::Chunk;
pub use self::chunk::Gathering;
#[cfg(feature = "cluster")]
pub use self::env::too_slow;
pub use self::env::{Env, Run, Site, now_micros};
pub use self::evaluate::all_of;
#[cfg(feature = "cluster")]
pub use self::evaluate::{Evaluated, Evaluator};
pub use self::hash::hashes;
pub use self::rows::Ready;
use self::rows::Selected;
#[cfg(feature = "cluster")]
pub use self::sort::merge;
use crate::error::fault;
use crate::plan::{Column, Op, Plan};
use crate::system::Table;

/// The rows of a chunk, at most.
const CHUNK_ROWS: usize = 8192;
/// The cells that are grouped or totalled at once, as they may be copied.
const SLICE_BYTES_MAX: usize = 4 << 20;

/// An operator that is running.
pub type Rows<'a> = Box<dyn Operator + 'a>;

#[async_trait]
pub trait Operator: Send {
    /// The next rows, of which there is at least one. After the last or an error, it is not asked again.
    async fn next(&mut self) -> Result<Option<Chunk>>;
}

/// Starts a plan. An operator that needs all of an input reads it now.
pub async fn open<'a>(plan: &'a Plan, env: &Env) -> Result<Rows<'a>> {
    let rows = open_coded(plan, env).await?;
    let passes_codes =
        matches!(plan.op, Op::Scan(_) | Op::Filter(_) | Op::Compute(_) | Op::Join(_) | Op::EachPartition(_));
    Ok(if passes_codes { Box::new(coded::Decoded(rows)) } else { rows })
}

/// The same, for an operator that can take text as codes.
fn open_coded<'a, 'e>(plan: &'a Plan, env: &'e Env) -> BoxFuture<'e, Result<Rows<'a>>>
where
    'a: 'e,
{
    async move {
        let rows = match &plan.op {
            // These four leave out the unused columns themselves, which spares copying them.
            Op::Scan(scan) => return scan::open(plan, scan, env),
            Op::Filter(conditions) => return rows::filter(plan, conditions, env).await,
            Op::Expand(expand) => return expand::open(plan, expand, env).await,
            Op::Join(join) => return join::open(plan, join, env).boxed().await,
            Op::View(name, all) if let Some(table) = Table::named(name) => {
                return system_table(table, all, &plan.columns, env);
            }
            Op::View(name, _) => Ready::of(Chunk::of_batch(env.site.view(name).await?), env.budget().nothing()),
            Op::Values(columns, rows) => rows::values(columns, rows, env).boxed().await?,

            Op::Compute(columns) => rows::compute(&plan.inputs[0], columns, env).await?,
            Op::Aggregate(aggregate) => aggregate::open(&plan.inputs[0], aggregate, env).await?,
            Op::Window(window) => window::open(&plan.inputs[0], window, env).boxed().await?,
            Op::Sort(keys, limit) => sort::open(&plan.inputs[0], keys, limit.as_ref(), env).boxed().await?,
            Op::Limit(limit, ties) => rows::limit(&plan.inputs[0], limit, ties, env).boxed().await?,
            Op::Union(renaming) => rows::union(&plan.inputs, renaming, env),
            Op::Keep(id, renaming) => Ready::shared(env.keep(*id, &plan.inputs[0], &renaming.sources[0]).await?),
            Op::Recursive(id, renaming, keys) => {
                recursive::open(plan, *id, renaming, keys.as_deref(), env).boxed().await?
            }
            Op::Work(id, _) => Ready::shared(env.work(*id)?),
            Op::Once if env.site.is_first() => open(&plan.inputs[0], env).await?,
            Op::Once => return Ok(Ready::of(Chunk::default(), env.budget().nothing())),
            Op::EachPartition(group) => rows::each_partition(&plan.inputs[0], env.site.partitions(*group), env),
            Op::Write(it) => write::open(&plan.inputs[0], it, env).boxed().await?,
            Op::Exchange(exchange) => env.site.receive(exchange, &plan.inputs[0], env).await?,
        };
        let wanted: Vec<ColumnId> = plan.columns.iter().map(|column| column.id).collect();
        Selected::of(rows, &plan.available(), &wanted)
    }
    .boxed()
}

fn system_table<'a>(table: &Table, all: &[Column], wanted: &[Column], env: &Env) -> Result<Rows<'a>> {
    let (map, mut rows) = (env.site.map()?, chunk::Gathering::new(env.budget()));
    let wanted_at = positions(all, wanted.iter().map(|column| column.id))?;
    table.rows(&map, &wanted_at, &mut |columns, count| rows.push(Chunk { columns, rows: count }))?;
    Ok(Ready::shared(rows.finish(wanted.iter().map(|column| column.ty), env.budget())?.into()))
}

/// Starts a plan, for these of its columns in this order.
pub async fn open_as<'a>(plan: &'a Plan, wanted: &[ColumnId], env: &Env) -> Result<Rows<'a>> {
    Selected::of(open(plan, env).await?, &plan.columns, wanted)
}

/// Where each wanted column is among those given.
pub fn positions(given: &[Column], wanted: impl IntoIterator<Item = ColumnId>) -> Result<Vec<usize>> {
    let position = |id| given.iter().position(|column| column.id == id).ok_or_else(|| fault("a column is missing"));
    wanted.into_iter().map(position).collect()
}

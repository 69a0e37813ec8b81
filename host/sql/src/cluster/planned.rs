//! A client's query, planned for any placement of its partitions.

use std::collections::BTreeSet;
use std::sync::Arc;

use wasmgrid_expr::{Expr, Session};
use wasmgrid_model::{CacheDef, ClusterMap, ColumnDef, GroupId, NodeId, PartitionId, Result};
use wasmgrid_net::message::{AsOf, CallId, Response, SqlHome, SqlQuery, SqlResponse, SqlTerms};
use wasmgrid_record::Batch;
use wasmgrid_store::Snapshot;

use super::place::place;
use super::short::Shortness;
use super::{Engine, sys};
use crate::access::Access;
use crate::bind::{Assumed, Catalog};
use crate::error::fault;
use crate::exec::now_micros;
use crate::optimize::{Facts, Size};
use crate::output::Output;
use crate::parse::Mode;
use crate::plan::{Exchange, Labels, Op, Plan, Route, Scan};
use crate::plans::Source;
use crate::prepare::Prepared;
use crate::threads::cores;

/// The rows of a cache of which the coordinator holds no copy.
const UNKNOWN_ROWS: u64 = 1_000_000;
/// A query that handles fewer rows than this has one lane on each node.
const NARROW_ROWS_MAX: f64 = 16_384.0;
/// One that looks at fewer than this in all is first tried with none.
const SHORT_ROWS_MAX: u64 = 4096;
/// More lanes on a node would each cost a call to every other node, at every shuffle.
const LANES_MAX: usize = 16;

pub struct Planned {
    pub plan: Arc<Plan>,
    pub mode: Mode,
    pub output: Output,
    pub labels: Labels,
    /// A line about each join.
    pub joins: Vec<String>,
    /// Whether some node is asked more than once, and so must hold its share between requests.
    needs_joins: bool,
    /// Whether the coordinator reads a replicated cache outside any stage.
    pub reads_on_coordinator: bool,
    pub shortness: Shortness,
    /// The plan, as it travels.
    encoded: Vec<u8>,
    lanes: usize,
    caches: Vec<Arc<CacheDef>>,
    assumed: Assumed,
}

/// The caches that a query has named so far.
struct Named<'a> {
    map: &'a ClusterMap,
    caches: Vec<Arc<CacheDef>>,
}

impl Catalog for Named<'_> {
    fn cache(&mut self, name: &str) -> Result<Arc<CacheDef>> {
        Ok(self.caches.push_mut(self.map.cache_named(name)?.clone()).clone())
    }

    fn view(&mut self, name: &str) -> Result<Vec<ColumnDef>> {
        Ok(sys::View::named(name)?.columns)
    }

    fn map(&self) -> Option<&ClusterMap> {
        Some(self.map)
    }
}

impl Planned {
    /// Plans a query, or finds it planned.
    pub fn of(engine: &Engine, map: &ClusterMap, query: &SqlQuery, parameters: &[Expr]) -> Result<Arc<Self>> {
        if let Some(plan) = Self::kept(engine, map, query, parameters) {
            return Ok(plan);
        }
        let plan = Arc::new(Self::new(engine, map, query, parameters)?);
        if !query.assume_large {
            engine.plans.keep(Source::new(&query.text, parameters), plan.clone());
        }
        Ok(plan)
    }

    /// The plan that was made for this text, if its caches are still as they were then.
    pub fn kept(engine: &Engine, map: &ClusterMap, query: &SqlQuery, parameters: &[Expr]) -> Option<Arc<Self>> {
        let is_current = |plan: &Arc<Self>| plan.caches.iter().all(|cache| map.caches.get(&cache.id) == Some(cache));
        engine
            .plans
            .get(&Source::new(&query.text, parameters))
            .filter(|plan| is_current(plan) && plan.assumed.holds(Session::usual()) && !query.assume_large)
    }

    fn new(engine: &Engine, map: &ClusterMap, query: &SqlQuery, parameters: &[Expr]) -> Result<Self> {
        let mut named = Named { map, caches: Vec::new() };
        let size = |cache: &CacheDef| {
            let everywhere = map.group(cache.group).is_ok_and(|group| group.replicated);
            match query.assume_large {
                true => Size { rows: 100 * UNKNOWN_ROWS, everywhere, sample: None },
                false => {
                    Size { rows: estimate_rows(engine, map, cache), everywhere, sample: sample(engine, map, cache) }
                }
            }
        };
        let facts = Facts { size: &size, nodes: map.members.len(), parameters };
        let Prepared { plan, mode, output, assumed, mut labels } =
            Prepared::new(&query.text, parameters, &mut named)?.optimized(&facts);
        let (plan, joins) = place(plan, map, &mut labels);

        let mut rows = plan.nodes().map(|node| node.rows).fold(0.0, f64::max);
        let mut rows_examined = 0;
        for scan in plan.scans() {
            let access = access(scan, parameters, now_micros())?;
            if access.keys.is_none() {
                let size = size(&scan.cache);
                rows = rows.max(size.rows as f64);
                rows_examined += examined(&scan.cache, &access, &size)?;
            }
        }
        let lanes =
            if rows > NARROW_ROWS_MAX { cores().clamp(1 + usize::from(query.assume_large), LANES_MAX) } else { 1 };
        let stages = plan.nodes().filter_map(|node| if let Op::Exchange(it) = &node.op { Some(it) } else { None });
        let stages: Vec<_> = stages.collect();
        let is_one_stage = matches!(stages[..], [Exchange { route: Route::Gather | Route::Merge(_), .. }]);
        let is_read_once = match stages[..] {
            [] | [Exchange { route: Route::Gather, .. }] => true,
            [Exchange { route: Route::Merge(_), .. }] => lanes == 1,
            _ => false,
        };
        let (needs_joins, reads_on_coordinator) =
            (!is_read_once || mode == Mode::Analyze, scans_before_exchange(&plan));
        let is_narrow = is_one_stage && !reads_on_coordinator && rows_examined <= SHORT_ROWS_MAX;
        let shortness = if mode == Mode::Run { Shortness::of(&plan, is_narrow) } else { Shortness::default() };
        let (encoded, caches) = (postcard::to_stdvec(&plan).map_err(fault)?, named.caches);
        Ok(Self {
            shortness,
            plan: Arc::new(plan),
            mode,
            output,
            labels,
            joins,
            needs_joins,
            reads_on_coordinator,
            encoded,
            lanes,
            caches,
            assumed,
        })
    }

    /// Whether the nodes pin their rows before any is read. Within a transaction they must, since its caller may write
    /// as soon as it has the first.
    pub fn has_joins(&self, as_of: AsOf) -> bool {
        self.needs_joins || matches!(as_of, AsOf::Within(_))
    }

    /// Whether more than one node reads rows under these terms, so that they must agree on a snapshot.
    pub fn is_spread(&self, terms: &SqlTerms) -> bool {
        let reads_elsewhere = terms.nodes.iter().any(|(node, _)| *node != terms.coordinator);
        self.mode != Mode::Explain && (terms.nodes.len() > 1 || self.reads_on_coordinator && reads_elsewhere)
    }

    /// A whole result as one answer.
    pub fn answer(&self, rows: Batch, home: Option<SqlHome>) -> Response {
        SqlResponse::Rows { names: self.output.names.clone(), rows, home }.into()
    }

    /// Which node reads which partition, for this run. It fails, naming the partition, if one has no primary.
    pub fn terms(
        &self,
        id: CallId,
        here: NodeId,
        map: &ClusterMap,
        query: &SqlQuery,
        parameters: &[Expr],
    ) -> Result<SqlTerms> {
        let (mut partitions, mut replicated, now_micros) = (BTreeSet::new(), BTreeSet::<GroupId>::new(), now_micros());
        for scan in self.plan.scans() {
            let group = map.group(scan.cache.group)?;
            match access(scan, parameters, now_micros)?.keys {
                _ if group.replicated => drop(replicated.insert(group.id)),
                Some(keys) => partitions.extend(keys.iter().map(|key| group.locate(key.as_ref()))),
                None => {
                    partitions.extend((0..group.partition_count()).map(|number| PartitionId::new(group.id, number)))
                }
            }
        }
        super::locks::check(self, map, query, parameters, now_micros)?;
        let mut nodes = wasmgrid_routing::primaries(map, partitions)?;
        // It may need its queue of a broadcast.
        if self.has_joins(query.as_of) || nodes.is_empty() {
            nodes.entry(here).or_default();
        }
        Ok(SqlTerms {
            id,
            parameters: query.parameters.clone(),
            memory_bytes: query.memory_bytes,
            now_micros,
            plan: self.encoded.clone(),
            coordinator: here,
            lanes: self.lanes as u32,
            nodes: nodes.into_iter().collect(),
            replicated: replicated.into_iter().collect(),
            as_of: query.as_of,
        })
    }
}

/// How a scan can find its rows, in a run at some time.
pub fn access(scan: &Scan, parameters: &[Expr], now_micros: i64) -> Result<Access> {
    let filters = scan.filters.iter().map(|filter| filter.resolve(parameters, now_micros, &|_| None));
    Ok(Access::new(scan, &filters.collect::<Result<Vec<_>>>()?))
}

/// About how many rows of a cache a scan looks at, when it is not by affinity key.
fn examined(cache: &CacheDef, access: &Access, size: &Size) -> Result<u64> {
    let Some(sample) = &size.sample else { return Ok(size.rows) };
    Ok(access.index(cache, sample)?.map_or(size.rows, |index| index.rows * size.rows.div_ceil(sample.len(cache.id))))
}

fn scans_before_exchange(plan: &Plan) -> bool {
    match plan.op {
        Op::Scan(_) => true,
        Op::Exchange(_) => false,
        _ => plan.inputs.iter().any(scans_before_exchange),
    }
}

/// A partition of a cache that has rows, if this node has one at hand.
pub fn sample(engine: &Engine, map: &ClusterMap, cache: &CacheDef) -> Option<Snapshot> {
    let group = map.group(cache.group).ok()?;
    let own = (0..).zip(&group.partitions).filter(|(_, owners)| owners.primary() == Some(engine.cluster.id()));
    own.filter_map(|(number, _)| engine.cluster.try_pin(PartitionId::new(group.id, number)))
        .find(|it| it.len(cache.id) > 0)
}

/// A cache's rows, judged by the copies on this node.
fn estimate_rows(engine: &Engine, map: &ClusterMap, cache: &CacheDef) -> u64 {
    let copies = engine.cluster.copies(Some(cache.group));
    let rows: u64 =
        copies.iter().flat_map(|copy| &copy.rows).filter(|(id, _)| *id == cache.id).map(|(_, rows)| rows).sum();
    let partitions = map.group(cache.group).map_or(1, |group| group.partition_count());
    (rows * u64::from(partitions)).checked_div(copies.len() as u64).unwrap_or(UNKNOWN_ROWS)
}

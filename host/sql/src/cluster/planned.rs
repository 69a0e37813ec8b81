//! A client's statement, planned for any placement of its partitions.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use wasmgrid_expr::sqlparser::ast;
use wasmgrid_expr::{Expr, PgKind, PgType, ResultColumn, Session, SqlType};
use wasmgrid_model::{CacheDef, ClusterMap, ColumnDef, GroupId, NodeId, PartitionId, Result};
use wasmgrid_net::message::{AsOf, CallId, SqlTerms};
use wasmgrid_store::Snapshot;

use super::ask::Ask;
use super::direct::{Direct, Keyed};
use super::place::place;
use super::short::Shortness;
use super::{Engine, sys, truncate};
use crate::access::Access;
use crate::bind::{Assumed, Catalog, Parameters, Shown, bind};
use crate::error::fault;
use crate::optimize::{Facts, Size};
use crate::output::Output;
use crate::parse::{self, Mode};
use crate::plan::{Exchange, Labels, Op, Plan, Route, Scan};
use crate::plans::AGE_MAX;
use crate::prepare::Prepared;
use crate::threads::cores;
use crate::write::{Action, Write};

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
    /// For `EXPLAIN`, the result that takes the place of that.
    explained: Option<Output>,
    /// The form in which it needs no operators, if it has one.
    pub direct: Option<Direct>,
    /// For `TRUNCATE`, which has nothing else to do.
    pub emptied: Vec<Arc<CacheDef>>,
    /// Whether a transaction locks some of what it reads as for a write.
    pub locks_rows: bool,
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
    catalog_index: u64,
    assumed: Assumed,
    made: Instant,
}

/// What a client is told of a statement before it gives any values.
pub struct Described {
    pub parameters: Vec<PgType>,
    /// The highest `$n` in its text.
    pub parameters_used: usize,
    pub columns: Arc<[ResultColumn]>,
    pub is_batchable: bool,
    pub catalog_index: u64,
}

/// All that a session's statement can name.
struct Named<'a> {
    map: &'a ClusterMap,
    session: &'a Session,
}

impl Catalog for Named<'_> {
    fn cache(&mut self, name: &str) -> Result<Arc<CacheDef>> {
        self.map.cache_named(name).cloned()
    }

    fn session(&self) -> &Session {
        self.session
    }

    fn view(&mut self, name: &str) -> Result<Vec<ColumnDef>> {
        Ok(sys::View::named(name)?.columns)
    }

    fn map(&self) -> Option<&ClusterMap> {
        Some(self.map)
    }
}

impl Planned {
    /// `declared` has the types that a client has given the parameters, if it has.
    pub fn new(engine: &Engine, query: &Ask, declared: &[PgType]) -> Result<Self> {
        let (map, parameters) = (&*engine.cluster.map(), &query.parameters[..]);
        let (mut named, emptied) = (Named { map, session: &query.caller.session }, emptied(&query.text, map)?);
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
        let text = if emptied.is_empty() { &*query.text } else { "select 1" };
        let Prepared { plan, write, mode, output, assumed, mut labels } =
            Prepared::new(text, parameters, declared, &mut named)?.optimized(&facts);
        let is_query = mode == Mode::Run && write.is_none() && emptied.is_empty();
        let may_be_direct = mode == Mode::Run && !query.assume_large;
        let direct = may_be_direct.then(|| Direct::of(&plan, write.as_ref(), &output.columns)).flatten();
        let (plan, joins) = place(plan, write, map, &mut labels);

        let mut rows = plan.nodes().map(|node| node.rows).fold(0.0, f64::max);
        let mut rows_examined = 0;
        for scan in plan.scans() {
            let access = access(scan, parameters, query.now_micros)?;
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
        let shortness = if is_query { Shortness::of(&plan, is_narrow) } else { Shortness::default() };
        let locks_rows = plan.scans().any(|scan| scan.exclusive);
        Ok(Self {
            encoded: postcard::to_stdvec(&plan).map_err(fault)?,
            explained: (mode != Mode::Run).then(explained),
            locks_rows,
            catalog_index: map.catalog_index,
            made: Instant::now(),
            direct,
            emptied,
            shortness,
            plan: Arc::new(plan),
            mode,
            output,
            labels,
            joins,
            needs_joins,
            reads_on_coordinator,
            lanes,
            assumed,
        })
    }

    /// Whether it is right for a run.
    pub fn holds(&self, engine: &Engine, ask: &Ask) -> bool {
        self.catalog_index == engine.cluster.map().catalog_index && self.assumed.holds(&ask.caller.session)
    }

    /// Whether the row counts that shaped it are old.
    pub fn is_stale(&self) -> bool {
        self.direct.is_none() && self.made.elapsed() > AGE_MAX
    }

    /// A run by its direct form, if that will do.
    pub fn keyed(&self, ask: &Ask) -> Option<Keyed> {
        self.direct.as_ref()?.keyed(&ask.parameters, ask.now_micros, ask.checks_writes)
    }

    /// The columns that its caller gets.
    pub fn result(&self) -> &Output {
        self.explained.as_ref().unwrap_or(&self.output)
    }

    /// PostgreSQL's name for it.
    pub fn command(&self) -> &'static str {
        match self.write() {
            _ if self.mode != Mode::Run => "EXPLAIN",
            _ if !self.emptied.is_empty() => "TRUNCATE TABLE",
            write => write.map_or("SELECT", Write::command),
        }
    }

    /// Whether running it may change rows.
    pub fn writes(&self) -> bool {
        self.mode == Mode::Run && (self.write().is_some() || !self.emptied.is_empty())
    }

    /// Whether it touches no rows, and so is no concern of a transaction.
    pub fn is_apart(&self) -> bool {
        self.direct.is_none() && !self.writes() && (self.mode == Mode::Explain || self.plan.scans().next().is_none())
    }

    /// Its write, if the lanes do that and not the coordinator.
    pub fn write_in_lanes(&self) -> Option<&Write> {
        self.write().filter(|_| matches!(self.plan.op, Op::Exchange(_)))
    }

    fn write(&self) -> Option<&Write> {
        let top = if let Op::Exchange(_) = self.plan.op { &self.plan.inputs[0] } else { &*self.plan };
        if let Op::Write(write) = &top.op { Some(write) } else { None }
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

    /// Which node reads which partition, for this run. It fails, naming the partition, if one has no primary.
    pub fn terms(&self, id: CallId, here: NodeId, map: &ClusterMap, query: &Ask, as_of: AsOf) -> Result<SqlTerms> {
        let (mut partitions, mut replicated) = (BTreeSet::new(), BTreeSet::<GroupId>::new());
        let (parameters, now_micros) = (&query.parameters, query.now_micros);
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
        let mut nodes = wasmgrid_routing::primaries(map, partitions)?;
        // It may need its queue of a broadcast.
        if self.has_joins(as_of) || nodes.is_empty() {
            nodes.entry(here).or_default();
        }
        Ok(SqlTerms {
            id,
            parameters: postcard::to_stdvec(parameters).map_err(fault)?,
            memory_bytes: query.caller.memory_bytes,
            now_micros,
            plan: self.encoded.clone(),
            coordinator: here,
            lanes: self.lanes as u32,
            nodes: nodes.into_iter().collect(),
            replicated: replicated.into_iter().collect(),
            as_of,
            checks_writes: query.checks_writes,
        })
    }
}

/// Binds a statement, to find the types of its result and of the parameters that are given none.
pub fn describe(engine: &Engine, text: &str, given: &[Option<PgType>], session: &Session) -> Result<Described> {
    let map = &*engine.cluster.map();
    let (parameters, columns, catalog_index) = (Vec::new(), Arc::default(), map.catalog_index);
    let mut described = Described { parameters, parameters_used: 0, columns, is_batchable: false, catalog_index };
    if !emptied(text, map)?.is_empty() {
        return Ok(described);
    }
    let (parsed, mut given) = (parse::parse(text)?, given.to_vec());
    given.resize(given.len().max(parsed.parameters), None);
    let bind = |types: &Parameters| bind(&parsed.query, &parsed.spelling, types, &mut Named { map, session });
    let bound;
    (described.parameters, bound) = Parameters::infer(&given, bind)?;
    described.parameters_used = parsed.parameters;
    if parsed.mode != Mode::Run {
        return Ok(Described { columns: explained().described, ..described });
    }
    let is_plain = |it: &Write| matches!(it.edit.action, Action::Insert { returning: None, conflict: None });
    let is_batchable =
        bound.write.as_ref().is_some_and(|it| is_plain(it) && Direct::of(&bound.plan, Some(it), &[]).is_some());
    Ok(Described { columns: bound.shown.described.into(), is_batchable, ..described })
}

/// The caches that a statement truncates, if it is one that does.
fn emptied(text: &str, map: &ClusterMap) -> Result<Vec<Arc<CacheDef>>> {
    match (parse::first_word(text) == "TRUNCATE").then(|| parse::statement(text)).transpose()? {
        Some((ast::Statement::Truncate(statement), ..)) => truncate::caches(&statement, map),
        _ => Ok(Vec::new()),
    }
}

/// The one column of an `EXPLAIN`.
fn explained() -> Output {
    let (name, ty) = ("QUERY PLAN".to_owned(), PgKind::Text.into());
    let described = vec![ResultColumn { name, ty, table: 0, column: 0, is_loose: false }];
    Output::new(Shown { result: vec![("plan".to_owned(), Labels::default().column("", SqlType::Text))], described })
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

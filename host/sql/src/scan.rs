//! Reading a cache's rows from snapshots.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{ColumnStatistics, DFSchema, DFSchemaRef, ScalarValue, Statistics, internal_datafusion_err};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr, create_physical_expr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType, SchedulingType, reset_plan_states};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, StatisticsArgs, execute_stream,
};
use futures::stream;
use wasmgrid_model::{CacheDef, Result};
use wasmgrid_record::Batch;
use wasmgrid_store::arrow::to_array;
use wasmgrid_store::{BATCH_BYTES, Cursor, LocalTable, Rows, Snapshot};

use crate::access::{Access, comparison};
use crate::error::{Fused, wrap};
use crate::parameters::{Parameters, has_parameter, substitute};
use crate::session::{self, Exec, SINGLE};
use crate::table::schema_of;

const BATCH_ROWS: usize = 8192;
/// The planner's guess at the rows of one affinity key, where the key has more columns.
pub const FAMILY_ROWS: u64 = 4;

/// Reads some columns of the rows that pass some filters, as one stream.
#[derive(Debug)]
pub struct ScanExec {
    pub cache: Arc<CacheDef>,
    /// The columns that it reads: its outputs, then those that only its filters need.
    columns: Vec<u16>,
    read: DFSchemaRef,
    pub filters: Vec<Expr>,
    /// About how many rows the cache has.
    pub rows: u64,
    /// The filters, made ready once if they have no parameter.
    fixed: Option<Arc<Bound>>,
    properties: Arc<PlanProperties>,
}

/// A scan's filters, with the parameters filled in.
#[derive(Debug)]
pub struct Bound {
    pub access: Access,
    predicate: Option<Arc<dyn PhysicalExpr>>,
}

/// What the scans of one run of a plan read.
pub struct Sources {
    pub tables: Vec<LocalTable>,
    pub parameters: Parameters,
    /// Counts the rows taken from the snapshots.
    pub rows_read: Arc<AtomicU64>,
}

impl Sources {
    /// Runs a fresh copy of a plan.
    pub fn run(self, plan: &Exec, environment: Arc<RuntimeEnv>) -> Fused<SendableRecordBatchStream> {
        let context = session::context(SINGLE.config().clone().with_extension(Arc::new(self)), environment);
        execute_stream(reset_plan_states(plan.clone())?, context)
    }
}

impl ScanExec {
    pub fn new(cache: Arc<CacheDef>, outputs: Vec<u16>, filters: Vec<Expr>, rows: u64) -> Fused<Self> {
        let properties = leaf_properties(schema_of(&cache, &outputs), 1);
        let mut columns = outputs;
        let mut tested: Vec<u16> =
            filters.iter().flat_map(Expr::column_refs).filter_map(|column| cache.schema.find(&column.name)).collect();
        tested.sort_unstable();
        tested.dedup();
        tested.retain(|column| !columns.contains(column));
        columns.extend(tested);
        if columns.is_empty() {
            // A batch knows its length by its columns.
            columns.push(cache.schema.affinity);
        }
        let read = Arc::new(DFSchema::try_from(schema_of(&cache, &columns))?);
        let mut scan = Self { cache, columns, read, filters, rows, fixed: None, properties };
        if !scan.filters.iter().any(has_parameter) {
            scan.fixed = Some(scan.bind(&[])?);
        }
        Ok(scan)
    }

    /// The columns that it gives.
    pub fn outputs(&self) -> &[u16] {
        &self.columns[..self.schema().fields().len()]
    }

    pub fn bind(&self, parameters: &[ScalarValue]) -> Fused<Arc<Bound>> {
        if let Some(fixed) = &self.fixed {
            return Ok(fixed.clone());
        }
        let fill = |filter: &Expr| {
            let filled = substitute(filter.clone(), parameters)?;
            if filled == *filter || comparison(&self.cache.schema, &filled).is_some() {
                return Ok(filled);
            }
            // This moves a cast from the column to the value, where an index can use it.
            ExprSimplifier::new(SimplifyContext::builder().with_schema(self.read.clone()).build()).simplify(filled)
        };
        let filters = self.filters.iter().map(fill).collect::<Fused<Vec<_>>>()?;
        let access = Access::new(&self.cache.schema, &filters);
        let compile = |all| create_physical_expr(&all, &self.read, SINGLE.execution_props(), &Default::default());
        Ok(Arc::new(Bound { access, predicate: conjunction(filters).map(compile).transpose()? }))
    }

    /// About how many rows pass the filters.
    fn rows_kept(&self) -> u64 {
        let affinity = self.cache.schema.affinity_column();
        let is_affinity =
            |side: &Expr| side.try_as_col().is_some_and(|it| it.name.eq_ignore_ascii_case(&affinity.name));
        let divisor = |filter: &Expr| match filter {
            Expr::BinaryExpr(it) if it.op == Operator::Eq && is_affinity(&it.left) => self.rows / FAMILY_ROWS + 1,
            Expr::BinaryExpr(it) if it.op == Operator::Eq => 10,
            Expr::IsNotNull(_) => 1,
            Expr::InList(_) | Expr::Like(_) => 5,
            _ => 2,
        };
        self.filters.iter().map(divisor).fold(self.rows, u64::div_ceil)
    }

    /// The planner takes a join's size to be the product of its sides' over the larger count of distinct keys. Only
    /// a cache's own key has a known count, so the others' is put low and lets that one decide.
    fn distinct(&self, column: u16) -> u64 {
        const OTHERS: u64 = 16;
        match self.cache.schema.key[..] {
            [key] if key == column => self.rows,
            _ if column == self.cache.schema.affinity => self.rows.div_ceil(FAMILY_ROWS),
            _ => self.rows.min(OTHERS),
        }
    }
}

/// The properties of a plan with no children, no order and this many streams, each of which pauses by itself.
pub fn leaf_properties(schema: SchemaRef, streams: usize) -> Arc<PlanProperties> {
    let (equal, streams) = (EquivalenceProperties::new(schema), Partitioning::UnknownPartitioning(streams));
    let properties = PlanProperties::new(equal, streams, EmissionType::Incremental, Boundedness::Bounded);
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}

/// The methods of [`ExecutionPlan`] that are the same for every plan with no children.
macro_rules! childless {
    () => {
        fn name(&self) -> &str {
            Self::static_name()
        }

        fn properties(&self) -> &Arc<PlanProperties> {
            &self.properties
        }

        fn children(&self) -> Vec<&Exec> {
            Vec::new()
        }

        fn apply_expressions(
            &self,
            _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Fused<TreeNodeRecursion>,
        ) -> Fused<TreeNodeRecursion> {
            Ok(TreeNodeRecursion::Continue)
        }

        fn with_new_children(self: Arc<Self>, _: Vec<Exec>) -> Fused<Exec> {
            Ok(self)
        }
    };
}
#[cfg(feature = "cluster")]
pub(crate) use childless;

impl ExecutionPlan for ScanExec {
    childless!();

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Fused<SendableRecordBatchStream> {
        let missing = || internal_datafusion_err!("the scan of `{}` was given no snapshots", self.cache.name);
        let sources = context.session_config().get_extension::<Sources>().ok_or_else(missing)?;
        let table = sources.tables.iter().position(|table| table.cache.id == self.cache.id).ok_or_else(missing)?;
        let reading = Reading {
            bound: self.bind(&sources.parameters)?,
            snapshots: 0..sources.tables[table].snapshots.len(),
            sources,
            table,
            columns: self.columns.clone(),
            read: self.read.inner().clone(),
            output: self.schema(),
            cursors: Vec::new(),
            paused: true,
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), stream::try_unfold(reading, Reading::next))))
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], _: &StatisticsArgs) -> Fused<Arc<Statistics>> {
        const TEXT_BYTES: usize = 24;
        let rows = self.rows_kept() as usize;
        let width: usize =
            self.schema().fields().iter().map(|it| it.data_type().primitive_width().unwrap_or(TEXT_BYTES)).sum();
        let column = |&at: &u16| {
            ColumnStatistics::new_unknown().with_distinct_count(Precision::Inexact(self.distinct(at) as usize))
        };
        Ok(Arc::new(Statistics {
            num_rows: Precision::Inexact(rows),
            total_byte_size: Precision::Inexact(rows.saturating_mul(width)),
            column_statistics: self.outputs().iter().map(column).collect(),
        }))
    }
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<&str> = self.outputs().iter().map(|&at| &*self.cache.schema.column(at).name).collect();
        write!(f, "ScanExec: {}({})", self.cache.name, names.join(", "))?;
        conjunction(self.filters.iter().cloned()).map_or(Ok(()), |filter| write!(f, " where {filter}"))
    }
}

/// A scan in progress.
struct Reading {
    sources: Arc<Sources>,
    table: usize,
    bound: Arc<Bound>,
    columns: Vec<u16>,
    read: SchemaRef,
    output: SchemaRef,
    /// The snapshots that have not been opened.
    snapshots: std::ops::Range<usize>,
    /// What is left of the one that has.
    cursors: Vec<Cursor>,
    /// Whether other tasks have had a turn since the last full batch.
    paused: bool,
}

impl Reading {
    async fn next(mut self) -> Fused<Option<(RecordBatch, Self)>> {
        loop {
            if !self.paused {
                tokio::task::yield_now().await;
            }
            let rows = self.take().map_err(wrap)?;
            if rows.is_empty() {
                return Ok(None);
            }
            self.paused = self.cursors.is_empty() && self.snapshots.is_empty();
            self.sources.rows_read.fetch_add(rows.len() as u64, Relaxed);
            let kept = self.filter(rows)?;
            if kept.num_rows() > 0 {
                return Ok(Some((kept, self)));
            }
        }
    }

    /// The next rows, from as many snapshots as it takes to fill a batch.
    fn take(&mut self) -> Result<Batch> {
        let table = &self.sources.tables[self.table];
        let mut rows = table.cache.schema.batch(&self.columns)?;
        loop {
            if let Some(cursor) = self.cursors.last_mut() {
                let room = BATCH_ROWS - rows.len();
                if rows.bytes() >= BATCH_BYTES || cursor.fill(&mut rows, room) {
                    return Ok(rows);
                }
                self.cursors.pop();
            } else if let Some(next) = self.snapshots.next() {
                self.cursors = self.open(table, &table.snapshots[next])?;
            } else {
                return Ok(rows);
            }
        }
    }

    fn open(&self, table: &LocalTable, snapshot: &Snapshot) -> Result<Vec<Cursor>> {
        let wanted = match &table.affinity {
            Some(key) => vec![Rows::Affinity(key.clone())],
            None => self.bound.access.rows(&table.cache, snapshot)?,
        };
        wanted.into_iter().rev().map(|rows| snapshot.scan(table.cache.id, &self.columns, rows)).collect()
    }

    fn filter(&self, rows: Batch) -> Fused<RecordBatch> {
        let count = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        let read = RecordBatch::try_new(self.read.clone(), rows.columns.into_iter().map(to_array).collect())?;
        let outputs = read.columns()[..self.output.fields().len()].to_vec();
        let output = RecordBatch::try_new_with_options(self.output.clone(), outputs, &count)?;
        let Some(predicate) = &self.bound.predicate else { return Ok(output) };
        let passed = predicate.evaluate(&read)?.into_array(read.num_rows())?;
        Ok(filter_record_batch(&output, as_boolean_array(&passed)?)?)
    }
}

//! Judges how many rows each part of a plan gives, from the caches' sizes and a sample of their rows.

use std::collections::{HashMap, HashSet};

use wasmgrid_expr::{ColumnId, Comparison, Constant, Expr, Function, Meter, Program, from_column};
use wasmgrid_model::GroupId;
use wasmgrid_store::{Rows, Snapshot};

use super::Facts;
use crate::access::Access;
use crate::exec::{hashes, now_micros};
use crate::plan::{ExprExt, Join, JoinKey, JoinKind, Method, Op, Plan, Scan};

/// The guess at the rows of one affinity key, where the key has more columns.
pub const FAMILY_ROWS: f64 = 4.0;
const SAMPLE_ROWS: usize = 2048;
/// A sample can miss what a filter finds elsewhere, so it is not believed below this share.
const SAMPLED_SHARE_MIN: f64 = 0.002;

pub struct Estimator<'a> {
    pub(super) facts: &'a Facts<'a>,
    pub(super) columns: HashMap<ColumnId, Values>,
    /// The caches that are at hand everywhere.
    pub(super) everywhere: HashSet<wasmgrid_model::CacheId>,
    /// Whether the plan has a choice to make that is worth a sample.
    samples: bool,
}

/// What is known of a column's values, before any filter.
#[derive(Clone, Copy)]
pub struct Values {
    pub distinct: f64,
    /// Whether that is a count, and not only the most that there can be.
    pub counted: bool,
    /// The rows of its cache.
    pub rows: f64,
    /// The group that places its rows by it.
    pub places: Option<GroupId>,
}

impl<'a> Estimator<'a> {
    pub fn new(facts: &'a Facts<'a>, plan: &Plan) -> Self {
        let has_choice = |node: &Plan| {
            matches!(&node.op, Op::Join(_)) || matches!(&node.op, Op::Aggregate(it) if !it.keys.is_empty())
        };
        Self { facts, columns: HashMap::new(), everywhere: HashSet::new(), samples: plan.nodes().any(has_choice) }
    }

    /// The plan with its joins in a good order, and its rows judged.
    pub fn order(&mut self, mut plan: Plan) -> Plan {
        if matches!(plan.op, Op::Join(Join { kind: JoinKind::Inner, method: Method::BuildRight, .. })) {
            return self.order_inner(plan);
        }
        plan = plan.map_inputs(|input| self.order(input));
        plan.rows = self.rows(&plan).clamp(1.0, 1e30);
        match &plan.op {
            Op::Join(Join { kind: JoinKind::Semi | JoinKind::Anti, method: Method::BuildRight, .. }) => sink(plan),
            _ => choose_side(plan),
        }
    }

    fn rows(&mut self, plan: &Plan) -> f64 {
        let input = plan.inputs.first().map_or(1.0, |input| input.rows);
        match &plan.op {
            Op::Scan(scan) => self.scanned(scan),
            Op::View(..) => plan.rows,
            Op::Work(..) => 100.0,
            Op::Values(_, rows) => rows.len() as f64,
            Op::Expand(expand) => match expand.series[0].arguments[..] {
                [Expr::Constant(Constant::Int(first), _), Expr::Constant(Constant::Int(last), _), _] => {
                    input * (last.abs_diff(first) as f64 + 1.0)
                }
                _ => input * 10.0,
            },
            Op::Filter(conditions) => input * conditions.iter().map(|it| self.share(it)).product::<f64>(),
            Op::Compute(columns) => {
                columns.iter().for_each(|(column, value)| self.inherit(column.id, value));
                input
            }
            Op::Aggregate(aggregate) => {
                aggregate.keys.iter().for_each(|(column, value)| self.inherit(column.id, value));
                let used: crate::plan::ColumnSet = aggregate.keys.iter().flat_map(|(_, key)| key.columns()).collect();
                used.iter().map(|id| self.columns.get(id).map_or(input, |it| it.distinct)).product::<f64>().min(input)
            }
            Op::Join(join) => self.joined(join, &plan.inputs[0], &plan.inputs[1]),
            Op::Limit(limit, _) => match limit.count {
                Expr::Constant(Constant::Int(count), _) => input.min(count as f64),
                _ => input,
            },
            Op::Union(_) => plan.inputs.iter().map(|input| input.rows).sum(),
            Op::Recursive(..) => input + 10.0 * plan.inputs[1].rows,
            Op::Window(_)
            | Op::Sort(..)
            | Op::Keep(..)
            | Op::Once
            | Op::EachPartition(_)
            | Op::Write(_)
            | Op::Exchange(_) => input,
        }
    }

    pub(super) fn values(&self, value: &Expr) -> Option<Values> {
        self.columns.get(&value.as_column()?).copied()
    }

    fn inherit(&mut self, column: ColumnId, value: &Expr) {
        self.columns.extend(self.values(value).map(|values| (column, values)));
    }

    /// The guess at the share of rows for which a condition holds.
    pub(super) fn share(&self, condition: &Expr) -> f64 {
        let one = |values: &[Expr]| {
            values.iter().find_map(|it| self.values(it)).filter(|it| it.counted).map_or(0.1, |it| 1.0 / it.distinct)
        };
        match condition {
            Expr::Call(Function::Compare(Comparison::Eq) | Function::Same, values, _) => one(values),
            Expr::Call(Function::InList, values, _) => (one(&values[..1]) * (values.len() - 1) as f64).min(1.0),
            Expr::Call(Function::IsNull, ..) => 0.1,
            Expr::Call(Function::Compare(Comparison::Ne), ..) => 0.9,
            Expr::Call(Function::Not, parts, _) => 1.0 - self.share(&parts[0]).min(0.9),
            Expr::Call(Function::And, parts, _) => parts.iter().map(|part| self.share(part)).product(),
            Expr::Call(Function::Or, parts, _) => parts.iter().map(|part| self.share(part)).sum::<f64>().min(1.0),
            _ => 0.4,
        }
    }

    /// How many values some columns that are equated can have between them, if the least of their sides has these rows.
    pub(super) fn domain<'e>(&self, equated: impl IntoIterator<Item = &'e Expr>, rows: f64) -> f64 {
        let known: Vec<Values> = equated.into_iter().filter_map(|value| self.values(value)).collect();
        let counted = known.iter().filter(|it| it.counted).map(|it| it.distinct).reduce(f64::max);
        counted.or(known.iter().map(|it| it.distinct).reduce(f64::min)).unwrap_or(rows).max(1.0)
    }

    fn joined(&self, join: &Join, left: &Plan, right: &Plan) -> f64 {
        let (columns, least) = (right.column_set(), left.rows.min(right.rows));
        let (mut domain, mut share) = (1.0_f64, 1.0);
        for condition in &join.condition {
            match JoinKey::of(condition, &columns) {
                Some(key) => domain = domain.max(self.domain([&key.left, &key.right], least)),
                None => share *= self.share(condition),
            }
        }
        let matches = right.rows / domain * share;
        match join.kind {
            JoinKind::Inner => left.rows * matches,
            JoinKind::Left => left.rows * matches.max(1.0),
            JoinKind::Full => (left.rows * matches.max(1.0)).max(right.rows),
            JoinKind::Semi => left.rows * matches.min(1.0),
            JoinKind::Anti => left.rows * (1.0 - matches).max(0.3),
            JoinKind::Mark(..) => left.rows,
        }
    }

    fn scanned(&mut self, scan: &Scan) -> f64 {
        let (size, schema) = ((self.facts.size)(&scan.cache), &scan.cache.schema);
        let rows = (size.rows as f64).max(1.0);
        self.everywhere.extend(size.everywhere.then_some(scan.cache.id));
        for &(column, at) in &scan.read {
            let (counted, is_affinity) = (schema.key == [at], at == schema.affinity);
            let distinct = if is_affinity && !counted { (rows / FAMILY_ROWS).max(1.0) } else { rows };
            let places = (is_affinity && !size.everywhere).then_some(scan.cache.group);
            self.columns.insert(column.id, Values { distinct, counted, rows, places });
        }
        let filters: Vec<Expr> = scan
            .filters
            .iter()
            .filter_map(|it| it.resolve(self.facts.parameters, now_micros(), &|_| None).ok())
            .collect();
        if let Some(keys) = Access::new(scan, &filters).keys {
            return rows.min(keys.len() as f64 * if schema.key.len() == 1 { 1.0 } else { FAMILY_ROWS });
        }
        let sampled = size.sample.filter(|_| self.samples).and_then(|sample| self.sample(scan, &sample, &filters));
        rows * sampled.unwrap_or_else(|| filters.iter().map(|filter| self.share(filter)).product())
    }

    /// Counts the values of the columns that have few, and gives the share of rows that pass the filters.
    fn sample(&mut self, scan: &Scan, sample: &Snapshot, filters: &[Expr]) -> Option<f64> {
        let (ids, positions): (Vec<ColumnId>, Vec<u16>) = scan.read.iter().map(|(column, at)| (column.id, *at)).unzip();
        let mut cursor = sample.scan(scan.cache.id, &positions, Rows::All).ok().filter(|_| !ids.is_empty())?;
        let mut batch = cursor.batch();
        cursor.fill(&mut batch, SAMPLE_ROWS);
        let rows = Some(batch.len()).filter(|rows| *rows > 0)?;
        let arrays: Vec<_> = batch.columns.into_iter().map(from_column).collect();
        for (id, array) in ids.iter().zip(&arrays) {
            let distinct = hashes(std::slice::from_ref(array), rows).ok()?.into_iter().collect::<HashSet<u64>>().len();
            let values = self.columns.get_mut(id)?;
            if values.places.is_none() && !values.counted && (distinct * 2 <= rows || rows as f64 >= values.rows) {
                (values.distinct, values.counted) = (distinct as f64, true);
            }
        }
        let started = std::time::Instant::now();
        let check = || match started.elapsed().as_millis() {
            ..5 => Ok(()),
            _ => Err(wasmgrid_model::Error::job_failed("too slow to sample")),
        };
        let program = Program::new(&[Expr::and(filters.to_vec())], &ids).ok()?;
        let passed =
            program.run(&arrays, rows, &Meter { bytes_max: wasmgrid_store::BATCH_BYTES, check: &check }).ok()?;
        let passed = arrow_array::cast::AsArray::as_boolean(&passed[0]).true_count();
        Some(((passed as f64).max(0.5) / rows as f64).max(SAMPLED_SHARE_MIN))
    }
}

/// Has a join hold its left side where that is much the smaller.
fn choose_side(mut plan: Plan) -> Plan {
    if let Op::Join(join) = &mut plan.op
        && join.method == Method::BuildRight
        && !matches!(join.kind, JoinKind::Mark(_, Some(_)))
        && !join.condition.is_empty()
        && plan.inputs[0].rows * 2.0 < plan.inputs[1].rows
    {
        join.method = Method::BuildLeft;
    }
    plan
}

/// Moves a semi or anti join down the inner joins of its left side, to where it has the fewest rows to test.
fn sink(mut plan: Plan) -> Plan {
    let used = &plan.op.exprs().into_iter().flat_map(Expr::columns).collect::<crate::plan::ColumnSet>()
        & &plan.inputs[0].column_set();
    let side = |node: &Plan| match &node.op {
        Op::Join(Join { kind: JoinKind::Inner, method: Method::BuildRight, .. }) => {
            node.inputs.iter().position(|input| used.is_subset(&input.column_set()))
        }
        _ => None,
    };
    let left = &plan.inputs[0];
    let mut below = std::iter::successors(Some(left), |node| Some(&node.inputs[side(node)?])).skip(1);
    let Some(at) = side(left).filter(|_| !plan.op.is_volatile() && below.any(|node| node.rows <= left.rows)) else {
        return choose_side(plan);
    };
    let (share, right, mut left) = (plan.rows / plan.inputs[0].rows, plan.inputs.remove(1), plan.inputs.remove(0));
    let tested = left.inputs.remove(at);
    let rows = (tested.rows * share).max(1.0);
    left.inputs.insert(at, sink(Plan { rows, ..Plan::new(plan.op, [tested, right]) }));
    if left.inputs[0].rows < left.inputs[1].rows {
        left.inputs.swap(0, 1);
    }
    Plan { rows: plan.rows, ..Plan::new(left.op, left.inputs) }
}

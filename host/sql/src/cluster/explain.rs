//! The answer to `EXPLAIN`: one column, with a row for each line.

use std::time::Duration;

use wasmgrid_expr::Expr;
use wasmgrid_model::{ClusterMap, Result};
use wasmgrid_net::message::SqlTerms;
use wasmgrid_record::{Batch, Type, ValueRef};

use super::Engine;
use super::planned::{Planned, access, sample};
use crate::plan::Scan;

/// What a run for `EXPLAIN ANALYZE` took.
pub struct Measures {
    pub rows: u64,
    pub elapsed: Duration,
    pub rows_read: u64,
    pub bytes_moved: u64,
}

/// Tells how a plan reads and joins, and then shows its operators.
pub fn explain(
    engine: &Engine,
    map: &ClusterMap,
    plan: &Planned,
    terms: &SqlTerms,
    parameters: &[Expr],
    measures: Option<Measures>,
) -> Result<Batch> {
    let mut lines = Vec::new();
    if let Some(Measures { rows, elapsed, rows_read, bytes_moved }) = measures {
        lines.push(format!("Rows returned: {rows}"));
        lines.push(format!("Rows read: {rows_read}"));
        lines.push(format!("Bytes moved between nodes: {bytes_moved}"));
        lines.push(format!("Time: {elapsed:.1?}"));
    }
    for scan in plan.plan.scans() {
        lines.push(format!("Scan of {}: {}", scan.cache.name, reading(engine, map, scan, terms, parameters)?));
    }
    lines.extend(plan.joins.iter().cloned());
    lines.push(String::new());
    plan.labels.tree(&plan.plan, 0, &mut lines);
    let mut rows = Batch::new([Type::Text]);
    lines.iter().try_for_each(|line| rows.columns[0].push(ValueRef::Text(line)))?;
    Ok(rows)
}

/// How a scan finds its rows, and where.
fn reading(engine: &Engine, map: &ClusterMap, scan: &Scan, terms: &SqlTerms, parameters: &[Expr]) -> Result<String> {
    let (cache, access) = (&scan.cache, access(scan, parameters, terms.now_micros)?);
    let index = sample(engine, map, cache).map(|sample| access.index(cache, &sample)).transpose()?.flatten();
    let how = match index {
        _ if access.keys.is_some() => format!("by affinity key `{}`", cache.schema.affinity_column().name),
        Some(index) => format!("by the index on `{}`", cache.schema.column(index.column).name),
        None => "all rows".to_owned(),
    };
    let group = map.group(cache.group)?;
    if group.replicated {
        return Ok(format!("{how}, from the node's own copy"));
    }
    let read = terms.nodes.iter().flat_map(|(_, partitions)| partitions).filter(|at| at.group == group.id).count();
    Ok(format!("{how}, in {read} of {} partitions", group.partition_count()))
}

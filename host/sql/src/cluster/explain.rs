//! The answer to `EXPLAIN`: one column, with a row for each line.

use std::time::Duration;

use datafusion::common::ScalarValue;
use datafusion::physical_plan::displayable;
use datafusion_distributed::display_plan_ascii;
use wasmgrid_model::{ClusterMap, Result};
use wasmgrid_net::message::{Response, SqlResponse, SqlTerms};
use wasmgrid_record::{Batch, Type, ValueRef};

use super::Engine;
use super::leaf::{LeafExec, parts};
use super::plan::{Plan, sample_index};
use crate::error::unwrap;
use crate::scan::ScanExec;
use crate::session::Exec;

/// What a run for `EXPLAIN ANALYZE` took.
pub struct Measures {
    pub rows: u64,
    pub elapsed: Duration,
    pub rows_read: u64,
    pub bytes_moved: u64,
}

/// Tells how a plan reads and joins, and then shows it as it is `staged`.
pub fn explain(
    engine: &Engine,
    map: &ClusterMap,
    plan: &Plan,
    staged: &Exec,
    terms: &SqlTerms,
    parameters: &[ScalarValue],
    measures: Option<Measures>,
) -> Result<Response> {
    let mut lines = Vec::new();
    if let Some(Measures { rows, elapsed, rows_read, bytes_moved }) = measures {
        lines.push(format!("Rows returned: {rows}"));
        lines.push(format!("Rows read: {rows_read}"));
        lines.push(format!("Bytes moved between nodes: {bytes_moved}"));
        lines.push(format!("Time: {elapsed:.1?}"));
    }
    for scan in plan.scans() {
        lines.push(format!("Scan of {}: {}", scan.cache.name, reading(engine, map, scan, terms, parameters)?));
    }
    lines.extend(plan.joins.iter().cloned());
    lines.push(String::new());
    lines.extend(display_plan_ascii(&**staged, false).lines().map(|line| line.trim_end().to_owned()));
    for leaf in parts::<LeafExec>(&plan.exec) {
        lines.push(format!("Leaf {}", leaf.number));
        lines.extend(displayable(&*leaf.plan).indent(false).to_string().lines().map(|line| format!("  {line}")));
    }
    let mut rows = Batch::new([Type::Text]);
    lines.iter().try_for_each(|line| rows.columns[0].push(ValueRef::Text(line)))?;
    Ok(SqlResponse::Rows { names: vec!["plan".to_owned()], rows }.into())
}

/// How a scan finds its rows, and where.
fn reading(
    engine: &Engine,
    map: &ClusterMap,
    scan: &ScanExec,
    terms: &SqlTerms,
    parameters: &[ScalarValue],
) -> Result<String> {
    let (cache, bound) = (&scan.cache, scan.bind(parameters).map_err(unwrap)?);
    let how = match sample_index(engine, map, cache, &bound.access) {
        _ if bound.access.keys.is_some() => format!("by affinity key `{}`", cache.schema.affinity_column().name),
        Some((column, _)) => format!("by the index on `{}`", cache.schema.column(column).name),
        None => "all rows".to_owned(),
    };
    let group = map.group(cache.group)?;
    if group.replicated {
        return Ok(format!("{how}, from the node's own copy"));
    }
    let read = terms.nodes.iter().flat_map(|(_, partitions)| partitions).filter(|at| at.group == group.id).count();
    Ok(format!("{how}, in {read} of {} partitions", group.partition_count()))
}

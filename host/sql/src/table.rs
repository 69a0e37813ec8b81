//! A cache as DataFusion's planner sees it.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Constraint, Constraints};
use datafusion::datasource::DefaultTableSource;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan, TableType};
use wasmgrid_model::CacheDef;
use wasmgrid_store::arrow::data_type;

use crate::error::Fused;
use crate::scan::ScanExec;
use crate::session::Exec;

#[derive(Debug)]
pub struct CacheTable {
    pub cache: Arc<CacheDef>,
    /// About how many rows the query can see.
    pub rows: u64,
    schema: SchemaRef,
    key: Constraints,
}

impl CacheTable {
    pub fn new(cache: Arc<CacheDef>, rows: u64) -> Self {
        let key = Constraint::PrimaryKey(cache.schema.key.iter().map(|&at| at.into()).collect());
        let schema = schema_of(&cache, &cache.schema.all());
        Self { cache, rows, schema, key: Constraints::new_unverified(vec![key]) }
    }

    /// The cache that a scan reads, if it reads one.
    pub fn of(scan: &TableScan) -> Option<&Self> {
        scan.source.downcast_ref::<DefaultTableSource>()?.table_provider.downcast_ref()
    }

    /// Reads these columns of the rows that pass the filters.
    pub fn plan_scan(&self, projection: Option<&Vec<usize>>, filters: &[Expr]) -> Fused<ScanExec> {
        let schema = &self.cache.schema;
        let outputs = projection.map_or_else(|| schema.all(), |columns| columns.iter().map(|&at| at as u16).collect());
        let filters = filters.iter().cloned().map(unnormalize_col).collect();
        ScanExec::new(self.cache.clone(), outputs, filters, self.rows)
    }
}

/// These columns of a cache, named in lower case.
pub fn schema_of(cache: &CacheDef, columns: &[u16]) -> SchemaRef {
    let field = |&at: &u16| {
        let column = cache.schema.column(at);
        Field::new(column.name.to_ascii_lowercase(), data_type(column.ty), column.nullable)
    };
    Arc::new(Schema::new(columns.iter().map(field).collect::<Vec<_>>()))
}

#[async_trait]
impl TableProvider for CacheTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn constraints(&self) -> Option<&Constraints> {
        Some(&self.key)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Fused<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Exact; filters.len()])
    }

    async fn scan(
        &self,
        _: &dyn Session,
        columns: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Fused<Exec> {
        Ok(Arc::new(self.plan_scan(columns, filters)?))
    }
}

//! From a syntax tree to an optimized logical plan.

use std::cell::RefCell;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{ScalarValue, TableReference};
use datafusion::datasource::cte_worktable::CteWorkTable;
use datafusion::datasource::provider_as_source;
use datafusion::execution::context::SQLOptions;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, TypePlanner};
use datafusion::logical_expr::{
    AggregateUDF, Expr, HigherOrderUDF, LogicalPlan, ScalarUDF, TableSource, Volatility, WindowUDF,
};
use datafusion::sql::planner::{PlannerContext, SqlToRel};
use datafusion::sql::sqlparser::ast::{self, Statement};
use wasmgrid_model::{CacheDef, Error, Result};
use wasmgrid_record::Type;
use wasmgrid_store::arrow::data_type;

use crate::error::{Fused, unwrap, wrap};
use crate::output::column_names;
use crate::parse::{Mode, parse, read_only};
use crate::session::SINGLE;
use crate::table::CacheTable;

/// A query, ready for physical planning.
pub struct Logical {
    pub plan: LogicalPlan,
    pub mode: Mode,
    /// The names of the result's columns.
    pub names: Vec<String>,
    /// The caches that it names.
    pub caches: Vec<Arc<CacheDef>>,
    /// Whether its plan is right at a later time, and for other parameters of the same types.
    pub reusable: bool,
}

/// A table as a query names it, in lower case.
pub enum Name<'a> {
    Cache(&'a str),
    /// A view in `sys`.
    View(&'a str),
}

/// Finds a table.
pub type Find<'a> = dyn FnMut(Name<'_>) -> Result<Arc<dyn TableProvider>> + 'a;

impl Logical {
    pub fn new(text: &str, parameters: &[ScalarValue], find: &mut Find<'_>) -> Result<Self> {
        let parsed = parse(text)?;
        if parsed.parameters != parameters.len() {
            let (wanted, given) = (parsed.parameters, parameters.len());
            return Err(Error::refused(format!("the query takes {wanted} parameters, but got {given}; bind one each")));
        }
        let field = |value: &ScalarValue| Some(Arc::new(Field::new("", value.data_type(), true)));
        let mut context = PlannerContext::new().with_prepare_param_data_types(parameters.iter().map(field).collect());
        let catalog = Catalog { find: RefCell::new(find), found: RefCell::default() };
        let statement = Statement::Query(parsed.query);
        let plan =
            SqlToRel::new(&catalog).sql_statement_to_plan_with_context(statement, &mut context).map_err(unwrap)?;
        let queries_only = SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
        queries_only.verify_plan(&plan).map_err(|_| read_only())?;

        let found = catalog.found.into_inner();
        let caches: Vec<_> =
            found.iter().filter_map(|table| Some(table.downcast_ref::<CacheTable>()?.cache.clone())).collect();
        let names = column_names(&plan, &caches, &parsed.spelling)?;
        let timeless =
            caches.len() == found.len() && !is_recursive(&plan) && !has_expr(&plan, |_| true, reads_the_clock);
        let (plan, general) = optimize(plan, parameters).map_err(unwrap)?;
        Ok(Self { plan, mode: parsed.mode, names, caches, reusable: timeless && general })
    }
}

/// Whether a plan has a recursive common table expression.
pub fn is_recursive(plan: &LogicalPlan) -> bool {
    has_node(plan, |node| matches!(node, LogicalPlan::RecursiveQuery(_)))
}

/// The optimized plan, and whether it is free of the parameters' values. It is if they all end up in the filters
/// of scans, which fill them in when they run.
fn optimize(plan: LogicalPlan, parameters: &[ScalarValue]) -> Fused<(LogicalPlan, bool)> {
    let mut state = SINGLE.clone();
    state.mark_start_execution();
    if parameters.is_empty() {
        return Ok((state.optimize(&plan)?, true));
    }
    let is_parameter = |expr: &Expr| matches!(expr, Expr::Placeholder(_));
    let may_sink =
        !has_expr(&plan, |node| !matches!(node, LogicalPlan::Filter(_) | LogicalPlan::Join(_)), is_parameter);
    if may_sink
        && !parameters.iter().any(ScalarValue::is_null)
        && let Ok(general) = state.optimize(&plan)
        && !has_expr(&general, |node| !matches!(node, LogicalPlan::TableScan(_)), is_parameter)
    {
        return Ok((general, true));
    }
    Ok((state.optimize(&plan.with_param_values(parameters.to_vec())?)?, false))
}

/// `now()` and its like become constants of the plan.
fn reads_the_clock(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.func.signature().volatility == Volatility::Stable)
}

fn has_node(plan: &LogicalPlan, test: impl Fn(&LogicalPlan) -> bool) -> bool {
    let visit = |node: &LogicalPlan| Ok(if test(node) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue });
    !matches!(plan.apply_with_subqueries(visit), Ok(TreeNodeRecursion::Continue))
}

/// Whether one of the nodes that pass `within` has an expression with a part that passes `test`.
fn has_expr(plan: &LogicalPlan, within: fn(&LogicalPlan) -> bool, test: fn(&Expr) -> bool) -> bool {
    let holds = |expr: &Expr| expr.exists(|part| Ok(test(part))).unwrap_or(true);
    has_node(plan, |node| within(node) && node.expressions().iter().any(holds))
}

/// All that a query can name: caches, views and functions, but no file, variable or table function.
struct Catalog<'a, 'b> {
    find: RefCell<&'a mut Find<'b>>,
    found: RefCell<Vec<Arc<dyn TableProvider>>>,
}

impl ContextProvider for Catalog<'_, '_> {
    fn get_table_source(&self, name: TableReference) -> Fused<Arc<dyn TableSource>> {
        let name = match &name {
            TableReference::Bare { table } => Name::Cache(table),
            TableReference::Partial { schema, table } if &**schema == "sys" => Name::View(table),
            _ => return Err(wrap(Error::not_found(format!("no table `{name}`; name a cache, or a view in `sys`")))),
        };
        let table = self.find.borrow_mut()(name).map_err(wrap)?;
        self.found.borrow_mut().push(table.clone());
        Ok(provider_as_source(table))
    }

    fn create_cte_work_table(&self, name: &str, schema: SchemaRef) -> Fused<Arc<dyn TableSource>> {
        Ok(provider_as_source(Arc::new(CteWorkTable::new(name, schema))))
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        SINGLE.expr_planners()
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(Arc::new(ColumnTypes))
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        SINGLE.scalar_functions().get(name).filter(|_| !crate::exact::is_internal(name)).cloned()
    }

    fn get_higher_order_meta(&self, _: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        SINGLE.aggregate_functions().get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        SINGLE.window_functions().get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        SINGLE.config_options()
    }

    fn udf_names(&self) -> Vec<String> {
        SINGLE.scalar_functions().keys().filter(|name| !crate::exact::is_internal(name)).cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        SINGLE.aggregate_functions().keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        SINGLE.window_functions().keys().cloned().collect()
    }
}

/// Gives a type's name in a cast the meaning that it has in a cache.
#[derive(Debug)]
struct ColumnTypes;

impl TypePlanner for ColumnTypes {
    fn plan_type_field(&self, name: &ast::DataType) -> Fused<Option<FieldRef>> {
        let ty = match name {
            ast::DataType::Int(_) | ast::DataType::Integer(_) => Type::Int,
            ast::DataType::Float(_) | ast::DataType::Real => Type::Float,
            ast::DataType::Bytes(_) => Type::Bytes,
            ast::DataType::Timestamp(None, _) => Type::Timestamp,
            _ => return Ok(None),
        };
        Ok(Some(Arc::new(Field::new("", data_type(ty), true))))
    }
}

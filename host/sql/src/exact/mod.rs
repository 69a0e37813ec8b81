//! Makes a query's answer exact or an error.
//!
//! Left alone, DataFusion wraps integers and sums, divides a float by zero, rounds a float to compare it with a
//! decimal, takes every row of a scalar subquery, and builds text of any size. These rules rewrite the logical plan,
//! so they also hold where constants are folded, and on the nodes that a plan is sent to.

mod functions;

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::expr::{ScalarFunction, WindowFunctionDefinition};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, Subquery, cast, col, lit,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::resolve_grouping_function::ResolveGroupingFunction;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;

use self::functions::Guard;
pub use self::functions::{functions, is_internal};
use crate::error::Fused;

/// A sum of decimals with up to this many digits cannot leave 128 bits in any query's time.
const NARROW_SUM_DIGITS_MAX: u8 = 24;

/// DataFusion's analyzer rules, with ours around its type coercion.
pub fn rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    vec![
        Arc::new(ResolveGroupingFunction::new()),
        Arc::new(Rule::BeforeCoercion),
        Arc::new(TypeCoercion::new()),
        Arc::new(Rule::AfterCoercion),
    ]
}

#[derive(Debug)]
enum Rule {
    BeforeCoercion,
    AfterCoercion,
}

impl AnalyzerRule for Rule {
    fn name(&self) -> &str {
        "exact"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Fused<LogicalPlan> {
        let node = |node: LogicalPlan| match self {
            Self::BeforeCoercion => rewrite(node, |expr, schema| match expr {
                Expr::ScalarSubquery(subquery) => one_row(subquery),
                expr => prefer_floats(expr, schema),
            }),
            Self::AfterCoercion => {
                let before = node.schema().clone();
                rewrite(node, guard)?.map_data(|node| narrow_sums(node, &before))
            }
        };
        Ok(plan.transform_up_with_subqueries(node)?.data)
    }
}

/// Rewrites each part of each of a node's expressions, and keeps its columns' names.
fn rewrite(
    node: LogicalPlan,
    rule: fn(Expr, &DFSchema) -> Fused<Transformed<Expr>>,
) -> Fused<Transformed<LogicalPlan>> {
    let (schema, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
    let whole = |expr: Expr| {
        let name = (!matches!(expr, Expr::GroupingSet(_))).then(|| names.save(&expr));
        let rewritten = expr.transform_up(|part| rule(part, &schema))?;
        Ok(match name {
            Some(name) if rewritten.transformed => rewritten.update_data(|expr| name.restore(expr)),
            _ => rewritten,
        })
    };
    node.map_expressions(whole)?.map_data(LogicalPlan::recompute_schema)
}

/// Where floats and decimals meet, both are floats.
fn prefer_floats(expr: Expr, schema: &DFSchema) -> Fused<Transformed<Expr>> {
    const UNIFYING: [&str; 5] = ["coalesce", "nullif", "nvl", "greatest", "least"];
    let unifies = match &expr {
        Expr::BinaryExpr(it) => !it.op.is_logic_operator(),
        Expr::ScalarFunction(call) => UNIFYING.contains(&call.name()),
        other => matches!(other, Expr::Between(_) | Expr::InList(_) | Expr::Case(_)),
    };
    let is = |part: &Expr, test: fn(&DataType) -> bool| part.get_type(schema).is_ok_and(|ty| test(&ty));
    let find = |part: &Expr| {
        Ok(if is(part, DataType::is_floating) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    if !unifies || expr.apply_children(find)? != TreeNodeRecursion::Stop {
        return Ok(Transformed::no(expr));
    }
    expr.map_children(|part| {
        Ok(if is(&part, DataType::is_decimal) {
            Transformed::yes(cast(part, DataType::Float64))
        } else {
            Transformed::no(part)
        })
    })
}

/// Has a scalar subquery count its rows, and fail on more than one.
fn one_row(subquery: Subquery) -> Fused<Transformed<Expr>> {
    let columns = subquery.subquery.schema().columns();
    let ([column], None | Some(2..)) = (&columns[..], subquery.subquery.max_rows()) else {
        return Ok(Transformed::no(Expr::ScalarSubquery(subquery)));
    };
    let totals =
        [count(lit(1i64)).alias("__rows"), first_value(Expr::Column(column.clone()), Vec::new()).alias("__value")];
    let only = Guard::OneRow.call(vec![col("__value"), col("__rows")]).alias(&column.name);
    let plan =
        LogicalPlanBuilder::from(subquery.subquery).aggregate([] as [Expr; 0], totals)?.project([only])?.build()?;
    Ok(Transformed::yes(Expr::ScalarSubquery(Subquery { subquery: Arc::new(plan), ..subquery })))
}

/// Replaces an operation that could wrap, divide by zero or grow without bound by one that fails instead.
fn guard(mut expr: Expr, schema: &DFSchema) -> Fused<Transformed<Expr>> {
    let summed = match &mut expr {
        Expr::AggregateFunction(call) if call.func.name() == "sum" => call.params.args.first_mut(),
        Expr::WindowFunction(call) => match &call.fun {
            WindowFunctionDefinition::AggregateUDF(function) if function.name() == "sum" => {
                call.params.args.first_mut()
            }
            _ => None,
        },
        _ => None,
    };
    if let Some(term) = summed {
        let widened = widen(term, schema)?;
        return Ok(Transformed::new_transformed(expr, widened));
    }
    let guard = match &expr {
        Expr::BinaryExpr(BinaryExpr { op, .. }) if Guard::OPERATORS.contains(op) => {
            let ty = expr.get_type(schema)?;
            let risky = match op {
                Operator::StringConcat => true,
                Operator::Divide | Operator::Modulo => ty.is_floating(),
                _ => {
                    ty.is_integer()
                        && expr.apply_children(|part| stop_unless_of(part, &ty, schema))? == TreeNodeRecursion::Continue
                }
            };
            risky.then_some(Guard::Operator(*op))
        }
        Expr::Negative(number) => number.get_type(schema)?.is_integer().then_some(Guard::Negative),
        Expr::ScalarFunction(call) => Guard::of_text_function(call.name()),
        _ => None,
    };
    Ok(match (guard, expr) {
        (Some(guard), Expr::BinaryExpr(it)) => Transformed::yes(guard.chain(*it.left, *it.right)),
        (Some(guard), Expr::Negative(number)) => Transformed::yes(guard.call(vec![*number])),
        (Some(guard), Expr::ScalarFunction(ScalarFunction { args, .. })) => Transformed::yes(guard.call(args)),
        (_, expr) => Transformed::no(expr),
    })
}

/// The difference of two dates is an integer too, but it cannot wrap.
fn stop_unless_of(part: &Expr, ty: &DataType, schema: &DFSchema) -> Fused<TreeNodeRecursion> {
    Ok(if part.get_type(schema)? == *ty { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Stop })
}

/// Casts a sum's term to a type in which no order of adding can wrap, and says whether it had to.
fn widen(term: &mut Expr, schema: &DFSchema) -> Fused<bool> {
    let wide = match term.get_type(schema)? {
        DataType::Decimal128(digits, scale) if digits > NARROW_SUM_DIGITS_MAX => DataType::Decimal256(66, scale),
        ty if ty.is_integer() => DataType::Decimal128(28, 0),
        _ => return Ok(false),
    };
    *term = cast(std::mem::take(term), wide);
    Ok(true)
}

/// Casts the widened sums of a node back to the types that they had, which fails if one does not fit.
fn narrow_sums(node: LogicalPlan, before: &DFSchema) -> Fused<LogicalPlan> {
    let types = |schema: &DFSchema| schema.fields().iter().map(|field| field.data_type().clone()).collect::<Vec<_>>();
    if !matches!(node, LogicalPlan::Aggregate(_) | LogicalPlan::Window(_)) || types(node.schema()) == types(before) {
        return Ok(node);
    }
    let restore = |((column, now), then): ((Column, DataType), DataType)| match now == then {
        true => Expr::Column(column),
        false => cast(Expr::Column(column.clone()), then).alias_qualified(column.relation, column.name),
    };
    let columns: Vec<Expr> =
        node.schema().columns().into_iter().zip(types(node.schema())).zip(types(before)).map(restore).collect();
    Ok(LogicalPlan::Projection(datafusion::logical_expr::Projection::try_new(columns, Arc::new(node))?))
}

//! Calls that look at more than one row, and the aggregates among them.

use wasmgrid_expr::sqlparser::ast::{self, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments};
use wasmgrid_expr::{Expr, Function, Numeric, PgKind, PgType, Places, SqlType, call, cast, unknown_function};
use wasmgrid_model::{Error, Result, SqlState};
use wasmgrid_record::Decimal;

use super::clause::{Allowed, Clause};
use super::expand::EXPANDING;
use super::query::Ordering;
use super::system::SYSTEM_FUNCTIONS;
use super::window::WINDOW_FUNCTIONS;
use super::{Typed, parts, quote, refuse_any, typed, unsupported};
use crate::plan::{AggregateCall, Aggregator, Column, Op, SortKey, Statistic};

const STATISTICS: [(&str, Statistic); 17] = [
    ("variance", Statistic::Variance { sample: true }),
    ("var_samp", Statistic::Variance { sample: true }),
    ("var_pop", Statistic::Variance { sample: false }),
    ("stddev", Statistic::Deviation { sample: true }),
    ("stddev_samp", Statistic::Deviation { sample: true }),
    ("stddev_pop", Statistic::Deviation { sample: false }),
    ("covar_samp", Statistic::Covariance { sample: true }),
    ("covar_pop", Statistic::Covariance { sample: false }),
    ("corr", Statistic::Correlation),
    ("regr_slope", Statistic::Slope),
    ("regr_intercept", Statistic::Intercept),
    ("regr_r2", Statistic::Determination),
    ("regr_avgx", Statistic::MeanX),
    ("regr_avgy", Statistic::MeanY),
    ("regr_sxx", Statistic::SquaresX),
    ("regr_syy", Statistic::SquaresY),
    ("regr_sxy", Statistic::Products),
];

const AGGREGATES: [&str; 18] = [
    "count",
    "sum",
    "avg",
    "min",
    "max",
    "bool_and",
    "bool_or",
    "every",
    "bit_and",
    "bit_or",
    "bit_xor",
    "string_agg",
    "array_agg",
    "median",
    "percentile_cont",
    "percentile_disc",
    "mode",
    "regr_count",
];

/// Other dialects' names, and what to write.
const ELSEWHERE: [(&str, &str); 8] = [
    ("approx_distinct", "write count(distinct x)"),
    ("approx_median", "write median(x)"),
    ("approx_percentile_cont", "write percentile_cont(0.9) within group (order by x)"),
    ("quantile_cont", "write percentile_cont(0.9) within group (order by x)"),
    ("mean", "write avg(x)"),
    ("var", "write variance(x)"),
    ("group_concat", "write string_agg(x, ',')"),
    ("any_value", "write min(x)"),
];

/// A call, taken apart.
pub struct Written<'a> {
    pub name: &'a str,
    pub arguments: Vec<&'a ast::Expr>,
    pub star: bool,
    pub distinct: bool,
    pub order: &'a [ast::OrderByExpr],
    pub within_group: &'a [ast::OrderByExpr],
    pub filter: Option<&'a ast::Expr>,
    pub ignore_nulls: bool,
}

/// The aggregates that make up one of SQL's, each with the type of its value.
pub struct Parts {
    pub calls: Vec<(AggregateCall, SqlType)>,
    /// Whether they are the total and the count of a mean.
    mean: bool,
    /// The type of the first argument, if there is one.
    over: Option<PgType>,
}

impl Parts {
    /// The value, from the column of each call.
    pub fn combine(&self, columns: &[Column]) -> Result<Typed> {
        use Aggregator::{Array, BitAnd, BitOr, BitXor, Max, Min, Mode, PercentileDiscrete, Sum};
        let (value, widest) = (columns[0].expr(), PgType::of(columns[0].ty));
        match (self.calls[0].0.function, self.over) {
            _ if self.mean => {}
            // It is a `bigint`, which a quotient shows, where that of `bigint`s is a decimal.
            (Sum, Some(PgType { kind: PgKind::Int2 | PgKind::Int4, .. })) => {
                return Ok((cast(value, SqlType::Int)?, PgKind::Int8.into()));
            }
            (Min | Max | Mode | PercentileDiscrete | BitAnd | BitOr | BitXor, Some(over)) => {
                return Ok((value, over.plain()));
            }
            (Array, Some(over)) => return Ok((value, over.plain().array())),
            _ => return Ok((value, widest)),
        }
        let mut mean = call("/", columns.iter().map(|column| column.expr()).collect())?;
        if let (Expr::Call(_, _, SqlType::Numeric(numeric)), SqlType::Int) =
            (&mut mean, self.calls[0].0.arguments[0].ty())
        {
            numeric.places = Places::Mean;
        }
        Ok((mean, widest))
    }
}

impl Clause<'_, '_> {
    /// The value of a call, unless it is a scalar function's.
    pub fn call(&mut self, function: &ast::Function) -> Result<Option<Typed>> {
        let ([name] | ["pg_catalog" | "information_schema", name]) = parts(&function.name)?[..] else {
            return Ok(None);
        };
        if let Some((_, instead)) = ELSEWHERE.iter().find(|(other, _)| *other == name) {
            return Err(unsupported(format_args!("`{name}`"), instead));
        }
        let is_aggregate = AGGREGATES.contains(&name) || STATISTICS.iter().any(|(other, _)| *other == name);
        let is_window = WINDOW_FUNCTIONS.contains(&name);
        let is_other = name == "grouping" || EXPANDING.contains(&name);
        match &function.over {
            Some(window) if is_aggregate || is_window => self.window(&Written::new(name, function)?, window).map(Some),
            Some(_) => Err(unknown_function(name, &function_names()).context("before OVER")),
            None if is_window => Err(Error::refused(format!("`{name}` is a window function; add OVER (…)"))
                .with_state(SqlState::WRONG_OBJECT_TYPE)),
            None if is_aggregate => self.aggregate(&Written::new(name, function)?).map(Some),
            None if is_other => self.other(&Written::new(name, function)?).map(Some),
            None if SYSTEM_FUNCTIONS.split(' ').any(|known| known == name) => self.system(name, function).map(Some),
            None => Ok(None),
        }
    }

    fn system(&mut self, name: &str, function: &ast::Function) -> Result<Typed> {
        if function.args == FunctionArguments::None {
            return self.binder.system_function(name, &[]);
        }
        let written = Written::new(name, function)?;
        written.check_plain()?;
        let arguments = written.arguments.iter().map(|argument| self.bind(argument)).collect::<Result<Vec<_>>>()?;
        self.binder.system_function(name, &arguments)
    }

    pub fn arguments(&mut self, written: &Written<'_>) -> Result<Vec<Typed>> {
        written.arguments.iter().map(|argument| self.typed(argument)).collect()
    }

    fn other(&mut self, written: &Written<'_>) -> Result<Typed> {
        written.check_plain()?;
        let arguments = self.arguments(written)?;
        if written.name == "grouping" {
            self.require(Allowed::Aggregates, written.name)?;
            if !(1..32).contains(&arguments.len()) {
                return Err(Error::refused("`grouping` takes 1 to 31 keys"));
            }
            let column = self.binder.labels.column("grouping", SqlType::Int);
            self.found.groupings.push((column, arguments.into_iter().map(|(key, _)| key).collect()));
            return Ok((column.expr(), PgKind::Int4.into()));
        }
        self.require(Allowed::Windows, written.name)?;
        let (expand, fields) = self.binder.expansion(written.name, arguments)?;
        let value = match &fields[..] {
            [only] => (only.value.clone(), only.pg_type()),
            [x, n] if written.name == "_pg_expandarray" && x.value.ty() == SqlType::Int => {
                (call("array", vec![x.value.clone(), n.value.clone()])?, PgKind::Record.into())
            }
            _ => {
                return Err(unsupported(
                    format_args!("`{}` of these values in a select list", written.name),
                    "call it in FROM",
                ));
            }
        };
        self.add_step(Op::Expand(expand)).map(|()| value)
    }

    fn aggregate(&mut self, written: &Written<'_>) -> Result<Typed> {
        // These subqueries are run before grouping, so they stand for none that are written outside an aggregate.
        let subqueries = std::mem::take(&mut self.found.subqueries);
        let (first_name, steps) = (self.binder.levels_used.len(), self.found.steps.len());
        let parts = self.narrowed("an aggregate's argument", Allowed::Scalars, |clause| clause.parts(written));
        self.found.subqueries = subqueries;
        // It belongs to the innermost query whose columns it uses.
        let (parts, level) = (parts?, self.binder.scopes.len() - 1);
        let owner = self.binder.levels_used[first_name..].iter().copied().filter(|used| *used <= level).max();
        let outer = owner.filter(|owner| *owner < level);
        if outer.is_none() {
            self.require(Allowed::Aggregates, written.name)?;
        } else if self.found.steps.len() > steps {
            let construct = format_args!("a subquery in a `{}` over only an outer query's columns", written.name);
            return Err(unsupported(construct, "compute it in that query's FROM"));
        }
        let mut columns = Vec::new();
        for (call, ty) in &parts.calls {
            let is_same = |other: &AggregateCall| other == call && !call.arguments.iter().any(Expr::is_volatile);
            if let Some((column, _)) = self.found.aggregates.iter().find(|(_, other)| outer.is_none() && is_same(other))
            {
                columns.push(*column);
                continue;
            }
            let aggregate = (*columns.push_mut(self.result_column(written.name, call, *ty)), call.clone());
            match outer {
                Some(owner) => self.binder.outer_aggregates.push((owner, aggregate)),
                None => self.found.aggregates.push(aggregate),
            }
        }
        parts.combine(&columns)
    }

    pub fn result_column(&mut self, name: &str, call: &AggregateCall, ty: SqlType) -> Column {
        let column = self.binder.column_from(name, ty, call.arguments.first());
        if call.function == Aggregator::Sum && call.arguments[0].ty() == SqlType::Int {
            self.binder.whole.insert(column.id);
        }
        column
    }

    pub fn parts(&mut self, written: &Written<'_>) -> Result<Parts> {
        let name = written.name;
        let is_ordered_set = matches!(name, "percentile_cont" | "percentile_disc" | "mode");
        if is_ordered_set != (written.within_group.len() == 1) || written.within_group.len() > 1 {
            let verb = if is_ordered_set { "needs" } else { "takes no" };
            return Err(Error::refused(format!("`{name}` {verb} WITHIN GROUP (ORDER BY one value)"))
                .with_state(SqlState::WRONG_OBJECT_TYPE));
        }
        refuse_any(&[
            (written.ignore_nulls, "IGNORE NULLS in an aggregate"),
            (written.star && name != "count", "`*` in any aggregate but count"),
            (
                is_ordered_set && (written.distinct || !written.order.is_empty()),
                "DISTINCT or ORDER BY beside WITHIN GROUP",
            ),
        ])?;
        let (mut arguments, mut types): (Vec<_>, Vec<_>) = self.arguments(written)?.into_iter().unzip();
        if name == "avg" || written.distinct {
            arguments = arguments.into_iter().map(|argument| self.drawn_once(argument)).collect::<Result<_>>()?;
        }
        let ordering = |item: &ast::OrderByExpr| {
            let (value, ty) = self.typed(&item.expr)?;
            types.splice(..0, is_ordered_set.then_some(ty));
            Ordering::new(item, |_| Ok(value))
        };
        let mut order = written.order.iter().chain(written.within_group).map(ordering).collect::<Result<Vec<_>>>()?;
        if is_ordered_set {
            if arguments
                .iter()
                .any(|fraction| fraction.is_volatile() || !crate::plan::ExprExt::columns(fraction).is_empty())
            {
                return Err(unsupported(format_args!("a fraction of `{name}` that varies"), "give it a constant"));
            }
            arguments.insert(0, order[0].value.clone());
        } else if let ("median", [value]) = (name, &arguments[..]) {
            order = vec![Ordering { value: typed(value.clone())?, descending: false, nulls_first: false }];
        }
        let filter = written.filter.map(|filter| self.bind(filter)?.condition("FILTER")).transpose()?;
        let filter = filter.map(|filter| self.drawn_once(filter)).transpose()?;
        // A row that the filter turns away has only nulls, and none of its values is computed.
        let guard = |value: Expr| match &filter {
            Some(filter) => {
                Expr::Call(Function::Case, vec![filter.clone(), value.clone(), Expr::null(value.ty())], value.ty())
            }
            None => value,
        };
        let (function, arguments, ty) = resolve(name, arguments, written.star && filter.is_none(), written.star)?;
        let arguments: Vec<Expr> = arguments.into_iter().map(guard).collect();
        let distinct: Vec<Expr> =
            arguments.iter().filter(|_| written.distinct).map(|it| it.clone().key()).collect::<Result<_>>()?;
        // PostgreSQL sorts to find the distinct values, and queries count on getting them sorted.
        let by_value =
            distinct.iter().map(|key| Ok(SortKey { value: key.clone(), descending: false, nulls_first: false }));
        let order = order.iter().map(|it| it.of(guard(it.value.clone()))).chain(by_value);
        let order = order.filter(|_| function.is_holistic()).collect::<Result<_>>()?;
        let mut calls = vec![(AggregateCall { function, arguments, distinct, order }, ty)];
        if name == "avg" {
            calls.push((AggregateCall { function: Aggregator::Count, ..calls[0].0.clone() }, SqlType::Int));
        }
        Ok(Parts { calls, mean: name == "avg", over: types.first().copied() })
    }
}

/// The aggregator for a name, its arguments as it takes them, and the type of its value.
fn resolve(name: &str, arguments: Vec<Expr>, all_rows: bool, star: bool) -> Result<(Aggregator, Vec<Expr>, SqlType)> {
    use SqlType::{Bool, Bytes, Float, Int, Interval, Text, Unknown};
    let types: Vec<SqlType> = arguments.iter().map(Expr::ty).collect();
    let is_number = |ty: &SqlType| matches!(ty, Int | Float | SqlType::Numeric(_) | Unknown);
    let all = |ty: SqlType| arguments.iter().map(|it| cast(it.clone(), ty)).collect::<Result<Vec<_>>>();
    let first = || typed(arguments[0].clone());
    let wide = |scale, places| SqlType::Numeric(Numeric { precision: Decimal::DIGITS_MAX, scale, places });
    let statistic = STATISTICS.iter().find(|(other, _)| *other == name).map(|(_, statistic)| *statistic);
    Ok(match (name, statistic, &types[..]) {
        ("count", _, []) if star => (Aggregator::Count, Vec::from_iter((!all_rows).then(|| Expr::bool(true))), Int),
        ("count", _, [_]) => (Aggregator::Count, vec![first()?], Int),
        ("sum" | "avg", _, [Int]) => (Aggregator::Sum, arguments, wide(0, Places::Fixed)),
        ("sum" | "avg", _, [SqlType::Numeric(it)]) => (Aggregator::Sum, arguments, wide(it.scale, it.places)),
        ("sum" | "avg", _, [ty @ (Float | Interval)]) => (Aggregator::Sum, arguments, *ty),
        ("min" | "max", _, [SqlType::Array(_)]) if first()?.key()? != first()? => {
            return Err(no_overload(name, &types));
        }
        ("min", _, [_]) => (Aggregator::Min, vec![first()?], first()?.ty()),
        ("max", _, [_]) => (Aggregator::Max, vec![first()?], first()?.ty()),
        ("bool_and" | "every", _, [Bool | Unknown]) => (Aggregator::Min, all(Bool)?, Bool),
        ("bool_or", _, [Bool | Unknown]) => (Aggregator::Max, all(Bool)?, Bool),
        ("bit_and", _, [Int]) => (Aggregator::BitAnd, arguments, Int),
        ("bit_or", _, [Int]) => (Aggregator::BitOr, arguments, Int),
        ("bit_xor", _, [Int]) => (Aggregator::BitXor, arguments, Int),
        ("string_agg", _, [Text | Unknown, Text | Unknown]) => (Aggregator::Concatenate, all(Text)?, Text),
        ("string_agg", _, [Bytes, Bytes | Unknown]) => (Aggregator::Concatenate, all(Bytes)?, Bytes),
        ("array_agg", _, [_]) => (Aggregator::Array, vec![first()?, Expr::bool(true)], first()?.ty().array()?),
        ("median", _, [ty]) if is_number(ty) => {
            let half = Expr::value(wasmgrid_record::ValueRef::Float(0.5))?;
            (Aggregator::PercentileContinuous, [all(Float)?, vec![half]].concat(), Float)
        }
        ("percentile_cont", _, [_, _]) if types.iter().all(is_number) => {
            (Aggregator::PercentileContinuous, all(Float)?, Float)
        }
        ("percentile_disc", _, [ty, fraction]) if is_number(fraction) => {
            (Aggregator::PercentileDiscrete, vec![first()?, cast(arguments[1].clone(), Float)?], *ty)
        }
        ("mode", _, [ty]) => (Aggregator::Mode, vec![first()?, first()?.key()?], *ty),
        ("regr_count", _, [_, _]) if types.iter().all(is_number) => {
            let both = Expr::or(all(Float)?.into_iter().map(Expr::is_null).collect());
            (
                Aggregator::Count,
                vec![Expr::Call(Function::Case, vec![both, Expr::null(Bool), Expr::bool(true)], Bool)],
                Int,
            )
        }
        (
            _,
            Some(it @ (Statistic::Variance { .. } | Statistic::Deviation { .. })),
            [Int | Float | SqlType::Numeric(_)],
        ) => (Aggregator::Moments(it), arguments, Float),
        (_, Some(Statistic::Variance { .. } | Statistic::Deviation { .. }), _) => {
            return Err(no_overload(name, &types));
        }
        (_, Some(it), [_, _]) if types.iter().all(is_number) => (Aggregator::Moments(it), all(Float)?, Float),
        _ => return Err(no_overload(name, &types)),
    })
}

/// The functions that are bound here, and not by `wasmgrid_expr`.
pub fn function_names() -> Vec<&'static str> {
    let listed = AGGREGATES.into_iter().chain(WINDOW_FUNCTIONS).chain(EXPANDING).chain(["grouping"]);
    listed.chain(STATISTICS.map(|(name, _)| name)).chain(SYSTEM_FUNCTIONS.split(' ')).collect()
}

pub fn no_overload(name: &str, types: &[SqlType]) -> Error {
    let types: Vec<String> = types.iter().take(8).map(SqlType::to_string).collect();
    Error::refused(format!("`{name}` does not take ({}); check its arguments, or cast them", types.join(", ")))
        .with_state(SqlState::UNDEFINED_FUNCTION)
}

impl<'a> Written<'a> {
    fn new(name: &'a str, function: &'a ast::Function) -> Result<Self> {
        let ast::Function {
            name: _,
            uses_odbc_syntax,
            parameters,
            args,
            filter,
            null_treatment,
            over: _,
            within_group,
        } = function;
        let (FunctionArguments::List(list), FunctionArguments::None, false) = (args, parameters, uses_odbc_syntax)
        else {
            return Err(unsupported(quote(function), "give the function one list of values"));
        };
        let ast::FunctionArgumentList { duplicate_treatment, args, clauses } = list;
        let (mut order, mut nulls) = (&[][..], *null_treatment);
        for clause in clauses {
            match clause {
                FunctionArgumentClause::OrderBy(items) => order = items,
                FunctionArgumentClause::IgnoreOrRespectNulls(treatment) => nulls = Some(*treatment),
                other => return Err(unsupported(format_args!("{} in a call", quote(other)), "leave it out")),
            }
        }
        let distinct = *duplicate_treatment == Some(ast::DuplicateTreatment::Distinct);
        let star = matches!(args[..], [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)]) && !distinct;
        let (arguments, filter) = (if star { Vec::new() } else { plain_arguments(args)? }, filter.as_deref());
        let ignore_nulls = nulls == Some(ast::NullTreatment::IgnoreNulls);
        Ok(Self { name, arguments, star, distinct, order, within_group, filter, ignore_nulls })
    }

    /// Refuses what only an aggregate may have.
    pub fn check_plain(&self) -> Result<()> {
        if self.star
            || self.distinct
            || self.filter.is_some()
            || !self.order.is_empty()
            || !self.within_group.is_empty()
        {
            return Err(Error::refused(format!(
                "`{}` is no aggregate, so it takes no `*`, DISTINCT, ORDER BY or FILTER",
                self.name
            ))
            .with_state(SqlState::WRONG_OBJECT_TYPE));
        }
        Ok(())
    }
}

pub fn plain_arguments(arguments: &[FunctionArg]) -> Result<Vec<&ast::Expr>> {
    let plain = |argument| match argument {
        &FunctionArg::Unnamed(FunctionArgExpr::Expr(ref expr)) => Ok(expr),
        other => Err(unsupported(format_args!("the argument {}", quote(other)), "pass values, by position")),
    };
    arguments.iter().map(plain).collect()
}

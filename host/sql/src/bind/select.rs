//! One `SELECT`, clause by clause in the order that they apply.

use std::rc::Rc;

use wasmgrid_expr::sqlparser::ast::{self, Distinct, SelectItem, SelectItemQualifiedWildcardKind};
use wasmgrid_expr::{Expr, SqlType, call};
use wasmgrid_model::limits::COLUMNS_MAX;
use wasmgrid_model::{Error, Result, SqlState};

use super::clause::{Allowed, Clause, Found, attach, restrict};
use super::group::Sets;
use super::query::{Ordering, Unsorted, sort_keys};
use super::{Binder, Field, Relation, bare, parts, quote, refuse_any, typed, unsupported, with_values};
use crate::plan::{
    AggregateCall, Column, ColumnSet, Expand, ExprExt, Frame, Op, Plan, SortKey, Window, WindowCall, WindowFunction,
    conjuncts,
};

/// The clauses that come after `WHERE`.
struct Clauses<'a> {
    distinct: Option<&'a Distinct>,
    projection: &'a [SelectItem],
    group_by: &'a ast::GroupByExpr,
    having: Option<&'a ast::Expr>,
    named_windows: &'a [ast::NamedWindowDefinition],
    qualify: Option<&'a ast::Expr>,
    order: &'a [ast::OrderByExpr],
}

/// Their expressions.
struct Values {
    fields: Vec<Field>,
    order: Vec<Ordering>,
    distinct_on: Vec<Expr>,
    having: Expr,
    qualify: Expr,
}

impl Binder<'_> {
    pub(super) fn select(&mut self, select: &ast::Select, order: &[ast::OrderByExpr]) -> Result<Unsorted> {
        let ast::Select {
            select_token: _,
            // These are comments, and an order of clauses.
            optimizer_hints: _,
            top_before_distinct: _,
            window_before_qualify: _,
            distinct,
            select_modifiers,
            top,
            projection,
            exclude,
            into,
            from,
            lateral_views,
            prewhere,
            selection,
            connect_by,
            group_by,
            cluster_by,
            distribute_by,
            sort_by,
            having,
            named_window,
            qualify,
            value_table_mode,
            flavor,
        } = select;
        refuse_any(&[
            (select_modifiers.is_some() || value_table_mode.is_some(), "this word after SELECT"),
            (top.is_some(), "TOP, for LIMIT,"),
            (exclude.is_some(), "EXCLUDE"),
            (into.is_some(), "INTO"),
            (!lateral_views.is_empty(), "LATERAL VIEW"),
            (prewhere.is_some(), "PREWHERE"),
            (!connect_by.is_empty(), "CONNECT BY"),
            (
                !(cluster_by.is_empty() && distribute_by.is_empty() && sort_by.is_empty()),
                "CLUSTER, DISTRIBUTE or SORT BY",
            ),
            (*flavor != ast::SelectFlavor::Standard, "FROM before SELECT"),
        ])?;
        let (mut plan, names) = self.from(from)?;
        let (distinct, having, qualify) = (distinct.as_ref(), having.as_ref(), qualify.as_ref());
        let clauses = Clauses { distinct, projection, group_by, having, named_windows: named_window, qualify, order };
        self.within(&Rc::new(names), |binder| {
            if let Some(selection) = selection {
                let mut found = Found::default();
                let condition = binder.clause("WHERE", &mut found).condition(selection)?;
                plan = restrict(plan, found.steps, condition);
            }
            if !binder.take_inner_aggregates().is_empty() {
                return Err(Error::refused(
                    "a subquery in FROM or WHERE cannot aggregate this query's rows; use HAVING",
                )
                .with_state(SqlState::GROUPING_ERROR));
            }
            let (plan, values) = binder.evaluate(plan, &clauses)?;
            binder.finish(plan, values, matches!(distinct, Some(Distinct::Distinct)))
        })
    }

    /// Groups the rows, and adds all that the select list needs.
    fn evaluate(&mut self, mut plan: Plan, clauses: &Clauses<'_>) -> Result<(Plan, Values)> {
        let mut found = Found::default();
        let named_windows = clauses.named_windows;
        let mut clause = Clause { allowed: Allowed::Windows, named_windows, ..self.clause("SELECT", &mut found) };
        let (mut fields, written) = clause.select_list(clauses.projection)?;
        let keys = Clause { aliases: &fields, name: "GROUP BY", allowed: Allowed::Scalars, ..clause };
        let sets = Sets::bind(keys, clauses.group_by, &written)?;
        sets.iter().for_each(|sets| sets.replace_constants(&mut fields));
        let allowed = Allowed::Windows;
        let mut clause = Clause { allowed, named_windows, aliases: &fields, ..self.clause("ORDER BY", &mut found) };
        let order = clause.order(clauses.order, &fields)?;
        let distinct_on = match clauses.distinct {
            Some(Distinct::On(keys)) => keys.iter().map(|it| typed(clause.output_or_input(it, &fields)?)).collect(),
            None | Some(Distinct::All | Distinct::Distinct) => Ok(Vec::new()),
        }?;
        let mut condition = |name, allowed, expr: Option<&ast::Expr>| {
            expr.map_or(Ok(Expr::bool(true)), |expr| clause.narrowed(name, allowed, |clause| clause.condition(expr)))
        };
        let having = condition("HAVING", Allowed::Aggregates, clauses.having)?;
        let qualify = condition("QUALIFY", Allowed::Windows, clauses.qualify)?;
        let mut values = Values { fields, order, distinct_on, having, qualify };
        found.aggregates.extend(self.take_inner_aggregates());

        if sets.is_some() || clauses.having.is_some() || !found.aggregates.is_empty() || !found.groupings.is_empty() {
            plan = self.group(plan, sets.unwrap_or_default(), &mut found, values.all())?;
        }
        let early = take_needed(&mut found.steps, [&values.having]);
        let having = std::mem::replace(&mut values.having, Expr::bool(true));
        let later: ColumnSet = values
            .all()
            .into_iter()
            .flat_map(|it| it.columns())
            .chain(found.steps.iter().flat_map(Plan::free))
            .collect();
        plan = match early.iter().all(|step| step.column_set().is_disjoint(&later)) {
            true => restrict(plan, early, having),
            false => attach(plan, early).filter(conjuncts(having)),
        };
        let (expansions, steps) =
            found.steps.into_iter().partition::<Vec<_>, _>(|step| matches!(step.op, Op::Expand(_)));
        let given: ColumnSet = expansions.iter().flat_map(Plan::column_set).collect();
        if expansions.iter().any(|step| !step.free().is_disjoint(&given)) {
            return Err(unsupported("a function that returns rows within another", "call them in FROM"));
        }
        plan = attach(plan, steps).filter(conjuncts(values.qualify.clone()));
        Ok((in_step(expansions).into_iter().fold(plan, |plan, expand| plan.under(Op::Expand(expand))), values))
    }

    /// The aggregates that this query's subqueries have over its rows.
    fn take_inner_aggregates(&mut self) -> Vec<(Column, AggregateCall)> {
        let level = self.scopes.len() - 1;
        self.outer_aggregates.extract_if(.., |(owner, _)| *owner >= level).map(|(_, aggregate)| aggregate).collect()
    }

    /// Computes the select list and the order's values, and drops repeats.
    fn finish(&mut self, plan: Plan, values: Values, distinct: bool) -> Result<Unsorted> {
        let Values { mut fields, order, distinct_on, .. } = values;
        // A literal keeps having no type until it is known what it is united with.
        let outputs: Vec<usize> =
            (0..fields.len()).filter(|&at| distinct || fields[at].value.ty() != SqlType::Unknown).collect();
        let mut all = Vec::new();
        for &at in &outputs {
            all.push((fields[at].name.clone(), typed(fields[at].value.clone())?));
        }
        // What is both shown and ordered by is computed once, as it may be random.
        let mut place = |value: &Expr| {
            all.iter().position(|(_, other)| other == value).unwrap_or_else(|| {
                all.push(("order".to_owned(), value.clone()));
                all.len() - 1
            })
        };
        let ordered: Vec<usize> = order.iter().map(|item| place(&item.value)).collect();
        let keyed: Vec<usize> = distinct_on.iter().map(place).collect();
        let (mut plan, mut columns) = self.define(plan, all);
        if distinct {
            if columns.len() > outputs.len() {
                return Err(Error::refused("with SELECT DISTINCT, what is in ORDER BY must be in the select list too")
                    .with_state(SqlState::INVALID_COLUMN_REFERENCE));
            }
            (plan, columns) = self.aggregate(plan, columns.iter().map(|column| column.expr()).collect(), Vec::new())?;
        }
        let pick = |places: &[usize]| places.iter().map(|&at| columns[at]).collect::<Vec<Column>>();
        let order = sort_keys(&order, &pick(&ordered))?;
        if !keyed.is_empty() {
            plan = self.first_of_each(plan, &pick(&keyed), order.clone())?;
        }
        let shown: Vec<Field> = outputs.iter().map(|&at| fields[at].clone()).collect();
        outputs.into_iter().zip(with_values(&shown, &columns)).for_each(|(at, field)| fields[at] = field);
        Ok(Unsorted { relation: Relation { plan, fields }, order })
    }

    /// The rows, and the column of each one's place in its partition.
    pub(super) fn numbered(&mut self, plan: Plan, partition: Vec<Expr>, order: Vec<SortKey>) -> (Plan, Column) {
        let number = self.labels.column("row_number", SqlType::Int);
        let call = WindowCall { function: WindowFunction::RowNumber, arguments: Vec::new(), frame: Frame::default() };
        (plan.under(Op::Window(Window { partition, order, calls: vec![(number, call)] })), number)
    }

    /// `DISTINCT ON`.
    pub(super) fn first_of_each(&mut self, plan: Plan, keys: &[Column], order: Vec<SortKey>) -> Result<Plan> {
        let partition = keys.iter().map(|key| key.expr().key()).collect::<Result<_>>()?;
        let (numbered, number) = self.numbered(plan, partition, order);
        Ok(numbered.filter(vec![call("=", vec![number.expr(), Expr::int(1)])?]))
    }
}

impl Values {
    fn all(&mut self) -> Vec<&mut Expr> {
        let shown = self.fields.iter_mut().map(|field| &mut field.value);
        let keys = self.order.iter_mut().map(|item| &mut item.value).chain(&mut self.distinct_on);
        shown.chain(keys).chain([&mut self.having, &mut self.qualify]).collect()
    }
}

/// The functions that return rows in one select list give theirs side by side.
fn in_step(expansions: Vec<Plan>) -> Option<Expand> {
    let expands = expansions.into_iter().filter_map(|step| if let Op::Expand(it) = step.op { Some(it) } else { None });
    expands.reduce(|all, more| Expand { series: [all.series, more.series].concat(), ..all })
}

/// Takes out the steps that these expressions need, in their order.
pub fn take_needed<'e>(steps: &mut Vec<Plan>, exprs: impl IntoIterator<Item = &'e Expr>) -> Vec<Plan> {
    let mut needed = exprs.into_iter().flat_map(Expr::columns).collect::<ColumnSet>();
    let mut taken = Vec::new();
    for at in (0..steps.len()).rev() {
        if steps[at].columns.iter().any(|column| needed.contains(&column.id)) {
            needed.extend(steps[at].free());
            taken.insert(0, steps.remove(at));
        }
    }
    taken
}

impl Clause<'_, '_> {
    /// Its fields, and the expression of each that does not come from a `*`.
    pub fn select_list<'s>(&mut self, items: &'s [SelectItem]) -> Result<(Vec<Field>, Vec<Option<&'s ast::Expr>>)> {
        let (mut fields, mut written) = (Vec::new(), Vec::new());
        for item in items {
            match item {
                SelectItem::UnnamedExpr(expr) => fields.push(self.shown(expr)?),
                SelectItem::ExprWithAlias { expr, alias } => {
                    fields.push_mut(Field { table: None, ..self.shown(expr)? }).rename(alias, self.binder.spelling);
                }
                SelectItem::Wildcard(options) => {
                    plain_wildcard(options)?;
                    let all = self.binder.scopes.last().map_or(&[][..], |names| &names.fields);
                    fields.extend_from_slice(all);
                }
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                    plain_wildcard(options)?;
                    let ([table] | ["public" | "sys" | "pg_catalog" | "information_schema", table]) = parts(name)?[..]
                    else {
                        return Err(unsupported(quote(item), "write `table.*`"));
                    };
                    fields.extend_from_slice(&self.binder.table(table)?.1.fields);
                }
                SelectItem::QualifiedWildcard(..) | SelectItem::ExprWithAliases { .. } => {
                    return Err(unsupported(quote(item), "name each column"));
                }
            }
            written.resize(
                fields.len(),
                match item {
                    SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
                    _ => None,
                },
            );
            if fields.len() > 2 * COLUMNS_MAX {
                return Err(Error::refused(format!("a select list has at most {} columns", 2 * COLUMNS_MAX))
                    .with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
            }
        }
        Ok((fields, written))
    }

    fn shown(&mut self, expr: &ast::Expr) -> Result<Field> {
        let field = self.item(expr)?;
        // A sum of ints that is cast to a decimal stays one.
        if matches!((bare(expr), field.value.ty()), (ast::Expr::Cast { .. }, SqlType::Numeric(_))) {
            self.binder.whole.retain(|id| !field.value.columns().contains(id));
        }
        Ok(field)
    }
}

fn plain_wildcard(options: &ast::WildcardAdditionalOptions) -> Result<()> {
    match options.to_string().trim() {
        "" => Ok(()),
        written => Err(unsupported(format_args!("{} after `*`", quote(written)), "name the columns that you want")),
    }
}

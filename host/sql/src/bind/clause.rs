//! The expressions of one clause. Their subqueries, aggregates and windows become columns, which steps of the plan add.

use wasmgrid_expr::sqlparser::ast;
use wasmgrid_expr::{Expr, Function, PgKind, PgType, Scope, SqlType, Usage, compare_rows};
use wasmgrid_model::{Error, Result, SqlState};

use super::names::find;
use super::{Binder, Field, Typed, bare, typed};
use crate::limits::WINDOWS_MAX;
use crate::plan::{Aggregate, AggregateCall, Aggregator, Column, ExprExt, JoinKind, Op, Phase, Plan, conjuncts};

pub struct Clause<'b, 'a> {
    pub binder: &'b mut Binder<'a>,
    pub found: &'b mut Found,
    /// Its name, for messages.
    pub name: &'static str,
    pub allowed: Allowed,
    /// The columns of the select list, which a name means if it means nothing else.
    pub aliases: &'b [Field],
    pub named_windows: &'b [ast::NamedWindowDefinition],
}

/// What a clause may call, besides all that comes earlier here.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Allowed {
    Scalars,
    Aggregates,
    Windows,
}

/// What some expressions need of the plan.
#[derive(Default)]
pub struct Found {
    /// Each has [`Plan::one_row`] in place of its first input. A step uses only the columns of those before it.
    pub steps: Vec<Plan>,
    pub aggregates: Vec<(Column, AggregateCall)>,
    /// The calls of `grouping`, with their arguments.
    pub groupings: Vec<(Column, Vec<Expr>)>,
    /// So that a subquery that is written twice is one value, as `GROUP BY` and `DISTINCT` need.
    pub subqueries: Vec<(ast::Query, Usage, Typed)>,
}

/// The plan with these steps on top of it.
pub fn attach(plan: Plan, steps: Vec<Plan>) -> Plan {
    steps.into_iter().fold(plan, |mut plan, mut step| {
        if let (Op::Window(below), Op::Window(window)) = (&mut plan.op, &mut step.op)
            && (&below.partition, &below.order) == (&window.partition, &window.order)
        {
            below.calls.append(&mut window.calls);
            return plan.map_inputs(|input| input);
        }
        step.inputs[0] = plan;
        Plan::new(step.op, step.inputs)
    })
}

/// A plan that uses the columns of some steps without having any input for them.
pub fn depending(plan: Plan, steps: Vec<Plan>) -> Plan {
    if steps.is_empty() { plan } else { attach(Plan::one_row(), steps).join(JoinKind::Inner, plan, Vec::new()) }
}

/// The rows for which a condition holds. A part that is only an `EXISTS` or an `IN` filters by its join.
pub fn restrict(plan: Plan, mut steps: Vec<Plan>, condition: Expr) -> Plan {
    let mut conditions = conjuncts(condition);
    for at in 0..steps.len() {
        let Op::Join(join) = &steps[at].op else { continue };
        let JoinKind::Mark(mark, test) = join.kind.clone() else { continue };
        let kind = match &conditions.iter().filter(|it| it.columns().contains(&mark.id)).collect::<Vec<_>>()[..] {
            _ if steps[at + 1..].iter().any(|step| step.free().contains(&mark.id)) => continue,
            [only] if **only == mark.expr() => JoinKind::Semi,
            [only] if **only == mark.expr().not() && test.is_none() => JoinKind::Anti,
            _ => continue,
        };
        conditions.retain(|condition| !condition.columns().contains(&mark.id));
        let right = steps[at].inputs.remove(1);
        steps[at] = Plan::one_row().join(kind, right, test.map(conjuncts).unwrap_or_default());
    }
    attach(plan, steps).filter(conditions)
}

impl<'a> Binder<'a> {
    /// A clause that may have subqueries, but no aggregate or window.
    pub(super) fn clause<'b>(&'b mut self, name: &'static str, found: &'b mut Found) -> Clause<'b, 'a> {
        Clause { binder: self, found, name, allowed: Allowed::Scalars, aliases: &[], named_windows: &[] }
    }

    /// The columns of a subquery's only row, each null if it has none, and each failing if it has several.
    fn only_row(&mut self, plan: Plan, columns: &[Column]) -> (Plan, Vec<Expr>) {
        if has_one_row(&plan) {
            return (plan, columns.iter().map(|column| column.expr()).collect());
        }
        let count = self.labels.column("rows", SqlType::Int);
        let (mut calls, mut values) = (vec![(count, AggregateCall::new(Aggregator::Count, []))], Vec::new());
        for column in columns {
            let value = self.column_from("subquery", column.ty, [&column.expr()]);
            calls.push((value, AggregateCall::new(Aggregator::Any, [column.expr()])));
            values.push(Expr::Call(Function::OneRow, vec![value.expr(), count.expr()], value.ty));
        }
        (plan.under(Op::Aggregate(Aggregate { keys: Vec::new(), calls, phase: Phase::Whole })), values)
    }

    /// The values of a subquery's one column, in its order.
    fn array_of(&mut self, plan: Plan, column: Column) -> Result<(Plan, Expr)> {
        let ty = column.ty.array()?;
        let array = self.labels.column("array", ty);
        let calls = vec![(array, AggregateCall::new(Aggregator::Array, [column.expr(), Expr::bool(true)]))];
        let empty = Expr::value(wasmgrid_record::ValueRef::Text("{}"))?.coerce(ty)?;
        let plan = plan.under(Op::Aggregate(Aggregate { keys: Vec::new(), calls, phase: Phase::Whole }));
        Ok((plan, Expr::Call(Function::Coalesce, vec![array.expr(), empty], ty)))
    }
}

fn has_one_row(plan: &Plan) -> bool {
    match &plan.op {
        Op::Aggregate(aggregate) => aggregate.keys.is_empty(),
        Op::Values(_, rows) => rows.len() == 1,
        Op::Compute(_) => has_one_row(&plan.inputs[0]),
        _ => false,
    }
}

impl Clause<'_, '_> {
    pub fn bind(&mut self, expr: &ast::Expr) -> Result<Expr> {
        wasmgrid_expr::bind(expr, self)
    }

    pub fn condition(&mut self, expr: &ast::Expr) -> Result<Expr> {
        self.bind(expr)?.condition(self.name).inspect(|condition| self.binder.parameters.note(condition, &[]))
    }

    pub fn typed(&mut self, expr: &ast::Expr) -> Result<Typed> {
        wasmgrid_expr::bind_declared(expr, self)
    }

    /// A value for the expression's binder, which will ask for its type.
    fn give(&mut self, (value, ty): Typed) -> Expr {
        self.binder.given = Some(ty);
        value
    }

    /// An item of the select list, with the name that it has unless it is given one.
    pub fn item(&mut self, expr: &ast::Expr) -> Result<Field> {
        let value = self.typed(expr)?;
        let name = match bare(expr) {
            ast::Expr::Identifier(name) => std::slice::from_ref(name),
            ast::Expr::CompoundIdentifier(name) => name,
            _ => &[],
        };
        match self.binder.field(name) {
            Ok(field) if field.value == value.0 => Ok(field),
            _ => Ok(Field::typed(wasmgrid_expr::column_name(expr), value)),
        }
    }

    /// Binds a part of the clause in which less is allowed.
    pub fn narrowed<T>(&mut self, name: &'static str, allowed: Allowed, bind: impl FnOnce(&mut Self) -> T) -> T {
        let outer = (std::mem::replace(&mut self.name, name), std::mem::replace(&mut self.allowed, allowed));
        let bound = bind(self);
        (self.name, self.allowed) = outer;
        bound
    }

    /// A value that can be used several times for a row, even if it is random.
    pub fn drawn_once(&mut self, value: Expr) -> Result<Expr> {
        if !value.is_volatile() {
            return Ok(value);
        }
        let column = self.binder.labels.column("random", value.ty());
        self.add_step(Op::Compute(vec![(column, value)])).map(|()| column.expr())
    }

    pub fn add_step(&mut self, op: Op) -> Result<()> {
        self.binder.steps += 1;
        if self.binder.steps > WINDOWS_MAX {
            return Err(Error::refused(format!(
                "a query has at most {WINDOWS_MAX} different calls of window functions or `random`; split it"
            ))
            .with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        self.found.steps.push(Plan::one_row().under(op));
        Ok(())
    }

    pub fn require(&self, needed: Allowed, function: &str) -> Result<()> {
        if self.allowed < needed {
            let message = format!("`{function}` is not allowed in {}; compute it in a subquery", self.name);
            return Err(Error::refused(message).with_state(SqlState::GROUPING_ERROR));
        }
        Ok(())
    }
}

impl Scope for Clause<'_, '_> {
    fn column(&mut self, name: &[ast::Ident]) -> Result<Expr> {
        // The parser takes these two for names.
        if let [word @ ast::Ident { quote_style: None, .. }] = name
            && matches!(&*word.value, "current_schema" | "current_role")
            && self.binder.field(name).is_err()
        {
            return self.binder.system_function(&word.value, &[]).map(|value| self.give(value));
        }
        let mut may_be_collated = self.binder.collates_columns;
        let field = self.binder.field(name).or_else(|error| match name {
            [name] if error.kind() == wasmgrid_model::ErrorKind::NotFound => {
                may_be_collated = self.binder.collations > 0;
                find(self.aliases, &name.value)?.filter(|alias| !alias.value.is_volatile()).cloned().ok_or(error)
            }
            _ => Err(error),
        });
        let field = field?;
        let (ty, value) = (field.pg_type(), field.value);
        let is_text = matches!(value.ty(), SqlType::Unknown | SqlType::Text | SqlType::Array(_));
        self.binder.collations += usize::from(may_be_collated && is_text);
        Ok(self.give((value, ty)))
    }

    fn collations(&mut self) -> &mut usize {
        &mut self.binder.collations
    }

    fn parameter(&mut self, number: u16) -> Result<Expr> {
        self.binder.parameters.get(number).map(|value| self.give(value))
    }

    fn function(&mut self, call: &ast::Function) -> Result<Option<Expr>> {
        Ok(self.call(call)?.map(|value| self.give(value)))
    }

    fn declared(&mut self) -> Option<PgType> {
        self.binder.given.take()
    }

    fn infer(&mut self, value: &Expr, near: &[PgType]) {
        self.binder.parameters.note(value, near);
    }

    fn object(&mut self, kind: PgKind, value: Expr) -> Result<Expr> {
        self.binder.object(kind, value)
    }

    fn function_names(&self) -> Vec<&'static str> {
        super::aggregate::function_names()
    }

    fn subquery(&mut self, query: &ast::Query, mut usage: Usage) -> Result<Expr> {
        if let Some((.., value)) =
            self.found.subqueries.iter().find(|(other, used, _)| (other, used) == (query, &usage))
        {
            self.binder.collations += usize::from(self.binder.collations > 0);
            let value = value.clone();
            return Ok(self.give(value));
        }
        let relation = self.binder.query(query)?;
        let types: Vec<PgType> = relation.fields.iter().map(Field::pg_type).collect();
        let (plan, columns) = self.binder.settle(relation, None)?;
        let wanted = match &usage {
            Usage::Exists => columns.len(),
            Usage::Value | Usage::Array => 1,
            Usage::Any(_, left) | Usage::Row(_, left) => left.len(),
        };
        if columns.len() != wanted {
            let message = format!("a subquery gives {} columns where {wanted} are needed", columns.len());
            return Err(Error::refused(message).with_state(SqlState::SYNTAX_ERROR));
        }

        if let Usage::Any(_, left) = &mut usage {
            *left = left.iter().map(|value| self.drawn_once(value.clone())).collect::<Result<_>>()?;
        }
        let parameters = self.binder.parameters;
        let mut mark = |test| {
            let mark = self.binder.labels.column("subquery", SqlType::Bool);
            (JoinKind::Mark(mark, test), mark.expr())
        };
        let (plan, (kind, value)) = match usage.clone() {
            Usage::Exists => (plan, mark(None)),
            Usage::Any(comparison, left) => {
                let test = compare_rows(comparison, left, columns.iter().map(|column| column.expr()).collect())?;
                parameters.note(&test, &types);
                (plan, mark(Some(test)))
            }
            Usage::Value => {
                let (plan, mut values) = self.binder.only_row(plan, &columns);
                (plan, (JoinKind::Inner, typed(values.remove(0))?))
            }
            Usage::Row(comparison, left) => {
                let (plan, values) = self.binder.only_row(plan, &columns);
                (plan, (JoinKind::Inner, compare_rows(comparison, left, values)?))
            }
            Usage::Array => {
                let (plan, array) = self.binder.array_of(plan, columns[0])?;
                (plan, (JoinKind::Inner, array))
            }
        };
        let ty = match usage {
            Usage::Value => types[0],
            Usage::Array => types[0].array(),
            _ => PgKind::Bool.into(),
        };
        let value = (value, ty);
        if !plan.is_volatile() {
            self.found.subqueries.push((query.clone(), usage, value.clone()));
        }
        self.found.steps.push(Plan::one_row().join(kind, plan, Vec::new()));
        Ok(self.give(value))
    }
}

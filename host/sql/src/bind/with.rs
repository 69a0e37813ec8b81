//! Common table expressions.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::rc::Rc;

use wasmgrid_expr::sqlparser::ast::{self, SetExpr, SetOperator, visit_relations};
use wasmgrid_expr::{ColumnId, Numeric, SqlType};
use wasmgrid_model::{Error, Result, SqlState};
use wasmgrid_record::Decimal;

use super::names::Names;
use super::query::Unsorted;
use super::sets::{common_types, keeps_repeats, meeting};
use super::{Binder, Field, Relation, refuse_any, unsupported, with_values};
use crate::plan::{Column, Op, Plan, Renaming, ids};

pub struct Cte {
    name: String,
    source: Source,
}

enum Source {
    /// Each use is planned by itself, where filters and placement can reach it.
    Inline(Box<Inline>),
    /// Two runs could differ, so all uses read the rows of one.
    Shared(ColumnId, Box<Plan>, Vec<Field>, Vec<Column>),
    /// The recursion that is being bound.
    Work(ColumnId, Vec<Field>),
}

struct Inline {
    syntax: ast::Cte,
    recursive: bool,
    /// What was in scope where it is defined.
    scopes: Vec<Rc<Names>>,
    ctes: Vec<Rc<Cte>>,
    /// The binding that checked it, until the first use takes it.
    unused: RefCell<Option<Relation>>,
    volatile: bool,
}

impl Binder<'_> {
    pub(super) fn with(&mut self, with: &ast::With) -> Result<()> {
        let (ast::With { with_token: _, recursive, cte_tables }, first) = (with, self.ctes.len());
        for (at, syntax) in cte_tables.iter().enumerate() {
            let name = syntax.alias.name.value.clone();
            if self.ctes[first..].iter().any(|other| other.name == name) {
                return Err(Error::refused(format!("WITH names `{name}` twice; rename one")));
            }
            if *recursive && cte_tables[at + 1..].iter().any(|later| names(&*syntax.query, &later.alias.name.value)) {
                return Err(unsupported("a WITH query that reads a later one", "put each after those that it reads"));
            }
            let before = self.collations;
            let relation = self.definition(syntax, *recursive)?;
            self.collates_columns |= self.collations > before;
            let source = if relation.plan.nodes().all(|node| node.op.is_repeatable())
                || !relation.plan.free().is_empty()
            {
                let (scopes, ctes, volatile) = (self.scopes.clone(), self.ctes.clone(), relation.plan.is_volatile());
                let (syntax, unused) = (syntax.clone(), RefCell::new(Some(relation)));
                Source::Inline(Box::new(Inline { syntax, recursive: *recursive, scopes, ctes, unused, volatile }))
            } else {
                let fields = relation.fields.clone();
                let (plan, columns) = self.settle(relation, None)?;
                Source::Shared(self.labels.id(), Box::new(plan), fields, columns)
            };
            self.ctes.push(Rc::new(Cte { name, source }));
        }
        Ok(())
    }

    /// The rows of the common table expression with a name, if there is one.
    pub(super) fn cte(&mut self, name: &str) -> Result<Option<Relation>> {
        let Some(cte) = self.ctes.iter().rev().find(|cte| cte.name == name).cloned() else { return Ok(None) };
        let mut fresh = |fields: &[Field], values: Vec<wasmgrid_expr::Expr>| {
            let columns: Vec<_> =
                fields.iter().zip(&values).map(|(it, value)| self.column_from(&it.name, value.ty(), [value])).collect();
            (with_values(fields, &columns), columns)
        };
        Ok(Some(match &cte.source {
            Source::Inline(inline) => self.inline(inline)?,
            Source::Shared(id, plan, fields, sources) => {
                let (fields, columns) = fresh(fields, sources.iter().map(|source| source.expr()).collect());
                Relation {
                    plan: Plan::clone(plan).under(Op::Keep(*id, Renaming { columns, sources: vec![ids(sources)] })),
                    fields,
                }
            }
            Source::Work(id, fields) => {
                let (fields, columns) = fresh(fields, fields.iter().map(|field| field.value.clone()).collect());
                Relation { plan: Plan::new(Op::Work(*id, columns), []), fields }
            }
        }))
    }

    fn inline(&mut self, inline: &Inline) -> Result<Relation> {
        if let Some(relation) = inline.unused.take() {
            return Ok(relation);
        }
        if inline.volatile {
            return Err(unsupported(
                "a second use of a WITH query that has both random() and an outer column",
                "use it once",
            ));
        }
        let scopes = std::mem::replace(&mut self.scopes, inline.scopes.clone());
        let ctes = std::mem::replace(&mut self.ctes, inline.ctes.clone());
        let relation = self.definition(&inline.syntax, inline.recursive);
        (self.scopes, self.ctes) = (scopes, ctes);
        relation
    }

    fn definition(&mut self, syntax: &ast::Cte, recursive: bool) -> Result<Relation> {
        // Materializing or not changes no answer.
        let ast::Cte { alias, query, from, materialized: _, closing_paren_token: _ } = syntax;
        refuse_any(&[(from.is_some(), "FROM after a WITH query")])?;
        let mut relation = match recursive && names(&**query, &alias.name.value) {
            true => self.query_with(query, |binder, body, order| {
                refuse_any(&[(!order.is_empty(), "ORDER BY in a recursive query")])?;
                Ok(Unsorted { relation: binder.recursion(alias, body)?, order: Vec::new() })
            })?,
            false => self.query(query)?,
        };
        self.rename(&mut relation.fields, alias)?;
        Ok(relation)
    }

    fn recursion(&mut self, alias: &ast::TableAlias, body: &SetExpr) -> Result<Relation> {
        let name = &alias.name.value;
        let (seed, quantifier, step) = match body {
            SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right } if !names(&**left, name) => {
                (left, *set_quantifier, right)
            }
            _ => {
                return Err(Error::refused(format!(
                    "write the recursive query `{name}` as: first rows UNION [ALL] next rows"
                )));
            }
        };
        let (id, mut seed) = (self.labels.id(), self.body(seed, &[])?.relation);
        self.rename(&mut seed.fields, alias)?;
        let mut types: Vec<SqlType> =
            seed.fields.iter().map(|it| Ok(open(super::typed(it.value.clone())?.ty()))).collect::<Result<_>>()?;
        // The step is bound again if it needs a wider type than the first rows have.
        for _ in 0..3 {
            let work: Vec<Column> = types.iter().map(|ty| Column { id, ty: *ty }).collect();
            // A later round's values may be of a wider type than the first's.
            let work = seed.fields.iter().zip(work).map(|(field, column)| Field::new(&field.name, column.expr()));
            self.ctes.push(Rc::new(Cte { name: name.clone(), source: Source::Work(id, work.collect()) }));
            let step = self.body(step, &[]);
            self.ctes.pop();
            let step = step?.relation;
            let wider: Vec<SqlType> = common_types(&seed, &step, "UNION")?.into_iter().map(open).collect();
            if std::mem::replace(&mut types, wider) != types {
                continue;
            }
            let fields = meeting(&seed, &step);
            let (inputs, renaming) = self.unite([seed, step], &types)?;
            let keys = || renaming.columns.iter().map(|column| column.expr().key()).collect::<Result<Vec<_>>>();
            let keys = (!keeps_repeats(quantifier)?).then(keys).transpose()?;
            let fields = with_values(&fields, &renaming.columns);
            return Ok(Relation { plan: Plan::new(Op::Recursive(id, renaming, keys), inputs), fields });
        }
        Err(Error::refused(format!("a decimal of `{name}` gains places in every round; round it, or cast it to float"))
            .with_state(SqlState::FEATURE_NOT_SUPPORTED))
    }
}

/// A type that holds whatever a later round makes of such a value.
fn open(ty: SqlType) -> SqlType {
    match ty {
        SqlType::Numeric(numeric) => SqlType::Numeric(Numeric { precision: Decimal::DIGITS_MAX, ..numeric }),
        other => other,
    }
}

/// Whether some syntax reads a table of this name.
fn names(syntax: &impl ast::Visit, name: &str) -> bool {
    let visit = |table: &ast::ObjectName| match super::parts(table).as_deref() {
        Ok([only]) if *only == name => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    visit_relations(syntax, visit).is_break()
}

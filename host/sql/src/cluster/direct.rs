//! Statements about one row whose whole key they give. They need no lanes and no operators: a query is a get, and a
//! write is one edit.
//!
//! A run that is out of the ordinary, such as one whose key is null, goes the usual way, which also words its errors.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use wasmgrid_client::Transaction;
use wasmgrid_expr::{Comparison, Constant, Expr, Function, Meter, Program, from_column_as};
use wasmgrid_model::{CacheDef, ChangeKind, Error, PartitionId, Result, WriteId};
use wasmgrid_net::message::{AsOf, DataRequest, DataResponse, LockedRead, OneGet, Response, unexpected};
use wasmgrid_record::{Batch, Column as Cells, Type, Value, ValueRef, cells};
use wasmgrid_routing::{Policy, Route};

use super::Engine;
use super::edits::{self, Editor, within};
use super::outcome::Part;
use crate::exec::Chunk;
use crate::plan::{Column, ExprExt, Limit, Op, Plan, Scan};
use crate::write::{Action, Edit, Edited, Extra, Recipe, Revision, Write};

/// What a value may take to work out, and to hold, on an I/O thread.
const VALUE_TIME_MAX: Duration = Duration::from_millis(1);
const VALUE_BYTES_MAX: usize = 1 << 20;

pub struct Direct {
    pub cache: Arc<CacheDef>,
    /// The key, or an insert's given row.
    cells: Vec<(Expr, Type)>,
    limit: Option<Limit>,
    work: Work,
    /// Whether its parameters alone say where the row is.
    is_repeatable: bool,
}

enum Work {
    /// Gets these columns. With no recipe, they are the result.
    Read {
        columns: Vec<u16>,
        recipe: Option<Recipe>,
        exclusive: bool,
    },
    Write(Box<Write>, Option<Edit>),
}

/// One run of a [`Direct`], with its values worked out.
pub struct Keyed {
    pub row: Batch,
    edit: Option<Edit>,
    recipe: Option<Recipe>,
}

impl Direct {
    /// The direct form of an optimized plan, if it has one.
    pub fn of(plan: &Plan, write: Option<&Write>, output: &[Column]) -> Option<Self> {
        match write {
            Some(write) if write.is_insert() => Self::of_insert(plan, write),
            Some(Write { extra: Extra::OldKey, .. }) => None,
            Some(write) => Self::by_key(plan, write.source(), |recipe, scan| revise(recipe, scan, write)),
            None => Self::by_key(plan, output.to_vec(), read),
        }
    }

    fn of_insert(plan: &Plan, write: &Write) -> Option<Self> {
        let Op::Values(columns, rows) = &plan.op else { return None };
        let [row] = &rows[..] else { return None };
        let cells: Vec<_> = row.iter().map(|value| (value.clone(), value.ty().result_type())).collect();
        let affinity = write.cache.schema.affinity;
        let is_generated = matches!(&write.extra, Extra::Generated(columns) if columns.contains(&affinity));
        let is_repeatable = !is_generated && is_fixed(row.get(write.edit.place_of(affinity))?);
        let (cache, work) = (write.cache.clone(), Work::Write(Box::new(write.clone()), None));
        (*columns == write.given).then_some(Self { cache, cells, limit: None, work, is_repeatable })
    }

    fn by_key(mut plan: &Plan, output: Vec<Column>, work: impl FnOnce(Recipe, &Scan) -> Work) -> Option<Self> {
        let mut limit = None;
        if let Op::Limit(it, _) = &plan.op {
            (limit, plan) = (Some(it.clone()), &plan.inputs[0]);
        }
        if let Op::Sort(..) = plan.op {
            plan = &plan.inputs[0];
        }
        let (mut recipe, Plan { op: Op::Scan(scan), .. }) = Recipe::of(plan, output) else { return None };
        let (schema, mut filters, mut cells) = (&scan.cache.schema, scan.filters.clone(), Vec::new());
        for &position in &schema.key {
            let (column, _) = scan.read.iter().find(|(_, at)| *at == position)?;
            let (at, value) =
                filters.iter().enumerate().find_map(|(at, it)| Some((at, equated(it, column)?.clone())))?;
            filters.remove(at);
            cells.push((value, schema.column(position).ty));
        }
        recipe.filter_first(&filters);
        let is_repeatable = is_fixed(&cells[schema.affinity_in_key()].0);
        Some(Self { cache: scan.cache.clone(), cells, limit, work: work(recipe, scan), is_repeatable })
    }

    /// The run with these parameters, unless it must go the usual way.
    pub fn keyed(&self, parameters: &[Expr], now_micros: i64, is_checked: bool) -> Option<Keyed> {
        let resolve = |expr: &Expr| expr.resolve(parameters, now_micros, &|_| None).ok();
        if let Some(Limit { offset, count }) = &self.limit {
            let takes_one = matches!(resolve(count)?, Expr::Constant(Constant::Null | Constant::Int(1..), _));
            (takes_one && resolve(offset)? == Expr::int(0)).then_some(())?;
        }
        let (is_insert, mut columns) =
            (matches!(self.work, Work::Write(_, None)), Vec::with_capacity(self.cells.len()));
        for (expr, ty) in &self.cells {
            let value = value_of(resolve(expr)?, *ty).filter(|value| is_insert || *value != Value::Null)?;
            columns.push_mut(Cells::new(*ty)).push(value.as_ref()).ok()?;
        }
        let (mut edit, mut recipe) = (None, None);
        match &self.work {
            Work::Write(write, own) => {
                edit = Some(own.as_ref().unwrap_or(&write.edit).resolved(parameters, now_micros, is_checked).ok()?);
            }
            Work::Read { recipe: Some(it), .. } => recipe = Some(it.resolved(parameters, now_micros).ok()?),
            Work::Read { .. } => {}
        }
        Some(Keyed { row: Batch { columns }, edit, recipe })
    }

    /// Whether a client that repeats it reaches the same partition.
    pub fn is_repeatable(&self) -> bool {
        self.is_repeatable
    }

    /// The affinity key of a run.
    pub fn affinity<'a>(&self, keyed: &'a Keyed) -> ValueRef<'a> {
        let schema = &self.cache.schema;
        let at = keyed.edit.as_ref().map_or_else(|| schema.affinity_in_key(), |edit| edit.place_of(schema.affinity));
        keyed.row.columns[at].get(0)
    }

    /// A query's row, if it has one. None if its expressions are not quick.
    pub async fn read(
        &self,
        engine: &Engine,
        keyed: &Keyed,
        as_of: AsOf,
        transaction: Option<&Transaction>,
    ) -> Result<Option<Vec<Part>>> {
        let Work::Read { columns, exclusive, .. } = &self.work else { return Ok(None) };
        let at = engine.cluster.map().group(self.cache.group)?.locate(self.affinity(keyed));
        let mut row = Vec::new();
        if transaction.is_none() && as_of == AsOf::Now {
            row = self.get(engine, at, keyed, columns).await?;
        } else {
            let (cache, columns, key) = (self.cache.id, columns.clone(), keyed.row.clone());
            let found = match transaction {
                Some(it) => {
                    let exclusive = *exclusive || it.attempt().attempt > 0;
                    it.lock(at, LockedRead::Row { cache, columns, key, exclusive }).await?.ok_or_else(unexpected)?
                }
                None => {
                    Box::pin(get_at(engine, at, || DataRequest::Get {
                        cache,
                        columns: columns.clone(),
                        keys: key.clone(),
                        as_of,
                    }))
                    .await?
                }
            };
            found.columns.iter().filter(|it| !it.is_empty()).for_each(|it| cells::push(&mut row, it.get(0)));
        }
        match &keyed.recipe {
            _ if row.is_empty() => Ok(Some(Vec::new())),
            None => Ok(Some(vec![Part::Row(row)])),
            Some(recipe) => Ok(self.cook(recipe, columns, &row)?.map(|chunk| vec![chunk.into()])),
        }
    }

    /// Stages a write in a transaction.
    pub async fn stage(&self, engine: &Engine, keyed: &Keyed, now_micros: i64, it: &Transaction) -> Result<Edited> {
        let (edit, rows) = self.complete(engine, keyed, now_micros).await?;
        edits::stage(engine, &self.cache, edit, &rows, Editor::Caller(it)).await
    }

    /// Commits a write by itself. None if its row is held.
    pub async fn commit(
        &self,
        engine: &Engine,
        keyed: &Keyed,
        now_micros: i64,
        client: Option<&WriteId>,
    ) -> Result<Option<Edited>> {
        let (edit, row) = self.complete(engine, keyed, now_micros).await?;
        edits::commit(engine, &self.cache, edit, &row, client).await
    }

    /// A run's edit, and its rows with their generated values.
    pub async fn complete<'a>(
        &self,
        engine: &Engine,
        keyed: &'a Keyed,
        now_micros: i64,
    ) -> Result<(&'a Edit, Cow<'a, Batch>)> {
        let (Work::Write(write, own), Some(edit)) = (&self.work, &keyed.edit) else { return Err(unexpected()) };
        if own.is_none() && matches!(write.extra, Extra::Generated(_)) {
            let mut identities = Vec::new();
            for (column, count) in write.identities_needed(&keyed.row) {
                identities.push((column, engine.grid.router().identities(&self.cache, column, count).await?));
            }
            return Ok((edit, Cow::Owned(write.edits(edit, keyed.row.clone(), &identities, now_micros)?.remove(0).1)));
        }
        Ok((edit, Cow::Borrowed(&keyed.row)))
    }

    async fn get(&self, engine: &Engine, at: PartitionId, keyed: &Keyed, columns: &[u16]) -> Result<Vec<u8>> {
        let key = || keyed.row.columns.iter().map(|cells| cells.get(0));
        if let Some(snapshot) = engine.cluster.try_pin_key(at, self.affinity(keyed)) {
            let (mut packed, mut row) = (Vec::new(), Vec::new());
            key().for_each(|value| cells::push(&mut packed, value));
            return snapshot.get_cells(self.cache.id, &packed, columns, &mut row).map(|_| row);
        }
        let request = |_| OneGet::pack(at, self.cache.id, columns, key());
        match engine.grid.router().call(Route::Primary(at), Policy::READ, request).await? {
            Response::Data(DataResponse::Row(row)) => Ok(row),
            _ => Err(unexpected()),
        }
    }

    fn cook(&self, recipe: &Recipe, columns: &[u16], row: &[u8]) -> Result<Option<Chunk>> {
        let mut input = Chunk { columns: Vec::new(), rows: 1 };
        for ((value, &at), column) in cells::Reader::new(row).zip(columns).zip(recipe.input()) {
            let mut cells = Cells::new(self.cache.schema.column(at).ty);
            cells.push(value?)?;
            input.columns.push(from_column_as(cells, column.ty));
        }
        let run = |check: &dyn Fn() -> Result<()>| {
            recipe.run(input, &mut vec![0], &Meter { bytes_max: VALUE_BYTES_MAX, check })
        };
        Ok(within(VALUE_TIME_MAX, run).and_then(Result::ok))
    }
}

fn read(mut recipe: Recipe, scan: &Scan) -> Work {
    let position = |column: &Column| scan.read.iter().find(|(it, _)| it == column).map(|(_, at)| *at);
    let picked: Option<Vec<u16>> = recipe.output.iter().map(position).collect();
    match picked.filter(|columns| !recipe.has_steps() && scan.cache.schema.check_positions(columns).is_ok()) {
        Some(columns) => Work::Read { columns, recipe: None, exclusive: scan.exclusive },
        None => {
            // A get needs a column even if the query does not.
            let mut columns = recipe.read(&scan.read);
            columns.extend(columns.is_empty().then_some(scan.cache.schema.affinity));
            Work::Read { columns, recipe: Some(recipe), exclusive: scan.exclusive }
        }
    }
}

fn revise(mut recipe: Recipe, scan: &Scan, write: &Write) -> Work {
    let kind = if matches!(write.edit.action, Action::Delete) { ChangeKind::Delete } else { ChangeKind::Put };
    let (stored, columns) = (recipe.read(&scan.read), write.edit.columns.clone());
    let action = Action::Revise(Revision { recipe, stored, given: Vec::new(), kind, columns });
    Work::Write(Box::new(write.clone()), Some(Edit { columns: scan.cache.schema.key.clone(), action, ..write.edit }))
}

async fn get_at(engine: &Engine, at: PartitionId, request: impl Fn() -> DataRequest) -> Result<Batch> {
    match engine.grid.router().call(Route::Primary(at), Policy::READ, |_| request()).await? {
        Response::Data(DataResponse::Found { rows, .. }) => Ok(rows),
        _ => Err(unexpected()),
    }
}

/// The value that a condition says a column has, if it is the same for all rows.
fn equated<'a>(condition: &'a Expr, column: &Column) -> Option<&'a Expr> {
    let Expr::Call(Function::Compare(Comparison::Eq), sides, _) = condition else { return None };
    let value = &sides[1 - sides.iter().position(|side| side.as_column() == Some(column.id))?];
    (value.columns().is_empty() && !value.is_volatile()).then_some(value)
}

/// Whether every run with the same parameters gives the same.
fn is_fixed(value: &Expr) -> bool {
    !value.is_volatile() && !value.any(&mut |part| matches!(part, Expr::Call(Function::Now, ..)))
}

/// A resolved expression as a cell, if it is quick and gives one.
fn value_of(mut value: Expr, ty: Type) -> Option<Value> {
    if let Expr::Call(..) = value {
        let run = |check: &dyn Fn() -> Result<()>| {
            let meter = Meter { bytes_max: VALUE_BYTES_MAX, check };
            let arrays = Program::new(std::slice::from_ref(&value), &[])?.run(&[], 1, &meter);
            arrays.map(|arrays| Expr::from_cell(&arrays[0], 0, value.ty())).map_err(|_| Error::refused(""))
        };
        // No clock decides it, so that a repeat of a write goes the same way.
        value = within(Duration::ZERO, run)?.ok()?;
    }
    if let Expr::Constant(Constant::Null, _) = value { Some(Value::Null) } else { value.to_value(ty) }
}

//! Writes that depend on the row as it is: puts and deletes with a condition, and sums. Each is one round trip.

use wasmgrid_model::{ChangeKind, Error, ErrorKind, Guard, PackedRow, Result, Ruling};
use wasmgrid_net::message::{DataRequest, DataResponse, Response, unexpected};
use wasmgrid_record::{AsValue, Batch, Decimal, Field, Key, Type, Value, ValueError, ValueRef};
use wasmgrid_routing::{Policy, Route};

use crate::one::fit;
use crate::{Cache, CacheRow, UntypedCache};

/// What must be so of the stored row for a write to apply.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    exists: bool,
    cells: Vec<(String, Value)>,
}

/// Whether a write's condition held.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the write may not have applied"]
pub enum Verdict<T> {
    /// It did, and the write has applied.
    Applied,
    /// It did not, and nothing has changed. This is the row as it was found, if there was one.
    Unmet(Option<T>),
}

impl Condition {
    /// There is no row with the key.
    pub fn absent() -> Self {
        Self { exists: false, cells: Vec::new() }
    }

    /// There is one.
    pub fn present() -> Self {
        Self { exists: true, cells: Vec::new() }
    }

    /// There is one, with this value in this column. A null equals a null.
    pub fn equals(column: impl Into<String>, value: impl AsValue) -> Self {
        Self::present().and(column, value)
    }

    /// The same, and the row has this value in this column too.
    pub fn and(mut self, column: impl Into<String>, value: impl AsValue) -> Self {
        self.cells.push((column.into(), value.as_value().to_value()));
        self
    }
}

impl<T> Verdict<T> {
    /// Whether the write has applied.
    pub fn is_applied(&self) -> bool {
        matches!(self, Self::Applied)
    }
}

impl<T: CacheRow> Cache<T> {
    /// As [`put`](Self::put), if the condition holds. Nothing comes between the test and the write, and a retry is told
    /// what the first attempt found.
    pub async fn put_if(&self, row: &T, condition: &Condition) -> Result<Verdict<T>> {
        let (cache, guard) = (self.untyped(), self.untyped().guard(condition)?);
        self.verdict(cache.write_guarded(ChangeKind::Put, self.columns(), |at| row.cell(at), guard).await?)
    }

    /// As [`delete`](Self::delete), if the condition holds.
    pub async fn delete_if(&self, key: impl Key, condition: &Condition) -> Result<Verdict<T>> {
        self.verdict(self.untyped().delete_guarded(&key, condition).await?)
    }

    /// Adds `amount` to a number in the row with this key, once, and returns the sum. A null counts as 0, and so does a
    /// row that is not there, which is then written. A sum that the column cannot hold is refused.
    pub async fn add<N: Field>(&self, key: impl Key, column: &str, amount: N) -> Result<N> {
        let sum = self.untyped().add_to(&key, column, amount.as_value()).await?;
        N::from_value(sum.as_ref()).ok_or_else(|| {
            let error = Error::from(ValueError::misread::<N>(column, sum.as_ref()));
            error.context("the amount was added").with_kind(ErrorKind::Partial)
        })
    }

    fn verdict(&self, ruling: Ruling) -> Result<Verdict<T>> {
        Ok(match self.untyped().verdict(ruling, self.columns())? {
            Verdict::Applied => Verdict::Applied,
            Verdict::Unmet(row) => Verdict::Unmet(row.map(|row| self.read(&row, 0)).transpose()?),
        })
    }
}

impl UntypedCache {
    /// As [`Cache::put_if`], for a batch of one row with these `columns`. A row that comes back has all columns.
    pub async fn put_if(&self, columns: &[u16], row: &Batch, condition: &Condition) -> Result<Verdict<Batch>> {
        self.schema().check_batch(columns, row)?;
        if row.len() != 1 {
            return Err(Error::refused("a conditional put has one row; for several, use a transaction"));
        }
        let ruling = self.write_guarded(ChangeKind::Put, columns, |at| row.columns[at].get(0), self.guard(condition)?);
        self.verdict(ruling.await?, &self.schema().all())
    }

    /// As [`Cache::delete_if`]. A row that comes back has all columns.
    pub async fn delete_if(&self, key: &[Value], condition: &Condition) -> Result<Verdict<Batch>> {
        self.verdict(self.delete_guarded(key, condition).await?, &self.schema().all())
    }

    /// As [`Cache::add`].
    pub async fn add(&self, key: &[Value], column: &str, amount: &Value) -> Result<Value> {
        self.add_to(key, column, amount.as_ref()).await
    }

    async fn delete_guarded<K: Key + ?Sized>(&self, key: &K, condition: &Condition) -> Result<Ruling> {
        self.place_key(key)?;
        self.write_guarded(ChangeKind::Delete, &self.schema().key, |at| key.part(at), self.guard(condition)?).await
    }

    async fn add_to<K: Key + ?Sized>(&self, key: &K, column: &str, amount: ValueRef<'_>) -> Result<Value> {
        self.place_key(key)?;
        let (schema, position) = (self.schema(), self.schema().position(column)?);
        self.definition().check_addable(position, amount)?;
        let columns = [&schema.key[..], &[position]].concat();
        let cell = |at| if at < schema.key.len() { key.part(at) } else { amount };
        let Ruling::Applied(sum) = self.write_guarded(ChangeKind::Put, &columns, cell, Guard::Add(position)).await?
        else {
            return Err(unexpected());
        };
        Ok(match schema.column(position).ty {
            Type::Decimal { scale, .. } => Value::Decimal(Decimal::new(sum, scale)),
            Type::Float => Value::Float(f64::from_bits(sum as u64)),
            _ => Value::Int(sum as i64),
        })
    }

    async fn write_guarded<'a>(
        &self,
        kind: ChangeKind,
        columns: &[u16],
        cell: impl Fn(usize) -> ValueRef<'a>,
        guard: Guard,
    ) -> Result<Ruling> {
        let at = self.place_row(kind, columns, &cell)?;
        let request = |id| DataRequest::WriteIf { id, row: self.pack(kind, columns, &cell), guard: guard.clone() };
        match self.grid.router.call(Route::Primary(at), Policy::WRITE, request).await? {
            Response::Data(DataResponse::Written(word)) => Ok(Ruling::of_word(word)),
            Response::Data(DataResponse::Ruled(ruling)) => Ok(*ruling),
            _ => Err(unexpected().with_kind(ErrorKind::OutcomeUnknown)),
        }
    }

    fn guard(&self, condition: &Condition) -> Result<Guard> {
        if !condition.exists {
            return match condition.cells[..] {
                [] => Ok(Guard::Absent),
                _ => Err(Error::refused("a row that is absent has no values; use `absent` or `equals`, not both")),
            };
        }
        let cache = self.definition();
        let mut cells = PackedRow::new(cache.id, ChangeKind::Put, std::iter::empty());
        for (name, value) in &condition.cells {
            let position = cache.schema.position(name)?;
            let (column, value) = (cache.schema.column(position), value.as_ref());
            let cell = fit(value, column).or((value == ValueRef::Null).then_some(value)).ok_or_else(|| {
                let (value, ty) = (value.quoted(), column.ty);
                Error::refused(format!("the condition compares column `{name}`, which is {ty}, with {value}"))
            })?;
            cells.push(position, column.ty, cell);
        }
        Ok(Guard::Matches(cells))
    }

    fn verdict(&self, ruling: Ruling, columns: &[u16]) -> Result<Verdict<Batch>> {
        let Ruling::Unmet(found) = ruling else { return Ok(Verdict::Applied) };
        let Some(found) = found else { return Ok(Verdict::Unmet(None)) };
        let (found, mut row) = (found.to_change()?, self.schema().batch(columns)?);
        for (&at, cells) in columns.iter().zip(&mut row.columns) {
            cells.push(found.column(at).map_or(ValueRef::Null, |cells| cells.get(0)))?;
        }
        Ok(Verdict::Unmet(Some(row)))
    }
}

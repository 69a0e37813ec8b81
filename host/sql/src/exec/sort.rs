//! Sorting, and merging what is sorted.

use std::cmp::Ordering;

use arrow_array::{ArrayRef, UInt32Array};
use arrow_ord::ord::make_comparator;
use arrow_ord::sort::{SortColumn, lexsort_to_indices};
use arrow_row::{RowConverter, SortField};
use arrow_schema::SortOptions;
use async_trait::async_trait;
use wasmgrid_model::Result;

use super::chunk::{Gathering, Kept};
use super::evaluate::Evaluated;
use super::rows::{bounds, limited};
use super::{CHUNK_ROWS, Chunk, Env, Operator, Rows};
use crate::budget::Budget;
use crate::error::fault;
use crate::plan::{Limit, Plan, SortKey};

/// The direction of each key.
#[derive(Clone, Default)]
pub struct Order(pub Vec<SortOptions>);

impl Order {
    pub fn of(keys: &[SortKey]) -> Self {
        Self(keys.iter().map(|key| SortOptions { descending: key.descending, nulls_first: key.nulls_first }).collect())
    }

    /// The same order, within each value of this many further keys before it.
    pub fn within(&self, keys: usize) -> Self {
        Self([vec![SortOptions::default(); keys], self.0.clone()].concat())
    }

    /// Compares a row of some keys with a row of others.
    pub fn comparator(
        &self,
        left: &[ArrayRef],
        right: &[ArrayRef],
    ) -> Result<impl Fn(usize, usize) -> Ordering + use<>> {
        let each =
            left.iter().zip(right).zip(&self.0).map(|((left, right), options)| make_comparator(left, right, *options));
        let each = each.collect::<Result<Vec<_>, _>>().map_err(fault)?;
        Ok(move |a, b| each.iter().map(|compare| compare(a, b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal))
    }

    /// The positions of all the rows in order, with equal rows as they came.
    pub fn sort(&self, keys: &[ArrayRef], rows: usize, budget: &Budget) -> Result<UInt32Array> {
        const ROW_BYTES: usize = 48;
        if keys.is_empty() || rows < 2 {
            return Ok((0..rows as u32).collect());
        }
        let copied = Chunk { columns: keys.to_vec(), rows }.copied_bytes();
        let _held = budget.hold(copied + copied / 4 + rows * ROW_BYTES)?;
        let fields = keys
            .iter()
            .zip(&self.0)
            .map(|(key, options)| SortField::new_with_options(key.data_type().clone(), *options));
        let encoded = RowConverter::new(fields.collect()).and_then(|it| it.convert_columns(keys)).map_err(fault)?;
        // Most comparisons end within the first bytes, which are kept beside the position.
        let start = |bytes: &[u8]| {
            let mut start = [0; 24];
            start[..bytes.len().min(24)].copy_from_slice(&bytes[..bytes.len().min(24)]);
            [0, 8, 16].map(|at| u64::from_be_bytes(start[at..at + 8].try_into().unwrap_or_default()))
        };
        let mut order: Vec<([u64; 3], u32, bool)> =
            (0..).zip(&encoded).map(|(at, row)| (start(row.data()), at, row.data().len() > 24)).collect();
        let rest = |a: u32, b: u32| encoded.row(a as usize).cmp(&encoded.row(b as usize));
        order.sort_unstable_by(|a, b| {
            a.0.cmp(&b.0).then_with(|| if a.2 || b.2 { rest(a.1, b.1) } else { Ordering::Equal }).then(a.1.cmp(&b.1))
        });
        Ok(UInt32Array::from_iter_values(order.iter().map(|(_, at, _)| *at)))
    }

    /// The positions of the first rows in order.
    fn first(&self, keys: &[ArrayRef], wanted: usize) -> Result<UInt32Array> {
        let keys =
            keys.iter().zip(&self.0).map(|(key, options)| SortColumn { values: key.clone(), options: Some(*options) });
        lexsort_to_indices(&keys.collect::<Vec<_>>(), Some(wanted)).map_err(fault)
    }
}

/// Kept rows, in the order of some positions.
struct Sorted {
    rows: Kept,
    order: UInt32Array,
    env: Env,
}

pub async fn open<'a>(input: &'a Plan, keys: &[SortKey], limit: Option<&Limit>, env: &Env) -> Result<Rows<'a>> {
    let wanted = match limit {
        Some(limit) => bounds(limit, env).await.map(|(skip, take)| skip.saturating_add(take))?,
        None => usize::MAX,
    };
    if keys.is_empty() || wanted == 0 {
        return limited(input, (0, wanted), &[], env).await;
    }
    let (order, width, budget) = (Order::of(keys), input.columns.len(), env.budget());
    let mut keyed = Evaluated::open(input, keys.iter().map(|key| &key.value).collect(), env).await?;
    let mut all = Gathering::new(budget);
    while let Some((chunk, keys)) = keyed.next().await? {
        all.push(chunk.with(keys))?;
        if all.rows / 4 >= wanted && all.rows >= CHUNK_ROWS {
            let so_far = std::mem::replace(&mut all, Gathering::new(budget)).finish([], budget)?.chunk;
            all.push(so_far.take(&order.first(&so_far.columns[width..], wanted)?, budget)?)?;
        }
    }
    let mut rows = all.finish([], budget)?;
    let keys = rows.chunk.columns.split_off(width.min(rows.chunk.columns.len()));
    let order = if wanted < rows.chunk.rows {
        order.first(&keys, wanted)?
    } else {
        order.sort(&keys, rows.chunk.rows, budget)?
    };
    Ok(Box::new(Sorted { rows, order, env: env.clone() }))
}

#[async_trait]
impl Operator for Sorted {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        self.env.pause().await;
        let rows = CHUNK_ROWS.min(self.order.len());
        let next = self.order.slice(0, rows);
        self.order = self.order.slice(rows, self.order.len() - rows);
        (rows > 0).then(|| self.rows.chunk.take(&next, self.env.budget())).transpose()
    }
}

#[cfg(feature = "cluster")]
struct Merge<'a> {
    /// Each input that has not ended, and what is left of its last chunk, with the keys as further columns.
    inputs: Vec<(Rows<'a>, Chunk)>,
    order: Order,
    width: usize,
    env: Env,
}

/// The rows of several inputs that each have an order, in that order.
#[cfg(feature = "cluster")]
pub fn merge<'a>(
    inputs: Vec<Rows<'a>>,
    columns: &[crate::plan::Column],
    keys: &[SortKey],
    env: &Env,
) -> Result<Rows<'a>> {
    let keyed = |rows| {
        Ok((
            Box::new(Evaluated::new(rows, columns, keys.iter().map(|key| &key.value), env)?) as Rows<'a>,
            Chunk::default(),
        ))
    };
    let inputs = inputs.into_iter().map(keyed).collect::<Result<_>>()?;
    Ok(Box::new(Merge { inputs, order: Order::of(keys), width: columns.len(), env: env.clone() }))
}

#[cfg(feature = "cluster")]
#[async_trait]
impl Operator for Merge<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        let refill = self.inputs.iter_mut().filter(|(_, chunk)| chunk.rows == 0);
        let refill =
            refill.map(|(rows, chunk)| async { rows.next().await.map(|next| *chunk = next.unwrap_or_default()) });
        futures::future::try_join_all(refill.collect::<Vec<_>>()).await?;
        self.inputs.retain(|(_, chunk)| chunk.rows > 0);

        // No row that is yet to come is before the least of the chunks' last rows.
        let (width, mut least) = (self.width, None::<Vec<ArrayRef>>);
        for (_, chunk) in &self.inputs {
            let last = chunk.slice(chunk.rows - 1, 1).columns.split_off(width);
            if least
                .as_ref()
                .map_or(Ok(true), |least| self.order.comparator(&last, least).map(|it| it(0, 0).is_lt()))?
            {
                least = Some(last);
            }
        }
        let Some(least) = least else { return Ok(None) };
        let mut ready = Gathering::new(self.env.budget());
        for (_, chunk) in &mut self.inputs {
            let compare = self.order.comparator(&chunk.columns[width..], &least)?;
            let rows = super::window::boundary(0..chunk.rows, |row| compare(row, 0).is_le());
            ready.push(chunk.slice(0, rows))?;
            *chunk = chunk.slice(rows, chunk.rows - rows);
        }
        let mut ready = ready.finish([], self.env.budget())?.chunk;
        let order = self.order.sort(&ready.columns.split_off(width), ready.rows, self.env.budget())?;
        ready.take(&order, self.env.budget()).map(Some)
    }
}

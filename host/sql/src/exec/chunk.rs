//! Some rows, as an Arrow array for each column.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::ByteViewType;
use arrow_array::{Array, ArrayRef, BooleanArray, GenericByteViewArray, ListArray, UInt32Array, new_empty_array};
use arrow_schema::DataType;
use arrow_select::filter::FilterBuilder;
use wasmgrid_expr::{SqlType, from_column};
use wasmgrid_model::Result;
use wasmgrid_record::Batch;

use super::{Rows, coded};
use crate::budget::{Budget, Held};
use crate::error::fault;

const VIEW_BYTES: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Chunk {
    pub columns: Vec<ArrayRef>,
    pub rows: usize,
}

/// Rows that are charged to their query for as long as they are kept.
pub struct Kept {
    pub chunk: Chunk,
    pub held: Held,
}

/// Chunks on their way to being one.
pub struct Gathering {
    chunks: Vec<Chunk>,
    pub rows: usize,
    held: Held,
}

impl Chunk {
    pub fn of_batch(batch: Batch) -> Self {
        Self { rows: batch.len(), columns: batch.columns.into_iter().map(from_column).collect() }
    }

    /// The same rows, with more columns.
    pub fn with(mut self, more: impl IntoIterator<Item = ArrayRef>) -> Self {
        self.columns.extend(more);
        self
    }

    pub fn select(&self, positions: &[usize]) -> Self {
        Self { columns: positions.iter().map(|&at| self.columns[at].clone()).collect(), rows: self.rows }
    }

    /// The same rows, with no codes.
    pub fn plain(mut self) -> Result<Self> {
        for column in &mut self.columns {
            *column = coded::plain(column)?;
        }
        Ok(self)
    }

    pub fn slice(&self, start: usize, rows: usize) -> Self {
        Self { columns: self.columns.iter().map(|array| array.slice(start, rows)).collect(), rows }
    }

    /// The rows for which a condition is true.
    pub fn filter(self, passed: &BooleanArray) -> Result<Self> {
        let rows = passed.true_count();
        if rows == self.rows || self.columns.is_empty() {
            return Ok(Self { rows, ..self });
        }
        let filter = FilterBuilder::new(passed);
        let filter = if self.columns.len() > 1 { filter.optimize() } else { filter }.build();
        Ok(Self {
            columns: self.columns.iter().map(|array| filter.filter(array).map_err(fault)).collect::<Result<_>>()?,
            rows,
        })
    }

    /// The rows at these positions. A null position gives nulls.
    pub fn take(&self, at: &UInt32Array, budget: &Budget) -> Result<Self> {
        Ok(Self {
            columns: self.columns.iter().map(|array| take(array, at, budget)).collect::<Result<_>>()?,
            rows: at.len(),
        })
    }

    /// The cells that a copy of one row has at most, counting each element of an array.
    pub fn widest_row(&self) -> usize {
        let cells = |array: &ArrayRef| {
            array.as_list_opt::<i32>().and_then(|lists| lists.offsets().lengths().max()).unwrap_or(0)
        };
        self.columns.iter().map(|array| 1 + cells(array)).sum()
    }

    /// The bytes that a copy of every cell would take.
    pub fn copied_bytes(&self) -> usize {
        self.columns.iter().map(|array| size(array, false)).sum()
    }

    /// The bytes that it takes once it is compact.
    pub fn bytes(&self) -> usize {
        self.columns.iter().map(|array| size(array, true)).sum()
    }

    /// The rows in order, in runs whose copies take about this much at most, or of one row.
    pub fn slices(self, bytes_max: usize) -> impl Iterator<Item = Self> + Send {
        let mut waiting = vec![self];
        std::iter::from_fn(move || {
            loop {
                let next = waiting.pop()?;
                if next.rows <= 1 || next.copied_bytes() <= bytes_max {
                    return Some(next);
                }
                waiting.extend(next.halves());
            }
        })
    }

    /// Its second half, then its first.
    pub fn halves(&self) -> [Self; 2] {
        let half = self.rows / 2;
        [self.slice(half, self.rows - half), self.slice(0, half)]
    }

    /// The same rows, holding on to little text that is none of theirs.
    pub fn compact(self) -> Self {
        Self { columns: self.columns.iter().map(compact).collect(), rows: self.rows }
    }
}

pub fn take(array: &ArrayRef, at: &UInt32Array, budget: &Budget) -> Result<ArrayRef> {
    // An array's elements are copied for every row that has it.
    let elements =
        |lists: &ListArray| at.iter().flatten().map(|row| lists.value_length(row as usize) as usize).sum::<usize>();
    let _held = array.as_list_opt::<i32>().map(|lists| budget.hold(elements(lists) * VIEW_BYTES)).transpose()?;
    arrow_select::take::take(array, at, None).map_err(fault)
}

pub fn concat(arrays: &[ArrayRef]) -> Result<ArrayRef> {
    arrow_select::concat::concat(&arrays.iter().map(|array| &**array).collect::<Vec<_>>()).map_err(fault)
}

/// The bytes of an array's cells, with text that several of them share counted once or for each.
fn size(array: &ArrayRef, shared_once: bool) -> usize {
    fn of_views<T: ByteViewType + ?Sized>(views: &GenericByteViewArray<T>, shared_once: bool) -> usize {
        let stored = stored(views);
        let used = if stored == 0 { 0 } else { views.total_buffer_bytes_used() };
        views.len() * VIEW_BYTES + if shared_once { used.min(stored) } else { used }
    }
    match array.data_type() {
        DataType::Utf8View => of_views(array.as_string_view(), shared_once),
        DataType::BinaryView => of_views(array.as_binary_view(), shared_once),
        DataType::List(_) => array.len() * 4 + size(&elements(array.as_list()), shared_once),
        // It may yet be decoded.
        DataType::Dictionary(..) if shared_once => {
            array.len() * VIEW_BYTES + size(array.as_any_dictionary().values(), true)
        }
        DataType::Dictionary(..) => array.len() * (VIEW_BYTES + coded::VALUE_BYTES_MAX),
        DataType::FixedSizeBinary(width) => array.len() * *width as usize,
        other => array.len() * other.primitive_width().unwrap_or(1),
    }
}

fn stored<T: ByteViewType + ?Sized>(views: &GenericByteViewArray<T>) -> usize {
    views.data_buffers().iter().map(|buffer| buffer.len()).sum()
}

fn elements(lists: &ListArray) -> ArrayRef {
    let offsets = lists.value_offsets();
    lists.values().slice(offsets[0] as usize, (offsets[lists.len()] - offsets[0]) as usize)
}

fn compact(array: &ArrayRef) -> ArrayRef {
    fn of_views<T: ByteViewType>(views: &GenericByteViewArray<T>) -> Option<ArrayRef> {
        let stored = stored(views);
        (stored > 0 && stored / 5 * 4 >= views.total_buffer_bytes_used()).then(|| Arc::new(views.gc()) as ArrayRef)
    }
    let compacted = match array.data_type() {
        DataType::Utf8View => of_views(array.as_string_view()),
        DataType::BinaryView => of_views(array.as_binary_view()),
        DataType::List(field) => {
            let lists = array.as_list::<i32>();
            let offsets = arrow_buffer::OffsetBuffer::from_lengths(lists.offsets().lengths());
            Some(Arc::new(ListArray::new(field.clone(), offsets, compact(&elements(lists)), lists.nulls().cloned()))
                as _)
        }
        _ => None,
    };
    compacted.unwrap_or_else(|| array.clone())
}

impl Gathering {
    pub fn new(budget: &Budget) -> Self {
        Self { chunks: Vec::new(), rows: 0, held: budget.nothing() }
    }

    /// All the rows of an operator.
    pub async fn all(mut rows: Rows<'_>, budget: &Budget) -> Result<Self> {
        let mut all = Self::new(budget);
        while let Some(chunk) = rows.next().await? {
            all.push(chunk)?;
        }
        Ok(all)
    }

    pub fn push(&mut self, mut chunk: Chunk) -> Result<()> {
        const ARRAY_BYTES: usize = 200;
        for column in &mut chunk.columns {
            // A few rows must not hold on to many values.
            if coded::codes(column).is_some_and(|codes| codes.values().len() > codes.len()) {
                *column = coded::plain(column)?;
            }
        }
        // Even a row with no columns gets a place in a table or an order.
        self.held.grow(chunk.bytes() + chunk.rows + ARRAY_BYTES * chunk.columns.len())?;
        self.rows += chunk.rows;
        if self.rows >= u32::MAX as usize {
            return Err(wasmgrid_model::Error::job_failed(
                "a query sorts or joins fewer than 2^32 rows at once; filter them first",
            ));
        }
        self.chunks.push(chunk.compact());
        Ok(())
    }

    /// One chunk, whose columns have these types if it has no rows.
    pub fn finish(mut self, types: impl IntoIterator<Item = SqlType>, budget: &Budget) -> Result<Kept> {
        let columns = match &mut self.chunks[..] {
            [] => types.into_iter().map(|ty| new_empty_array(&ty.arrow())).collect(),
            [only] => std::mem::take(&mut only.columns),
            chunks => {
                // One column at a time is there twice.
                let _copy = budget.hold(self.rows * VIEW_BYTES)?;
                let width = chunks[0].columns.len();
                let last =
                    |_| coded::concat(&chunks.iter_mut().filter_map(|it| it.columns.pop()).collect::<Vec<_>>(), budget);
                let mut columns = (0..width).map(last).collect::<Result<Vec<_>>>()?;
                columns.reverse();
                columns
            }
        };
        Ok(Kept { chunk: Chunk { columns, rows: self.rows }, held: self.held })
    }
}

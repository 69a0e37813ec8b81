//! Sorting rows, and cutting them into segments.

use wasmgrid_model::Schema;
use wasmgrid_record::{Batch, Column, Values};

use super::Segment;
use crate::cell::{Cell, Keys, is_all_null, spans, width};
use crate::cells::{Cells, Large, Stored, has_large};
use crate::encoding::{Effort, extremes};
use crate::part::PART_ROWS_MAX;
use crate::picks::Picks;

/// Fewer rows than this are sorted by comparing their cells.
const RANKED_ROWS_MIN: usize = 24;

/// A column with its large cells.
type Source<'a> = (&'a Column, &'a [(u32, Large)]);

/// Seals rows from outside the store. Later rows win over earlier.
pub(crate) fn seal_batch(
    schema: &Schema,
    positions: &[u16],
    rows: &Batch,
    bytes_max: usize,
    effort: Effort,
) -> Vec<Segment> {
    let part = |(at, column): (&u16, &Column)| {
        (!schema.key.contains(at) && has_large(column, 0..rows.len())).then(|| {
            let mut cells = Cells::new(column.ty());
            cells.extend_parting(column, 0..rows.len());
            cells
        })
    };
    let parted: Vec<Option<Cells>> = positions.iter().zip(&rows.columns).map(part).collect();
    let sources = rows.columns.iter().zip(&parted).map(|(column, parted)| match parted {
        Some(cells) => (&cells.column, &cells.large[..]),
        None => (column, &[][..]),
    });
    let keys = Keys::within(schema, positions, rows);
    let mut order = sorted_rows(keys.columns());
    order.dedup_by(|later, kept| {
        let same = keys.cells(*later as usize).eq(keys.cells(*kept as usize));
        *kept = if same { *later } else { *kept };
        same
    });
    cut(positions, &sources.collect::<Vec<_>>(), &order, bytes_max, effort)
}

/// Seals rows whose keys all differ.
pub(crate) fn seal(
    schema: &Schema,
    positions: &[u16],
    columns: &[Cells],
    bytes_max: usize,
    effort: Effort,
) -> Vec<Segment> {
    let order = sorted_rows(Keys::among(schema, positions, |at| &columns[at].column).columns());
    let sources: Vec<Source<'_>> = columns.iter().map(|cells| (&cells.column, &cells.large[..])).collect();
    cut(positions, &sources, &order, bytes_max, effort)
}

/// The rows in the order of these columns. Equal rows keep their order.
pub(crate) fn sorted_rows(columns: &[&Column]) -> Vec<u32> {
    let mut rows: Vec<u32> = (0..columns[0].len() as u32).collect();
    sort(&mut rows, columns);
    rows
}

/// Sorts words that hold a rank of the first column and a place, and then each group of rows of one rank.
fn sort(rows: &mut [u32], columns: &[&Column]) {
    let Some((&first, rest)) = columns.split_first() else { return };
    if rows.len() < RANKED_ROWS_MIN {
        return sort_by_cells(rows, columns);
    }
    let (mut words, are_numbers) = ranks(rows, first);
    let place_bits = usize::BITS - rows.len().leading_zeros();
    let dropped_bits = place_bits.saturating_sub(words.iter().fold(0, |all, word| all | word).leading_zeros());
    (0..).zip(&mut words).for_each(|(place, word)| *word = *word >> dropped_bits << place_bits | place);
    // The stable sort merges stretches that are in order already, as the rows of segments are. The other is faster
    // where there are none.
    if words.windows(2).filter(|pair| pair[0] > pair[1]).count() > words.len() / 16 {
        words.sort_unstable()
    } else {
        words.sort()
    }
    let sorted: Vec<u32> = words.iter().map(|word| rows[(word & ((1 << place_bits) - 1)) as usize]).collect();
    rows.copy_from_slice(&sorted);
    let (mut start, all) = (0, rows.len());
    for count in words.chunk_by(|a, b| a >> place_bits == b >> place_bits).map(<[u64]>::len) {
        let group = &mut rows[start..start + count];
        let is_first = |&row: &u32| Cell::of(first, row as usize) == Cell::of(first, group[0] as usize);
        match count {
            1 => {}
            _ if are_numbers && dropped_bits == 0 || count >= RANKED_ROWS_MIN && group.iter().all(is_first) => {
                sort(group, rest);
            }
            // Each round halves the rows at least, so this does not go deep.
            _ if count <= all / 2 => sort(group, columns),
            _ => sort_by_cells(group, columns),
        }
        start += count;
    }
}

fn sort_by_cells(rows: &mut [u32], columns: &[&Column]) {
    if let [only] = columns
        && let Values::I64(cells) = only.values()
    {
        return rows.sort_by_key(|&row| cells[row as usize]);
    }
    let cells = |row: u32| columns.iter().map(move |column| Cell::of(column, row as usize));
    rows.sort_by(|&a, &b| cells(a).cmp(cells(b)));
}

/// A rank for each row, and whether only equal cells have equal ranks.
fn ranks(rows: &[u32], column: &Column) -> (Vec<u64>, bool) {
    if let Values::I64(cells) = column.values() {
        let (least, _) = extremes(rows.iter().map(|&row| cells[row as usize]));
        return (rows.iter().map(|&row| cells[row as usize].abs_diff(least)).collect(), true);
    }
    let cells = || rows.iter().map(|&row| Cell::of(column, row as usize));
    let (least, most) = cells().min().zip(cells().max()).expect("there are rows");
    let shared = least.shared_bytes(most);
    (cells().map(|cell| cell.rank_above(least, shared)).collect(), false)
}

/// Encodes the rows in `order` as segments of about equal size.
fn cut(positions: &[u16], sources: &[Source<'_>], order: &[u32], bytes_max: usize, effort: Effort) -> Vec<Segment> {
    if order.is_empty() {
        return Vec::new();
    }
    let filled = || positions.iter().zip(sources).filter(|(_, (column, _))| !is_all_null(column));
    let mut sizes = vec![filled().map(|(_, (column, _))| width(column.ty())).sum::<usize>(); sources[0].0.len()];
    for (_, (column, large)) in filled() {
        let lengths = spans(column).unwrap_or_default().0.windows(2);
        sizes.iter_mut().zip(lengths).for_each(|(size, ends)| *size += (ends[1] - ends[0]) as usize);
        large.iter().for_each(|(row, large)| sizes[*row as usize] += large.len());
    }
    let mut bytes_left: usize = order.iter().map(|&row| sizes[row as usize]).sum();
    let (mut segments, mut rest) = (Vec::new(), order);
    while !rest.is_empty() {
        let pieces = rest.len().div_ceil(PART_ROWS_MAX).max(bytes_left.div_ceil(bytes_max));
        let (mut count, mut bytes) = (0, 0);
        for &row in &rest[..rest.len().div_ceil(pieces)] {
            if count > 0 && bytes + sizes[row as usize] > bytes_max {
                break;
            }
            (count, bytes) = (count + 1, bytes + sizes[row as usize]);
        }
        let columns = filled().map(|(&at, &(column, large))| {
            let mut cells = Cells::new(column.ty());
            cells.column.reserve(count, column.data_bytes(0..column.len()) * count / column.len());
            cells.extend(Some(Stored::Plain(column, large)), &Picks::list(&rest[..count]));
            (at, cells)
        });
        segments.push(Segment::encode(count, columns, effort));
        (rest, bytes_left) = (&rest[count..], bytes_left - bytes);
    }
    segments
}

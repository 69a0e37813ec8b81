//! Jobs of the kinds that nothing was tuned for, written plainly. The benchmarks run them here and natively.

mod calls;
mod top_ten;

use wasmgrid_sdk::{Context, Date, Decimal, Record, Result, Text, Timestamp, col, export, job};

#[derive(Record)]
struct Note {
    note: String,
}

#[derive(Record)]
struct Wide {
    id: i64,
    owner: i64,
    note: String,
    kind: String,
    price: Decimal,
    weight: f64,
    open: bool,
    day: Date,
    at: Timestamp,
    score: Option<i64>,
}

#[derive(Record)]
struct Score {
    score: Option<i64>,
}

#[derive(Record)]
struct Key {
    id: i64,
    owner: i64,
}

/// Counts the notes that have a word.
#[job]
pub fn text_filter(cx: &Context) -> Result<u64> {
    Ok(cx.cache::<Note>("events")?.scan().filter(|event| event.note.contains("refund")).count() as u64)
}

/// The same, with text that is borrowed.
#[job]
pub fn text_filter_borrowed(cx: &Context) -> Result<u64> {
    #[derive(Record)]
    struct Note {
        note: Text,
    }
    Ok(cx.cache::<Note>("events")?.scan().filter(|event| event.note.contains("refund")).count() as u64)
}

/// The same, with the node picking the rows.
#[job]
pub fn text_filter_by_node(cx: &Context) -> Result<u64> {
    Ok(cx.cache::<Key>("events")?.filter(col("note").contains("refund")).scan()?.count() as u64)
}

/// Reads every column.
#[job]
pub fn wide_rows(cx: &Context) -> Result<u64> {
    let wanted = |event: &Wide| {
        (event.open && event.weight > 0.5 && event.price > Decimal::from(10) && event.kind.len() < event.note.len())
            || event.score == Some(event.id + event.owner)
            || event.at.micros() < event.day.days().into()
    };
    Ok(cx.cache::<Wide>("events")?.scan().filter(wanted).count() as u64)
}

/// Sums a column that is often null.
#[job]
pub fn nulls(cx: &Context) -> Result<u64> {
    Ok(cx.cache::<Score>("events")?.scan().filter_map(|event| event.score).sum::<i64>() as u64)
}

/// Looks every row up again by its key.
#[job]
pub fn get_per_row(cx: &Context) -> Result<u64> {
    let (scores, mut sum) = (cx.cache::<Score>("events")?, 0);
    for Key { id, owner } in cx.cache("events")?.scan() {
        sum += scores.get((id, owner))?.and_then(|event| event.score).unwrap_or(0);
    }
    Ok(sum as u64)
}

/// The same, with many keys to a call.
#[job]
pub fn get_all(cx: &Context) -> Result<u64> {
    let keys = cx.cache::<Key>("events")?.scan().map(|key| (key.id, key.owner));
    let events = cx.cache::<Score>("events")?.get_all(keys)?;
    Ok(events.into_iter().filter_map(|event| event?.score).sum::<i64>() as u64)
}

#[derive(Record)]
struct Invoice {
    invoice_id: i64,
}

/// The invoices with ids between two bounds, which an index makes fast.
#[job]
fn invoices_between(cx: &Context, (low, high): (i64, i64)) -> Result<Vec<i64>> {
    Ok(cx.cache::<Invoice>("invoices")?.range("invoice_id", low..=high)?.map(|row| row.invoice_id).collect())
}

export!(
    invoices_between,
    text_filter,
    text_filter_borrowed,
    text_filter_by_node,
    wide_rows,
    nulls,
    get_per_row,
    get_all,
    top_ten::top_customers,
    calls::read,
    calls::write
);

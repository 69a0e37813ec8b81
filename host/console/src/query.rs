//! SQL, and rows as the page shows them.

use std::time::Instant;

use axum::Json;
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use wasmgrid_client::{ColumnDef, Error, Query, QueryRows, ValueRef};
use wasmgrid_files::{Cell, RowEncoder};

use crate::{Answer, Failure, State};

const SHOWN_ROWS_MAX: usize = 1000;
const SHOWN_CHARS_MAX: usize = 2000;
const SHOWN_BYTES_MAX: usize = 8 << 20;
const PAGE_ROWS: u64 = 25;

#[derive(Deserialize)]
pub struct Statement {
    text: String,
}

#[derive(Deserialize)]
pub struct Page {
    cache: String,
    page: u32,
}

/// The first rows of a result. Each cell is text, since JavaScript would round a large number.
#[derive(Default)]
pub struct Shown {
    columns: Vec<ColumnDef>,
    rows: Vec<Vec<Option<String>>>,
    bytes: usize,
    is_cut: bool,
}

impl Shown {
    pub fn add(&mut self, rows: &QueryRows) {
        self.columns = rows.columns().to_vec();
        for row in 0..rows.len() {
            self.is_cut |= self.rows.len() == SHOWN_ROWS_MAX || self.bytes > SHOWN_BYTES_MAX;
            if self.is_cut {
                return;
            }
            let cells = Vec::from_iter(rows.batch().columns.iter().map(|column| text(column.get(row))));
            self.bytes += cells.iter().flatten().map(String::len).sum::<usize>();
            self.rows.push(cells);
        }
    }

    pub fn json(self) -> Value {
        let columns = self.columns.iter().map(|column| json!({ "name": column.name, "type": column.ty.to_string() }));
        json!({ "columns": Vec::from_iter(columns), "rows": self.rows, "cut": self.is_cut })
    }
}

pub async fn run(shared: State, Json(Statement { text }): Json<Statement>) -> Answer {
    answer(shared.grid.sql(text)).await
}

/// It has one row more than a page if another page follows.
pub async fn page(shared: State, Json(Page { cache, page }): Json<Page>) -> Answer {
    let map = shared.watched.refresh().await?;
    let (cache, quoted) = (map.cache_named(&cache)?, |name: &str| format!("\"{}\"", name.replace('"', "\"\"")));
    let order = match cache.schema.has_hidden_key() {
        true => cache.schema.all(),
        false => cache.schema.key.clone(),
    };
    let order = Vec::from_iter(order.iter().map(|&at| quoted(&cache.schema.column(at).name))).join(", ");
    let (name, skipped) = (quoted(&cache.name), u64::from(page) * PAGE_ROWS);
    answer(shared.grid.sql(format!("select * from {name} order by {order} limit {} offset {skipped}", PAGE_ROWS + 1)))
        .await
}

/// A whole result. It runs in a snapshot, so that a download never repeats a write.
pub async fn csv(shared: State, Json(Statement { text }): Json<Statement>) -> Result<Response, Failure> {
    let (rows, mut head) = (shared.grid.snapshot().await?.sql(text).stream().await?, "\u{feff}".into());
    let encoder = RowEncoder::csv(rows.columns().iter().map(|column| &column.name), &mut head);
    let lines = rows.map_ok(move |rows| {
        let (columns, mut lines) = (&rows.batch().columns, Vec::new());
        (0..rows.len()).for_each(|row| encoder.push(&mut lines, columns.iter().map(|it| Cell::Value(it.get(row)))));
        lines
    });
    let body = Body::from_stream(stream::iter([Ok::<_, Error>(head)]).chain(lines));
    Ok(([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], body).into_response())
}

async fn answer(query: Query) -> Answer {
    let start = Instant::now();
    let mut result = query.stream().await?;
    let mut shown = Shown { columns: result.columns().to_vec(), ..Shown::default() };
    while !shown.is_cut
        && let Some(rows) = result.try_next().await?
    {
        shown.add(&rows);
    }
    Ok(Json(json!({
        "table": shown.json(),
        "command": result.command(),
        "changed": result.rows_changed(),
        "notices": result.notices(),
        "micros": start.elapsed().as_micros() as u64,
    })))
}

fn text(cell: ValueRef<'_>) -> Option<String> {
    let mut text = (cell != ValueRef::Null).then(|| cell.to_string())?;
    if let Some((end, _)) = text.char_indices().nth(SHOWN_CHARS_MAX) {
        text.replace_range(end.., "…");
    }
    Some(text)
}

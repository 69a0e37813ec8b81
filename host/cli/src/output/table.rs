//! Rows as aligned columns, drawn a page at a time so that a long scan needs little memory.

use unicode_width::UnicodeWidthStr;
use wasmgrid_record::ValueRef;

use super::{Cell, escape};

/// Column widths come from this many rows, or from as many as make [`PAGE_BYTES`].
const PAGE_ROWS: usize = 1000;
const PAGE_BYTES: usize = 4 << 20;
/// A cell wider than this is shown whole, but the other rows are not padded to match it.
const PADDED_WIDTH_MAX: usize = 80;

pub(super) struct Table {
    /// The column names, until they are drawn.
    header: Option<Vec<String>>,
    page: Vec<Vec<String>>,
    page_bytes: usize,
    widths: Vec<usize>,
    numeric: Vec<bool>,
}

impl Table {
    pub fn new(names: &[String]) -> Self {
        let header: Vec<String> = names.iter().map(|name| escape(name, "").into_owned()).collect();
        let widths = header.iter().map(|name| name.width()).collect();
        Self { header: Some(header), page: Vec::new(), page_bytes: 0, widths, numeric: vec![false; names.len()] }
    }

    pub fn push<'a>(&mut self, out: &mut Vec<u8>, cells: impl Iterator<Item = Cell<'a>>) {
        let row = cells.zip(self.widths.iter_mut().zip(&mut self.numeric)).map(|(cell, (width, numeric))| {
            let text = escape(&text(cell), "").into_owned();
            *width = text.width().min(PADDED_WIDTH_MAX).max(*width);
            *numeric |= matches!(
                cell,
                Cell::Value(ValueRef::Int(_) | ValueRef::Float(_) | ValueRef::Decimal(_)) | Cell::Number(_)
            );
            self.page_bytes += text.len();
            text
        });
        self.page.push(row.collect());
        if self.page.len() >= PAGE_ROWS || self.page_bytes >= PAGE_BYTES {
            self.draw(out);
        }
    }

    /// Writes the rows that are waiting.
    pub fn draw(&mut self, out: &mut Vec<u8>) {
        if let Some(header) = self.header.take() {
            self.draw_row(out, &header);
            self.draw_row(out, &self.widths.iter().map(|&width| "-".repeat(width)).collect::<Vec<_>>());
        }
        for row in std::mem::take(&mut self.page) {
            self.draw_row(out, &row);
        }
        self.page_bytes = 0;
    }

    fn draw_row(&self, out: &mut Vec<u8>, row: &[String]) {
        let mut spaces = 0;
        for ((text, width), &numeric) in row.iter().zip(&self.widths).zip(&self.numeric) {
            let padding = width.saturating_sub(text.width());
            spaces += if numeric { padding } else { 0 };
            if !text.is_empty() {
                out.resize(out.len() + std::mem::take(&mut spaces), b' ');
                out.extend_from_slice(text.as_bytes());
            }
            spaces += 2 + if numeric { 0 } else { padding };
        }
        out.push(b'\n');
    }
}

fn text(cell: Cell<'_>) -> String {
    match cell {
        Cell::Value(ValueRef::Null) => "NULL".into(),
        Cell::Value(value) => value.to_string(),
        Cell::Number(json) | Cell::Json(json) => json.to_owned(),
    }
}

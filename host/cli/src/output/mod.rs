//! Prints rows as a table, JSON Lines or CSV, and messages on standard error.

mod table;

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use wasmgrid_files::{Cell, RowEncoder};
pub use wasmgrid_model::count;
use wasmgrid_record::{Batch, ValueRef};

use self::table::Table;

/// Output is written in pieces of about this size.
const BUFFER_BYTES: usize = 64 << 10;

/// How rows are printed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Csv,
}

/// A stream of rows. It is whole only after [`Output::finish`].
pub struct Output {
    sink: Box<dyn Write + Send>,
    buffer: Vec<u8>,
    layout: Layout,
    /// Whether control characters are escaped where the format would let them through.
    escaped: bool,
}

enum Layout {
    Table(Table),
    Lines(RowEncoder),
}

impl Output {
    /// Rows with these columns, for standard output.
    pub fn stdout(format: Format, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut output = Self::new(Box::new(io::stdout()), format, names);
        output.escaped = format != Format::Table && io::stdout().is_terminal();
        output
    }

    /// Rows with these columns, for `sink`.
    fn new(sink: Box<dyn Write + Send>, format: Format, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let names: Vec<String> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        let mut buffer = Vec::new();
        let layout = match format {
            Format::Table => Layout::Table(Table::new(&names)),
            Format::Json => Layout::Lines(RowEncoder::json_lines(&names)),
            Format::Csv => Layout::Lines(RowEncoder::csv(&names, &mut buffer)),
        };
        Self { sink, buffer, layout, escaped: false }
    }

    /// Adds a row, with a value for each column.
    pub fn row(&mut self, cells: &[serde_json::Value]) -> io::Result<()> {
        self.json_row(&cells.iter().map(serde_json::Value::to_string).collect::<Vec<_>>())
    }

    /// Adds a row, with one line of valid JSON for each column. Its numbers keep all their digits.
    pub fn json_row(&mut self, cells: &[String]) -> io::Result<()> {
        let texts: Vec<Option<String>> = cells.iter().map(|json| serde_json::from_str(json).ok()).collect();
        self.push(cells.iter().zip(&texts).map(|(json, text)| match (json.as_str(), text) {
            (_, Some(text)) => Cell::Value(ValueRef::Text(text)),
            ("null", _) => Cell::Value(ValueRef::Null),
            ("true" | "false", _) => Cell::Value(ValueRef::Bool(json == "true")),
            _ if json.starts_with(['[', '{', '"']) => Cell::Json(json),
            _ => Cell::Number(json),
        }))
    }

    /// Adds the rows of a batch.
    pub fn batch(&mut self, rows: &Batch) -> io::Result<()> {
        (0..rows.len()).try_for_each(|row| self.push(rows.columns.iter().map(|column| Cell::Value(column.get(row)))))
    }

    /// Shows the rows so far. A table's columns widen for later rows if they must.
    pub fn flush(&mut self) -> io::Result<()> {
        if let Layout::Table(table) = &mut self.layout {
            table.draw(&mut self.buffer);
        }
        self.write_buffer()?;
        self.sink.flush()
    }

    /// Writes whatever is left.
    pub fn finish(mut self) -> io::Result<()> {
        self.flush()
    }

    /// Adds a row, with a cell for each column.
    #[inline]
    pub fn push<'a>(&mut self, cells: impl Iterator<Item = Cell<'a>>) -> io::Result<()> {
        match &mut self.layout {
            Layout::Table(table) => table.push(&mut self.buffer, cells),
            Layout::Lines(encoder) => encoder.push(&mut self.buffer, cells),
        }
        if self.buffer.len() < BUFFER_BYTES { Ok(()) } else { self.write_buffer() }
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        if self.escaped {
            self.sink.write_all(escape(&String::from_utf8_lossy(&self.buffer), "\n").as_bytes())?;
        } else {
            self.sink.write_all(&self.buffer)?;
        }
        self.buffer.clear();
        Ok(())
    }
}

/// Prints a message on standard error. Text in it cannot drive the terminal.
pub fn note(message: impl Display) {
    // With standard error gone there is nobody to tell.
    let _ = writeln!(io::stderr(), "{}", escape(&message.to_string(), "\n\t"));
}

/// A cell as JSON. Decimals, bytes, dates, times and floats that are not finite are strings.
pub fn json(value: ValueRef<'_>) -> serde_json::Value {
    serde_json::to_value(value).expect("every cell has a JSON form")
}

/// A bar on standard error, if that is a terminal, that counts bytes up to `total`. It clears itself when dropped.
pub fn progress(total: Option<u64>, label: &'static str) -> ProgressBar {
    let template = match total {
        Some(_) => "{msg} [{bar:40}] {bytes} of {total_bytes}, {eta} left",
        None => "{msg} {bytes}",
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("=> ");
    let bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style).with_message(label).with_finish(ProgressFinish::AndClear)
}

/// Spells out, as JSON does, the characters that move the cursor or reorder text, except those in `kept`.
fn escape<'a>(text: &'a str, kept: &str) -> Cow<'a, str> {
    let drives = |c: char| {
        (c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')) && !kept.contains(c)
    };
    if !text.contains(drives) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        match c {
            _ if !drives(c) => shown.push(c),
            '\n' | '\r' | '\t' => shown.extend(c.escape_default()),
            _ => shown.push_str(&format!("\\u{:04x}", u32::from(c))),
        }
    }
    shown.into()
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek};

    use serde_json::json;

    use super::*;

    fn printed(format: Format, rows: &[[serde_json::Value; 2]]) -> String {
        let mut file = tempfile::tempfile().unwrap();
        let mut output = Output::new(Box::new(file.try_clone().unwrap()), format, ["n", "what"]);
        rows.iter().for_each(|row| output.row(row).unwrap());
        output.finish().unwrap();
        let mut text = String::new();
        file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
        text
    }

    #[test]
    fn each_format_keeps_text_as_text() {
        let rows = [
            [json!(-1), json!("=1+1")],
            [json!(200), json!("a\u{1b}[2J\n\"褐\"")],
            [json!(null), json!("")],
            [json!(1.5), json!({"a": [1]})],
        ];
        assert_eq!(
            printed(Format::Csv, &rows),
            "n,what\n-1,'=1+1\n200,\"a\u{1b}[2J\n\"\"褐\"\"\"\n,\"\"\n1.5,\"{\"\"a\"\":[1]}\"\n"
        );
        assert_eq!(
            printed(Format::Json, &rows).lines().collect::<Vec<_>>(),
            [
                r#"{"n":-1,"what":"=1+1"}"#,
                r#"{"n":200,"what":"a\u001b[2J\n\"褐\""}"#,
                r#"{"n":null,"what":""}"#,
                r#"{"n":1.5,"what":{"a":[1]}}"#
            ]
        );
        assert_eq!(
            printed(Format::Table, &rows).lines().collect::<Vec<_>>(),
            [
                "   n  what",
                "----  ----------------",
                "  -1  =1+1",
                r#" 200  a\u001b[2J\n"褐""#,
                "NULL",
                r#" 1.5  {"a":[1]}"#
            ]
        );
    }

    #[test]
    fn wide_numbers_keep_their_digits() {
        let (mut file, wide) = (tempfile::tempfile().unwrap(), i128::MAX);
        let mut output = Output::new(Box::new(file.try_clone().unwrap()), Format::Json, ["a", "b"]);
        output.json_row(&[wide.to_string(), format!("[{wide}]")]).and_then(|()| output.finish()).unwrap();
        file.rewind().unwrap();
        assert_eq!(io::read_to_string(file).unwrap(), format!("{{\"a\":{wide},\"b\":[{wide}]}}\n"));
    }

    #[test]
    fn messages_keep_their_lines_and_lose_their_control_codes() {
        assert_eq!(escape("a\nb\r\u{9b}\u{202e}", "\n"), "a\nb\\r\\u009b\\u202e");
    }
}

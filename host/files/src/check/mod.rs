//! Reads a whole input against a cache's columns, and keeps its rows for writing.

pub mod keys;

use anyhow::Result;
use wasmgrid_model::limits::ROW_BYTES_MAX;
use wasmgrid_model::{Schema, unknown_name};
use wasmgrid_record::{Batch, ValueRef};

use self::keys::Keys;
use crate::chunk::{Chunk, Field, Kind, Rows, find_name};
use crate::faults::Faults;
use crate::read::Input;
use crate::spelling::Side;
use crate::spool::Spool;
use crate::value::ColumnReader;
use crate::{Options, Stage};

/// An input in which no fault was found.
pub struct Checked {
    /// The position in the schema of each column of the rows. Early rows of JSON may lack the last ones.
    pub columns: Vec<u16>,
    pub rows: Spool,
    /// The line of a CSV file's header.
    pub header_line: Option<u64>,
}

/// One reading of the input, from top to bottom.
struct Pass<'a> {
    schema: &'a Schema,
    options: &'a Options,
    /// The columns of the pass before, which knows their sides.
    earlier: Vec<ColumnReader>,
    fields: Vec<Field>,
    /// For each field, whether it is loaded.
    loaded: Vec<bool>,
    /// For each field that is loaded, its position in the schema.
    columns: Vec<u16>,
    readers: Vec<ColumnReader>,
    /// Which of `columns` are in the key, once the first chunk is read. Empty if each row is given a new key.
    key: Option<Vec<usize>>,
    expects_points: bool,
    keys: Keys,
    rows: Spool,
    faults: Faults,
}

/// Reads all of `input` as rows of `schema`, or refuses it with its faults.
pub fn check(input: &Input, schema: &Schema, options: &Options) -> Result<Checked> {
    let needed = schema.key.iter().map(|&at| schema.column(at)).filter(|column| column.default.is_none());
    let mut key: Vec<String> = needed.map(|column| column.name.clone()).collect();
    // If the cache makes the whole key, any of its columns tells the header from a title.
    if key.is_empty() {
        key.extend(schema.shown().map(|(_, column)| column.name.clone()));
    }
    let run = |earlier| {
        let mut pass = Pass::new(schema, options, earlier);
        input.read(&key, options, Stage::Checking, |chunk| pass.take(chunk)).map(|()| pass)
    };
    let mut pass = run(Vec::new())?;
    // A cell that came before the one that settled its column was taken for the first side.
    if pass.readers.iter().any(|reader| reader.evidence.doubt.is_some() && reader.evidence.side == Some(Side::Second)) {
        let earlier = std::mem::take(&mut pass.readers);
        drop(pass);
        pass = run(earlier)?;
    }
    pass.report_doubts();
    let key = pass.key.unwrap_or_default();
    let names: Vec<String> = key.iter().map(|&at| schema.column(pass.columns[at]).name.clone()).collect();
    pass.keys.report(&pass.rows, &key, &names, input.unit(), &mut pass.faults)?;
    pass.faults.refuse(&input.name, input.unit())?;
    let header_line = pass.fields.first().filter(|field| field.kind == Kind::Csv).map(|field| field.line);
    Ok(Checked { columns: pass.columns, rows: pass.rows, header_line })
}

impl<'a> Pass<'a> {
    fn new(schema: &'a Schema, options: &'a Options, earlier: Vec<ColumnReader>) -> Self {
        Self {
            schema,
            options,
            earlier,
            fields: Vec::new(),
            loaded: Vec::new(),
            columns: Vec::new(),
            readers: Vec::new(),
            key: None,
            expects_points: false,
            keys: Keys::new(),
            rows: Spool::default(),
            faults: Faults::default(),
        }
    }

    /// Checks a chunk, and says whether there is a point in reading on.
    fn take(&mut self, chunk: Chunk) -> Result<bool> {
        let Chunk { fields, rows: Rows { batch, lines }, faults, expects_points } = chunk;
        self.faults.merge(faults);
        self.expects_points = expects_points;
        fields[self.loaded.len()..].iter().for_each(|field| self.add_field(field));
        self.fields = fields;
        if self.fields.is_empty() && lines.len() == 0 || self.key.is_none() && !self.find_key() {
            return Ok(false);
        }
        let mut rows = Rows { batch: Batch::default(), lines };
        for (at, column) in batch.columns.into_iter().enumerate() {
            if self.loaded[at] {
                let reader = &mut self.readers[rows.batch.columns.len()];
                rows.batch.columns.push(reader.convert(column, &rows.lines, &mut self.faults));
            } else if self.fields[at].name.is_empty() && !self.options.skip_unknown {
                for row in
                    (0..column.len()).filter(|&row| !matches!(column.get(row), ValueRef::Null | ValueRef::Text("")))
                {
                    let (cell, number) = (column.get(row).quoted(), at + 1);
                    let fault = format_args!(
                        "{cell} is in column {number}, which has no name; name it, or pass --skip-unknown"
                    );
                    self.faults.add(rows.lines.get(row), fault);
                }
            }
        }
        self.check_sizes(&rows);
        if let Some(key) = self.key.as_ref().filter(|key| !key.is_empty()) {
            self.keys.add(&rows.batch, key)?;
        }
        self.rows.push(rows)?;
        Ok(true)
    }

    fn add_field(&mut self, field: &Field) {
        let position = self.place(field).unwrap_or_else(|fault| {
            self.faults.add(field.line, fault);
            None
        });
        self.loaded.push(position.is_some());
        let Some(position) = position else { return };
        let column = self.schema.column(position);
        if !column.nullable && self.rows.rows > 0 {
            self.faults.add_cell(
                field.line,
                &column.name,
                "the rows above have no value, and the column cannot be null",
            );
        }
        self.readers.push(ColumnReader::new(column.clone(), field, self.earlier.get(self.readers.len()), self.options));
        self.columns.push(position);
    }

    /// The column of the cache that a field goes into, if any.
    fn place(&self, field: &Field) -> Result<Option<u16>, String> {
        let names = self.schema.shown().map(|(_, column)| column.name.as_str());
        let Some(position) = find_name(names.clone(), &field.name).map(|at| self.schema.all()[at]) else {
            if field.name.is_empty() || self.options.skip_unknown {
                return Ok(None);
            }
            let unknown = unknown_name("column", &field.name, names);
            return Err(format!("the cache has {unknown}; rename it, or pass --skip-unknown"));
        };
        if self.columns.contains(&position) {
            return Err(format!("column `{}` is there twice; rename or remove one", self.schema.column(position).name));
        }
        #[cfg(feature = "parquet")]
        if let Kind::Unsupported(ty) = &field.kind {
            let name = &field.name;
            return Err(format!(
                "column `{name}` is a {ty}, which no cache can hold; create the cache without it, and pass --skip-unknown"
            ));
        }
        Ok(Some(position))
    }

    fn find_key(&mut self) -> bool {
        let (mut key, mut is_new, mut is_whole) = (Vec::new(), false, true);
        for &position in &self.schema.key {
            let column = self.schema.column(position);
            match self.columns.iter().position(|&column| column == position) {
                Some(at) => key.push(at),
                None if column.default.is_some() && !self.columns.is_empty() => is_new |= column.is_unique_by_default(),
                None if !column.is_shown() => {
                    is_whole = false;
                    self.faults
                        .add(self.fields.first().map_or(1, |field| field.line), "no column is one of the cache's");
                }
                None => {
                    is_whole = false;
                    let (line, name) = (self.fields.first().map_or(1, |field| field.line), &column.name);
                    let is_csv = self.fields.first().is_some_and(|field| field.kind == Kind::Csv);
                    let hint = if is_csv { "; is this the header, and does the file need --delimiter?" } else { "" };
                    self.faults.add(line, format_args!("the key column `{name}` is missing{hint}"));
                }
            }
        }
        self.key = is_whole.then(|| if is_new { Vec::new() } else { key });
        is_whole
    }

    fn check_sizes(&mut self, Rows { batch, lines }: &Rows) {
        if batch.bytes() <= ROW_BYTES_MAX {
            return;
        }
        for row in 0..batch.len() {
            let sizes = batch.columns.iter().map(|column| match column.get(row) {
                ValueRef::Text(text) => text.len(),
                ValueRef::Bytes(bytes) => bytes.len(),
                _ => 0,
            });
            let bytes: usize = sizes.clone().sum();
            if let Some((_, reader)) =
                sizes.zip(&self.readers).max_by_key(|(size, _)| *size).filter(|_| bytes > ROW_BYTES_MAX)
            {
                let fault = format_args!("the row has {bytes} bytes, and the limit is {} MiB", ROW_BYTES_MAX >> 20);
                self.faults.add_cell(lines.get(row), &reader.column.name, fault);
            }
        }
    }

    /// Adds a fault for each column that can still be read two ways.
    fn report_doubts(&mut self) {
        let uses = |side| self.readers.iter().any(|reader| reader.is_numeric() && reader.evidence.side == Some(side));
        let trusts_points = !uses(Side::Second) && (self.expects_points || uses(Side::First));
        let fields = self.fields.iter().zip(&self.loaded).filter(|(_, loaded)| **loaded);
        for (reader, (field, _)) in self.readers.iter().zip(fields) {
            let has_json_numbers = reader.is_numeric() && matches!(field.kind, Kind::Json { numbers: true, .. });
            let (line, fault) = match (reader.evidence.side, &reader.evidence.doubt) {
                (Some(Side::Second), _) if has_json_numbers => {
                    let line = reader.evidence.witness.as_ref().map_or(field.line, |(line, _)| *line);
                    (line, "a decimal comma cannot be mixed with JSON numbers, which have a point".to_owned())
                }
                (None, Some((line, text))) if !reader.is_numeric() => (
                    *line,
                    format!(
                        "{text:?} could have the day or the month first; pass --date-order dmy or --date-order mdy"
                    ),
                ),
                (None, Some((line, text))) if text.contains(',') || !trusts_points => (
                    *line,
                    format!(
                        "{text:?} could be a fraction or thousands; pass --decimal-separator point or --decimal-separator comma"
                    ),
                ),
                _ => continue,
            };
            self.faults.add_cell(line, &reader.column.name, fault);
        }
    }
}

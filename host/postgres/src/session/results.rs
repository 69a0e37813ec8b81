//! Sends a statement's rows, no faster than the client takes them.

use std::sync::Arc;

use arrow_array::{ArrayRef, StringViewArray};
use futures::TryStreamExt;
use pgwire::messages::data::{FieldDescription, RowDescription};
use pgwire::messages::extendedquery::PortalSuspended;
use wasmgrid_expr::ResultColumn;
use wasmgrid_model::{Result, SqlState};
use wasmgrid_record::cells;
use wasmgrid_sql::{Outcome, Part, Rows};

use super::{Session, cancelled};
use crate::copy::Writer;
use crate::refused;
use crate::value::{Cell, Cells, Style};

/// What is left to send of a statement's result.
pub struct Cursor {
    command: &'static str,
    /// The rows that it wrote.
    count: Option<u64>,
    pub columns: Arc<[ResultColumn]>,
    /// Rows that have arrived, and how many of them have been sent.
    part: Option<(Part, usize)>,
    rows: Option<Rows>,
}

/// Which values are binary: none, all, or as it says for each.
pub struct Formats(Vec<i16>);

impl Cursor {
    pub fn of(Outcome { command, count, columns, rows, .. }: Outcome) -> Self {
        Self { command, count, rows: (!columns.is_empty()).then_some(rows), columns, part: None }
    }

    pub fn done(command: &'static str, count: Option<u64>) -> Self {
        Self { command, count, columns: Arc::default(), part: None, rows: None }
    }

    /// With the cells of each column.
    pub fn of_text(command: &'static str, columns: Arc<[ResultColumn]>, cells: Vec<Vec<String>>) -> Self {
        let arrays = cells.iter().map(|cells| Arc::new(StringViewArray::from_iter_values(cells)) as ArrayRef).collect();
        let part = Part::Arrays { columns: arrays, rows: cells[0].len() };
        Self { columns, part: Some((part, 0)), ..Self::done(command, None) }
    }

    pub fn is_spent(&self) -> bool {
        self.rows.is_none() && self.part.is_none()
    }

    /// The memory of the rows that have arrived.
    pub fn bytes(&self) -> usize {
        match &self.part {
            Some((Part::Arrays { columns, .. }, _)) => columns.iter().map(|it| it.get_buffer_memory_size()).sum(),
            _ => 0,
        }
    }
}

impl Formats {
    pub const TEXT: Self = Self(Vec::new());

    /// Checks a message's codes for so many values.
    pub fn new(codes: Vec<i16>, values: usize) -> Result<Self> {
        if codes.iter().any(|code| !(0..=1).contains(code)) || codes.len() > 1 && codes.len() != values {
            let message = format!("expected formats, 0 or 1, for {values} values, and got {}", codes.len());
            return Err(refused(SqlState::PROTOCOL_VIOLATION, message));
        }
        Ok(Self(codes))
    }

    pub fn is_binary(&self, at: usize) -> bool {
        self.0.get(at).or(self.0.first()) == Some(&1)
    }
}

impl Session {
    pub(super) fn describe_rows(&mut self, columns: &[ResultColumn], formats: &Formats) {
        let field = |(at, ResultColumn { name, ty, table, column, .. }): (usize, &ResultColumn)| {
            let format = formats.is_binary(at).into();
            FieldDescription::new(name.clone(), *table as i32, *column, ty.oid(), ty.size(), ty.modifier, format)
        };
        self.wire.send(RowDescription::new(columns.iter().enumerate().map(field).collect()));
    }

    /// Sends at most `limit` rows, and then says whether there may be more.
    pub(super) async fn send_result(&mut self, cursor: &mut Cursor, formats: &Formats, limit: u64) -> Result<()> {
        let sent = self.send_rows(cursor, formats, limit, None).await?;
        if sent == limit {
            self.wire.send(PortalSuspended::new());
        } else {
            self.complete(cursor.command, cursor.count.or((cursor.command == "SELECT").then_some(sent)));
        }
        Ok(())
    }

    pub(super) fn complete(&mut self, command: &str, count: Option<u64>) {
        let _ = self.wire.send_with(b'C', |out| {
            out.extend_from_slice(command.as_bytes());
            if let Some(count) = count {
                out.extend_from_slice(if command == "INSERT" { b" 0 " } else { b" " });
                out.extend_from_slice(itoa::Buffer::new().format(count).as_bytes());
            }
            out.push(0);
            Ok(())
        });
    }

    /// Sends rows as a result's, or else as those of a `COPY`, and gives how many.
    pub(super) async fn send_rows(
        &mut self,
        cursor: &mut Cursor,
        formats: &Formats,
        limit: u64,
        mut copy: Option<&mut Writer>,
    ) -> Result<u64> {
        let style = |(at, column)| Style::new(column, formats.is_binary(at), self.settings.session.zone);
        let (styles, mut sent): (Vec<Style>, u64) = (cursor.columns.iter().enumerate().map(style).collect(), 0);
        while sent < limit {
            match (&mut cursor.part, &mut cursor.rows) {
                (Some((Part::Row(row), _)), _) => {
                    let cells = cells::Reader::new(row).map_while(Result::ok).map(Cell::from);
                    self.send_row(&styles, cells, copy.as_deref_mut())?;
                    (sent, cursor.part) = (sent + 1, None);
                }
                (Some((Part::Arrays { columns, rows }, at)), _) if *at < *rows => {
                    let columns = columns.iter().map(|array| Cells::of(array)).collect::<Result<Vec<_>>>()?;
                    while *at < *rows && sent < limit && !self.wire.is_full() {
                        self.send_row(&styles, columns.iter().map(|cells| cells.get(*at)), copy.as_deref_mut())?;
                        (*at, sent) = (*at + 1, sent + 1);
                    }
                }
                (_, Some(rows)) => {
                    let next = self.wire.unless_gone(rows.try_next()).await;
                    cursor.part = next.inspect_err(|_| self.block.changes += 1)?.map(|part| (part, 0));
                    cursor.rows.take_if(|_| cursor.part.is_none());
                }
                (_, None) => break,
            }
            if self.wire.is_full() {
                self.wire.flush().await?;
                // A client that keeps up would otherwise have the thread to itself.
                tokio::task::yield_now().await;
                if self.caller.cancel.is_cancelled() && cursor.count.is_none() {
                    self.block.changes += 1;
                    return Err(cancelled());
                }
            }
        }
        Ok(sent)
    }

    #[inline]
    fn send_row<'a>(
        &mut self,
        styles: &[Style],
        cells: impl Iterator<Item = Cell<'a>>,
        copy: Option<&mut Writer>,
    ) -> Result<()> {
        match copy {
            Some(writer) => self.wire.send_with(b'd', |out| writer.row(out, styles, cells)),
            None => self.wire.send_with(b'D', |out| {
                out.extend_from_slice(&(styles.len() as u16).to_be_bytes());
                styles.iter().zip(cells).try_for_each(|(style, cell)| style.write_sized(out, cell))
            }),
        }
    }
}

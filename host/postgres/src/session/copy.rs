//! `COPY` to and from the client.

use pgwire::messages::PgWireFrontendMessage as Frontend;
use pgwire::messages::copy::{CopyData, CopyDone, CopyInResponse, CopyOutResponse};
use tokio::sync::mpsc;
use wasmgrid_model::{Error, Memory, Reservation, Result, SqlState};
use wasmgrid_net::Role;
use wasmgrid_record::Batch;
use wasmgrid_sql::Transaction;

use super::block::Ask;
use super::results::{Cursor, Formats};
use super::{Session, cancelled};
use crate::command::{Copy, Source};
use crate::copy::{Format, Layout, Reader, Writer};
use crate::wire::{BUFFER_BYTES, Wire};
use crate::{brief, refused};

/// Rows go to the engine once there are so many, or they take so much.
const BATCH_ROWS: usize = 128 << 10;
const BATCH_BYTES: usize = 8 << 20;

impl Session {
    pub(super) async fn copy(&mut self, Copy { source, layout }: &Copy, is_last: bool) -> Result<Cursor> {
        let count = match source {
            Source::Query(query) => self.copy_out(query, layout, is_last).await?,
            Source::Client { table, columns } => self.copy_in(table, columns, layout, is_last).await?,
        };
        Ok(Cursor::done("COPY", Some(count)))
    }

    async fn copy_out(&mut self, query: &str, layout: &Layout, is_last: bool) -> Result<u64> {
        // Whatever can be refused is, before a statement that writes has run.
        let statement =
            self.wire.unless_gone(Box::pin(self.seat.port.engine.prepare(query, &[], &self.caller))).await?;
        let names: Vec<&str> = statement.columns().iter().map(|column| &*column.name).collect();
        if names.is_empty() {
            return Err(refused(SqlState::FEATURE_NOT_SUPPORTED, "COPY needs a query that gives rows; add RETURNING"));
        }
        let (mut writer, code) = (Writer::new(layout.clone(), &names)?, i8::from(layout.format == Format::Binary));
        let mut cursor = self.ask_engine(Ask::Prepared(&statement, Vec::new()), is_last).await?;
        self.wire.send(CopyOutResponse::new(code, names.len() as i16, vec![code.into(); names.len()]));
        self.send_unless_empty(writer.header(&names));
        let count =
            self.send_rows(&mut cursor, &Formats::new(vec![code.into()], 1)?, u64::MAX, Some(&mut writer)).await?;
        self.send_unless_empty(writer.trailer());
        self.wire.send(CopyDone::new());
        Ok(count)
    }

    fn send_unless_empty(&mut self, data: Vec<u8>) {
        if !data.is_empty() {
            self.wire.send(CopyData::new(data.into()));
        }
    }

    async fn copy_in(&mut self, table: &str, names: &[String], layout: &Layout, is_last: bool) -> Result<u64> {
        let map = self.seat.port.cluster.map();
        let table = map.cache_named(table).map_err(|error| error.with_state(SqlState::UNDEFINED_TABLE))?;
        let mut columns = Vec::new();
        for name in names {
            let at = table.schema.position(name)?;
            if columns.contains(&at) {
                return Err(refused(SqlState::DUPLICATE_COLUMN, format!("COPY names the column `{name}` twice")));
            }
            columns.push(at);
        }
        let columns = if names.is_empty() { table.schema.all() } else { columns };
        if self.caller.role < Role::Writer {
            return Err(refused(SqlState::INSUFFICIENT_PRIVILEGE, "COPY FROM needs a user with the role writer"));
        } else if self.settings.is_read_only {
            return Err(refused(
                SqlState::READ_ONLY_SQL_TRANSACTION,
                "COPY FROM cannot run in a read-only transaction",
            ));
        }
        let reader = Reader::new(layout.clone(), table.clone(), &columns, self.settings.session.zone)?;
        let code = i8::from(layout.format == Format::Binary);
        self.wire.send(CopyInResponse::new(code, columns.len() as i16, vec![code.into(); columns.len()]));
        self.wire.flush().await?;

        let is_alone = is_last && !self.block.is_open();
        self.begin_work(false);
        if is_alone {
            self.block.work = self.block.work.take().map(Transaction::checked_at_commit);
        }
        self.block.changes += 1;
        let (port, caller, work) = (&self.seat.port, &self.caller, self.block.work.as_mut().expect("it has begun"));

        // One batch is read while the one before is inserted.
        let (batches, mut arrived) = mpsc::channel::<(Batch, Reservation)>(1);
        let insert = async {
            while let Some((rows, _memory)) = arrived.recv().await {
                Box::pin(port.engine.insert(table, &columns, rows, caller, work)).await?;
            }
            Ok(())
        };
        let both = async { tokio::try_join!(read(&mut self.wire, reader, port.cluster.memory(), batches), insert) };
        let (count, ()) = tokio::select! {
            outcome = both => outcome?,
            () = caller.cancel.cancelled() => return Err(cancelled()),
            () = tokio::time::sleep(caller.timeout) => {
                let message = format!("the COPY ran past its time limit of {:?}; raise statement_timeout", caller.timeout);
                return Err(Error::job_failed(message).with_state(SqlState::QUERY_CANCELED));
            }
        };
        if is_alone {
            self.end_implicit().await?;
        }
        Ok(count)
    }
}

/// Passes on the client's rows until it is done, and gives how many there were.
async fn read(
    wire: &mut Wire,
    mut reader: Reader,
    memory: &Memory,
    batches: mpsc::Sender<(Batch, Reservation)>,
) -> Result<u64> {
    let (mut held, mut count, mut unpaused) = (memory.reservation(), 0, 0);
    let batch_bytes = BATCH_BYTES.min((memory.max() / 64) as usize);
    loop {
        let (data, is_all) = match wire.receive().await? {
            Frontend::CopyData(CopyData { data, .. }) => (data, false),
            Frontend::CopyDone(_) => (bytes::Bytes::new(), true),
            Frontend::CopyFail(failure) => {
                let message = format!("the client ended the COPY: {}", brief(&failure.message));
                return Err(Error::job_failed(message).with_state(SqlState::QUERY_CANCELED));
            }
            // A driver sends these after each statement, without looking at what it is.
            Frontend::Flush(_) | Frontend::Sync(_) => continue,
            _ => return Err(wire.violated("expected the rows of the COPY")),
        };
        for piece in data.chunks(BUFFER_BYTES).chain(is_all.then_some(&[][..])) {
            reader.read(piece, is_all)?;
            unpaused += piece.len();
            if unpaused < BUFFER_BYTES && !is_all {
                continue;
            }
            unpaused = 0;
            held.grow((reader.bytes() as u64).saturating_sub(held.bytes()))?;
            if is_all || reader.rows.len() >= BATCH_ROWS || reader.rows.bytes() >= batch_bytes {
                let empty = reader.rows.empty_like();
                let rows = std::mem::replace(&mut reader.rows, empty);
                count += rows.len() as u64;
                if !rows.is_empty() {
                    // The other end fails first, if it has gone.
                    let _ = batches.send((rows, std::mem::replace(&mut held, memory.reservation()))).await;
                }
            }
            tokio::task::yield_now().await;
        }
        if is_all {
            return Ok(count);
        }
    }
}

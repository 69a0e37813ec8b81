//! Rewrites a log of the first format: one redb database, with a row for each chunk of each group commit.
//!
//! The old file stays as it is until the new head takes its name, so a crash leaves one format or the other, whole.

use std::io;

use redb::{ReadTransaction, ReadableTable, TableDefinition};
use wasmgrid_model::{Change, Entry, EntryKind, PartitionId, Stamp, WriteId};

use super::file::{EmptyFile, FileWriter, START};
use super::step::Step;
use super::{Closed, Contents, Log};
use crate::storage::checkpoint::Stored;
use crate::storage::database::{Database, rolled_back};
use crate::storage::format::{corrupt, from_bytes};
use crate::storage::recovery::report_lost_log;
use crate::storage::{LOG_FILE, Ticket, Volume};

/// Each commit's [`OldStep`]s end to end, by its last ticket and the number of a chunk of it.
const STEPS: TableDefinition<(Ticket, u32), &[u8]> = TableDefinition::new("steps");
const CHECKPOINTS: TableDefinition<(u32, u32), &[u8]> = TableDefinition::new("checkpoints");
const LOSSES: TableDefinition<(), &[u8]> = TableDefinition::new("losses");

#[derive(serde::Deserialize)]
enum OldStep {
    Append { at: PartitionId, committed: u64, entry: OldEntry },
    Truncate { at: PartitionId, after: u64 },
}

#[derive(serde::Deserialize)]
struct OldEntry {
    epoch: u64,
    seq: u64,
    time: u64,
    id: WriteId,
    answer: Vec<u8>,
    changes: Vec<Change>,
}

pub(super) fn migrate(volume: &dyn Volume) -> io::Result<()> {
    let mut file = FileWriter::new(EmptyFile::create(volume, 1)?, 0);
    let (mut contents, mark) = {
        let opened = Database::open(volume, LOG_FILE, |transaction| copy(transaction, &mut file))?;
        (opened.contents, opened.mark)
    };
    if contents.last < mark {
        report_lost_log(volume, LOG_FILE, &rolled_back());
        contents.losses.log_lost = true;
    }
    file.sync(0)?;
    contents.files.extend((file.end > START).then_some(Closed {
        number: file.number,
        bytes: file.end,
        last: file.last,
    }));
    Log::start(volume, &contents).map(drop)
}

/// Copies the steps to `file`, and returns the rest.
fn copy(transaction: &ReadTransaction, file: &mut FileWriter) -> Result<Contents, redb::Error> {
    let mut contents = Contents::default();
    for row in transaction.open_table(CHECKPOINTS)?.iter()? {
        let stored: Stored = from_bytes(row?.1.value())?;
        contents.copies.entry(stored.at).or_default().checkpoint = Some(stored);
    }
    let losses = transaction.open_table(LOSSES)?;
    contents.losses = from_bytes(losses.get(())?.ok_or_else(|| corrupt("a table is empty"))?.value())?;
    let mut commit: Option<Vec<u8>> = None;
    for chunk in transaction.open_table(STEPS)?.iter()? {
        let (key, bytes) = chunk?;
        let (ticket, number) = key.value();
        if number == 0 {
            copy_commit(contents.last, &commit.replace(Vec::new()).unwrap_or_default(), file)?;
        }
        contents.last = ticket;
        // The oldest commit may be half removed.
        commit.iter_mut().for_each(|steps| steps.extend_from_slice(bytes.value()));
    }
    copy_commit(contents.last, &commit.unwrap_or_default(), file)?;
    Ok(contents)
}

fn copy_commit(ticket: Ticket, mut steps: &[u8], file: &mut FileWriter) -> io::Result<()> {
    while !steps.is_empty() {
        let (step, rest) = postcard::take_from_bytes(steps).map_err(corrupt)?;
        file.push(ticket, |out| match step {
            OldStep::Append { at, committed, entry } => Step::encode_append(at, &entry.into(), committed, out),
            OldStep::Truncate { at, after } => Step::Truncate { at, after }.encode(out),
        })?;
        steps = rest;
    }
    Ok(())
}

impl From<OldEntry> for Entry {
    fn from(OldEntry { epoch, seq, time, id, answer, changes }: OldEntry) -> Self {
        let kind = EntryKind::Write { id, answer, changes };
        Self { epoch, seq, stamp: Stamp::default(), time, growth_bytes: 0, kind }
    }
}

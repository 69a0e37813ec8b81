//! The log that all of a node's partitions share: one redb entry for each group commit.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use redb::{ReadTransaction, ReadableTable, Table, TableDefinition, WriteTransaction};
use serde::de::DeserializeOwned;
use wasmgrid_model::{PartitionId, Record};

use super::checkpoint::Stored;
use super::database::{Database, Opened};
use super::format::corrupt;
use super::{LOG_FILE, Ticket, Volume};

/// The last ticket of a commit, and the number of a chunk of it.
type Key = (Ticket, u32);

/// Each commit's [`Step`]s, end to end.
const STEPS: TableDefinition<Key, &[u8]> = TableDefinition::new("steps");
/// The [`Stored`] checkpoint of each partition that has one.
const CHECKPOINTS: TableDefinition<(u32, u32), &[u8]> = TableDefinition::new("checkpoints");
/// The [`Losses`].
const LOSSES: TableDefinition<(), &[u8]> = TableDefinition::new("losses");

/// redb rounds a value's space up to a power of two, so a large commit is cut to fit just under one.
const CHUNK_BYTES_MAX: usize = (64 << 10) - 256;
/// How much old log one commit removes, beyond twice what it adds. More would hold up the writes in it.
const TRIM_BYTES_MAX: usize = 2 << 20;
/// What removing a chunk counts for, at least.
const TRIM_BYTES_PER_CHUNK: usize = 4 << 10;

/// A change to a partition's records, as the log holds it.
#[derive(serde::Serialize, serde::Deserialize)]
pub(super) enum Step {
    /// Adds a record, in place of any from its number on.
    Append { at: PartitionId, committed: u64, record: Arc<Record> },
    /// Drops the records after this one.
    Truncate { at: PartitionId, after: u64 },
}

/// Something to make durable.
pub(super) enum Write {
    Step(Step),
    /// Makes this the partition's checkpoint, or leaves it with none.
    Checkpoint(PartitionId, Option<Stored>),
    /// Logs again the records after `after`, none of which is before `from`.
    Carry {
        at: PartitionId,
        after: u64,
        from: Ticket,
    },
    Losses(Losses),
}

/// What was found damaged, and the cluster may not know of yet.
#[derive(Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Losses {
    pub damaged: Vec<PartitionId>,
    pub log_lost: bool,
}

/// All that the log holds.
#[derive(Default)]
pub(super) struct Contents {
    pub copies: BTreeMap<PartitionId, Logged>,
    pub losses: Losses,
    pub last: Ticket,
}

/// What the log holds of one partition.
#[derive(Default)]
pub(super) struct Logged {
    pub checkpoint: Option<Stored>,
    /// They may start before the checkpoint ends.
    pub records: Vec<(Ticket, Arc<Record>)>,
    /// The last record known to be committed.
    pub committed: u64,
}

/// Makes a log that holds just this.
pub(super) fn create(volume: &dyn Volume, checkpoints: &[Stored], losses: Losses) -> io::Result<()> {
    Database::create(volume, LOG_FILE, |transaction| {
        transaction.open_table(CHECKPOINTS)?;
        let checkpoints = checkpoints.iter().map(|&stored| Write::Checkpoint(stored.at, Some(stored)));
        write(transaction, checkpoints.chain([Write::Losses(losses)]).collect(), 0, 0).map(drop)
    })
}

/// Opens the log, and reads all of it.
pub(super) fn open(volume: &dyn Volume) -> io::Result<Opened<Contents>> {
    Database::open(volume, LOG_FILE, read)
}

/// Writes what was queued up to the ticket `last`, and removes some of the log before `oldest`. Returns whether more
/// of that is left.
pub(super) fn write(
    transaction: &WriteTransaction,
    writes: Vec<Write>,
    last: Ticket,
    oldest: Ticket,
) -> Result<bool, redb::Error> {
    let mut table = transaction.open_table(STEPS)?;
    let any = !writes.is_empty();
    let mut steps = Vec::new();
    for write in writes {
        match write {
            Write::Step(step) => encode(&step, &mut steps)?,
            Write::Carry { at, after, from } => carry(&table, at, after, from, &mut steps)?,
            Write::Checkpoint(at, stored) => {
                let (mut table, key) = (transaction.open_table(CHECKPOINTS)?, (at.group.0, at.number));
                match stored {
                    Some(stored) => table.insert(key, &*to_bytes(&stored)?)?,
                    None => table.remove(key)?,
                };
            }
            Write::Losses(losses) => drop(transaction.open_table(LOSSES)?.insert((), &*to_bytes(&losses)?)?),
        }
    }
    // Even with no steps there is an entry, since the last key is the commit's number.
    if any && steps.is_empty() {
        table.insert((last, 0), &[][..])?;
    }
    for (number, chunk) in (0..).zip(steps.chunks(CHUNK_BYTES_MAX)) {
        table.insert((last, number), chunk)?;
    }
    trim(&mut table, oldest, TRIM_BYTES_MAX + 2 * steps.len())
}

fn trim(table: &mut Table<Key, &[u8]>, oldest: Ticket, mut budget_bytes: usize) -> Result<bool, redb::Error> {
    let mut end = None;
    for chunk in table.range(..(oldest, 0))? {
        let (key, bytes) = chunk?;
        end = Some(key.value());
        budget_bytes = budget_bytes.saturating_sub(bytes.value().len().max(TRIM_BYTES_PER_CHUNK));
        if budget_bytes == 0 {
            break;
        }
    }
    if let Some(end) = end {
        table.retain_in(..=end, |_, _| false)?;
    }
    Ok(budget_bytes == 0)
}

fn carry(
    table: &Table<Key, &[u8]>,
    at: PartitionId,
    after: u64,
    from: Ticket,
    steps: &mut Vec<u8>,
) -> Result<(), redb::Error> {
    let mut logged = Logged::default();
    let mut take = |ticket, step: Step| {
        if step.at() == at {
            logged.take(ticket, step);
        }
    };
    each_step(table, from, &mut take)?;
    decode_steps(from, steps, &mut take)?;
    for (_, record) in logged.records.into_iter().filter(|(_, record)| record.seq > after) {
        encode(&Step::Append { at, committed: logged.committed, record }, steps)?;
    }
    Ok(())
}

fn read(transaction: &ReadTransaction) -> Result<Contents, redb::Error> {
    let mut copies = BTreeMap::<PartitionId, Logged>::new();
    for row in transaction.open_table(CHECKPOINTS)?.iter()? {
        let stored: Stored = from_bytes(row?.1.value())?;
        copies.entry(stored.at).or_default().checkpoint = Some(stored);
    }
    let steps = transaction.open_table(STEPS)?;
    each_step(&steps, 0, &mut |ticket, step| copies.entry(step.at()).or_default().take(ticket, step))?;
    copies.retain(|_, logged| logged.checkpoint.is_some() || !logged.records.is_empty());
    let last = steps.last()?.map_or(0, |(key, _)| key.value().0);
    let losses = transaction.open_table(LOSSES)?;
    let losses = from_bytes(losses.get(())?.ok_or_else(|| corrupt("a table is empty"))?.value())?;
    Ok(Contents { copies, losses, last })
}

fn each_step(
    table: &impl ReadableTable<Key, &'static [u8]>,
    from: Ticket,
    take: &mut impl FnMut(Ticket, Step),
) -> Result<(), redb::Error> {
    let (mut commit, mut steps) = (None, Vec::new());
    for chunk in table.range((from, 0)..)? {
        let (key, bytes) = chunk?;
        if let (ticket, 0) = key.value() {
            decode_steps(commit.replace(ticket).unwrap_or(from), &steps, take)?;
            steps.clear();
        }
        // The oldest commit may be half removed.
        if commit.is_some() {
            steps.extend_from_slice(bytes.value());
        }
    }
    Ok(decode_steps(commit.unwrap_or(from), &steps, take)?)
}

fn decode_steps(ticket: Ticket, mut steps: &[u8], take: &mut impl FnMut(Ticket, Step)) -> io::Result<()> {
    while !steps.is_empty() {
        let (step, rest) = postcard::take_from_bytes(steps).map_err(corrupt)?;
        take(ticket, step);
        steps = rest;
    }
    Ok(())
}

fn encode(step: &Step, steps: &mut Vec<u8>) -> io::Result<()> {
    *steps = postcard::to_extend(step, std::mem::take(steps)).map_err(io::Error::other)?;
    Ok(())
}

pub(super) fn to_bytes(value: &impl serde::Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(io::Error::other)
}

pub(super) fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(corrupt)
}

impl Step {
    fn at(&self) -> PartitionId {
        let (Self::Append { at, .. } | Self::Truncate { at, .. }) = self;
        *at
    }
}

impl Logged {
    fn take(&mut self, ticket: Ticket, step: Step) {
        match step {
            Step::Truncate { after, .. } => self.truncate(after),
            Step::Append { committed, record, .. } => {
                self.truncate(record.seq.saturating_sub(1));
                self.committed = self.committed.max(committed.min(record.seq));
                self.records.push((ticket, record));
            }
        }
    }

    fn truncate(&mut self, after: u64) {
        while self.records.pop_if(|(_, record)| record.seq > after).is_some() {}
        self.committed = self.committed.min(after);
    }
}

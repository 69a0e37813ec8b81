//! Turns kept changes into a watcher's messages: its columns, of the rows that pass its filter.

use std::collections::BTreeMap;
use std::mem::{replace, take};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use wasmgrid_cluster::{Chunk, KeptChange, Stretch};
use wasmgrid_model::{CacheDef, Effect, Error, Result, Retry, SqlState, Stamp};
use wasmgrid_net::Reply;
use wasmgrid_net::message::FeedResponse;
use wasmgrid_record::{Batch, cells};
use wasmgrid_store::Segment;

use crate::Services;
use crate::sql::RowFilter;

/// About the size of a full message.
pub(super) const MESSAGE_BYTES: u64 = 256 << 10;
/// What a message takes in a client that has yet to read it, beside its rows.
const MESSAGE_OVERHEAD_BYTES: u64 = 512;
/// The rows that a load has replaced are tested so many at a time.
const TESTED_ROWS_MAX: usize = 256;

pub(super) struct Outgoing<'a> {
    services: &'a Services,
    reply: &'a Reply,
    cache: Arc<CacheDef>,
    columns: Unpacker,
    filter: Option<(RowFilter, Unpacker)>,
    snapshot: Stamp,
    effects: Vec<Effect>,
    rows: Batch,
    /// What those rows took as cells.
    row_bytes: u64,
    through: BTreeMap<u32, u64>,
    /// Whether rows were sent that no place has followed yet.
    is_partial: bool,
    sent_bytes: u64,
}

/// Takes some columns out of rows that have all their cells by position.
struct Unpacker {
    columns: Vec<u16>,
    /// For each position up to the last that is wanted, its place among those.
    places: Vec<Option<usize>>,
    empty: Batch,
}

impl<'a> Outgoing<'a> {
    pub fn new(
        services: &'a Services,
        reply: &'a Reply,
        cache: Arc<CacheDef>,
        columns: Vec<u16>,
        filter: Option<RowFilter>,
        snapshot: Stamp,
    ) -> Result<Self> {
        let with_columns = |filter: RowFilter| Unpacker::new(&cache, filter.columns().to_vec()).map(|it| (filter, it));
        let (filter, columns) = (filter.map(with_columns).transpose()?, Unpacker::new(&cache, columns)?);
        let (rows, (effects, row_bytes, through, is_partial, sent_bytes)) = (columns.empty.clone(), Default::default());
        Ok(Self {
            services,
            reply,
            cache,
            columns,
            filter,
            snapshot,
            effects,
            rows,
            row_bytes,
            through,
            is_partial,
            sent_bytes,
        })
    }

    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    /// Whether the watcher has rows to get.
    pub fn has_news(&self) -> bool {
        self.is_partial || !self.effects.is_empty()
    }

    /// Whether it has places to get.
    pub fn has_progress(&self) -> bool {
        !self.through.is_empty()
    }

    /// Takes a partition's next changes, and sends them as messages fill. Returns about the bytes that it has read.
    pub async fn add(&mut self, partition: u32, stretch: &Stretch) -> Result<u64> {
        let (snapshot, mut bytes) = (self.snapshot, 0);
        for chunk in &stretch.chunks {
            if let Some(segment) = chunk.segment() {
                bytes += segment.bytes();
                Box::pin(self.add_load(segment, chunk)).await?;
                continue;
            }
            let is_new = |change: &KeptChange<'_>| change.decided.is_none_or(|decided| decided > snapshot);
            let mut changes: Vec<_> = stretch.changes_in(chunk).filter(is_new).collect();
            bytes += changes.iter().map(|change| change.old.len() + change.new.len()).sum::<usize>();
            let end = changes.iter().position(|change| change.effect.is_none());
            let truncated = end.map(|end| changes.split_off(end)[0].seq);
            self.add_changes(&changes).await?;
            if let Some(seq) = truncated {
                self.through.insert(partition, seq - 1);
                self.send_whole().await?;
                let name = &self.cache.name;
                let message = format!("`{name}` was truncated, which ends its feed; watch again with --initial");
                return Err(Error::refused(message).with_state(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE));
            }
        }
        self.through.insert(partition, stretch.through);
        Ok(bytes as u64)
    }

    /// Sends what is left, and the places that it reaches. Only whole stretches may have been added.
    pub async fn send_whole(&mut self) -> Result<()> {
        if self.has_progress() {
            let through = take(&mut self.through).into_iter().collect();
            self.send_rows(through).await?;
        }
        Ok(())
    }

    async fn add_changes(&mut self, changes: &[KeptChange<'_>]) -> Result<()> {
        let new_passes = self.passing(changes.iter().map(|change| change.new).collect()).await?;
        let olds = changes.iter().zip(&new_passes).map(|(change, &passes)| if passes { &[][..] } else { change.old });
        let old_passes = self.passing(Vec::from_iter(olds)).await?;
        for (change, passes) in changes.iter().zip(new_passes.into_iter().zip(old_passes)) {
            match (change.effect, passes) {
                (_, (true, _)) => self.push(Effect::Put, change.new)?,
                (Some(Effect::Put), (_, true)) => self.push(Effect::Delete, change.old)?,
                (Some(effect), (_, true)) => self.push(effect, change.old)?,
                _ => {}
            }
        }
        self.send_if_full().await
    }

    async fn add_load(&mut self, segment: &Segment, chunk: &Chunk) -> Result<()> {
        let Some((filter, tested)) = &self.filter else {
            if !self.effects.is_empty() {
                self.send_rows(Vec::new()).await?;
            }
            let bytes = segment.project(&self.columns.columns).to_bytes();
            let size = bytes.len() as u64;
            self.is_partial = true;
            return self.send(FeedResponse::Segment(bytes), segment.len(), size).await;
        };
        let passes = filter.test(segment.rows(&self.cache.schema, &tested.columns)?, segment.len()).await?;
        let put: Vec<u32> = (0..segment.len() as u32).filter(|&row| passes[row as usize]).collect();
        if !put.is_empty() {
            self.rows.gather_from(&segment.rows(&self.cache.schema, &self.columns.columns)?, &put);
            self.effects.resize(self.rows.len(), Effect::Put);
            self.row_bytes = self.rows.bytes() as u64;
            self.send_if_full().await?;
        }
        let left: Vec<_> = chunk.replaced().filter(|&(row, _)| passes.get(row) == Some(&false)).collect();
        for some in left.chunks(TESTED_ROWS_MAX) {
            let passed = self.passing(some.iter().map(|&(_, old)| old).collect()).await?;
            for (at, _) in passed.into_iter().enumerate().filter(|(_, passed)| *passed) {
                self.push(Effect::Delete, some[at].1)?;
                self.send_if_full().await?;
            }
        }
        Ok(())
    }

    /// For each of these, whether it is a row and passes the filter.
    async fn passing(&self, rows: Vec<&[u8]>) -> Result<Vec<bool>> {
        let count = rows.iter().filter(|row| !row.is_empty()).count();
        let Some((filter, tested)) = self.filter.as_ref().filter(|_| count > 0) else {
            return Ok(rows.iter().map(|row| !row.is_empty()).collect());
        };
        let mut batch = tested.empty.clone();
        rows.iter().filter(|row| !row.is_empty()).try_for_each(|row| tested.unpack(row, &mut batch))?;
        let mut passes = Box::pin(filter.test(batch, count)).await?.into_iter();
        Ok(rows.iter().map(|row| !row.is_empty() && passes.next() == Some(true)).collect())
    }

    fn push(&mut self, effect: Effect, row: &[u8]) -> Result<()> {
        self.effects.push(effect);
        self.row_bytes += row.len() as u64;
        self.columns.unpack(row, &mut self.rows)
    }

    async fn send_if_full(&mut self) -> Result<()> {
        if self.row_bytes >= MESSAGE_BYTES {
            self.send_rows(Vec::new()).await?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn send_rows(&mut self, through: Vec<(u32, u64)>) -> Result<()> {
        let (effects, rows) = (take(&mut self.effects), replace(&mut self.rows, self.columns.empty.clone()));
        let (count, bytes) = (effects.len(), (rows.bytes() + size_of_val(&*through)) as u64);
        (self.row_bytes, self.is_partial) = (0, through.is_empty());
        self.send(FeedResponse::Changes { effects, rows, through }, count, bytes).await
    }

    /// The message counts against the node's memory while the connection is behind.
    async fn send(&mut self, response: FeedResponse, changes: usize, bytes: u64) -> Result<()> {
        let mut memory = self.services.cluster.memory().reservation();
        memory.grow(bytes).map_err(|error| error.with_retry(Retry::Soon))?;
        self.sent_bytes += bytes + MESSAGE_OVERHEAD_BYTES;
        self.services.watchers.sent.fetch_add(changes as u64, Relaxed);
        self.reply.send(response).await
    }
}

impl Unpacker {
    fn new(cache: &CacheDef, columns: Vec<u16>) -> Result<Self> {
        let mut places = vec![None; columns.iter().max().map_or(0, |&last| usize::from(last) + 1)];
        columns.iter().enumerate().for_each(|(place, &at)| places[usize::from(at)] = Some(place));
        Ok(Self { empty: cache.schema.batch(&columns)?, columns, places })
    }

    /// Appends a row to a batch like `empty`. A column that was added after it was kept is null.
    #[inline]
    fn unpack(&self, row: &[u8], out: &mut Batch) -> Result<()> {
        let mut cells = cells::Reader::new(row);
        for place in &self.places {
            match (place, cells.next().transpose()?) {
                (Some(place), Some(value)) => out.columns[*place].push(value)?,
                (Some(place), None) => out.columns[*place].push_null(),
                (None, _) => {}
            }
        }
        Ok(())
    }
}

//! The changes that a copy keeps for watchers. No I/O.
//!
//! Every copy works them out for itself as it applies an entry, from each row before and after. So entries carry
//! nothing for the feed, only what is committed is kept, and an entry's number is the same place on every copy.

mod chunk;
mod log;

use std::sync::Arc;

use foldhash::HashSet;
use smallvec::SmallVec;
use wasmgrid_model::{CacheDef, CacheId, Change, ChangeKind, Effect, Error, Memory, Result};
use wasmgrid_record::cells;
use wasmgrid_store::{Partition, Segment, Snapshot};

pub(crate) use self::chunk::Origin;
pub use self::chunk::{Chunk, KeptChange};
use self::chunk::{Kind, Record};
pub(crate) use self::log::{Log, cap_bytes};
pub use self::log::{Stretch, Wake};

/// The changes of those caches of a partition that keep theirs.
pub(crate) struct Kept {
    memory: Memory,
    logs: Vec<Log>,
}

/// A [`Kept`] at one moment, as frames for a checkpoint or another node. Each has a [`Head`], records and a segment.
#[derive(Default)]
pub(crate) struct KeptImage(Vec<(Head, Chunk)>);

/// A cache, its feed's generation, and the entry after which its changes are kept.
type Head = (CacheId, u32, u64);

impl Kept {
    pub fn new(memory: &Memory) -> Self {
        Self { memory: memory.for_changes(), logs: Vec::new() }
    }

    /// Follows the catalog. A cache that begins to keep changes has those after the entry `applied`.
    pub fn set_caches(&mut self, caches: &[Arc<CacheDef>], applied: u64) {
        let mut old = std::mem::take(&mut self.logs);
        for cache in caches.iter().filter(|cache| cache.keep_changes.is_some()) {
            let same = old.iter().position(|log| log.is_of(cache.id, cache.feed_generation));
            let new = || Log::new(cache.clone(), applied, &self.memory);
            let mut log = same.map_or_else(new, |at| old.swap_remove(at));
            log.cache = cache.clone();
            self.logs.push(log);
        }
    }

    pub fn logs(&mut self) -> &mut [Log] {
        &mut self.logs
    }

    pub fn log(&mut self, cache: CacheId) -> Option<&mut Log> {
        self.logs.iter_mut().find(|log| log.cache.id == cache)
    }

    pub fn bytes(&self) -> u64 {
        self.logs.iter().map(Log::bytes).sum()
    }

    /// Applies an entry's changes to the store, and keeps what they do.
    #[inline]
    pub fn apply(&mut self, store: &Partition, changes: &[Change], origin: Origin) {
        let is_changed = |log: &&mut Log| changes.iter().any(|change| change.cache == log.cache.id);
        let mut logs = self.logs.iter_mut().filter(is_changed).peekable();
        match (logs.peek_mut(), changes) {
            (None, _) => store.apply(changes),
            (Some(log), [change]) if change.rows.len() == 1 => apply_one(log, store, change, origin),
            _ => {
                let before = store.snapshot();
                store.apply(changes);
                let after = store.snapshot();
                logs.for_each(|log| keep_differences(log, [&before, &after], changes, origin));
            }
        }
    }

    /// The same for a batch of a load. The segment is kept as it is, and shares its cells with the store.
    pub fn adopt(&mut self, store: &Partition, cache: CacheId, segment: Segment, origin: Origin) {
        let memory_max = self.memory.max();
        let Some(log) = self.log(cache).filter(|_| !segment.is_empty()) else { return store.adopt(cache, segment) };
        let before = store.snapshot().stored();
        store.adopt(cache, segment.clone());
        let replaced = before.len(cache) + segment.len() as u64 - store.snapshot().stored().len(cache);
        let (mut records, mut record, schema) = (Vec::new(), Record::default(), &log.cache.schema);
        if replaced > 0 {
            let keys = segment.rows(schema, &schema.key).expect("its primary checked it");
            for row in 0..keys.len() {
                if before.whole_row(cache, &schema.key, &keys, row, record.begin(origin)) {
                    record.then_new().extend((row as u32).to_le_bytes());
                    records.extend_from_slice(record.end(Kind::Row(Effect::Put)));
                }
                // The rows that it replaces may be far larger than its own.
                if records.len() as u64 > cap_bytes(memory_max) {
                    return log.drop_through(origin.seq);
                }
            }
            records.shrink_to_fit();
        }
        log.push(Chunk::new(origin.seq, origin.seq, records, Some(segment)));
    }

    pub fn image(&self) -> KeptImage {
        let mut image = KeptImage::default();
        for log in &self.logs {
            let head = (log.cache.id, log.cache.feed_generation, log.floor());
            // An empty chunk first, so that the head is there even if no change is.
            let chunks = std::iter::once(Chunk::new(0, 0, Vec::new(), None)).chain(log.chunks().cloned());
            image.0.extend(chunks.map(|chunk| (head, chunk)));
        }
        image
    }

    /// Takes the next frame of an image. One of a feed that has ended since is skipped.
    pub fn restore_frame(&mut self, frame: &[u8]) -> Result<()> {
        let damaged = || Error::refused("the kept changes are damaged");
        let (((cache, generation, floor), first, last, length), rest): ((Head, u64, u64, usize), _) =
            postcard::take_from_bytes(frame).map_err(|_| damaged())?;
        let (records, segment) = rest.split_at_checked(length).ok_or_else(damaged)?;
        let Some(log) = self.logs.iter_mut().find(|log| log.is_of(cache, generation)) else { return Ok(()) };
        let segment = (!segment.is_empty()).then(|| Segment::read(segment)).transpose()?;
        log.restore(floor, (!rest.is_empty()).then(|| Chunk::new(first, last, records.to_vec(), segment)));
        Ok(())
    }

    /// Ends an image whose last entry is `applied`. A cache that it had nothing of keeps changes from there on.
    pub fn end_restore(&mut self, applied: u64) {
        self.logs.iter_mut().filter(|log| !log.is_restored()).for_each(|log| log.drop_through(applied));
    }
}

impl KeptImage {
    /// About the size of its frames, if it has any.
    pub fn bytes(&self) -> Option<u64> {
        self.0.iter().map(|(_, chunk)| chunk.bytes()).reduce(|sum, bytes| sum + bytes)
    }

    pub fn frames(self) -> impl Iterator<Item = Vec<u8>> + Send {
        self.0.into_iter().map(|(head, chunk)| {
            let start = (head, chunk.first, chunk.last, chunk.records.len());
            let mut frame = postcard::to_stdvec(&start).expect("numbers always encode");
            frame.extend_from_slice(&chunk.records);
            chunk.segment().inspect(|segment| segment.write(&mut frame));
            frame
        })
    }
}

/// A put or removal of one row. It holds no snapshot while it writes, which would make the store copy its view.
fn apply_one(log: &mut Log, store: &Partition, change: &Change, origin: Origin) {
    let Change { cache, columns, rows, .. } = change;
    let mut record = Record::default();
    let existed = store.snapshot().whole_row(*cache, columns, rows, 0, record.begin(origin));
    store.apply(std::slice::from_ref(change));
    let (effect, new) = (effect_of(change.kind), record.then_new());
    match effect {
        Effect::Put if columns.iter().copied().eq(0..log.cache.schema.columns.len() as u16) => {
            rows.columns.iter().for_each(|column| cells::push(new, column.get(0)));
        }
        Effect::Put => _ = store.snapshot().whole_row(*cache, columns, rows, 0, new),
        _ if existed => {}
        _ => return,
    }
    log.append(origin.seq, record.end(Kind::Row(effect)));
}

/// Keeps one change for each key that an entry names, since no reader could see what lay between its steps.
fn keep_differences(log: &mut Log, [before, after]: [&Snapshot; 2], changes: &[Change], origin: Origin) {
    let (cache, mut record) = (log.cache.clone(), Record::default());
    let own = || changes.iter().filter(|change| change.cache == cache.id);
    if own().any(|change| change.kind == ChangeKind::Truncate) {
        record.begin(origin);
        record.then_new();
        return log.append(origin.seq, record.end(Kind::Truncate));
    }
    let (mut seen, mut key) = (HashSet::<SmallVec<[u8; 24]>>::default(), Vec::new());
    for change @ Change { columns, rows, .. } in own() {
        let key_columns: SmallVec<[_; 4]> = cache.schema.key.iter().filter_map(|&at| change.column(at)).collect();
        for row in 0..rows.len() {
            key.clear();
            key_columns.iter().for_each(|column| cells::push(&mut key, column.get(row)));
            if !seen.insert(SmallVec::from_slice(&key)) {
                continue;
            }
            let mut existed = before.whole_row(cache.id, columns, rows, row, record.begin(origin));
            if existed && let effect @ (Effect::Expire | Effect::Evict) = effect_of(change.kind) {
                record.then_new();
                log.append(origin.seq, record.end(Kind::Row(effect)));
                record.begin(origin);
                existed = false;
            }
            match after.whole_row(cache.id, columns, rows, row, record.then_new()) {
                true => log.append(origin.seq, record.end(Kind::Row(Effect::Put))),
                false if existed => log.append(origin.seq, record.end(Kind::Row(Effect::Delete))),
                false => {}
            }
        }
    }
}

fn effect_of(kind: ChangeKind) -> Effect {
    match kind {
        ChangeKind::Put | ChangeKind::Insert => Effect::Put,
        ChangeKind::Delete | ChangeKind::Truncate => Effect::Delete,
        ChangeKind::Expire => Effect::Expire,
        ChangeKind::Evict => Effect::Evict,
    }
}

//! One cache's kept changes in one copy: how they grow, age and are read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;
use wasmgrid_model::{CacheDef, CacheId, Memory, Reservation};

use super::{Chunk, KeptChange};

/// A node's kept changes are trimmed to its budget over this.
const CAP_SHARE: u64 = 8;
/// A reader looks through one chunk to find its place, and changes are dropped a chunk at a time.
const CHUNK_BYTES: usize = 16 << 10;
/// A chunk takes changes for the time that they are kept over this.
const OPEN_SHARE: u32 = 8;

pub(crate) struct Log {
    pub cache: Arc<CacheDef>,
    /// It has every change of the entries after this one.
    floor: u64,
    restored: bool,
    /// Each with the time from which it has taken no more changes, once [`Log::age`] has seen that.
    chunks: VecDeque<(Chunk, Option<Duration>)>,
    /// When the last chunk was first seen open.
    open_since: Option<Duration>,
    waiting: Vec<Wake>,
    memory: Memory,
    reserved: Reservation,
}

/// The changes of some whole entries of one partition.
pub struct Stretch {
    /// The cache, as its copy had it when these were read.
    pub cache: Arc<CacheDef>,
    /// The changes. The first chunk may start too early and the last end too late, so see [`Stretch::changes_in`].
    pub chunks: Vec<Chunk>,
    /// The last entry that it covers.
    pub through: u64,
    after: u64,
}

/// Sends its number when it is dropped, which a copy does once there is something new to read.
pub struct Wake(pub UnboundedSender<u32>, pub u32);

/// The memory that all kept changes of a node with this budget may take.
pub(crate) fn cap_bytes(memory_max: u64) -> u64 {
    memory_max / CAP_SHARE
}

impl Log {
    pub(super) fn new(cache: Arc<CacheDef>, floor: u64, memory: &Memory) -> Self {
        let ((chunks, open_since, waiting), reserved) = (Default::default(), memory.reservation());
        Self { cache, floor, restored: false, chunks, open_since, waiting, memory: memory.clone(), reserved }
    }

    pub fn is_of(&self, cache: CacheId, generation: u32) -> bool {
        (self.cache.id, self.cache.feed_generation) == (cache, generation)
    }

    /// The lowest entry after which a reader may go on.
    pub fn floor(&self) -> u64 {
        self.floor
    }

    /// An entry at or after the last that changed the cache.
    pub fn newest(&self) -> u64 {
        self.chunks.back().map_or(self.floor, |(chunk, _)| chunk.last)
    }

    pub fn bytes(&self) -> u64 {
        self.reserved.bytes()
    }

    /// About `bytes` of the changes after an entry at or above the floor. `wake` goes off when there are more.
    pub fn read(&mut self, after: u64, applied: u64, bytes: u64, wake: Wake) -> Stretch {
        let mut stretch = Stretch { cache: self.cache.clone(), chunks: Vec::new(), through: after, after };
        let mut taken = 0;
        for (chunk, _) in self.chunks.range(self.chunks.partition_point(|(chunk, _)| chunk.last <= after)..) {
            if taken < bytes {
                (stretch.through, taken) = (chunk.last, taken + chunk.bytes());
            } else if chunk.first > stretch.through {
                return stretch;
            }
            stretch.chunks.push(chunk.clone());
        }
        // Watchers that leave do not take theirs along.
        if self.waiting.len() == self.waiting.capacity() {
            self.waiting.retain(|Wake(sender, _)| !sender.is_closed());
        }
        self.waiting.push(wake);
        Stretch { through: applied, ..stretch }
    }

    /// Drops the changes that have been kept long enough. Time is the node's own, so no clock's jump drops any early.
    pub fn age(&mut self, now: Duration) {
        let keep = self.cache.keep_changes.unwrap_or_default();
        let unseen = self.chunks.iter_mut().rev().take_while(|(_, closed)| closed.is_none());
        for (from_end, (chunk, closed)) in unseen.enumerate() {
            if from_end > 0
                || chunk.segment().is_some()
                || now - *self.open_since.get_or_insert(now) >= keep / OPEN_SHARE
            {
                *closed = Some(now);
            }
        }
        let old = self.chunks.iter().take_while(|(_, closed)| closed.is_some_and(|closed| now - closed >= keep));
        if let Some(last) = old.last().map(|(chunk, _)| chunk.last) {
            self.drop_through(last);
        }
    }

    /// When each chunk was closed, its last entry and its size, oldest first.
    pub fn ages(&self) -> impl Iterator<Item = (Duration, u64, u64)> {
        self.chunks.iter().map(|(chunk, closed)| (closed.unwrap_or(Duration::MAX), chunk.last, chunk.bytes()))
    }

    /// Gives up the changes of this entry and all before it.
    pub fn drop_through(&mut self, seq: u64) {
        self.floor = self.floor.max(seq);
        let mut freed = 0;
        while let Some((chunk, _)) = self.chunks.pop_front_if(|(chunk, _)| chunk.last <= seq) {
            freed += chunk.bytes();
        }
        self.reserved.set(self.bytes() - freed);
        if self.chunks.is_empty() {
            self.chunks = VecDeque::new();
            self.waiting.clear();
        }
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.chunks.iter().map(|(chunk, _)| chunk)
    }

    /// Adds a record of the entry `seq`.
    #[inline]
    pub(super) fn append(&mut self, seq: u64, record: &[u8]) {
        if seq <= self.floor {
            return;
        }
        match self.chunks.back_mut() {
            Some((chunk, None)) if chunk.segment().is_none() && chunk.records.len() + record.len() <= CHUNK_BYTES => {
                let before = chunk.records.capacity();
                let records = Arc::make_mut(&mut chunk.records);
                let length = records.len() + record.len();
                if length > records.capacity() {
                    records.reserve_exact((2 * length).min(CHUNK_BYTES) - records.len());
                }
                records.extend_from_slice(record);
                self.reserved.set(self.reserved.bytes() + records.capacity() as u64 - before as u64);
                chunk.last = seq;
                self.waiting.clear();
            }
            back => {
                // A chunk that was filled tells of a busy cache, which would only copy a small one again and again.
                let is_busy = matches!(back, Some((chunk, None)) if chunk.records.len() > CHUNK_BYTES / 4 * 3);
                let room = if is_busy && record.len() < CHUNK_BYTES / 4 { CHUNK_BYTES } else { record.len() };
                let mut records = Vec::with_capacity(room);
                records.extend_from_slice(record);
                self.push(Chunk::new(seq, seq, records, None));
            }
        }
    }

    /// Adds a chunk. The node trims its changes to their cap several times a second. If they are far past it
    /// meanwhile, this makes room by itself, though not from an entry that the cap could hold.
    pub(super) fn push(&mut self, chunk: Chunk) {
        let (seq, wanted, cap) = (chunk.last, self.bytes().saturating_sub(chunk.bytes()), cap_bytes(self.memory.max()));
        self.add(chunk);
        while self.memory.tally() > cap + cap / 2
            && self.bytes() > wanted
            && let Some(last) = self.chunks.front().map(|(oldest, _)| oldest.last)
            && (last < seq || self.bytes() > cap)
        {
            self.drop_through(last);
        }
        self.waiting.clear();
    }

    pub(super) fn restore(&mut self, floor: u64, chunk: Option<Chunk>) {
        (self.floor, self.restored) = (floor, true);
        chunk.into_iter().for_each(|chunk| self.add(chunk));
    }

    pub(super) fn is_restored(&self) -> bool {
        self.restored
    }

    fn add(&mut self, chunk: Chunk) {
        self.reserved.set(self.bytes() + chunk.bytes());
        self.chunks.push_back((chunk, None));
        self.open_since = None;
    }
}

impl Stretch {
    /// Those changes of one of its chunks that belong to it. The chunk must have no segment.
    pub fn changes_in<'a>(&self, chunk: &'a Chunk) -> impl Iterator<Item = KeptChange<'a>> + use<'a> {
        let (after, through) = (self.after, self.through);
        chunk.changes().skip_while(move |change| change.seq <= after).take_while(move |change| change.seq <= through)
    }
}

impl Drop for Wake {
    fn drop(&mut self) {
        // Its reader may have gone.
        let _ = self.0.send(self.1);
    }
}

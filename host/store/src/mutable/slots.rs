//! A hash table that never stops for long to grow.

use hashbrown::HashTable;

/// A table of this many entries is split rather than grown.
const SPLIT_ENTRIES: usize = 100_000;
const SHARDS: usize = 256;

/// Entries by hash. A large one is many tables of unequal size, so they double one at a time: a write never waits
/// for all entries to be hashed again, and the spare room stays near its average.
pub(crate) struct Slots<T> {
    shards: Vec<HashTable<T>>,
    bytes: usize,
}

impl<T> Slots<T> {
    pub fn new() -> Self {
        Self { shards: Vec::new(), bytes: 0 }
    }

    pub fn heap_bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn find(&self, hash: u64, eq: impl FnMut(&T) -> bool) -> Option<&T> {
        self.shards.get(self.shard(hash))?.find(hash, eq)
    }

    #[inline]
    pub fn find_mut(&mut self, hash: u64, eq: impl FnMut(&T) -> bool) -> Option<&mut T> {
        let shard = self.shard(hash);
        self.shards.get_mut(shard)?.find_mut(hash, eq)
    }

    /// Adds an entry that is not there yet.
    #[inline]
    pub fn insert(&mut self, hash: u64, entry: T, hasher: impl Fn(&T) -> u64) {
        if self.shards.get(self.shard(hash)).is_none_or(|shard| shard.len() == shard.capacity()) {
            self.grow(hash, &hasher);
        }
        let shard = self.shard(hash);
        self.shards[shard].insert_unique(hash, entry, hasher);
    }

    #[cold]
    fn grow(&mut self, hash: u64, hasher: &impl Fn(&T) -> u64) {
        if self.shards.is_empty() {
            self.shards = vec_of_tables(1);
        } else if self.shards.len() == 1 && self.shards[0].len() >= SPLIT_ENTRIES {
            for entry in std::mem::replace(&mut self.shards, vec_of_tables(SHARDS)).into_iter().flatten() {
                let hash = hasher(&entry);
                let shard = self.shard(hash);
                self.shards[shard].insert_unique(hash, entry, hasher);
            }
        }
        let shard = self.shard(hash);
        self.shards[shard].reserve(1, hasher);
        self.bytes = size_of_val(&self.shards[..]) + self.shards.iter().map(HashTable::allocation_size).sum::<usize>();
    }

    /// Maps bits that the tables do not use through `(x² + 2x) / 3`, whose slope doubles between 0 and 1.
    #[inline]
    fn shard(&self, hash: u64) -> usize {
        let x = hash >> 32 & 0xffff;
        ((x * (x + (2 << 16)) / 3 * self.shards.len() as u64) >> 32) as usize
    }
}

fn vec_of_tables<T>(count: usize) -> Vec<HashTable<T>> {
    (0..count).map(|_| HashTable::new()).collect()
}

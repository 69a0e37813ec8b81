//! A place in a cache's feed, and its text.
//!
//! The text is URL-safe base64 of a version, a [`Head`] in postcard, each partition's entry less the lowest in as few
//! bits as the highest needs, and a CRC-32. Users store it, so any change to these bytes needs a new version.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use wasmgrid_model::limits::PARTITIONS_MAX;
use wasmgrid_model::{CacheDef, CacheId, ClusterMap, Error, Result, Stamp};

const VERSION: u8 = 1;

/// A place in a cache's feed, between two commits. [`Watch::from`](crate::Watch::from) goes on exactly after it.
///
/// Its text, from `to_string`, is one word that `parse` reads back: about 30 characters, and for a busy cache two or
/// three more for each partition.
#[derive(Clone, PartialEq, Eq)]
pub struct Position {
    /// Half of the cluster's id.
    cluster: u32,
    cache: CacheId,
    pub(super) generation: u32,
    /// The snapshot at which the feed began.
    pub(super) snapshot: Stamp,
    /// The last entry of each partition that lies before it.
    pub(super) entries: Vec<u64>,
}

/// The cluster, cache, generation and snapshot, then the count of partitions, the lowest entry, and the bits of each.
type Head = (u32, CacheId, u32, Stamp, u32, u64, u8);

impl Position {
    pub(super) fn new(map: &ClusterMap, cache: &CacheDef, snapshot: Stamp, entries: Vec<u64>) -> Self {
        Self { cluster: map.cluster as u32, cache: cache.id, generation: cache.feed_generation, snapshot, entries }
    }

    /// Refuses a position of another feed than the one that this cache has now.
    pub(super) fn check(&self, map: &ClusterMap, cache: &CacheDef) -> Result<()> {
        let count = map.group(cache.group)?.partitions.len();
        let other = match self.cluster == map.cluster as u32 {
            true if self.cache == cache.id && self.entries.len() == count => return cache.check_feed(self.generation),
            true => format!("another cache, or of a `{}` that has been dropped or restored since", cache.name),
            false => "another cluster".to_owned(),
        };
        Err(Error::refused(format!("the position is of {other}; watch again with --initial")))
    }

    fn read(text: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text.trim()).ok()?;
        let (bytes, checksum) = bytes.split_last_chunk()?;
        let rest = bytes.strip_prefix(&[VERSION]).filter(|_| crc32fast::hash(bytes).to_le_bytes() == *checksum)?;
        let (head, packed): (Head, _) = postcard::take_from_bytes(rest).ok()?;
        let (cluster, cache, generation, snapshot, count, lowest, bits) = head;
        let bits = usize::from(bits);
        if count > PARTITIONS_MAX || bits > 64 || packed.len() != (count as usize * bits).div_ceil(8) {
            return None;
        }
        let bit = |at: usize| u64::from(packed[at / 8] >> (at % 8) & 1);
        let entry = |number| lowest.checked_add((0..bits).map(|at| bit(number * bits + at) << at).sum());
        let entries = (0..count as usize).map(entry).collect::<Option<_>>()?;
        Some(Self { cluster, cache, generation, snapshot, entries })
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, lowest) = (self.entries.len(), self.entries.iter().copied().min().unwrap_or(0));
        let bits = u64::BITS - self.entries.iter().fold(0, |all, entry| all | (entry - lowest)).leading_zeros();
        let head: Head = (self.cluster, self.cache, self.generation, self.snapshot, count as u32, lowest, bits as u8);
        let mut bytes = postcard::to_extend(&head, vec![VERSION]).map_err(|_| fmt::Error)?;
        let (start, bits) = (bytes.len(), bits as usize);
        bytes.resize(start + (count * bits).div_ceil(8), 0);
        for at in 0..count * bits {
            bytes[start + at / 8] |= (((self.entries[at / bits] - lowest) >> (at % bits) & 1) as u8) << (at % 8);
        }
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        f.write_str(&URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl fmt::Debug for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Position({self})")
    }
}

impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::read(text).ok_or_else(|| {
            Error::refused(
                "that is no position, or it has been cut short or changed; give one just as a watcher gave it",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn position(entries: Vec<u64>) -> Position {
        let snapshot = Stamp { map_index: 9, counter: 300 };
        Position { cluster: 0xdead_beef, cache: CacheId(4), generation: 2, snapshot, entries }
    }

    #[test]
    fn its_text_reads_back_and_any_slip_is_refused() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (lowest, spread) = (random.u64(..) >> random.u32(..64), random.u64(..) >> random.u32(..64));
            let count = random.usize(1..70);
            let position = position((0..count).map(|_| lowest.saturating_add(random.u64(..=spread))).collect());
            let mut text = position.to_string();
            assert_eq!(text.parse(), Ok(position), "seed {seed}");
            assert!(text[..random.usize(..text.len())].parse::<Position>().is_err(), "seed {seed}");
            let at = random.usize(..text.len());
            text.replace_range(at..=at, if &text[at..=at] == "x" { "y" } else { "x" });
            assert!(text.parse::<Position>().is_err(), "seed {seed}");
        }
    }

    #[test]
    fn its_text_keeps_its_form_and_is_short() {
        assert_eq!("Ae_9tvUNBAIJrAID6AcDqACd1j5N".parse(), Ok(position(vec![1000, 1005, 1002])));
        assert!(position(vec![1 << 40; 1024]).to_string().len() < 40);
        assert!(position((0..1024).map(|number| 1_000_000 + 4 * number).collect()).to_string().len() < 2100);
    }
}

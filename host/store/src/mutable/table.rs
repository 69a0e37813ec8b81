//! The rows written since a cache was last sealed, or by one draft, with their key and affinity indexes.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::RwLock;
use wasmgrid_model::{Memory, Reservation, Schema};

use super::hidden::Hidden;
use super::page::Pages;
use super::slots::Slots;
use crate::cell::{Cell, Key, hash};
use crate::cells::Cells;
use crate::part::{NONE, PartId, Place, RowId, offset_of, page_of};

/// Every version of each of its rows. The schema is passed in, as it may widen.
pub(crate) struct Table {
    pub pages: Pages,
    /// The newest version of each key, dead or alive.
    keys: Slots<RowId>,
    /// Unused when the key is the affinity column alone.
    families: Slots<Family>,
    /// The rows beneath it that it replaced or deleted, and the memory of those lists.
    hidden: HashMap<PartId, Hidden>,
    hidden_heap_bytes: usize,
    /// The decoded size of those rows.
    pub hidden_bytes: usize,
    /// Room for the rows of a put, with the cells that they keep.
    pub scratch: Vec<Cells>,
    pub extent: Extent,
    reservation: Reservation,
}

/// How far a table had come at some moment. Every count only rises, but for `live`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Extent {
    /// Above the id of every row.
    pub end: RowId,
    pub live: u32,
    pub deaths: u32,
    pub deletes: u32,
    pub hidden: u32,
}

/// A table as it was at some moment.
#[derive(Clone)]
pub(crate) struct Version {
    pub table: Arc<RwLock<Table>>,
    pub extent: Extent,
}

/// The keys that share an affinity key.
struct Family {
    /// The first version of the key added last. Its `sibling` mark leads to the others.
    head: RowId,
    live: u32,
}

impl Version {
    pub fn new(memory: &Memory) -> Self {
        let table = Table {
            pages: Pages::default(),
            keys: Slots::new(),
            families: Slots::new(),
            hidden: HashMap::default(),
            hidden_heap_bytes: 0,
            hidden_bytes: 0,
            scratch: Vec::new(),
            extent: Extent::default(),
            reservation: memory.reservation(),
        };
        Self { table: Arc::new(RwLock::new(table)), extent: Extent::default() }
    }

    /// How many pages had rows.
    pub fn pages(&self) -> usize {
        self.extent.end.checked_sub(1).map_or(0, |last| page_of(last) + 1)
    }
}

impl Table {
    /// Its memory, without the large cells.
    pub fn heap_bytes(&self) -> u64 {
        self.reservation.bytes()
    }

    /// Brings the memory budget up to date.
    pub fn charge(&mut self) {
        let bytes = size_of::<Self>()
            + self.pages.heap_bytes()
            + self.keys.heap_bytes()
            + self.families.heap_bytes()
            + self.hidden.capacity() * (size_of::<(PartId, Hidden)>() + 2)
            + self.hidden_heap_bytes
            + self.scratch.iter().map(|cells| size_of::<Cells>() + cells.heap_bytes()).sum::<usize>();
        self.reservation.set(bytes as u64);
    }

    /// The version of a key that was alive at `extent`.
    #[inline]
    pub fn find(&self, schema: &Schema, key: &[Cell<'_>], extent: Extent) -> Option<RowId> {
        if extent.live == 0 {
            return None;
        }
        let mut row = *self.keys.find(hash(key.iter().copied()), |&row| self.pages.has_key(schema, row, key))?;
        while row >= extent.end {
            row = self.pages.of(row).older.get(offset_of(row));
            if row == NONE {
                return None;
            }
        }
        (self.pages.died(row) >= extent.deaths).then_some(row)
    }

    /// Where [`Table::next_member`] starts, for the rows with this affinity key.
    pub fn first_member(&self, schema: &Schema, affinity: Cell<'_>) -> RowId {
        if schema.key.len() == 1 {
            return self.only_member(schema, affinity).unwrap_or(NONE);
        }
        self.family(schema, affinity).map_or(NONE, |family| family.head)
    }

    /// Moves `at` on to the next key of its family, or to [`NONE`]. Returns the version alive at `extent` of the
    /// key that it was at.
    #[inline]
    pub fn next_member(&self, schema: &Schema, at: &mut RowId, extent: Extent) -> Option<RowId> {
        let (row, page) = (*at, self.pages.of(*at));
        *at = page.sibling.get(offset_of(row));
        if row < extent.end && page.died.get(offset_of(row)) >= extent.deaths {
            return Some(row);
        }
        self.find(schema, &self.pages.key(schema, row).collect::<Key<'_>>(), extent)
    }

    /// How many rows have this affinity key now.
    #[inline]
    pub fn members(&self, schema: &Schema, affinity: Cell<'_>) -> u32 {
        if schema.key.len() == 1 {
            return self.only_member(schema, affinity).is_some_and(|row| self.pages.died(row) == NONE).into();
        }
        self.family(schema, affinity).map_or(0, |family| family.live)
    }

    /// Whether it had hidden this row beneath it by `extent`.
    #[inline]
    pub fn hides(&self, place: Place<'_>, extent: Extent) -> bool {
        extent.hidden > 0
            && self.hidden.get(&place.part.id()).is_some_and(|rows| rows.has(place.offset as u16, extent.hidden))
    }

    /// The rows of one part that were among the first `count` that it hid, and those that it hid later.
    #[inline]
    pub fn hidden_in(&self, part: PartId, count: u32) -> (&[u16], &[u16]) {
        self.hidden.get(&part).map_or((&[], &[]), |rows| rows.split_at(count))
    }

    /// Hides a row beneath it, and says whether it had not yet.
    pub fn hide(&mut self, place: Place<'_>) -> bool {
        let rows = self.hidden.entry(place.part.id()).or_default();
        if rows.has(place.offset as u16, self.extent.hidden) {
            return false;
        }
        self.hidden_heap_bytes -= rows.heap_bytes();
        rows.add(place.offset as u16, self.extent.hidden);
        self.hidden_heap_bytes += rows.heap_bytes();
        self.extent.hidden += 1;
        self.hidden_bytes += place.bytes();
        true
    }

    /// Removes the row with this key, and says whether there was one.
    pub fn remove(&mut self, schema: &Schema, key: &[Cell<'_>]) -> bool {
        let Some(found) = self.find(schema, key, self.extent) else { return false };
        self.kill(found);
        self.extent.deletes += 1;
        self.extent.live -= 1;
        if let Some(family) = self.family_mut(schema, found) {
            family.live -= 1;
        }
        true
    }

    /// Makes an appended row the newest version of its key, and says whether it replaced a live one.
    #[inline]
    pub fn link(&mut self, schema: &Schema, row: RowId, key: &[Cell<'_>]) -> bool {
        let (hashed, pages) = (hash(key.iter().copied()), &self.pages);
        let Some(newest) = self.keys.find_mut(hashed, |&other| pages.has_key(schema, other, key)) else {
            self.keys.insert(hashed, row, |&other| hash(pages.key(schema, other)));
            self.extent.live += 1;
            self.join_family(schema, row, key[0]);
            return false;
        };
        let older = std::mem::replace(newest, row);
        self.pages.mark(row, |page| &mut page.older, older);
        if self.pages.died(older) == NONE {
            self.kill(older);
            return true;
        }
        self.extent.live += 1;
        if let Some(family) = self.family_mut(schema, row) {
            family.live += 1;
        }
        false
    }

    #[inline]
    fn join_family(&mut self, schema: &Schema, row: RowId, own: Cell<'_>) {
        if schema.key.len() == 1 {
            return;
        }
        let (affinity, hashed) = (|row| self.pages.cell(schema.affinity, row), hash([own]));
        match self.families.find_mut(hashed, |family| affinity(family.head) == own) {
            Some(family) => {
                family.live += 1;
                let sibling = std::mem::replace(&mut family.head, row);
                self.pages.mark(row, |page| &mut page.sibling, sibling);
            }
            None => self.families.insert(hashed, Family { head: row, live: 1 }, |other| hash([affinity(other.head)])),
        }
    }

    fn kill(&mut self, row: RowId) {
        self.pages.kill(row, self.extent.deaths);
        self.extent.deaths += 1;
    }

    #[inline]
    fn only_member(&self, schema: &Schema, affinity: Cell<'_>) -> Option<RowId> {
        self.keys.find(hash([affinity]), |&row| self.pages.cell(schema.affinity, row) == affinity).copied()
    }

    #[inline]
    fn family(&self, schema: &Schema, affinity: Cell<'_>) -> Option<&Family> {
        self.families.find(hash([affinity]), |family| self.pages.cell(schema.affinity, family.head) == affinity)
    }

    fn family_mut(&mut self, schema: &Schema, row: RowId) -> Option<&mut Family> {
        let affinity = |row| self.pages.cell(schema.affinity, row);
        self.families.find_mut(hash([affinity(row)]), |family| affinity(family.head) == affinity(row))
    }
}

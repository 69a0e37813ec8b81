//! One generation of one cache's rows in one partition, with its key and affinity indexes.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use parking_lot::RwLock;
use wasmgrid_model::{Memory, Reservation, Schema};
use wasmgrid_record::Batch;

use crate::cell::{Cell, Keys, hash};
use crate::order;
use crate::segment::{NONE, RowId, Segment, Segments, offset_of, segment_of};
use crate::slots::Slots;

/// Stands for every table that was never written to, so that those cost nothing.
static EMPTY: LazyLock<Arc<RwLock<Table>>> = LazyLock::new(|| Arc::new(RwLock::new(Table::new(&Memory::unlimited()))));

/// Every version of every row since the last compaction. The schema is passed in, as it may widen.
pub(crate) struct Table {
    pub segments: Segments,
    /// The newest version of each key, dead or alive.
    keys: Slots<RowId>,
    /// Unused when the key is the affinity column alone.
    families: Slots<Family>,
    /// The rows that deletes killed, in order, from which a compaction catches up.
    pub deleted: Vec<RowId>,
    /// In a draft: the snapshot's rows that it replaced or deleted, each with how many were hidden before it.
    hidden: HashMap<RowId, u32>,
    pub extent: Extent,
    /// Whether an ordered index may have work to do.
    pub unsorted: bool,
    /// Whether some rows with one affinity key have others between them.
    pub scattered: bool,
    reservation: Reservation,
}

/// How far a table had come at some moment. Every count only rises, but for `live`.
#[derive(Clone, Copy, Debug, Default)]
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
    pub fn empty() -> Self {
        Self { table: EMPTY.clone(), extent: Extent::default() }
    }

    /// Changes the table, and moves on to the result. Only the newest version of a table may be written.
    pub fn write<T>(&mut self, memory: &Memory, change: impl FnOnce(&mut Table) -> T) -> T {
        if Arc::ptr_eq(&self.table, &EMPTY) {
            self.table = Arc::new(RwLock::new(Table::new(memory)));
        }
        let mut table = self.table.write();
        let result = change(&mut table);
        table.charge();
        self.extent = table.extent;
        result
    }
}

impl Table {
    fn new(memory: &Memory) -> Self {
        Self {
            segments: Segments::new(memory),
            keys: Slots::new(),
            families: Slots::new(),
            deleted: Vec::new(),
            hidden: HashMap::default(),
            extent: Extent::default(),
            unsorted: false,
            scattered: false,
            reservation: memory.reservation(),
        }
    }

    pub fn heap_bytes(&self) -> u64 {
        self.reservation.bytes() + self.segments.sealed_bytes() as u64
    }

    /// Brings the memory budget up to date.
    pub fn charge(&mut self) {
        let bytes = size_of::<Self>()
            + self.segments.own_bytes()
            + self.keys.heap_bytes()
            + self.families.heap_bytes()
            + self.deleted.capacity() * size_of::<RowId>()
            + self.hidden.capacity() * (size_of::<(RowId, u32)>() + 2);
        self.reservation.set(bytes as u64);
    }

    /// The version of a key that was alive at `extent`.
    #[inline]
    pub fn find<'a>(
        &self,
        schema: &Schema,
        key: impl Iterator<Item = Cell<'a>> + Clone,
        extent: Extent,
    ) -> Option<RowId> {
        let mut row = *self.keys.find(hash(key.clone()), |&row| self.segments.has_key(schema, row, key.clone()))?;
        while row >= extent.end {
            row = self.segments.of(row).older.get(offset_of(row));
            if row == NONE {
                return None;
            }
        }
        (self.segments.died(row) >= extent.deaths).then_some(row)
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
        let (row, segment) = (*at, self.segments.of(*at));
        *at = segment.sibling.get(offset_of(row));
        if row < extent.end && segment.died.get(offset_of(row)) >= extent.deaths {
            return Some(row);
        }
        self.find(schema, self.segments.key(schema, row), extent)
    }

    /// How many rows have this affinity key now.
    #[inline]
    pub fn members(&self, schema: &Schema, affinity: Cell<'_>) -> u32 {
        if schema.key.len() == 1 {
            return self.only_member(schema, affinity).is_some_and(|row| self.segments.died(row) == NONE).into();
        }
        self.family(schema, affinity).map_or(0, |family| family.live)
    }

    /// Whether a draft had hidden this row of its snapshot by `extent`.
    #[inline]
    pub fn hides(&self, row: RowId, extent: Extent) -> bool {
        extent.hidden > 0 && self.hidden.get(&row).is_some_and(|&before| before < extent.hidden)
    }

    /// Hides a row of the snapshot under this draft.
    pub fn hide(&mut self, row: RowId) {
        let before = self.hidden.len() as u32;
        self.hidden.entry(row).or_insert(before);
        self.extent.hidden = self.hidden.len() as u32;
    }

    /// Writes `rows`, whose columns are at `positions`. The other columns are null.
    pub fn replace(&mut self, schema: &Schema, positions: &[u16], rows: &Batch) {
        let (keys, mut done) = (Keys::within(schema, positions, rows), 0);
        while done < rows.len() {
            let ids = self.segments.append(schema, positions, rows, done);
            for row in ids.clone() {
                self.link(schema, row, keys.cells(done));
                done += 1;
            }
            self.extent.end = ids.end;
            let segment = &self.segments.list()[segment_of(ids.start)];
            self.unsorted |= schema.indexes.iter().any(|&at| order::lags(segment, at));
        }
    }

    /// Takes in a shared segment of an earlier generation, whose rows are alive as `alive` says.
    pub fn adopt(&mut self, schema: &Schema, segment: Segment, alive: &[bool]) {
        let cells = segment.share();
        let keys = Keys::new(schema.key.iter().map(|&at| cells.column(at).expect("a key is never null")));
        let ids = self.segments.adopt(segment);
        for (row, &alive) in ids.clone().zip(alive) {
            if alive {
                self.link(schema, row, keys.cells(offset_of(row)));
                continue;
            }
            self.kill(row);
            if schema.key.len() > 1 {
                // No index leads to it. This keeps a grouped scan from taking it for the first of a family.
                self.segments.mark(row, |segment| &mut segment.older, row);
            }
        }
        self.extent.end = ids.end;
    }

    /// Removes the rows with these keys.
    pub fn delete(&mut self, schema: &Schema, keys: &Keys<'_>) {
        for row in 0..keys.rows() {
            if let Some(found) = self.find(schema, keys.cells(row), self.extent) {
                self.kill(found);
                self.deleted.push(found);
                self.extent.deletes += 1;
                self.extent.live -= 1;
                if let Some(family) = self.family_mut(schema, found) {
                    family.live -= 1;
                }
            }
        }
    }

    /// Makes an appended row the newest version of its key.
    #[inline]
    fn link<'a>(&mut self, schema: &Schema, row: RowId, key: impl Iterator<Item = Cell<'a>> + Clone) {
        let (hashed, segments) = (hash(key.clone()), &self.segments);
        let Some(newest) = self.keys.find_mut(hashed, |&other| segments.has_key(schema, other, key.clone())) else {
            self.keys.insert(hashed, row, |&other| hash(segments.key(schema, other)));
            self.extent.live += 1;
            return self.join_family(schema, row);
        };
        let older = std::mem::replace(newest, row);
        self.scattered |= schema.key.len() > 1;
        self.segments.mark(row, |segment| &mut segment.older, older);
        if self.segments.died(older) == NONE {
            return self.kill(older);
        }
        self.extent.live += 1;
        if let Some(family) = self.family_mut(schema, row) {
            family.live += 1;
        }
    }

    #[inline]
    fn join_family(&mut self, schema: &Schema, row: RowId) {
        if schema.key.len() == 1 {
            return;
        }
        let affinity = |row| self.segments.cell(schema.affinity, row);
        let (own, hashed) = (affinity(row), hash([affinity(row)]));
        match self.families.find_mut(hashed, |family| affinity(family.head) == own) {
            Some(family) => {
                family.live += 1;
                let sibling = std::mem::replace(&mut family.head, row);
                self.scattered |= self.segments.after(sibling) != row;
                self.segments.mark(row, |segment| &mut segment.sibling, sibling);
            }
            None => self.families.insert(hashed, Family { head: row, live: 1 }, |other| hash([affinity(other.head)])),
        }
    }

    fn kill(&mut self, row: RowId) {
        self.segments.kill(row, self.extent.deaths);
        self.extent.deaths += 1;
    }

    #[inline]
    fn only_member(&self, schema: &Schema, affinity: Cell<'_>) -> Option<RowId> {
        self.keys.find(hash([affinity]), |&row| self.segments.cell(schema.affinity, row) == affinity).copied()
    }

    #[inline]
    fn family(&self, schema: &Schema, affinity: Cell<'_>) -> Option<&Family> {
        self.families.find(hash([affinity]), |family| self.segments.cell(schema.affinity, family.head) == affinity)
    }

    fn family_mut(&mut self, schema: &Schema, row: RowId) -> Option<&mut Family> {
        let affinity = |row| self.segments.cell(schema.affinity, row);
        self.families.find_mut(hash([affinity(row)]), |family| affinity(family.head) == affinity(row))
    }
}

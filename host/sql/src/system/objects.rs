//! The objects that PostgreSQL would have for a cluster's map, each with its OID.

use std::collections::{HashMap, HashSet};

use wasmgrid_model::{CacheDef, CacheId, ClusterMap, ColumnDefault, Role, Schema, ViewDef};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{TABLES, Table};

pub const PG_CATALOG: u32 = 11;
pub const PUBLIC: u32 = 2200;
pub const SCHEMAS: [(u32, &str); 4] =
    [(PG_CATALOG, "pg_catalog"), (PUBLIC, "public"), (13_000, "information_schema"), (13_001, "sys")];
/// No user owns a table, so this role, which cannot log in, owns them all.
const OWNER: (u32, &str) = (10, "wasmgrid");
/// A cache's or view's OID is its id above this, where PostgreSQL's own end.
const FIRST_TABLE_OID: u32 = 16_384;
/// What has no id gets an OID from its name, in as many again above this. Some drivers take an OID for a signed int.
const FIRST_HASHED_OID: u32 = 1 << 30;

pub struct Objects<'a> {
    pub(super) relations: Vec<Relation<'a>>,
    pub(super) constraints: Vec<Constraint<'a>>,
    pub(super) users: Vec<User<'a>>,
    taken: HashSet<u32>,
}

/// A row of `pg_class`.
pub(super) struct Relation<'a> {
    pub oid: u32,
    pub name: String,
    pub kind: Kind<'a>,
}

pub(super) enum Kind<'a> {
    Table(&'a CacheDef),
    View(&'a ViewDef),
    Index(Index<'a>),
    /// What gives the identities of the column at a position.
    Sequence(&'a CacheDef, u16),
    System(&'static Table),
}

pub(super) struct Index<'a> {
    pub cache: &'a CacheDef,
    /// Their positions, and whether each is descending.
    pub columns: Vec<(u16, bool)>,
    pub is_key: bool,
}

/// A cache's key or, if it has a `parent`, its reference to that.
pub(super) struct Constraint<'a> {
    pub oid: u32,
    pub name: String,
    pub cache: &'a CacheDef,
    pub parent: Option<&'a CacheDef>,
    /// The index of the key that it is or refers to, or 0.
    pub index: u32,
}

pub(super) struct User<'a> {
    pub oid: u32,
    pub name: &'a str,
    pub role: Option<Role>,
}

pub fn table_oid(cache: &CacheDef) -> u32 {
    FIRST_TABLE_OID.wrapping_add(cache.id.0)
}

/// The `attnum` of the column at a position. As in PostgreSQL, a dropped column leaves a gap; the hidden key leaves none.
pub fn column_number(schema: &Schema, position: u16) -> i16 {
    let follows_hidden = schema.has_hidden_key() && schema.key.last().is_some_and(|hidden| *hidden < position);
    position as i16 + i16::from(!follows_hidden)
}

pub(super) fn sequence_name(cache: &CacheDef, position: u16) -> String {
    format!("{}_{}_seq", cache.name, cache.schema.column(position).name)
}

impl<'a> Objects<'a> {
    pub fn of(map: &'a ClusterMap) -> Self {
        let system = TABLES.iter().map(|it| Relation { oid: it.oid, name: it.name.into(), kind: Kind::System(it) });
        let mut objects =
            Self { relations: system.collect(), constraints: Vec::new(), users: Vec::new(), taken: HashSet::new() };
        let mut keys = HashMap::new();
        map.whole_caches().for_each(|cache| objects.add_cache(cache, map, &mut keys));
        for view in map.views.values() {
            let (oid, name) = (FIRST_TABLE_OID.wrapping_add(view.id), view.name.clone());
            objects.relations.push(Relation { oid, name, kind: Kind::View(view) });
        }
        for user in map.users.values() {
            let oid = if user.name == OWNER.1 { OWNER.0 } else { objects.oid(0, &user.name) };
            objects.users.push(User { oid, name: &user.name, role: Some(user.role) });
        }
        if objects.users.iter().all(|user| user.oid != OWNER.0) {
            objects.users.push(User { oid: OWNER.0, name: OWNER.1, role: None });
        }
        objects
    }

    /// `keys` has the index of each earlier cache's key. A parent comes before its children.
    fn add_cache(&mut self, cache: &'a CacheDef, map: &'a ClusterMap, keys: &mut HashMap<CacheId, u32>) {
        let (schema, table) = (&cache.schema, table_oid(cache));
        self.relations.push(Relation { oid: table, name: cache.name.clone(), kind: Kind::Table(cache) });
        if !schema.has_hidden_key() {
            let columns = schema.key.iter().map(|&at| (at, false)).collect();
            let index = self.add_relation(table, cache.key_name(), Kind::Index(Index { cache, columns, is_key: true }));
            keys.insert(cache.id, index);
            self.add_constraint(cache.key_name(), cache, None, index);
        }
        for index in cache.indexes() {
            let columns = index.columns.iter().filter_map(|(name, descending)| Some((schema.find(name)?, *descending)));
            self.add_relation(
                table,
                index.name.clone(),
                Kind::Index(Index { cache, columns: columns.collect(), is_key: false }),
            );
        }
        for (at, _) in schema.shown().filter(|(_, it)| matches!(it.default, Some(ColumnDefault::Identity { .. }))) {
            self.add_relation(table, sequence_name(cache, at), Kind::Sequence(cache, at));
        }
        if let Some(parent) = cache.parent.filter(|_| !cache.allow_orphans).and_then(|id| map.caches.get(&id)) {
            let name = format!("{}_{}_fkey", cache.name, schema.affinity_column().name);
            self.add_constraint(name, cache, Some(parent), keys.get(&parent.id).copied().unwrap_or(0));
        }
    }

    fn add_relation(&mut self, table: u32, name: String, kind: Kind<'a>) -> u32 {
        let oid = self.oid(table, &name);
        self.relations.push(Relation { oid, name, kind });
        oid
    }

    fn add_constraint(&mut self, name: String, cache: &'a CacheDef, parent: Option<&'a CacheDef>, index: u32) {
        let oid = self.oid(!table_oid(cache), &name);
        self.constraints.push(Constraint { oid, name, cache, parent, index });
    }

    fn oid(&mut self, seed: u32, name: &str) -> u32 {
        let mut oid = hashed_oid(seed, name);
        while !self.taken.insert(oid) {
            oid = FIRST_HASHED_OID + (oid + 1) % FIRST_HASHED_OID;
        }
        oid
    }
}

pub(super) fn hashed_oid(seed: u32, name: &str) -> u32 {
    FIRST_HASHED_OID + xxh3_64_with_seed(name.as_bytes(), seed.into()) as u32 % FIRST_HASHED_OID
}

impl Relation<'_> {
    /// The OID and name of its schema.
    pub fn schema(&self) -> (u32, &'static str) {
        SCHEMAS[usize::from(!matches!(self.kind, Kind::System(_)))]
    }
}

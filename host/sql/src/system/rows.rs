//! The rows of the tables of `pg_catalog`. Only the columns that a query reads are made.

use std::collections::HashSet;

use arrow_array::ArrayRef;
use wasmgrid_expr::{Constant, PgKind, PgType, SqlType, array_of, quote_name};
use wasmgrid_model::{CacheDef, ClusterMap, ColumnDef, ColumnDefault, Result, Role, ViewColumn};

use super::Table;
use super::objects::{Kind, Objects, Relation, SCHEMAS, column_number, hashed_oid, sequence_name, table_oid};

const PIECE_ROWS: usize = 4096;
const HEAP: u32 = 2;
const BTREE: u32 = 403;
const DEFAULT_COLLATION: u32 = 100;
const C_COLLATION: u32 = 950;
/// In `indoption`, descending with nulls first.
const DESCENDING: i64 = 3;

/// Takes the arrays of some rows, and their count.
type Sink<'a> = &'a mut dyn FnMut(Vec<ArrayRef>, usize) -> Result<()>;

struct Rows<'a> {
    table: &'a Table,
    wanted: &'a [usize],
    /// For each wanted column, its place among the cells that are pushed, if they have it.
    places: Vec<Option<usize>>,
    cells: Vec<Vec<Constant>>,
    count: usize,
    sink: Sink<'a>,
}

/// A column of any relation.
struct Attribute<'a> {
    name: &'a str,
    number: i16,
    ty: PgType,
    /// A table's has constraints and a default.
    stored: Option<&'a ColumnDef>,
}

impl Table {
    /// Gives its rows to `sink`, a piece at a time, with the columns at the `wanted` positions.
    pub fn rows(&self, map: &ClusterMap, wanted: &[usize], sink: Sink<'_>) -> Result<()> {
        let mut rows =
            Rows { table: self, wanted, places: Vec::new(), cells: vec![Vec::new(); wanted.len()], count: 0, sink };
        match self.name {
            "pg_class" => rows.relations(&Objects::of(map)),
            "pg_attribute" => rows.attributes(&Objects::of(map)),
            "pg_attrdef" => rows.defaults(map),
            "pg_index" => rows.indexes(&Objects::of(map)),
            "pg_constraint" => rows.constraints(&Objects::of(map)),
            "pg_sequence" | "pg_depend" => rows.sequences(&Objects::of(map)),
            "pg_roles" => rows.users(&Objects::of(map)),
            "pg_type" => rows.types(),
            "pg_namespace" => rows.named("oid nspname", SCHEMAS.map(|(oid, name)| (oid, name, ""))),
            "pg_am" => rows.named("oid amname amtype", [(HEAP, "heap", "t"), (BTREE, "btree", "i")]),
            "pg_collation" => {
                rows.named("oid collname collprovider", [(DEFAULT_COLLATION, "default", "d"), (C_COLLATION, "C", "c")])
            }
            "pg_tablespace" => rows.named("oid spcname", [(1663, "pg_default", "")]),
            _ => Ok(()),
        }?;
        rows.flush()
    }
}

impl Rows<'_> {
    /// Says which cells the rows will have. The other columns have their usual values.
    fn have(&mut self, names: &str) {
        let place = |&at: &usize| names.split_whitespace().position(|name| name == self.table.columns[at].name);
        self.places = self.wanted.iter().map(place).collect();
    }

    fn push(&mut self, row: &[&dyn Cell]) -> Result<()> {
        for ((cells, place), &at) in self.cells.iter_mut().zip(&self.places).zip(self.wanted) {
            cells.push(place.map_or_else(|| self.table.columns[at].usual.clone(), |place| row[place].constant()));
        }
        self.count += 1;
        if self.count == PIECE_ROWS { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let array = |(cells, &at): (&mut Vec<Constant>, &usize)| {
            array_of(&std::mem::take(cells), self.table.columns[at].ty.sql_type())
        };
        match std::mem::take(&mut self.count) {
            0 => Ok(()),
            count => (self.sink)(self.cells.iter_mut().zip(self.wanted).map(array).collect(), count),
        }
    }

    fn named<const N: usize>(&mut self, names: &str, rows: [(u32, &str, &str); N]) -> Result<()> {
        self.have(names);
        rows.iter().try_for_each(|(oid, name, kind)| self.push(&[oid, name, kind]))
    }

    fn relations(&mut self, objects: &Objects<'_>) -> Result<()> {
        self.have(
            "oid relname relnamespace relkind relam relreplident relnatts relhasindex relhasrules relhastriggers",
        );
        let indexed =
            |it: &Relation<'_>| if let Kind::Index(index) = &it.kind { Some(table_oid(index.cache)) } else { None };
        let indexed: HashSet<u32> = objects.relations.iter().filter_map(indexed).collect();
        // PostgreSQL enforces a reference with triggers, and psql looks for references only where there are some.
        let referring = objects.constraints.iter().filter_map(|it| Some([it.cache, it.parent?]));
        let referring: HashSet<u32> = referring.flatten().map(table_oid).collect();
        objects.relations.iter().try_for_each(|it| {
            let (kind, method, identity) = match it.kind {
                Kind::Table(_) | Kind::System(_) => ("r", HEAP, "d"),
                Kind::View(_) => ("v", 0, "n"),
                Kind::Index(_) => ("i", BTREE, "n"),
                Kind::Sequence(..) => ("S", 0, "n"),
            };
            let columns = it.attributes().last().map_or(0, |last| last.number);
            let (indexed, referring) = (indexed.contains(&it.oid), referring.contains(&it.oid));
            self.push(&[
                &it.oid,
                &it.name,
                &it.schema().0,
                &kind,
                &method,
                &identity,
                &columns,
                &indexed,
                &(kind == "v"),
                &referring,
            ])
        })
    }

    fn attributes(&mut self, objects: &Objects<'_>) -> Result<()> {
        self.have("attrelid attname attnum atttypid atttypmod attlen attstorage attcollation attnotnull atthasdef attidentity");
        for relation in &objects.relations {
            for Attribute { name, number, ty, stored } in relation.attributes() {
                let (has_default, identity) = match stored.and_then(|column| column.default.as_ref()) {
                    Some(ColumnDefault::Identity { serial: false, always, .. }) => {
                        (false, if *always { "a" } else { "d" })
                    }
                    default => (default.is_some(), ""),
                };
                let not_null = stored.is_some_and(|column| !column.nullable);
                let (oid, size, storage, collation) = (ty.oid(), ty.size(), storage(ty), collation(ty));
                self.push(&[
                    &relation.oid,
                    &name,
                    &number,
                    &oid,
                    &ty.modifier,
                    &size,
                    &storage,
                    &collation,
                    &not_null,
                    &has_default,
                    &identity,
                ])?;
            }
        }
        Ok(())
    }

    fn defaults(&mut self, map: &ClusterMap) -> Result<()> {
        self.have("oid adrelid adnum adbin");
        for cache in map.whole_caches() {
            for (at, column) in cache.schema.shown() {
                let Some(default) = default(cache, at) else { continue };
                let table = table_oid(cache);
                self.push(&[&hashed_oid(table, &column.name), &table, &column_number(&cache.schema, at), &default])?;
            }
        }
        Ok(())
    }

    fn indexes(&mut self, objects: &Objects<'_>) -> Result<()> {
        self.have(
            "indexrelid indrelid indnatts indnkeyatts indisunique indisprimary indkey indcollation indclass indoption",
        );
        for relation in &objects.relations {
            let Kind::Index(index) = &relation.kind else { continue };
            let (schema, count, is_key) = (&index.cache.schema, index.columns.len() as i16, index.is_key);
            let each = |of: &dyn Fn(u16, bool) -> i64| {
                index.columns.iter().map(|&(at, down)| of(at, down)).collect::<Vec<_>>()
            };
            let numbers = each(&|at, _| column_number(schema, at).into());
            let collations = each(&|at, _| collation(PgType::of_column(schema.column(at))).into());
            let (classes, options) = (each(&|_, _| 0), each(&|_, down| DESCENDING * i64::from(down)));
            self.push(&[
                &relation.oid,
                &table_oid(index.cache),
                &count,
                &count,
                &is_key,
                &is_key,
                &numbers,
                &collations,
                &classes,
                &options,
            ])?;
        }
        Ok(())
    }

    fn constraints(&mut self, objects: &Objects<'_>) -> Result<()> {
        self.have(
            "oid conname conrelid conindid contype conkey confrelid confkey confupdtype confdeltype confmatchtype",
        );
        let numbers = |cache: &CacheDef, columns: &[u16]| -> Vec<i64> {
            columns.iter().map(|&at| column_number(&cache.schema, at).into()).collect()
        };
        let affinity = |cache: &CacheDef| numbers(cache, &[cache.schema.affinity]);
        objects.constraints.iter().try_for_each(|it| {
            let (kind, own, action, matching) = match it.parent {
                Some(_) => ("f", affinity(it.cache), "a", "s"),
                None => ("p", numbers(it.cache, &it.cache.schema.key), " ", " "),
            };
            let (parent, theirs) = (it.parent.map_or(0, table_oid), it.parent.map(affinity));
            self.push(&[
                &it.oid,
                &it.name,
                &table_oid(it.cache),
                &it.index,
                &kind,
                &own,
                &parent,
                &theirs,
                &action,
                &action,
                &matching,
            ])
        })
    }

    /// A row of either table: how a sequence counts, and the column that it belongs to.
    fn sequences(&mut self, objects: &Objects<'_>) -> Result<()> {
        self.have("seqrelid seqtypid seqstart seqmax objid refobjid refobjsubid deptype");
        for relation in &objects.relations {
            let Kind::Sequence(cache, at) = relation.kind else { continue };
            let column = cache.schema.column(at);
            let Some(ColumnDefault::Identity { serial, start, .. }) = column.default else { continue };
            let (ty, number, bond) =
                (PgType::of_column(column), column_number(&cache.schema, at), if serial { "a" } else { "i" });
            let greatest = i64::MAX >> (64 - 8 * ty.size().clamp(1, 8));
            self.push(&[
                &relation.oid,
                &ty.oid(),
                &start,
                &greatest,
                &relation.oid,
                &table_oid(cache),
                &number,
                &bond,
            ])?;
        }
        Ok(())
    }

    fn users(&mut self, objects: &Objects<'_>) -> Result<()> {
        self.have("oid rolname rolsuper rolcreaterole rolcanlogin");
        objects.users.iter().try_for_each(|user| {
            let is_admin = user.role == Some(Role::Admin);
            self.push(&[&user.oid, &user.name, &is_admin, &is_admin, &user.role.is_some()])
        })
    }

    fn types(&mut self) -> Result<()> {
        self.have("oid typname typlen typbyval typtype typcategory typdelim typelem typarray typinput typstorage typcollation");
        PgType::all().try_for_each(|ty| {
            let (name, category, array, input) = match (ty.is_array, ty.kind.name()) {
                (true, name) => (format!("_{name}"), "A", 0, "array_in".to_owned()),
                (false, name) => (name.to_owned(), ty.kind.category(), ty.array().oid(), format!("{name}in")),
            };
            let kind = if matches!(ty.kind, PgKind::Unknown | PgKind::Record) { "p" } else { "b" };
            let (element, by_value) = (ty.element().map_or(0, PgType::oid), (1..=8).contains(&ty.size()));
            self.push(&[
                &ty.oid(),
                &name,
                &ty.size(),
                &by_value,
                &kind,
                &category,
                &",",
                &element,
                &array,
                &input,
                &storage(ty),
                &collation(ty),
            ])
        })
    }
}

impl<'a> Relation<'a> {
    fn attributes(&self) -> Vec<Attribute<'a>> {
        let of = |number, column: &'a ColumnDef| Attribute {
            name: &column.name,
            number,
            ty: PgType::of_column(column),
            stored: None,
        };
        match self.kind {
            Kind::Table(cache) => {
                let stored =
                    |(at, column)| Attribute { stored: Some(column), ..of(column_number(&cache.schema, at), column) };
                cache.schema.shown().map(stored).collect()
            }
            Kind::View(view) => {
                let ty = |it: &ViewColumn| PgType {
                    modifier: it.modifier,
                    ..PgType::from_oid(it.oid).unwrap_or(PgKind::Text.into())
                };
                (1..)
                    .zip(&view.columns)
                    .map(|(number, it)| Attribute { name: &it.name, number, ty: ty(it), stored: None })
                    .collect()
            }
            Kind::Index(ref index) => {
                let cache: &'a CacheDef = index.cache;
                (1..).zip(&index.columns).map(|(number, &(at, _))| of(number, cache.schema.column(at))).collect()
            }
            Kind::System(table) => (1..)
                .zip(&table.columns)
                .map(|(number, it)| Attribute { name: it.name, number, ty: it.ty, stored: None })
                .collect(),
            Kind::Sequence(..) => Vec::new(),
        }
    }
}

/// A column's default, as `pg_get_expr` gives it.
fn default(cache: &CacheDef, position: u16) -> Option<String> {
    let column = cache.schema.column(position);
    match column.default {
        Some(ColumnDefault::Identity { serial: true, .. }) => {
            Some(format!("nextval('{}'::regclass)", quote_name(&sequence_name(cache, position)).replace('\'', "''")))
        }
        _ => column.sql_default(),
    }
}

fn collation(ty: PgType) -> u32 {
    match ty.kind {
        PgKind::Name => C_COLLATION,
        PgKind::Text | PgKind::Varchar | PgKind::Bpchar => DEFAULT_COLLATION,
        _ => 0,
    }
}

/// How PostgreSQL would keep such a value: plain, main or extended.
fn storage(ty: PgType) -> &'static str {
    match (ty.size(), ty.sql_type()) {
        (-1, SqlType::Numeric(_)) => "m",
        (-1, _) => "x",
        _ => "p",
    }
}

trait Cell {
    fn constant(&self) -> Constant;
}

macro_rules! cells {
    ($($($ty:ty),+ => |$cell:ident| $constant:expr;)+) => {$($(
        impl Cell for $ty {
            fn constant(&self) -> Constant {
                let $cell = self;
                $constant
            }
        }
    )+)+};
}

cells! {
    bool => |cell| Constant::Bool(*cell);
    i64 => |cell| Constant::Int(*cell);
    i16, i32, u32 => |cell| Constant::Int((*cell).into());
    &str, String => |cell| Constant::Text(cell[..].into());
    Vec<i64> => |cell| Constant::Array(cell.iter().map(Cell::constant).collect());
    Option<Vec<i64>> => |cell| cell.as_ref().map_or(Constant::Null, Cell::constant);
}

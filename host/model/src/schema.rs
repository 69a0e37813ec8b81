//! A cache's columns and key.

use wasmgrid_record::{Batch, Type};

use crate::limits::{COLUMNS_MAX, KEY_COLUMNS_MAX};
use crate::{ColumnDef, Error, ErrorKind, Result, SqlState, Visibility, unknown_name};

/// A cache's columns and key. Columns are known by their position, and are only ever added at the end: one that
/// is dropped keeps its place.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Schema {
    /// All the columns, also those that are not [shown](Schema::shown).
    pub columns: Vec<ColumnDef>,
    /// The key's columns, in key order.
    pub key: Vec<u16>,
    /// The key column whose value picks the partition.
    pub affinity: u16,
    /// The columns that have an ordered index.
    pub indexes: Vec<u16>,
}

impl Schema {
    /// Checks the columns and resolves the names. A one-column key is its own affinity column. If one of the columns is
    /// a hidden key, that ends the key.
    pub fn new(columns: &[ColumnDef], key: &[String], affinity: Option<&str>) -> Result<Self> {
        let mut schema = Self { columns: Vec::new(), key: Vec::new(), affinity: 0, indexes: Vec::new() };
        for column in columns {
            schema.add_column(column.clone())?;
        }
        let hidden = (0..).zip(columns).filter(|(_, column)| column.visibility == Visibility::Hidden).map(|(at, _)| at);
        let count = key.len() + hidden.clone().count();
        if !(1..=KEY_COLUMNS_MAX).contains(&count) {
            return Err(Error::refused(format!("a key has 1 to {KEY_COLUMNS_MAX} columns, not {count}")));
        }
        for name in key {
            let position = schema.position(name)?;
            let column = &mut schema.columns[usize::from(position)];
            if column.ty == Type::Float {
                return Err(Error::refused(format!("`{name}` is a float, which cannot be in a key; use a decimal")));
            }
            if schema.key.contains(&position) {
                return Err(Error::refused(format!("the key names `{name}` twice")));
            }
            column.nullable = false;
            schema.key.push(position);
        }
        schema.key.extend(hidden);
        if schema.shown().next().is_none() {
            return Err(Error::refused("a cache has at least one column"));
        }
        schema.affinity = match (affinity, &schema.key[..]) {
            (Some(name), _) => schema.position(name)?,
            (None, [only]) => *only,
            (None, _) => {
                return Err(Error::refused(format!(
                    "the key has several columns, so name the affinity column that places the rows: one of {}",
                    key.join(", ")
                )));
            }
        };
        if !schema.key.contains(&schema.affinity) {
            let name = &schema.affinity_column().name;
            return Err(Error::refused(format!(
                "the affinity column `{name}` must be in the key; make the key {},{name}",
                key.join(",")
            )));
        }
        Ok(schema)
    }

    /// Adds a column at the end.
    pub fn add_column(&mut self, column: ColumnDef) -> Result<()> {
        if self.columns.len() == COLUMNS_MAX {
            return Err(Error::refused(format!("a cache has at most {COLUMNS_MAX} columns, counting dropped ones")));
        }
        column.check()?;
        if column.is_shown() {
            self.check_free(&column.name)?;
        }
        self.columns.push(column);
        Ok(())
    }

    /// The position of the column with this name, if any.
    pub fn find(&self, name: &str) -> Option<u16> {
        self.shown().find(|(_, column)| column.name.eq_ignore_ascii_case(name)).map(|(at, _)| at)
    }

    /// The position of the column with this name, or an error with the nearest names.
    pub fn position(&self, name: &str) -> Result<u16> {
        let names = || self.shown().map(|(_, column)| &*column.name);
        self.find(name).ok_or_else(|| unknown_name("column", name, names()))
    }

    /// Refuses a name that a column has.
    pub(crate) fn check_free(&self, name: &str) -> Result<()> {
        if self.find(name).is_none() {
            return Ok(());
        }
        let message = format!("there is already a column {name:?}; names ignore case");
        Err(Error::new(ErrorKind::AlreadyExists, message).with_state(SqlState::DUPLICATE_COLUMN))
    }

    /// The column at a position that is known to exist.
    #[inline]
    pub fn column(&self, position: u16) -> &ColumnDef {
        &self.columns[usize::from(position)]
    }

    /// The column that places the rows.
    pub fn affinity_column(&self) -> &ColumnDef {
        self.column(self.affinity)
    }

    /// Where the affinity column stands within the key.
    pub fn affinity_in_key(&self) -> usize {
        self.key.iter().position(|&column| column == self.affinity).expect("the affinity column is in the key")
    }

    /// The columns that users see, with their positions.
    pub fn shown(&self) -> impl Iterator<Item = (u16, &ColumnDef)> + Clone {
        (0..).zip(&self.columns).filter(|(_, column)| column.is_shown())
    }

    /// The positions of the columns that users see.
    pub fn all(&self) -> Vec<u16> {
        self.shown().map(|(at, _)| at).collect()
    }

    /// The positions of the columns of a whole row: those that users see, and a hidden key.
    pub fn stored(&self) -> Vec<u16> {
        (0..).zip(&self.columns).filter(|(_, column)| !column.is_dropped()).map(|(at, _)| at).collect()
    }

    /// Whether the cache was given no key, so that its rows are told apart by a hidden column.
    pub fn has_hidden_key(&self) -> bool {
        self.key.last().is_some_and(|&at| !self.column(at).is_shown())
    }

    /// A batch with no rows for these columns, or an error if one does not exist or is listed twice.
    pub fn batch(&self, columns: &[u16]) -> Result<Batch> {
        self.check_positions(columns)?;
        Ok(Batch::new(columns.iter().map(|&at| self.column(at).ty)))
    }

    /// Refuses `rows` unless it is a sound batch of exactly these columns.
    pub fn check_batch(&self, columns: &[u16], rows: &Batch) -> Result<()> {
        self.check_positions(columns)?;
        self.check_past_batch(columns, rows)
    }

    /// The same, for rows that were taken earlier, and so may have a column that has been dropped since.
    pub fn check_past_batch(&self, columns: &[u16], rows: &Batch) -> Result<()> {
        rows.check()?;
        let types = columns.iter().map(|&at| self.columns.get(usize::from(at)).map(|column| column.ty));
        if !types.eq(rows.columns.iter().map(|column| Some(column.ty()))) {
            return Err(Error::refused("the rows' types are not those of the cache's columns"));
        }
        Ok(())
    }

    /// Refuses a position that does not exist, was dropped, or is listed twice.
    pub fn check_positions(&self, columns: &[u16]) -> Result<()> {
        let mut seen = [0u64; COLUMNS_MAX / 64];
        for at in columns.iter().map(|&at| usize::from(at)) {
            if self.columns.get(at).is_none_or(ColumnDef::is_dropped) {
                return Err(self.no_column_at(at));
            }
            if seen[at / 64] >> (at % 64) & 1 == 1 {
                return Err(Error::refused(format!("column `{}` is named twice", self.columns[at].name)));
            }
            seen[at / 64] |= 1 << (at % 64);
        }
        Ok(())
    }

    /// The error for a position that does not exist, or was dropped.
    #[cold]
    pub fn no_column_at(&self, position: usize) -> Error {
        let error = match self.columns.get(position) {
            Some(column) => Error::not_found(format!("column `{}` was dropped; open the cache again", column.name)),
            None => Error::refused(format!("there is no column at position {position}")),
        };
        error.with_state(SqlState::UNDEFINED_COLUMN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn column_lists_read_back_what_they_print() {
        let columns = ColumnDef::parse_list(r#"id INT, "a, ""b""" decimal( 12, 2 ) NOT  NULL,"#).unwrap();
        assert_eq!(
            columns[1],
            ColumnDef { nullable: false, ..ColumnDef::new("a, \"b\"", "decimal(12,2)".parse().unwrap()) }
        );
        let printed: Vec<String> = columns.iter().map(ColumnDef::to_string).collect();
        assert_eq!(ColumnDef::parse_list(&printed.join(", ")).unwrap(), columns);
    }

    #[test]
    fn bad_schemas_name_their_fault() {
        for (columns, key, affinity, cause) in [
            ("id intger", "id", None, "is not a type"),
            ("id", "id", None, "a name and a type"),
            ("id decimal(39,0)", "id", None, "precision"),
            ("id int, ID text", "id", None, "already a column"),
            ("id float", "id", None, "float"),
            ("id int", "idd", None, "`id`"),
            ("a int, b int", "a,b", None, "affinity"),
            ("a int, b int", "a,a", None, "twice"),
            ("a int, b int", "a", Some("b"), "make the key a,b"),
        ] {
            let key: Vec<String> = key.split(',').map(String::from).collect();
            let error = ColumnDef::parse_list(columns).and_then(|list| Schema::new(&list, &key, affinity)).unwrap_err();
            assert!(error.message().contains(cause), "{columns}: {error}");
        }
    }
}

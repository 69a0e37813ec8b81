//! A cache's columns and key.

use std::fmt;

use wasmgrid_record::{Batch, Type};

use crate::limits::{COLUMNS_MAX, KEY_COLUMNS_MAX, NAME_BYTES_MAX};
use crate::{Error, ErrorKind, Result, unknown_name};

/// One column of a cache.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct ColumnDef {
    /// Any text. ASCII case is ignored.
    pub name: String,
    /// The type of its cells.
    pub ty: Type,
    /// Whether a cell may be null. Never so in a key.
    pub nullable: bool,
}

/// A cache's columns and key. Columns are known by their position, and are only ever added at the end.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct Schema {
    /// All the columns.
    pub columns: Vec<ColumnDef>,
    /// The key's columns, in key order.
    pub key: Vec<u16>,
    /// The key column whose value picks the partition.
    pub affinity: u16,
    /// The columns that have an ordered index.
    pub indexes: Vec<u16>,
}

impl ColumnDef {
    /// A column that may be null.
    pub fn new(name: impl Into<String>, ty: Type) -> Self {
        Self { name: name.into(), ty, nullable: true }
    }

    /// Reads a list such as `id int, "unit price" decimal(12,2) not null`.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        let (mut depth, mut quoted) = (0i64, false);
        let items = text.split(|c| {
            match c {
                '"' => quoted = !quoted,
                '(' if !quoted => depth += 1,
                ')' if !quoted => depth -= 1,
                _ => {}
            }
            c == ',' && depth == 0 && !quoted
        });
        items.map(str::trim).filter(|item| !item.is_empty()).map(Self::parse).collect()
    }

    fn parse(item: &str) -> Result<Self> {
        let parts = match item.strip_prefix('"') {
            Some(rest) => rest.rsplit_once('"').map(|(name, rest)| (name.replace("\"\"", "\""), rest)),
            None => item.split_once(char::is_whitespace).map(|(name, rest)| (name.to_owned(), rest)),
        };
        let Some((name, rest)) = parts else {
            return Err(Error::refused(format!(
                "{item:?} is not a column; write a name and a type, such as `id int` or `\"unit price\" decimal(12,2)`"
            )));
        };
        let rest = rest.split_whitespace().collect::<Vec<_>>().join(" ").to_ascii_lowercase();
        let (ty, nullable) = rest.strip_suffix(" not null").map_or((rest.as_str(), true), |ty| (ty, false));
        let ty = ty.parse().map_err(|error| Error::from(error).context(format_args!("column {name:?}")))?;
        Ok(Self { name, ty, nullable })
    }
}

impl fmt::Display for ColumnDef {
    /// Writes what [`ColumnDef::parse_list`] reads.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.chars().all(|c| c.is_alphanumeric() || c == '_') {
            f.write_str(&self.name)?;
        } else {
            write!(f, "\"{}\"", self.name.replace('"', "\"\""))?;
        }
        write!(f, " {}{}", self.ty, if self.nullable { "" } else { " not null" })
    }
}

impl Schema {
    /// Checks the columns and resolves the names. A one-column key is its own affinity column.
    pub fn new(columns: &[ColumnDef], key: &[String], affinity: Option<&str>) -> Result<Self> {
        let mut schema = Self { columns: Vec::new(), key: Vec::new(), affinity: 0, indexes: Vec::new() };
        for column in columns {
            schema.add_column(column.clone())?;
        }
        if !(1..=KEY_COLUMNS_MAX).contains(&key.len()) {
            return Err(Error::refused(format!("a key has 1 to {KEY_COLUMNS_MAX} columns, not {}", key.len())));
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
            return Err(Error::refused(format!("a cache has at most {COLUMNS_MAX} columns")));
        }
        if !(1..=NAME_BYTES_MAX).contains(&column.name.len()) {
            return Err(Error::refused(format!("a column's name has 1 to {NAME_BYTES_MAX} bytes")));
        }
        if self.find(&column.name).is_some() {
            let message = format!("there is already a column {:?}; names ignore case", column.name);
            return Err(Error::new(ErrorKind::AlreadyExists, message));
        }
        column.ty.check()?;
        self.columns.push(column);
        Ok(())
    }

    /// The position of the column with this name, if any.
    pub fn find(&self, name: &str) -> Option<u16> {
        self.columns.iter().position(|column| column.name.eq_ignore_ascii_case(name)).map(|at| at as u16)
    }

    /// The position of the column with this name, or an error with the nearest names.
    pub fn position(&self, name: &str) -> Result<u16> {
        self.find(name).ok_or_else(|| unknown_name("column", name, self.columns.iter().map(|column| &*column.name)))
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

    /// The positions of all columns.
    pub fn all(&self) -> Vec<u16> {
        (0..self.columns.len() as u16).collect()
    }

    /// A batch with no rows for these columns, or an error if one does not exist or is listed twice.
    pub fn batch(&self, columns: &[u16]) -> Result<Batch> {
        self.check_positions(columns)?;
        Ok(Batch::new(columns.iter().map(|&at| self.column(at).ty)))
    }

    /// Refuses `rows` unless it is a sound batch of exactly these columns.
    pub fn check_batch(&self, columns: &[u16], rows: &Batch) -> Result<()> {
        self.check_positions(columns)?;
        rows.check()?;
        if !columns.iter().map(|&at| self.column(at).ty).eq(rows.columns.iter().map(|column| column.ty())) {
            return Err(Error::refused("the rows' types are not those of the cache's columns"));
        }
        Ok(())
    }

    /// Refuses a position that does not exist, or is listed twice.
    pub fn check_positions(&self, columns: &[u16]) -> Result<()> {
        let mut seen = [0u64; COLUMNS_MAX / 64];
        for at in columns.iter().map(|&at| usize::from(at)) {
            if at >= self.columns.len() {
                return Err(Error::refused(format!("there is no column at position {at}")));
            }
            if seen[at / 64] >> (at % 64) & 1 == 1 {
                return Err(Error::refused(format!("column `{}` is named twice", self.columns[at].name)));
            }
            seen[at / 64] |= 1 << (at % 64);
        }
        Ok(())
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
            ColumnDef { name: "a, \"b\"".into(), ty: "decimal(12,2)".parse().unwrap(), nullable: false }
        );
        let printed: Vec<String> = columns.iter().map(ColumnDef::to_string).collect();
        assert_eq!(ColumnDef::parse_list(&printed.join(", ")).unwrap(), columns);
    }

    #[test]
    fn bad_schemas_name_their_fault() {
        for (columns, key, affinity, cause) in [
            ("id integer", "id", None, "is not a type"),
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

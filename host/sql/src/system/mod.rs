//! `pg_catalog` and `information_schema`: the cluster's map, as PostgreSQL's clients expect to find it.
//!
//! `tables.txt` declares the tables, and `rows` fills them from the [`Objects`] of a map. `views.sql` has the rest.

mod lists;
mod objects;
mod rows;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use wasmgrid_expr::sqlparser::ast::{Query, Statement};
use wasmgrid_expr::sqlparser::parser::Parser;
use wasmgrid_expr::{Constant, Dialect, Expr, PgKind, PgType, Zone, read_parameter};
use wasmgrid_model::{ClusterMap, Error, SqlState, unknown_name};

pub use self::lists::List;
pub use self::objects::{Objects, column_number, table_oid};

static TABLES: LazyLock<Vec<Table>> = LazyLock::new(|| {
    let paragraphs = include_str!("tables.txt").split("\n\n").filter(|text| !text.starts_with('#'));
    paragraphs.map(|text| Table::read(text).unwrap_or_else(|| panic!("tables.txt has a fault in: {text}"))).collect()
});

static VIEWS: LazyLock<BTreeMap<String, Box<Query>>> = LazyLock::new(|| {
    let view = |statement| match statement {
        Statement::CreateView(view) => Some((view.name.to_string(), view.query)),
        _ => None,
    };
    Parser::parse_sql(&Dialect, include_str!("views.sql"))
        .expect("views.sql parses")
        .into_iter()
        .filter_map(view)
        .collect()
});

/// A table of `pg_catalog`.
pub struct Table {
    pub name: &'static str,
    oid: u32,
    pub columns: Vec<TableColumn>,
}

pub struct TableColumn {
    pub name: &'static str,
    pub ty: PgType,
    /// Its value in the rows that give none.
    usual: Constant,
}

impl Table {
    /// The table with a name such as `pg_catalog.pg_class`.
    pub fn named(qualified: &str) -> Option<&'static Self> {
        let name = qualified.strip_prefix("pg_catalog.")?;
        TABLES.iter().find(|table| table.name == name)
    }

    /// A guess at its rows, for the order of joins.
    pub fn rows_about(&self, map: &ClusterMap) -> f64 {
        let for_each_cache = match self.name {
            "pg_attribute" => 10,
            "pg_class" => 3,
            "pg_index" | "pg_constraint" | "pg_attrdef" | "pg_sequence" => 1,
            _ => 0,
        };
        (10 + for_each_cache * (TABLES.len() + map.caches.len())) as f64
    }

    fn read(text: &'static str) -> Option<Self> {
        let (head, columns) = text.split_once(':')?;
        let (name, oid) = head.split_once(' ')?;
        Some(Self {
            name,
            oid: oid.parse().ok()?,
            columns: columns.split(',').map(TableColumn::read).collect::<Option<_>>()?,
        })
    }
}

impl TableColumn {
    fn read(text: &'static str) -> Option<Self> {
        let mut words = text.split_whitespace();
        let (name, written) = (words.next()?, words.next()?);
        let ty = PgType { is_array: written.ends_with("[]"), ..PgKind::named(written.trim_end_matches("[]"))?.into() };
        let usual = match words.next().map(|text| read_parameter(text.trim_matches('\''), ty, Zone::UTC)) {
            None => Constant::Null,
            Some(Ok(Expr::Constant(value, _))) => value,
            Some(_) => return None,
        };
        Some(Self { name, ty, usual })
    }
}

/// The query of the view with a name such as `information_schema.columns`.
pub fn view(qualified: &str) -> Option<&'static Query> {
    VIEWS.get(qualified).map(|query| &**query)
}

/// The error for a name that is neither a table nor a view of a schema.
pub fn unknown(schema: &str, name: &str) -> Error {
    let views = VIEWS.keys().filter_map(|view| view.strip_prefix(schema)?.strip_prefix('.'));
    let tables = TABLES.iter().map(|table| table.name).filter(|_| schema == "pg_catalog");
    unknown_name(&format!("table in `{schema}` called"), name, tables.chain(views))
        .with_state(SqlState::UNDEFINED_TABLE)
}

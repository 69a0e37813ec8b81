//! The tables and columns that a `FROM` puts in scope, and finding one by its name.

use wasmgrid_expr::ColumnId;
use wasmgrid_expr::sqlparser::ast::Ident;
use wasmgrid_model::{Error, Result, SqlState, unknown_name};

use super::{Binder, Field};
use crate::limits::FROM_COLUMNS_MAX;

#[derive(Clone, Default)]
pub struct Names {
    /// What a name with no table can mean, in the order of `*`.
    pub fields: Vec<Field>,
    pub tables: Vec<Table>,
}

#[derive(Clone)]
pub struct Table {
    pub name: String,
    pub fields: Vec<Field>,
    /// If it is a cache, its key, which determines its other columns.
    pub key: Vec<ColumnId>,
}

impl Names {
    pub fn of_table(name: Option<String>, mut fields: Vec<Field>, key: Vec<ColumnId>) -> Self {
        fields.iter_mut().for_each(|field| field.table.clone_from(&name));
        Self { tables: Vec::from_iter(name.map(|name| Table { name, fields: fields.clone(), key })), fields }
    }

    /// The names of both.
    pub fn beside(mut self, other: Self) -> Result<Self> {
        if let Some(Table { name, .. }) = other.tables.iter().find(|table| self.table(&table.name).is_some()) {
            return Err(Error::refused(format!("FROM names `{name}` twice; give one of them an alias")));
        }
        if self.fields.len() + other.fields.len() > FROM_COLUMNS_MAX {
            return Err(Error::refused(format!(
                "a FROM has at most {FROM_COLUMNS_MAX} columns; join subqueries that name fewer"
            ))
            .with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        self.fields.extend(other.fields);
        self.tables.extend(other.tables);
        Ok(self)
    }

    pub fn table(&self, name: &str) -> Option<&Table> {
        self.tables.iter().find(|table| table.name == name)
    }
}

/// The one field with a name, if there is one.
pub fn find<'a>(fields: &'a [Field], name: &str) -> Result<Option<&'a Field>> {
    let mut named = fields.iter().filter(|field| field.name.eq_ignore_ascii_case(name));
    match named.next() {
        Some(first) if named.any(|other| other.value != first.value) => Err(Error::refused(format!(
            "the column `{name}` is ambiguous; put its table's name in front, or rename one"
        ))
        .with_state(SqlState::AMBIGUOUS_COLUMN)),
        first => Ok(first),
    }
}

impl Binder<'_> {
    /// The column with a name, in the innermost scope that has it.
    pub(super) fn field(&mut self, name: &[Ident]) -> Result<Field> {
        let (table, column) = match name {
            [column] => (None, &column.value),
            [.., table, column] => (Some(&table.value), &column.value),
            [] => return Err(Error::refused("a column has no name")),
        };
        if name.len() > 3
            || name.len() == 3 && !matches!(&*name[0].value, "public" | "sys" | "pg_catalog" | "information_schema")
        {
            return Err(Error::not_found(format!("no schema `{}`; write `table.column`", name[0].value))
                .with_state(SqlState::UNDEFINED_TABLE));
        }
        let scopes = match table {
            Some(table) => {
                let (level, found) = self.table(table)?;
                vec![(level, &found.fields)]
            }
            None => self.scopes.iter().map(|names| &names.fields).enumerate().rev().collect(),
        };
        for &(level, fields) in &scopes {
            if let Some(field) = find(fields, column)?.cloned() {
                self.levels_used.push(level);
                return Ok(field);
            }
        }
        if table.is_none() && self.table(column).is_ok() {
            return Err(super::unsupported(format_args!("the whole row `{column}` as a value"), "name its columns"));
        }
        let show = |name: &str| table.map_or(name.to_owned(), |table| format!("{table}.{name}")).to_ascii_lowercase();
        let known: Vec<String> = scopes.iter().flat_map(|(_, fields)| *fields).map(|field| show(&field.name)).collect();
        Err(unknown_name("column", &show(column), known.iter().map(String::as_str))
            .with_state(SqlState::UNDEFINED_COLUMN))
    }

    /// The innermost table with a name, and its scope.
    pub(super) fn table(&self, name: &str) -> Result<(usize, &Table)> {
        let found = self.scopes.iter().enumerate().rev().find_map(|(level, names)| Some((level, names.table(name)?)));
        let known = || self.scopes.iter().flat_map(|names| &names.tables).map(|table| &*table.name);
        found.ok_or_else(|| unknown_name("table in scope called", name, known()).with_state(SqlState::UNDEFINED_TABLE))
    }
}

//! `CREATE INDEX`. An index changes no answer, and one order serves both directions.

use wasmgrid_expr::sqlparser::ast::{self, IndexType};
use wasmgrid_model::limits::NAME_BYTES_MAX;
use wasmgrid_model::{Alteration, Definition, IndexDef, Result};

use super::keys::check_unique;
use super::{Definer, refuse_any, unsupported};
use crate::bind::quote;

impl Definer<'_> {
    pub(super) async fn create_index(&mut self, index: ast::CreateIndex) -> Result<()> {
        // Every index is built while the table serves.
        let ast::CreateIndex {
            name,
            table_name,
            using,
            columns,
            unique,
            concurrently: _,
            if_not_exists,
            include,
            nulls_distinct,
            with,
            predicate,
            index_options,
            alter_options,
        } = index;
        let has_options =
            nulls_distinct.is_some() || !(with.is_empty() && index_options.is_empty() && alter_options.is_empty());
        refuse_any(&[
            (using.is_some_and(|method| method != IndexType::BTree), "USING any method but btree"),
            (!include.is_empty(), "INCLUDE"),
            (predicate.is_some(), "WHERE, for an index,"),
            (has_options, "an option of an index"),
        ])?;
        let cache = self.map.cache_named(&self.relation(&table_name)?)?.clone();
        let columns = columns.iter().map(|column| self.index_column(column)).collect::<Result<Vec<_>>>()?;
        let names: Vec<String> = columns.iter().map(|(name, _)| name.clone()).collect();
        if unique {
            check_unique(&cache.schema, &names)?;
        }
        let name = name.map_or_else(|| Ok(self.free_name(&cache.name, &names)), |name| self.relation(&name))?;
        let index = Alteration::CreateIndex(IndexDef { name: name.clone(), columns });
        let defined = self.grid.define(vec![Definition::AlterCache(cache.id, index)]).await;
        self.created(defined, &name, if_not_exists).map(drop)
    }

    /// The column's name, and whether it is descending.
    pub(super) fn index_column(&self, column: &ast::IndexColumn) -> Result<(String, bool)> {
        match column {
            ast::IndexColumn {
                column: ast::OrderByExpr { expr: ast::Expr::Identifier(name), options, with_fill: None },
                operator_class: None,
            } => Ok((self.name(name), options.asc == Some(false))),
            _ => Err(unsupported(format_args!("{} in an index or key", quote(column)), "name a column")),
        }
    }

    /// The name that PostgreSQL gives an index that has none.
    fn free_name(&self, table: &str, columns: &[String]) -> String {
        const SUFFIX_BYTES_MAX: usize = 16;
        let stem = format!("{table}_{}", columns.join("_"));
        let stem = &stem[..stem.floor_char_boundary(NAME_BYTES_MAX - SUFFIX_BYTES_MAX)];
        let mut names =
            [format!("{stem}_idx")].into_iter().chain((1..).map(|number: u32| format!("{stem}_idx{number}")));
        names
            .find(|name| self.map.check_free(name).is_ok())
            .expect("the catalog has fewer names than there are numbers")
    }
}

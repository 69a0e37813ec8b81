//! A new table's constraints. The primary key is the cache's key, and a foreign key is colocation.

use wasmgrid_expr::sqlparser::ast::{self, DeferrableInitial, ReferentialAction, TableConstraint};
use wasmgrid_model::{CacheSpec, Error, Result, Schema, SqlState};

use super::{Definer, invalid, refuse_any, unsupported};
use crate::bind::quote;

impl Definer<'_> {
    /// Gives a table, which has its columns and settings, its key, affinity column and parent.
    pub(super) fn set_keys(&self, spec: &mut CacheSpec, constraints: Vec<TableConstraint>) -> Result<()> {
        let (mut uniques, mut references) = (Vec::new(), Vec::new());
        for constraint in constraints {
            match constraint {
                TableConstraint::PrimaryKey(_) if !spec.key.is_empty() => {
                    return Err(invalid(format!("`{}` has two primary keys; list the columns in one", spec.name)));
                }
                TableConstraint::PrimaryKey(key) => {
                    let ast::PrimaryKeyConstraint {
                        name,
                        index_name,
                        index_type,
                        columns,
                        index_options,
                        characteristics,
                    } = key;
                    let has_index = index_name.is_some() || index_type.is_some() || !index_options.is_empty();
                    refuse_any(&[(has_index, "an index option of a key"), (is_loose(characteristics), "DEFERRABLE")])?;
                    (spec.key, spec.key_name) = (self.column_names(&columns)?, name.map(|name| self.name(&name)));
                }
                TableConstraint::Unique(unique) => uniques.push(self.column_names(&unique.columns)?),
                TableConstraint::ForeignKey(key) => references.push(key),
                TableConstraint::Check(_) => {
                    return Err(unsupported("CHECK", "leave it out, and check before writing"));
                }
                other => return Err(unsupported(quote(other), "leave it out")),
            }
        }
        if references.len() > 1 {
            return Err(unsupported("a second REFERENCES", "a table is kept beside one parent, so keep just that one"));
        }
        references.into_iter().try_for_each(|key| self.set_parent(spec, key))?;
        if spec.key.is_empty() {
            (spec.hidden_key, spec.key) = (true, Vec::from_iter(spec.affinity.clone()));
        }
        spec.affinity = spec.affinity.take().or_else(|| spec.key.first().cloned());
        let schema = spec.schema()?;
        uniques.iter().try_for_each(|columns| check_unique(&schema, columns))
    }

    fn set_parent(&self, spec: &mut CacheSpec, key: ast::ForeignKeyConstraint) -> Result<()> {
        let ast::ForeignKeyConstraint {
            name: _,
            index_name,
            columns,
            foreign_table,
            referred_columns,
            on_delete,
            on_update,
            match_kind: _,
            characteristics,
        } = key;
        let acts =
            |action: &ReferentialAction| !matches!(action, ReferentialAction::NoAction | ReferentialAction::Restrict);
        let name = self.relation(&foreign_table)?;
        refuse_any(&[
            (on_delete.iter().chain(&on_update).any(acts), "an action ON DELETE or ON UPDATE"),
            (index_name.is_some() || is_loose(characteristics), "DEFERRABLE"),
            (name.eq_ignore_ascii_case(&spec.name), "REFERENCES to the table itself"),
        ])?;
        let ([column], parent) = (&columns[..], self.map.cache_named(&name)?) else {
            return Err(unsupported("a foreign key of several columns", "write WITH (colocate_with = 'parent')"));
        };
        let (column, theirs) = (self.name(column), parent.schema.affinity_column());
        let is_it = |name: &String| name.eq_ignore_ascii_case(&column);
        let is_their_key = |name: &ast::Ident| name.value.eq_ignore_ascii_case(&theirs.name);
        if parent.schema.key.len() > 1 || !theirs.is_shown() || !referred_columns.iter().all(is_their_key) {
            let message = format!("REFERENCES needs the whole primary key of `{name}`, which must be one column");
            return Err(Error::refused(message).with_state(SqlState::INVALID_FOREIGN_KEY));
        }
        let own = spec.columns.iter().find(|own| is_it(&own.name));
        let can_place =
            if spec.key.is_empty() { own.is_some_and(|own| !own.nullable) } else { spec.key.iter().any(is_it) };
        if !can_place {
            let instead =
                format!("put `{column}` in the primary key, which keeps each row beside its parent, or leave it out");
            return Err(unsupported("REFERENCES on a column outside the key", &instead));
        }
        refuse_any(&[
            (self.map.group(parent.group)?.replicated, "REFERENCES to a replicated table"),
            (spec.allow_orphans || spec.colocate_with.is_some(), "REFERENCES beside allow_orphans or colocate_with"),
            (!spec.affinity.iter().all(is_it), "REFERENCES beside another affinity column"),
        ])?;
        (spec.affinity, spec.colocate_with) = (Some(column), Some(parent.name.clone()));
        Ok(())
    }

    fn column_names(&self, columns: &[ast::IndexColumn]) -> Result<Vec<String>> {
        columns.iter().map(|column| Ok(self.index_column(column)?.0)).collect()
    }
}

/// Refuses columns that are to be unique, unless the key makes them so.
pub fn check_unique(schema: &Schema, columns: &[String]) -> Result<()> {
    let positions = columns.iter().map(|name| schema.position(name)).collect::<Result<Vec<_>>>()?;
    if schema.key.iter().all(|at| positions.contains(at)) {
        return Ok(());
    }
    let instead = "make the columns the primary key, of this table or of one beside it";
    Err(unsupported(format_args!("UNIQUE ({}), outside the primary key,", columns.join(", ")), instead))
}

/// Whether a constraint would be checked late, or not at all.
fn is_loose(characteristics: Option<ast::ConstraintCharacteristics>) -> bool {
    characteristics.is_some_and(|ast::ConstraintCharacteristics { deferrable, initially, enforced }| {
        deferrable == Some(true) || initially == Some(DeferrableInitial::Deferred) || enforced == Some(false)
    })
}

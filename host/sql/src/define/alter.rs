//! `ALTER TABLE`.
//!
//! Only the catalog changes, except that an added column's default is written to the rows that exist, and that they are
//! searched for nulls before a column may refuse those.

use std::sync::Arc;

use futures::TryStreamExt;
use wasmgrid_expr::sqlparser::ast::{self, AlterColumnOperation, AlterTableOperation as Operation, DropBehavior};
use wasmgrid_model::{Alteration, CacheDef, ColumnDef, Definition, Error, ErrorKind, Result, SqlState};

use super::{Definer, quoted, refuse_any, unsupported};
use crate::bind::quote;
use crate::cluster::Part;

/// What a statement does to one table.
struct Changes {
    /// The table after the `steps` so far.
    cache: CacheDef,
    steps: Vec<Definition>,
    /// The columns that it adds.
    added: Vec<ColumnDef>,
    /// The columns that are to refuse nulls.
    required: Vec<String>,
}

impl Definer<'_> {
    pub(super) async fn alter_table(&mut self, change: ast::AlterTable) -> Result<()> {
        // No table inherits from another, so ONLY changes nothing.
        let ast::AlterTable { name, if_exists, only: _, operations, location, on_cluster, table_type, end_token: _ } =
            change;
        refuse_any(&[(
            location.is_some() || on_cluster.is_some() || table_type.is_some(),
            "this form of ALTER TABLE",
        )])?;
        let name = self.relation(&name)?;
        if if_exists && self.map.check_free(&name).is_ok() {
            self.notices.push(format!("table `{name}` does not exist, skipping"));
            return Ok(());
        }
        let cache = CacheDef::clone(self.map.cache_named(&name)?);
        let mut changes = Changes { cache, steps: Vec::new(), added: Vec::new(), required: Vec::new() };
        operations.into_iter().try_for_each(|operation| self.plan(operation, &mut changes))?;
        let fills = changes.added.iter().any(|column| column.default.is_some());
        // The rows are filled by a transaction of its own, which would wait for the caller's.
        if fills && self.locked.contains(&changes.cache.group) {
            let message = format!("this transaction has read `{name}`, so it cannot add a default to it; commit first");
            return Err(Error::refused(message).with_state(SqlState::ACTIVE_SQL_TRANSACTION));
        }
        let touches_rows = fills || !changes.required.is_empty();
        // Adding a column is the one step that can be undone if the rows then fail.
        if touches_rows && changes.steps.len() > changes.added.len() {
            return Err(unsupported(
                "adding a default or NOT NULL beside other changes",
                "give it a statement of its own",
            ));
        }
        if !changes.steps.is_empty() {
            self.grid.define(std::mem::take(&mut changes.steps)).await?;
        }
        match self.fill_and_require(&changes).await {
            Ok(()) => Ok(()),
            Err(cause) => Err(self.undo(&changes, cause).await),
        }
    }

    fn plan(&mut self, operation: Operation, changes: &mut Changes) -> Result<()> {
        match operation {
            Operation::AddColumn { column_keyword: _, if_not_exists, column_def, column_position: None } => {
                self.add_column(column_def, if_not_exists, changes)
            }
            Operation::DropColumn { has_column_keyword: _, column_names, if_exists, drop_behavior } => {
                let cascade = drop_behavior == Some(DropBehavior::Cascade);
                column_names.iter().try_for_each(|name| self.drop_column(&name.value, if_exists, cascade, changes))
            }
            Operation::RenameColumn { old_column_name, new_column_name } => self.take(
                Alteration::RenameColumn { from: old_column_name.value, to: self.name(&new_column_name) },
                changes,
            ),
            Operation::RenameTable { table_name: ast::RenameTableNameKind::To(name) } => {
                self.take(Alteration::Rename(self.relation(&name)?), changes)
            }
            Operation::AlterColumn { column_name, op } => self.alter_column(column_name.value, op, changes),
            Operation::SetOptionsParens { options } => options.iter().try_for_each(|option| {
                let (name, value) = self.setting(option)?;
                self.take(Alteration::setting(name, &value)?, changes)
            }),
            Operation::AddConstraint { .. } => Err(late_constraint()),
            other => Err(unsupported(quote(other), "add, drop or rename a column, or rename the table")),
        }
    }

    fn take(&self, alteration: Alteration, changes: &mut Changes) -> Result<()> {
        changes.cache = changes.cache.altered(alteration.clone(), &self.map)?;
        changes.steps.push(Definition::AlterCache(changes.cache.id, alteration));
        Ok(())
    }

    fn add_column(&mut self, syntax: ast::ColumnDef, if_not_exists: bool, changes: &mut Changes) -> Result<()> {
        let (mut column, constraints) = self.column(syntax)?;
        if !constraints.is_empty() {
            return Err(late_constraint());
        }
        if column.is_identity() {
            return Err(unsupported("adding an identity to a table", "state it in CREATE TABLE, and copy the rows"));
        }
        if changes.cache.schema.find(&column.name).is_some() {
            let message = format!("`{}` already has a column `{}`", changes.cache.name, column.name);
            if !if_not_exists {
                return Err(Error::new(ErrorKind::AlreadyExists, message).with_state(SqlState::DUPLICATE_COLUMN));
            }
            self.notices.push(format!("{message}, skipping"));
            return Ok(());
        }
        if !std::mem::replace(&mut column.nullable, true) {
            changes.required.push(column.name.clone());
        }
        changes.added.push(column.clone());
        self.take(Alteration::AddColumn(column), changes)
    }

    fn drop_column(&mut self, name: &str, if_exists: bool, cascade: bool, changes: &mut Changes) -> Result<()> {
        if if_exists && changes.cache.schema.find(name).is_none() {
            self.notices.push(format!("column `{name}` does not exist, skipping"));
            return Ok(());
        }
        let using: Vec<String> =
            self.map.views_using(&changes.cache.name, Some(name)).map(|it| it.name.clone()).collect();
        let using: Vec<&str> = using.iter().filter(|_| cascade).map(String::as_str).collect();
        self.notices.extend(using.iter().map(|view| format!("drop cascades to view `{view}`")));
        for step in self.drop_views(&using, &using, cascade) {
            if let Definition::DropView(view) = &step {
                Arc::make_mut(&mut self.map).drop_view(view)?;
            }
            changes.steps.push(step);
        }
        self.take(Alteration::DropColumn(name.into()), changes)
    }

    fn alter_column(&self, name: String, operation: AlterColumnOperation, changes: &mut Changes) -> Result<()> {
        let column = changes.cache.schema.column(changes.cache.schema.position(&name)?);
        let alteration = match operation {
            AlterColumnOperation::SetNotNull => {
                changes.required.extend(column.nullable.then_some(name));
                return Ok(());
            }
            AlterColumnOperation::DropNotNull => Alteration::AllowNulls(name),
            AlterColumnOperation::SetDefault { value } => Alteration::SetDefault(name, self.default(&value, column)?),
            AlterColumnOperation::DropDefault => Alteration::SetDefault(name, None),
            other => return Err(unsupported(quote(other), "add a column, fill it with UPDATE, and drop the old one")),
        };
        self.take(alteration, changes)
    }

    async fn fill_and_require(&self, Changes { cache, added, required, .. }: &Changes) -> Result<()> {
        let table = quoted(&cache.name);
        // A write that did not name the expiry column would put the expiry off.
        let expiry = cache.expire_column.map(|at| quoted(&cache.schema.column(at).name));
        let kept = expiry.map_or(String::new(), |name| format!(", {name} = {name}"));
        for (name, value) in added.iter().filter_map(|column| Some((quoted(&column.name), column.sql_default()?))) {
            self.sql(&format!("update {table} set {name} = {value}{kept} where {name} is null")).await?;
        }
        if required.is_empty() {
            return Ok(());
        }
        self.check_filled(cache, required).await?;
        let refuse = |name: &String| Definition::AlterCache(cache.id, Alteration::RefuseNulls(name.clone()));
        self.grid.define(required.iter().map(refuse).collect()).await?;
        // A null may have been written in between.
        self.check_filled(cache, required).await
    }

    /// It locks what it reads, and so waits for the transactions that have written but not committed.
    async fn check_filled(&self, cache: &CacheDef, columns: &[String]) -> Result<()> {
        for name in columns {
            let query = format!("select 1 from {} where {} is null limit 1", quoted(&cache.name), quoted(name));
            let mut transaction = self.engine.begin(false, None);
            let rows = self.engine.run(&query, self.caller, Some(&mut transaction)).await?.rows;
            let parts: Vec<Part> = rows.try_collect().await?;
            if parts.iter().any(|part| !matches!(part, Part::Arrays { rows: 0, .. })) {
                let message =
                    format!("column `{name}` of `{}` has nulls; give it a default, or fill it first", cache.name);
                return Err(Error::refused(message).with_state(SqlState::NOT_NULL_VIOLATION));
            }
            transaction.commit().await?;
        }
        Ok(())
    }

    async fn undo(&self, Changes { cache, added, required, .. }: &Changes, cause: Error) -> Error {
        let allowed = required.iter().cloned().map(Alteration::AllowNulls);
        let all = allowed.chain(added.iter().map(|column| Alteration::DropColumn(column.name.clone())));
        match self.grid.define(all.map(|alteration| Definition::AlterCache(cache.id, alteration)).collect()).await {
            Ok(()) if cause.kind() == ErrorKind::OutcomeUnknown => cause.with_kind(ErrorKind::Unavailable),
            Ok(()) => cause,
            Err(_) => {
                cause.with_kind(ErrorKind::Partial).context(format_args!("`{}` was altered only in part", cache.name))
            }
        }
    }
}

fn late_constraint() -> Error {
    unsupported("adding a constraint to a table", "state its keys in CREATE TABLE")
}

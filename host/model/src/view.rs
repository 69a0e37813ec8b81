//! Views, and what they keep from being dropped or renamed.

use std::sync::Arc;

use crate::limits::{COLUMNS_MAX, VIEW_BYTES_MAX, VIEWS_MAX};
use crate::names::check_name;
use crate::{ClusterMap, Error, Result, SqlState};

/// A query with a name.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct ViewDef {
    /// A number that no cache or other view has had. The catalog gives it.
    pub id: u32,
    /// Its name, as first written.
    pub name: String,
    /// Its SQL.
    pub query: String,
    /// Its result, with the names that the view gives the columns.
    pub columns: Vec<ViewColumn>,
    /// The caches and views that the query names.
    pub uses: Vec<ViewUse>,
}

/// A column of a view. It may have a type that no cache can hold.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct ViewColumn {
    /// Its name.
    pub name: String,
    /// PostgreSQL's number for its type.
    pub oid: u32,
    /// PostgreSQL's modifier of that type, or -1.
    pub modifier: i32,
}

/// What a view uses of a cache, or of another view.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub struct ViewUse {
    /// The name of that.
    pub relation: String,
    /// The only columns of it that the view's query sees, so that one added later changes nothing.
    pub columns: Vec<String>,
}

impl ViewDef {
    /// What it uses of the cache or view with this name, if anything.
    pub fn use_of(&self, relation: &str) -> Option<&ViewUse> {
        self.uses.iter().find(|used| used.relation.eq_ignore_ascii_case(relation))
    }
}

impl ViewUse {
    /// Whether the column with this name is among them.
    pub fn has(&self, column: &str) -> bool {
        self.columns.iter().any(|name| name.eq_ignore_ascii_case(column))
    }
}

impl ClusterMap {
    /// The view with this name, if any.
    pub fn find_view(&self, name: &str) -> Option<&Arc<ViewDef>> {
        self.views.get(name).or_else(|| self.views.get(&name.to_ascii_lowercase()))
    }

    /// The views that use a cache or view, or with `column` just that column of it.
    pub fn views_using(&self, relation: &str, column: Option<&str>) -> impl Iterator<Item = &Arc<ViewDef>> {
        let uses = move |used: &ViewUse| column.is_none_or(|column| used.has(column));
        self.views.values().filter(move |view| view.use_of(relation).is_some_and(uses))
    }

    /// The views that use any of these, however indirectly, each before those that it uses.
    pub fn views_over(&self, relations: &[&str]) -> Vec<&Arc<ViewDef>> {
        let mut over: Vec<&Arc<ViewDef>> = Vec::new();
        for view in self.views_in_order() {
            let mut beneath = relations.iter().copied().chain(over.iter().map(|other| &*other.name));
            let is_over = beneath.any(|name| view.use_of(name).is_some());
            over.extend(is_over.then_some(view));
        }
        over.reverse();
        over
    }

    /// All views, each after those that it uses.
    pub fn views_in_order(&self) -> Vec<&Arc<ViewDef>> {
        let (mut ordered, mut seen) = (Vec::new(), std::collections::BTreeSet::new());
        let mut pending: Vec<_> = self.views.values().rev().map(|view| (view, false)).collect();
        while let Some((view, is_ready)) = pending.pop() {
            if is_ready {
                ordered.push(view);
            } else if seen.insert(&view.name) {
                pending.push((view, true));
                pending.extend(view.uses.iter().filter_map(|used| Some((self.find_view(&used.relation)?, false))));
            }
        }
        ordered
    }

    /// Refuses to drop or rename a cache, a view or a column of one while a view uses it.
    pub fn check_unused(&self, relation: &str, column: Option<&str>) -> Result<()> {
        let views: Vec<String> = self.views_using(relation, column).map(|view| format!("`{}`", view.name)).collect();
        if views.is_empty() {
            return Ok(());
        }
        let column = column.map_or(String::new(), |column| format!("column `{column}` of "));
        let message = format!("{column}`{relation}` is used by a view; drop {} first", views.join(", "));
        Err(Error::refused(message).with_state(SqlState::DEPENDENT_OBJECTS_STILL_EXIST))
    }

    /// Adds a view. With `replace`, one of that name gives way, if the new one starts with the same columns.
    pub fn set_view(&mut self, view: ViewDef, replace: bool) -> Result<()> {
        check_name("view", &view.name, "")?;
        if view.query.len() > VIEW_BYTES_MAX || view.columns.len() > COLUMNS_MAX {
            let message = format!("a view has at most {} KiB of SQL and {COLUMNS_MAX} columns", VIEW_BYTES_MAX >> 10);
            return Err(Error::refused(message).with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        match self.find_view(&view.name).filter(|_| replace) {
            Some(old) => self.check_replacement(old, &view)?,
            None if self.views.len() < VIEWS_MAX => self.check_free(&view.name)?,
            None => return Err(Error::refused(format!("a cluster has at most {VIEWS_MAX} views; drop one first"))),
        }
        view.uses.iter().try_for_each(|used| self.check_use(used))?;
        let id = self.find_view(&view.name).map_or(self.last_id + 1, |old| old.id);
        self.last_id = self.last_id.max(id);
        self.views.insert(view.name.to_ascii_lowercase(), Arc::new(ViewDef { id, ..view }));
        Ok(())
    }

    /// Removes a view, if it is there and no other uses it.
    pub fn drop_view(&mut self, name: &str) -> Result<()> {
        if self.find_view(name).is_some() {
            self.check_unused(name, None)?;
            self.views.remove(&name.to_ascii_lowercase());
        }
        Ok(())
    }

    fn check_replacement(&self, old: &ViewDef, new: &ViewDef) -> Result<()> {
        let invalid = |message: String| Err(Error::refused(message).with_state(SqlState::INVALID_TABLE_DEFINITION));
        let is_kept = |(at, column): &(usize, &ViewColumn)| {
            new.columns.get(*at).is_some_and(|it| it.name.eq_ignore_ascii_case(&column.name) && it.oid == column.oid)
        };
        if let Some((_, column)) = old.columns.iter().enumerate().find(|place| !is_kept(place)) {
            let (name, column) = (&old.name, &column.name);
            return invalid(format!(
                "`{name}` must keep its column `{column}`, with its place and type; drop the view first"
            ));
        }
        if self.views_over(&[&old.name]).iter().map(|it| &it.name).chain([&old.name]).any(|it| new.use_of(it).is_some())
        {
            return invalid(format!("`{}` would use itself", old.name));
        }
        Ok(())
    }

    fn check_use(&self, ViewUse { relation, columns }: &ViewUse) -> Result<()> {
        let Some(view) = self.find_view(relation) else {
            let cache = self.cache_named(relation)?;
            return columns.iter().try_for_each(|column| cache.schema.position(column).map(drop));
        };
        match columns.iter().find(|name| !view.columns.iter().any(|column| column.name.eq_ignore_ascii_case(name))) {
            Some(name) => Err(crate::unknown_name("column", name, view.columns.iter().map(|column| &*column.name))),
            None => Ok(()),
        }
    }
}

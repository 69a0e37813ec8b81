//! `DROP` of tables, views and indexes.

use std::cmp::Reverse;
use std::sync::Arc;

use wasmgrid_expr::sqlparser::ast::{self, ObjectType};
use wasmgrid_model::{Alteration, CacheDef, Definition, Error, Result, SqlState, unknown_name};

use super::{Definer, unsupported};

impl Definer<'_> {
    /// Drops them all or none, and gives the command's name.
    pub(super) async fn drop_all(
        &mut self,
        kind: ObjectType,
        names: &[ast::ObjectName],
        if_exists: bool,
        cascade: bool,
    ) -> Result<&'static str> {
        let (noun, command) = match kind {
            ObjectType::Table => ("table", "DROP TABLE"),
            ObjectType::View => ("view", "DROP VIEW"),
            ObjectType::Index => ("index", "DROP INDEX"),
            _ => return Err(unsupported(format_args!("DROP {kind}"), "drop a TABLE, VIEW or INDEX")),
        };
        let mut found = Vec::new();
        for name in names {
            let name = self.relation(name)?.to_ascii_lowercase();
            match self.noun_of(&name) {
                Some(actual) if actual == noun => found.extend((!found.contains(&name)).then_some(name)),
                Some(actual) => {
                    let message = format!("`{name}` is no {noun}; write DROP {}", actual.to_uppercase());
                    return Err(Error::refused(message).with_state(SqlState::WRONG_OBJECT_TYPE));
                }
                None if if_exists => self.notices.push(format!("{noun} `{name}` does not exist, skipping")),
                None => return Err(self.unknown(noun, &name)),
            }
        }
        let names: Vec<&str> = found.iter().map(String::as_str).collect();
        let steps = match kind {
            ObjectType::Table => [self.drop_views(&[], &names, cascade), self.drop_tables(&names, cascade)].concat(),
            ObjectType::View => self.drop_views(&names, &names, cascade),
            _ => names.iter().filter_map(|name| self.drop_index(name)).collect(),
        };
        if !steps.is_empty() {
            self.grid.define(steps).await.map_err(suggest_cascade)?;
        }
        Ok(command)
    }

    /// Drops the `named` views, and with `cascade` those that use anything that is `going`.
    pub(super) fn drop_views(&mut self, named: &[&str], going: &[&str], cascade: bool) -> Vec<Definition> {
        let over = if cascade { self.map.views_over(going) } else { Vec::new() };
        let mut steps = Vec::new();
        for view in self.map.views_in_order().into_iter().rev() {
            let is_named = named.iter().any(|name| name.eq_ignore_ascii_case(&view.name));
            if is_named || over.iter().any(|other| other.id == view.id) {
                self.notices.extend((!is_named).then(|| format!("drop cascades to view `{}`", view.name)));
                steps.push(Definition::DropView(view.name.clone()));
            }
        }
        steps
    }

    /// As in PostgreSQL, `cascade` leaves a child and its rows, and drops only its reference.
    fn drop_tables(&mut self, names: &[&str], cascade: bool) -> Vec<Definition> {
        let mut caches: Vec<&Arc<CacheDef>> = names.iter().filter_map(|name| self.map.find_cache(name)).collect();
        caches.sort_by_key(|cache| Reverse(cache.id));
        let (goes, mut steps) = (|id| caches.iter().any(|cache| cache.id == id), Vec::new());
        for child in self.map.caches.values().filter(|it| cascade && it.parent.is_some_and(goes) && !goes(it.id)) {
            self.notices.push(format!("drop cascades to the reference from `{}`", child.name));
            steps.push(Definition::AlterCache(child.id, Alteration::DropParent));
        }
        steps.extend(caches.iter().map(|cache| Definition::DropCache(cache.id)));
        steps
    }

    fn drop_index(&self, name: &str) -> Option<Definition> {
        Some(Definition::AlterCache(self.map.find_index(name)?.id, Alteration::DropNamedIndex(name.into())))
    }

    fn noun_of(&self, name: &str) -> Option<&'static str> {
        let table = self.map.find_cache(name).map(|_| "table");
        table
            .or_else(|| self.map.find_view(name).map(|_| "view"))
            .or_else(|| self.map.find_index(name).map(|_| "index"))
    }

    fn unknown(&self, noun: &str, name: &str) -> Error {
        let caches = self.map.caches.values();
        let known: Vec<String> = match noun {
            "table" => caches.map(|cache| cache.name.clone()).collect(),
            "view" => self.map.views.values().map(|view| view.name.clone()).collect(),
            _ => caches.flat_map(|cache| cache.indexes()).map(|index| index.name).collect(),
        };
        unknown_name(noun, name, known.iter().map(String::as_str))
    }
}

fn suggest_cascade(error: Error) -> Error {
    match error.state() {
        state @ SqlState::DEPENDENT_OBJECTS_STILL_EXIST => {
            Error::refused(format!("{error}, or add CASCADE")).with_state(state)
        }
        _ => error,
    }
}

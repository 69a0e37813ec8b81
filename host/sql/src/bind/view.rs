//! Views, which are bound as subqueries that see only what they saw when they were created.

use std::mem::{replace, take};
use std::rc::Rc;
use std::sync::Arc;

use wasmgrid_expr::ColumnId;
use wasmgrid_model::{Error, Result, SqlState, ViewDef};

use super::{Binder, Relation};
use crate::error::fault;
use crate::limits::RELATIONS_MAX;
use crate::parse::{Spelling, parse};

/// The text of all the views that one query uses, counting each use.
const EXPANDED_BYTES_MAX: usize = 256 << 10;

/// How far the expansion of views has come.
#[derive(Default)]
pub(super) struct Expansion {
    /// The view whose query is being bound.
    within: Option<Arc<ViewDef>>,
    /// How many tables and views the views have named so far.
    relations: usize,
    /// The length of their queries.
    bytes: usize,
}

impl Binder<'_> {
    /// What a name in `FROM` stands for, with its key if it has one.
    pub(super) fn named_or_view(&mut self, path: &[&str], alias: &str) -> Result<(Relation, Vec<ColumnId>)> {
        let ([name] | ["public", name]) = *path else { return self.named(path, alias) };
        if path.len() == 1
            && let Some(relation) = self.cte(name)?
        {
            return Ok((relation, Vec::new()));
        }
        self.views.relations += usize::from(self.views.within.is_some());
        if self.views.relations > RELATIONS_MAX {
            let message = format!("a query's views use at most {RELATIONS_MAX} tables and views in all; split it");
            return Err(Error::refused(message).with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        let (mut relation, key) = match self.catalog.created_view(name) {
            Some(view) => (self.expand_view(view)?, Vec::new()),
            None => self.named(path, alias)?,
        };
        if let Some(used) = self.views.within.as_ref().and_then(|view| view.use_of(name)) {
            relation.fields.retain(|field| used.has(&field.name));
        }
        Ok((relation, key))
    }

    fn expand_view(&mut self, view: Arc<ViewDef>) -> Result<Relation> {
        // The view's own names for its columns are the only ones that show.
        static AS_WRITTEN: Spelling = Spelling::NONE;
        self.views.bytes += view.query.len();
        if self.views.bytes > EXPANDED_BYTES_MAX {
            let message =
                format!("a query's views have at most {} KiB of SQL in all; split it", EXPANDED_BYTES_MAX >> 10);
            return Err(Error::refused(message).with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        let parsed = parse(&view.query)?;
        let outer =
            (take(&mut self.ctes), replace(&mut self.spelling, &AS_WRITTEN), self.views.within.replace(view.clone()));
        let relation = self.within(&Rc::default(), |binder| binder.query(&parsed.query));
        (self.ctes, self.spelling, self.views.within) = outer;
        let mut relation = relation?;
        if relation.fields.len() != view.columns.len() {
            return Err(fault(format_args!("the view `{}` has other columns than it was created with", view.name)));
        }
        for (field, column) in relation.fields.iter_mut().zip(&view.columns) {
            (field.name, field.declared.origin, field.declared.is_folded) = (column.name.clone(), (0, 0), false);
        }
        Ok(relation)
    }
}

//! From a statement's text to an optimized plan.

use wasmgrid_expr::{Expr, PgType};
use wasmgrid_model::{Error, Result, SqlState};

use crate::bind::{Assumed, Bound, Catalog, Parameters, bind};
use crate::optimize::{Facts, optimize};
use crate::output::Output;
use crate::parse::{Mode, parse};
use crate::plan::{Labels, Plan};
use crate::write::Write;

/// A statement whose names are resolved. It is right for any parameters of the same types, and at any time.
pub struct Prepared {
    pub plan: Plan,
    /// What is done with the plan's rows, unless they are the result.
    pub write: Option<Write>,
    pub mode: Mode,
    pub output: Output,
    pub assumed: Assumed,
    pub labels: Labels,
}

impl Prepared {
    /// `declared` has the types that a client has given its parameters, if it has.
    pub fn new(text: &str, parameters: &[Expr], declared: &[PgType], catalog: &mut dyn Catalog) -> Result<Self> {
        let parsed = parse(text)?;
        if parsed.parameters != parameters.len() {
            let (wanted, given) = (parsed.parameters, parameters.len());
            return Err(Error::refused(format!("the query takes {wanted} parameters, but got {given}; bind one each")));
        }
        let types = Parameters::of(parameters.iter().map(Expr::ty)).declared(declared);
        let Bound { plan, shown, write, assumed, labels } = bind(&parsed.query, &parsed.spelling, &types, catalog)?;
        if write.is_some() && parsed.mode == Mode::Analyze {
            let message = "EXPLAIN ANALYZE of a write is not supported; use EXPLAIN, or analyze a SELECT of its rows";
            return Err(Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED));
        }
        Ok(Self { plan, write, mode: parsed.mode, output: Output::new(shown), assumed, labels })
    }

    pub fn optimized(mut self, facts: &Facts<'_>) -> Self {
        let wanted = self.write.as_ref().map_or_else(|| self.output.columns.clone(), Write::source);
        self.plan = optimize(self.plan, &wanted.iter().map(|column| column.id).collect(), &mut self.labels, facts);
        self
    }
}

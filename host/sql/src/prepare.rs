//! From a query's text to an optimized plan.

use wasmgrid_expr::Expr;
use wasmgrid_model::{Error, Result};

use crate::bind::{Assumed, Bound, Catalog, Parameters, bind};
use crate::optimize::{Facts, optimize};
use crate::output::Output;
use crate::parse::{Mode, parse};
use crate::plan::{Labels, Plan};

/// A query whose names are resolved. It is right for any parameters of the same types, and at any time.
pub struct Prepared {
    pub plan: Plan,
    pub mode: Mode,
    pub output: Output,
    pub assumed: Assumed,
    pub labels: Labels,
}

impl Prepared {
    pub fn new(text: &str, parameters: &[Expr], catalog: &mut dyn Catalog) -> Result<Self> {
        let parsed = parse(text)?;
        if parsed.parameters != parameters.len() {
            let (wanted, given) = (parsed.parameters, parameters.len());
            return Err(Error::refused(format!("the query takes {wanted} parameters, but got {given}; bind one each")));
        }
        let types = Parameters::of(parameters.iter().map(Expr::ty));
        let Bound { plan, result, described, assumed, labels } =
            bind(&parsed.query, &parsed.spelling, &types, catalog)?;
        Ok(Self { plan, mode: parsed.mode, output: Output::new(result, described), assumed, labels })
    }

    pub fn optimized(mut self, facts: &Facts<'_>) -> Self {
        let wanted = self.output.columns.iter().map(|column| column.id).collect();
        self.plan = optimize(self.plan, &wanted, &mut self.labels, facts);
        self
    }
}

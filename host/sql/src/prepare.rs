//! From a query's text to an optimized plan.

use wasmgrid_expr::{Expr, SqlType};
use wasmgrid_model::{Error, Result};

use crate::bind::{Bound, Catalog, bind};
use crate::optimize::{Facts, optimize};
use crate::output::Output;
use crate::parse::{Mode, parse};
use crate::plan::{Labels, Plan};

/// A query whose names are resolved. It is right for any parameters of the same types, and at any time.
pub struct Prepared {
    pub plan: Plan,
    pub mode: Mode,
    pub output: Output,
    pub labels: Labels,
}

impl Prepared {
    pub fn new(text: &str, parameters: &[Expr], catalog: &mut dyn Catalog) -> Result<Self> {
        let parsed = parse(text)?;
        if parsed.parameters != parameters.len() {
            let (wanted, given) = (parsed.parameters, parameters.len());
            return Err(Error::refused(format!("the query takes {wanted} parameters, but got {given}; bind one each")));
        }
        let types: Vec<SqlType> = parameters.iter().map(Expr::ty).collect();
        let Bound { plan, result, labels } = bind(&parsed.query, &parsed.spelling, &types, catalog)?;
        Ok(Self { plan, mode: parsed.mode, output: Output::new(result), labels })
    }

    pub fn optimized(mut self, facts: &Facts<'_>) -> Self {
        let wanted = self.output.columns.iter().map(|column| column.id).collect();
        self.plan = optimize(self.plan, &wanted, &mut self.labels, facts);
        self
    }
}

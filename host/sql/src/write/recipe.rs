//! The part of a plan that only filters rows and computes values, run at once over rows that are at hand.

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use serde::{Deserialize, Serialize};
use wasmgrid_expr::{Expr, Meter, Program, Stop};
use wasmgrid_model::Result;

use crate::exec::{Chunk, all_of, positions};
use crate::plan::{Column, ColumnSet, ExprExt, Op, Plan, ids};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    input: Vec<Column>,
    steps: Vec<Step>,
    pub output: Vec<Column>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Step {
    Filter(Expr),
    Compute(Vec<Column>, Vec<Expr>),
}

impl Recipe {
    /// The top of a plan as far down as it is a recipe, and what is below that. It has no input yet.
    pub fn of(mut plan: &Plan, output: Vec<Column>) -> (Self, &Plan) {
        let mut steps = Vec::new();
        loop {
            steps.push(match &plan.op {
                Op::Filter(conditions) => Step::Filter(all_of(conditions)),
                Op::Compute(columns) => {
                    let (columns, values) = columns.iter().cloned().unzip();
                    Step::Compute(columns, values)
                }
                _ => break,
            });
            plan = &plan.inputs[0];
        }
        steps.reverse();
        (Self { input: Vec::new(), steps, output }, plan)
    }

    /// Tests these conditions before all else.
    #[cfg(feature = "cluster")]
    pub fn filter_first(&mut self, conditions: &[Expr]) {
        self.steps.splice(..0, (!conditions.is_empty()).then(|| Step::Filter(all_of(conditions))));
    }

    /// Whether it does more than pick columns.
    #[cfg(feature = "cluster")]
    pub fn has_steps(&self) -> bool {
        !self.steps.is_empty()
    }

    /// Adds to its input those of these columns that it uses, and gives their positions.
    pub fn read(&mut self, available: &[(Column, u16)]) -> Vec<u16> {
        let mut used: ColumnSet = self.output.iter().map(|column| column.id).collect();
        self.steps.iter().flat_map(Step::exprs).for_each(|expr| expr.collect_columns(&mut used));
        let read = available.iter().filter(|(column, _)| used.contains(&column.id));
        self.input.extend(read.clone().map(|(column, _)| *column));
        read.map(|(_, at)| *at).collect()
    }

    /// The types of its input.
    pub fn input(&self) -> &[Column] {
        &self.input
    }

    /// The same, with the parameters and the time put in.
    pub fn resolved(&self, parameters: &[Expr], now_micros: i64) -> Result<Self> {
        let resolve = |expr: &Expr| expr.resolve(parameters, now_micros, &|_| None);
        let step = |step: &Step| match step {
            Step::Filter(condition) => resolve(condition).map(Step::Filter),
            Step::Compute(columns, values) => {
                Ok(Step::Compute(columns.clone(), values.iter().map(resolve).collect::<Result<_>>()?))
            }
        };
        let steps = self.steps.iter().map(step).collect::<Result<_>>()?;
        Ok(Self { input: self.input.clone(), steps, output: self.output.clone() })
    }

    /// The output for the rows that pass. Only their `labels` are kept, of which there is one for each row.
    pub fn run(&self, mut rows: Chunk, labels: &mut Vec<u32>, meter: &Meter<'_>) -> Result<Chunk> {
        let mut columns = self.input.clone();
        for step in &self.steps {
            let values = evaluate(step.exprs(), &columns, &rows, meter)?;
            match step {
                Step::Filter(_) => {
                    let passed = values[0].as_boolean();
                    let mut each = passed.iter();
                    labels.retain(|_| each.next() == Some(Some(true)));
                    rows = rows.filter(passed)?;
                }
                Step::Compute(defined, _) => {
                    columns.extend(defined);
                    rows = rows.with(values);
                }
            }
        }
        Ok(rows.select(&positions(&columns, ids(&self.output))?))
    }
}

impl Step {
    fn exprs(&self) -> &[Expr] {
        match self {
            Self::Filter(condition) => std::slice::from_ref(condition),
            Self::Compute(_, values) => values,
        }
    }
}

fn evaluate(exprs: &[Expr], columns: &[Column], rows: &Chunk, meter: &Meter<'_>) -> Result<Vec<ArrayRef>> {
    let values = Program::new(exprs, &ids(columns))?.run(&rows.columns, rows.rows, meter);
    values.map_err(|(Stop::TooLarge(error) | Stop::Failed(error))| error)
}

//! Evaluation: expressions become one graph of nodes, which is run over batches of rows.

mod cells;
mod compare;
mod frame;
mod kernel;
mod meter;

use arrow_array::{ArrayRef, new_empty_array, new_null_array};
use foldhash::{HashMap, HashMapExt};
use recursive::recursive;
use wasmgrid_model::{Error, Result, SqlState};

use self::compare::Set;
pub(crate) use self::compare::{compare, float_key, key_bytes};
use self::frame::Frame;
pub(crate) use self::kernel::{Call, Datum, Memo, Native, Prepared, arrow};
pub(crate) use self::meter::Budget;
pub use self::meter::{Meter, Stop};
use crate::{ColumnId, Constant, Expr, Function, SqlType, cast, fail};

/// A fold may give this much more text than it was given. More is built when a row needs it, within the query's limits.
const FOLD_GROWTH_BYTES_MAX: usize = 4 << 10;
const FOLD_BYTES_MAX: usize = 1 << 20;
/// A longer `IN` list is quicker as a set, when it is run.
const FOLD_ITEMS_MAX: usize = 1000;

/// Several expressions, compiled together, so that what they share is computed once.
#[derive(Debug)]
pub struct Program {
    nodes: Vec<Node>,
    roots: Vec<usize>,
}

#[derive(Debug)]
struct Node {
    step: Step,
    ty: SqlType,
    /// Earlier nodes.
    inputs: Vec<usize>,
    input_types: Vec<SqlType>,
    /// Whether it or anything below it can.
    can_fail: bool,
    /// Roughly, in comparisons of numbers for each row.
    cost: u32,
    uses: u32,
    prepared: Prepared,
}

#[derive(Debug)]
enum Step {
    Input(usize),
    Constant(Datum),
    Call(Function),
    InSet(Set),
}

/// What makes two nodes the same.
#[derive(PartialEq, Eq, Hash)]
enum Identity<'a> {
    Input(usize),
    Constant(&'a Constant, SqlType),
    Call(Function, Vec<usize>, SqlType),
    InSet(usize, &'a [Expr]),
}

struct Compiler<'a> {
    columns: &'a [ColumnId],
    nodes: Vec<Node>,
    known: HashMap<Identity<'a>, usize>,
}

impl Program {
    /// `columns` are the ids of the input's columns, in order. The expressions must be resolved.
    pub fn new(exprs: &[Expr], columns: &[ColumnId]) -> Result<Self> {
        let mut compiler = Compiler { columns, nodes: Vec::new(), known: HashMap::new() };
        let roots: Vec<usize> = exprs.iter().map(|expr| compiler.add(expr, &[])).collect::<Result<_>>()?;
        let mut nodes = compiler.nodes;
        roots.iter().for_each(|root| nodes[*root].uses += 1);
        Ok(Self { nodes, roots })
    }

    /// One array of `rows` cells for each expression.
    pub fn run(&self, columns: &[ArrayRef], rows: usize, meter: &Meter<'_>) -> Result<Vec<ArrayRef>, Stop> {
        if rows == 0 {
            return Ok(self.roots.iter().map(|root| new_empty_array(&self.nodes[*root].ty.arrow())).collect());
        }
        let budget = Budget::new(meter);
        let frame = Frame::new(&self.nodes, columns, rows, &budget);
        let result = |root: &usize| frame.value(*root)?.expand(rows, self.nodes[*root].ty, &budget);
        self.roots.iter().map(result).collect::<Result<_>>().map_err(|error| budget.stop(error))
    }
}

impl<'a> Compiler<'a> {
    /// The node for an expression, in which `Bound` stands for one of `bound`.
    #[recursive]
    fn add(&mut self, expr: &'a Expr, bound: &[usize]) -> Result<usize> {
        let unresolved = || Error::refused(format!("`{}` has no value here", expr.display(&|id| format!("#{}", id.0))));
        let ty = expr.ty();
        match expr {
            Expr::Column(id, _) => {
                let at = self.columns.iter().position(|column| column == id).ok_or_else(unresolved)?;
                Ok(self.intern(Some(Identity::Input(at)), ty, Vec::new(), false, || Step::Input(at)))
            }
            Expr::Constant(value, _) => {
                let step = || Step::Constant(Datum::constant(value.to_array(ty)));
                Ok(self.intern(Some(Identity::Constant(value, ty)), ty, Vec::new(), false, step))
            }
            Expr::Parameter(..) | Expr::Call(Function::Now, ..) => Err(unresolved()),
            Expr::Call(Function::Bound(at), ..) => bound.get(usize::from(*at)).copied().ok_or_else(unresolved),
            Expr::Call(Function::InList, arguments, _) if Set::suits(&arguments[1..]) => {
                let (value, items) = (self.add(&arguments[0], bound)?, &arguments[1..]);
                let step = || Step::InSet(Set::new(items));
                Ok(self.intern(Some(Identity::InSet(value, items)), ty, vec![value], false, step))
            }
            Expr::Call(function, arguments, _) => self.call(*function, arguments, ty, bound),
        }
    }

    fn call(&mut self, function: Function, arguments: &'a [Expr], ty: SqlType, bound: &[usize]) -> Result<usize> {
        let mut inputs = Vec::with_capacity(arguments.len());
        for argument in arguments {
            let is_body = function == Function::With && inputs.len() + 1 == arguments.len();
            inputs.push(self.add(argument, if is_body { &inputs } else { bound })?);
        }
        if matches!(function, Function::And | Function::Or) {
            inputs.sort_by_key(|input| self.nodes[*input].can_fail);
        }
        let identity = (!function.is_volatile()).then(|| Identity::Call(function, inputs.clone(), ty));
        Ok(self.intern(identity, ty, inputs, function.can_fail(arguments, ty), || Step::Call(function)))
    }

    fn intern(
        &mut self,
        identity: Option<Identity<'a>>,
        ty: SqlType,
        inputs: Vec<usize>,
        mut can_fail: bool,
        step: impl FnOnce() -> Step,
    ) -> usize {
        let id = self.nodes.len();
        let known = identity.map_or(id, |identity| *self.known.entry(identity).or_insert(id));
        if known != id {
            return known;
        }
        let (step, mut cost, mut input_types) = (step(), 0u32, Vec::with_capacity(inputs.len()));
        for input in &inputs {
            let input = &mut self.nodes[*input];
            let own = match (&step, input.ty) {
                (Step::Call(Function::Builtin(_) | Function::Cast(_)), SqlType::Text | SqlType::Array(_)) => 16,
                (Step::InSet(_), _) => 8,
                (_, SqlType::Text) => 2,
                _ => 1,
            };
            (input.uses, can_fail, cost) =
                (input.uses + 1, can_fail || input.can_fail, cost.saturating_add(input.cost));
            cost = cost.saturating_add(own);
            input_types.push(input.ty);
        }
        self.nodes.push(Node { step, ty, inputs, input_types, can_fail, cost, uses: 0, prepared: Prepared::default() });
        id
    }
}

/// Runs a function that needs all its arguments for every row.
fn run_eager(function: Function, call: &Call<'_>) -> Result<Datum> {
    if function.is_strict() && call.args.iter().any(|arg| arg.constant && arg.array.is_null(0)) {
        return Ok(Datum::constant(new_null_array(&call.ty.arrow(), 1)));
    }
    let constant = !function.is_volatile() && call.args.iter().all(|arg| arg.constant);
    let call = &Call { rows: if constant { 1 } else { call.rows }, ..*call };
    call.budget.work(call.rows)?;
    let array = match function {
        Function::Not => compare::not(&call.args[0].array),
        Function::IsNull => compare::is_null(&call.args[0].array),
        Function::Compare(comparison) => compare::shared(compare(comparison, &call.args[0], &call.args[1])?),
        Function::Same => compare::same(&call.args[0], &call.args[1])?,
        Function::InList => compare::in_list(call)?,
        Function::Any(comparison) => compare::any(comparison, call)?,
        Function::OneRow => one_row(call)?,
        Function::Cast(conversion) => cast::run(call, conversion)?,
        Function::Builtin(builtin) => builtin.run(call)?,
        _ => return Err(fail(format!("{function:?} cannot be evaluated by itself"))),
    };
    Ok(Datum { array, constant })
}

fn one_row(call: &Call<'_>) -> Result<ArrayRef> {
    let counts = &call.args[1].array;
    if i64::values(counts).iter().enumerate().any(|(row, count)| *count > 1 && counts.is_valid(row)) {
        return Err(fail("a subquery used as a value gave more than one row; aggregate it, or add a LIMIT 1")
            .with_state(SqlState::CARDINALITY_VIOLATION));
    }
    call.args[0].clone().expand(call.rows, call.ty, call.budget)
}

/// The value of a call of constants, unless it fails, or is too large or slow to work out while planning.
pub(crate) fn constant_call(function: Function, arguments: &[Expr], ty: SqlType) -> Option<Constant> {
    if function == Function::InList && arguments.len() > FOLD_ITEMS_MAX {
        return None;
    }
    let given = arguments.iter().map(|argument| argument.constant().map(Constant::bytes)).sum::<Option<usize>>()?;
    let datum = |argument: &Expr| Some(Datum::constant(argument.constant()?.to_array(argument.ty())));
    let args: Vec<Datum> = arguments.iter().filter_map(datum).collect();
    let types: Vec<SqlType> = arguments.iter().map(Expr::ty).collect();
    let bytes_max = (given + FOLD_GROWTH_BYTES_MAX).min(FOLD_BYTES_MAX);
    let meter = Meter { bytes_max, check: &|| Err(fail("it is too slow to fold")) };
    let (budget, prepared) = (&Budget::new(&meter), &Prepared::default());
    let call = Call { args: &args, types: &types, ty, rows: 1, budget, prepared, lenient: false };
    Some(Constant::from_cell(&run_eager(function, &call).ok()?.array, 0, ty))
}

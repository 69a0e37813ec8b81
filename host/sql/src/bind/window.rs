//! Window functions and their frames.

use wasmgrid_expr::sqlparser::ast::{
    self, NamedWindowExpr, WindowFrameBound, WindowFrameUnits, WindowSpec, WindowType,
};
use wasmgrid_expr::{Expr, Numeric, PgKind, PgType, Places, SqlType, call, cast, unify};
use wasmgrid_model::{Error, Result};
use wasmgrid_record::{Decimal, ValueRef};

use super::aggregate::{Written, no_overload};
use super::clause::{Allowed, Clause};
use super::query::Ordering;
use super::{Typed, refuse_any, typed};
use crate::parse::exclusion;
use crate::plan::{Bound, Column, Exclusion, ExprExt, Frame, Op, Plan, Window, WindowCall, WindowFunction};

pub const WINDOW_FUNCTIONS: [&str; 11] = [
    "row_number",
    "rank",
    "dense_rank",
    "percent_rank",
    "cume_dist",
    "ntile",
    "lag",
    "lead",
    "first_value",
    "last_value",
    "nth_value",
];

/// A window's clauses, with those of the windows that it names.
#[derive(Default)]
struct Clauses<'a> {
    partition: Vec<&'a ast::Expr>,
    order: &'a [ast::OrderByExpr],
    frame: Option<(&'a ast::WindowFrame, Exclusion)>,
}

impl Clause<'_, '_> {
    pub fn window(&mut self, written: &Written<'_>, over: &WindowType) -> Result<Typed> {
        self.require(Allowed::Windows, written.name)?;
        let clauses = match over {
            WindowType::WindowSpec(spec) => Clauses::of(spec, self.named_windows)?,
            WindowType::NamedWindow(name) => Clauses::named(name, self.named_windows)?,
        };
        self.narrowed("a window", Allowed::Aggregates, |clause| clause.windowed(written, &clauses))
    }

    fn windowed(&mut self, written: &Written<'_>, clauses: &Clauses<'_>) -> Result<Typed> {
        let partition =
            clauses.partition.iter().map(|key| typed(self.bind(key)?)?.key()).collect::<Result<Vec<_>>>()?;
        let order =
            clauses.order.iter().map(|it| Ordering::new(it, |expr| self.bind(expr))).collect::<Result<Vec<_>>>()?;
        let frame =
            clauses.frame.map_or(Ok(Frame::default()), |(frame, exclusion)| self.frame(frame, exclusion, &order))?;
        let order = order.iter().map(Ordering::key).collect::<Result<Vec<_>>>()?;
        let add = |clause: &mut Self, column: Column, function, arguments| {
            let call = WindowCall { function, arguments, frame: frame.clone() };
            clause.add_window(Window {
                partition: partition.clone(),
                order: order.clone(),
                calls: vec![(column, call)],
            })
        };
        if WINDOW_FUNCTIONS.contains(&written.name) {
            written.check_plain()?;
            let (arguments, types): (Vec<_>, Vec<_>) = self.arguments(written)?.into_iter().unzip();
            // A value, a count and a default.
            let declared = types.into_iter().step_by(2).reduce(PgType::common).map(PgType::plain);
            let (function, arguments, ty) = resolve(written.name, arguments, written.ignore_nulls)?;
            let column = self.binder.column_from(written.name, ty, &arguments);
            let declared = if written.name == "ntile" { Some(PgKind::Int4.into()) } else { declared };
            return Ok((add(self, column, function, arguments)?.expr(), declared.unwrap_or(PgType::of(ty))));
        }
        let parts = self.parts(written)?;
        let is_ordered = !(written.order.is_empty() && written.within_group.is_empty());
        refuse_any(&[(written.distinct || is_ordered, "DISTINCT or ORDER BY within a call that has OVER")])?;
        let mut columns = Vec::new();
        for (call, ty) in &parts.calls {
            let column = self.result_column(written.name, call, *ty);
            columns.push(add(self, column, WindowFunction::Aggregate(call.function), call.arguments.clone())?);
        }
        parts.combine(&columns)
    }

    /// The column of a window's one call, which is that of an earlier call if they are the same.
    fn add_window(&mut self, window: Window) -> Result<Column> {
        let (column, call) = &window.calls[0];
        let same = |step: &Plan| match &step.op {
            Op::Window(other)
                if (&other.partition, &other.order, &other.calls[0].1) == (&window.partition, &window.order, call) =>
            {
                Some(other.calls[0].0)
            }
            _ => None,
        };
        let column = *column;
        self.found.steps.iter().find_map(same).map_or_else(|| self.add_step(Op::Window(window)).map(|()| column), Ok)
    }

    fn frame(&mut self, frame: &ast::WindowFrame, exclusion: Exclusion, order: &[Ordering]) -> Result<Frame> {
        let ast::WindowFrame { units, start_bound, end_bound } = frame;
        let end_bound = end_bound.as_ref().unwrap_or(&WindowFrameBound::CurrentRow);
        let rank = |bound: &WindowFrameBound| match bound {
            WindowFrameBound::Preceding(None) => 0,
            WindowFrameBound::Preceding(_) => 1,
            WindowFrameBound::CurrentRow => 2,
            WindowFrameBound::Following(Some(_)) => 3,
            WindowFrameBound::Following(None) => 4,
        };
        if rank(start_bound) > rank(end_bound) || rank(start_bound) == 4 || rank(end_bound) == 0 {
            return Err(Error::refused("a window's frame ends before it starts; swap its bounds"));
        }
        Ok(Frame {
            start: self.bound(*units, start_bound, order)?,
            end: self.bound(*units, end_bound, order)?,
            exclusion,
        })
    }

    fn bound(&mut self, units: WindowFrameUnits, bound: &WindowFrameBound, order: &[Ordering]) -> Result<Bound> {
        let (written, ahead) = match bound {
            WindowFrameBound::Preceding(None) | WindowFrameBound::Following(None) => return Ok(Bound::Unbounded),
            WindowFrameBound::Preceding(Some(offset)) => (Some(offset), false),
            WindowFrameBound::Following(Some(offset)) => (Some(offset), true),
            WindowFrameBound::CurrentRow => (None, true),
        };
        let offset = match (written, units) {
            (None, _) => Expr::int(0),
            (Some(offset), WindowFrameUnits::Range) => self.bind(offset)?,
            (Some(offset), _) => self.count(offset)?,
        };
        if !offset.columns().is_empty() || offset.is_volatile() {
            return Err(Error::refused("the offset of a window's frame is a constant or a parameter"));
        }
        match (units, written, order) {
            (WindowFrameUnits::Rows, ..) => Ok(Bound::Rows { offset, ahead }),
            (WindowFrameUnits::Groups, ..) | (_, None, _) => Ok(Bound::Groups { offset, ahead }),
            (_, _, [only]) => range(only, offset, ahead),
            _ => Err(Error::refused("RANGE with an offset needs exactly one value in the window's ORDER BY")),
        }
    }
}

fn range(order: &Ordering, offset: Expr, ahead: bool) -> Result<Bound> {
    let zero = Expr::value(ValueRef::Text("0"))?;
    let (value, offset) = match order.value.ty() {
        // A limit past the greatest int is no error.
        SqlType::Int => {
            let wide = Numeric { precision: Decimal::DIGITS_MAX, scale: 0, places: Places::Fixed };
            (cast(order.value.clone(), SqlType::Numeric(wide))?, offset)
        }
        SqlType::Numeric(_) | SqlType::Float => (order.value.clone(), offset),
        SqlType::Date | SqlType::Timestamp | SqlType::TimestampTz | SqlType::Interval => {
            (order.value.clone(), offset.coerce(SqlType::Interval)?)
        }
        other => {
            return Err(super::unsupported(format_args!("RANGE with an offset over {other}"), "use ROWS or GROUPS"));
        }
    };
    let offset = if offset.ty() == SqlType::Unknown { offset.coerce(value.ty())? } else { offset };
    let limit = call(if ahead == order.descending { "-" } else { "+" }, vec![value.clone(), offset.clone()])?;
    let ty = unify([value.ty(), limit.ty()], "RANGE")?;
    Ok(Bound::Range {
        key: value.coerce(ty)?.key()?,
        limit: limit.coerce(ty)?.key()?,
        valid: call(">=", vec![offset, zero])?,
    })
}

fn resolve(name: &str, arguments: Vec<Expr>, ignore_nulls: bool) -> Result<(WindowFunction, Vec<Expr>, SqlType)> {
    use SqlType::{Float, Int, Unknown};
    let types: Vec<SqlType> = arguments.iter().map(Expr::ty).collect();
    let count = |at: usize| arguments.get(at).map_or(Ok(Expr::int(1)), |count| count.clone().coerce(Int));
    Ok(match (name, &types[..]) {
        ("lag" | "lead", [_] | [_, Int | Unknown] | [_, Int | Unknown, _]) => {
            let default = arguments.get(2).cloned().unwrap_or(Expr::null(types[0]));
            let ty = unify([types[0], default.ty()], name)?;
            let arguments = vec![arguments[0].clone().coerce(ty)?, count(1)?, default.coerce(ty)?];
            (WindowFunction::Shift { ahead: name == "lead", ignore_nulls }, arguments, ty)
        }
        ("first_value" | "last_value", [_]) | ("nth_value", [_, Int | Unknown]) => {
            let value = typed(arguments[0].clone())?;
            (
                WindowFunction::Nth { from_end: name == "last_value", ignore_nulls },
                vec![value.clone(), count(1)?],
                value.ty(),
            )
        }
        _ if ignore_nulls => return Err(Error::refused(format!("`{name}` takes no IGNORE NULLS"))),
        ("row_number", []) => (WindowFunction::RowNumber, arguments, Int),
        ("rank", []) => (WindowFunction::Rank, arguments, Int),
        ("dense_rank", []) => (WindowFunction::DenseRank, arguments, Int),
        ("percent_rank", []) => (WindowFunction::PercentRank, arguments, Float),
        ("cume_dist", []) => (WindowFunction::CumulativeDistribution, arguments, Float),
        ("ntile", [Int | Unknown]) => (WindowFunction::Tile, vec![count(0)?], Int),
        _ => return Err(no_overload(name, &types)),
    })
}

impl<'a> Clauses<'a> {
    /// A definition sees only those before it.
    fn named(name: &ast::Ident, known: &'a [ast::NamedWindowDefinition]) -> Result<Self> {
        let names = || known.iter().map(|definition| &*definition.0.value);
        let at = names().position(|other| other == name.value);
        let at = at.ok_or_else(|| wasmgrid_model::unknown_name("window", &name.value, names()))?;
        match &known[at].1 {
            NamedWindowExpr::NamedWindow(other) => Self::named(other, &known[..at]),
            NamedWindowExpr::WindowSpec(spec) => Self::of(spec, &known[..at]),
        }
    }

    fn of(spec: &'a WindowSpec, known: &'a [ast::NamedWindowDefinition]) -> Result<Self> {
        let WindowSpec { window_name, partition_by, order_by, window_frame } = spec;
        let base = window_name.as_ref().map_or(Ok(Self::default()), |name| Self::named(name, known))?;
        let partition: Vec<_> = partition_by.iter().filter(|key| exclusion(key).is_none()).collect();
        if window_name.is_some()
            && (!partition.is_empty() || base.frame.is_some() || !base.order.is_empty() && !order_by.is_empty())
        {
            return Err(Error::refused(
                "a window may only add an order or a frame to the one that it names, which has no frame",
            ));
        }
        let excluded = partition_by.first().and_then(exclusion);
        refuse_any(&[(excluded.is_some() && window_frame.is_none(), "EXCLUDE with no frame")])?;
        Ok(Self {
            partition: [base.partition, partition].concat(),
            order: if order_by.is_empty() { base.order } else { order_by },
            frame: window_frame.as_ref().map(|frame| (frame, excluded.unwrap_or(Exclusion::Nothing))),
        })
    }
}

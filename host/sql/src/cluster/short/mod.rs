//! Answers a small query on the thread that has it, with no lanes and no hand-off.
//!
//! This is only an attempt. A query that is slow, large or failing here is run in the usual way, which also words its error.

mod lane;
mod partition;
mod spread;

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use wasmgrid_expr::{Expr, Function, SqlType};
use wasmgrid_net::message::AsOf;

pub use self::partition::{from_partition, only_partition};
pub use self::spread::{from_all_nodes, serve};
use super::ask::Ask;
use crate::plan::{Op, Plan};

/// These two bound the stack that an attempt needs.
const TEXT_BYTES_MAX: usize = 1024;
const OPERATORS_MAX: usize = 16;
/// How long an attempt waits for other nodes. It is not listed and cannot be cancelled, so that is not long.
const WAIT_MAX: Duration = Duration::from_millis(50);
/// After an attempt on all nodes has come to nothing, the plan makes none for this many runs.
const RUNS_SKIPPED: u8 = 16;

/// Which attempts a plan is fit for.
#[derive(Default)]
pub struct Shortness {
    /// Whether every step is quick on few rows.
    is_quick: bool,
    /// Whether it also reads few rows in all, in one stage.
    is_narrow: bool,
    runs_to_skip: AtomicU8,
}

impl Shortness {
    pub fn of(plan: &Plan, is_narrow: bool) -> Self {
        let is_quick = is_quick(plan);
        Self { is_quick, is_narrow: is_quick && is_narrow, runs_to_skip: AtomicU8::new(0) }
    }

    /// Whether this run should try [`from_all_nodes`].
    fn take_turn(&self) -> bool {
        self.is_narrow && self.runs_to_skip.fetch_update(Relaxed, Relaxed, |runs| runs.checked_sub(1)).is_err()
    }

    fn failed(&self) {
        self.runs_to_skip.store(RUNS_SKIPPED, Relaxed);
    }
}

/// One that names its moment is part of something longer.
fn may_be_short(ask: &Ask) -> bool {
    ask.as_of == AsOf::Now
        && ask.text.len().max(ask.parameter_bytes() / 2) <= TEXT_BYTES_MAX
        && ask.caller.timeout >= WAIT_MAX
}

/// A function of text can be slow on one row.
fn is_quick(plan: &Plan) -> bool {
    let is_long = |ty| matches!(ty, SqlType::Unknown | SqlType::Text | SqlType::Bytes | SqlType::Array(_));
    let is_slow = &mut |expr: &Expr| match expr {
        Expr::Call(Function::Builtin(_), arguments, ty) => is_long(*ty) || arguments.iter().map(Expr::ty).any(is_long),
        _ => false,
    };
    plan.nodes().count() <= OPERATORS_MAX
        && plan.nodes().all(|node| {
            !matches!(node.op, Op::View(..) | Op::Expand(_) | Op::Recursive(..))
                && !node.op.exprs().into_iter().any(|expr| expr.any(is_slow))
        })
}

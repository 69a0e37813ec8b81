//! Where a join runs, and which of its sides travel.

use wasmgrid_expr::Expr;
use wasmgrid_model::GroupId;

use super::layout::{Layout, Place};
use super::place::{Placed, Placer};
use crate::plan::{Join, JoinKey, JoinKind, Method, Op, Plan, Route, conjuncts};

/// A side with more rows than this goes to every node only if nothing else will do.
const BROADCAST_ROWS_MAX: f64 = 1_000_000.0;

impl Placer<'_> {
    /// Gives a join its inputs.
    pub(super) fn join(&mut self, plan: &mut Plan, mut left: Placed, mut right: Placed) -> Place {
        let Op::Join(join) = &mut plan.op else { return Place::Single };
        if join.kind == JoinKind::Inner && matches!(left.1, Place::Anywhere) && matches!(right.1, Place::Spread(_)) {
            swap(join, &mut left, &mut right);
        }
        let verdict = self.verdict(join, &left, &right);
        let how = if verdict.is_ok() { "local" } else { "shuffled" };
        self.joins.push(format!(
            "{}: {how}, as {}",
            self.labels.join(join),
            verdict.as_ref().unwrap_or_else(|why| why)
        ));
        if verdict.is_err() {
            (left, right) = self.bring(join, left, right);
        }
        let ((left, first), (mut right, second)) = (left, right);
        let place = match (first, second) {
            (Place::Spread(first), Place::Spread(second)) if join.kind.pairs() => Place::Spread(
                first.padded(join.kind == JoinKind::Full).beside(second.padded(join.kind != JoinKind::Inner)),
            ),
            (Place::Spread(first), Place::Anywhere) => {
                let keys = if join.kind == JoinKind::Inner { keys(join, &right) } else { Vec::new() };
                // The lanes of a node share one table.
                if join.method == Method::BuildRight && !matches!(right.op, Op::Keep(..)) {
                    right = right.keep(self.labels.id());
                }
                Place::Spread(first.copied(keys.iter().map(|key| (key.right.clone(), &key.left))))
            }
            (Place::Anywhere, second) => second,
            (first, _) => first,
        };
        plan.inputs = vec![left, right];
        place
    }

    /// Why the join can run where its sides are, or why not.
    fn verdict(&self, join: &Join, (_, left): &Placed, (plan, right): &Placed) -> Result<String, String> {
        let name = |group: GroupId| self.map.group(group).map_or("", |group| &group.name);
        let (first, second) = match (left, right) {
            (Place::Anywhere, Place::Anywhere) => return Ok("both sides are replicated".to_owned()),
            (Place::Anywhere | Place::Single, Place::Anywhere | Place::Single) => {
                return Ok("both sides are on the coordinator".to_owned());
            }
            (Place::Spread(_), Place::Anywhere) if join.kind != JoinKind::Full => {
                return Ok("one side is replicated".to_owned());
            }
            (Place::Anywhere, _) | (_, Place::Anywhere) => {
                return Err("it keeps rows of the replicated side, whose matches may be in any partition".to_owned());
            }
            (Place::Spread(first), Place::Spread(second)) => (first, second),
            _ => return Err("the rows of one side have left their partitions".to_owned()),
        };
        let mut keys = keys(join, plan);
        // An affinity key is never null, so a row in another partition makes the test of an `ANY` false.
        if let (JoinKind::Mark(_, Some(test)), Some(_)) = (&join.kind, first.group) {
            let of_test = conjuncts(test.clone()).into_iter().filter_map(|part| JoinKey::of(&part, &plan.column_set()));
            keys.extend(of_test.map(|key| JoinKey { nulls_match: true, ..key }));
        }
        match (first.group, second.group, first.meets(second, &keys)) {
            (Some(group), _, true) => Ok(format!("both sides are colocated in group `{}`", name(group))),
            (None, _, true) => Ok("both sides are already dealt out by its key".to_owned()),
            (Some(a), Some(b), _) if a != b => Err(format!("groups `{}` and `{}` are not colocated", name(a), name(b))),
            (Some(_), Some(_), _) => Err("it does not equate the two sides' affinity columns, uncast".to_owned()),
            _ => Err("the rows of one side have left their partitions".to_owned()),
        }
    }

    /// Moves the sides, in the way that sends the fewest rows.
    fn bring(&mut self, join: &mut Join, mut left: Placed, mut right: Placed) -> (Placed, Placed) {
        if join.kind == JoinKind::Inner && left.0.rows < right.0.rows {
            swap(join, &mut left, &mut right);
        }
        let (keys, nodes) = (keys(join, &right.0), self.map.members.len() as f64);
        let whole = right.0.rows * nodes * if right.0.rows > BROADCAST_ROWS_MAX { 10.0 } else { 1.0 };
        let is_full = join.kind == JoinKind::Full;
        let dealt = left.0.rows + right.0.rows;
        let by_column = |key: &JoinKey| !crate::plan::ExprExt::columns(&key.left).is_empty();
        if keys.iter().any(by_column) && (dealt < whole || is_full && dealt > 1000.0) {
            let (first, second) = keys.into_iter().map(|key| (key.left, key.right)).unzip();
            return (self.deal(left, first), self.deal(right, second));
        }
        if is_full || !matches!(left.1, Place::Spread(_)) {
            return ((self.gather(left), Place::Single), (self.gather(right), Place::Single));
        }
        join.method = Method::BuildRight;
        (left, (self.exchange(right, Route::Broadcast), Place::Anywhere))
    }

    fn deal(&mut self, side: Placed, keys: Vec<Expr>) -> Placed {
        let wanted = Layout::by(None, keys.clone());
        let itself: Vec<_> =
            keys.iter().map(|key| JoinKey { left: key.clone(), right: key.clone(), nulls_match: true }).collect();
        match &side.1 {
            Place::Spread(layout) if layout.meets(&wanted, &itself) => side,
            _ => (self.exchange(side, Route::Hash(keys)), Place::Spread(wanted)),
        }
    }
}

fn keys(join: &Join, right: &Plan) -> Vec<JoinKey> {
    let columns = right.column_set();
    join.condition.iter().filter_map(|condition| JoinKey::of(condition, &columns)).collect()
}

/// Turns an inner join around, and has it hold its new right side.
fn swap(join: &mut Join, left: &mut Placed, right: &mut Placed) {
    std::mem::swap(left, right);
    join.method = if left.0.rows * 100.0 < right.0.rows { Method::BuildLeft } else { Method::BuildRight };
}

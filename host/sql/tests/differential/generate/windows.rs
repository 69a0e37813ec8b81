//! Window functions and their frames.

use super::Generator;
use super::scope::{Scope, Windows};
use crate::tree::Node;
use crate::values::Ty;

/// Over more rows than this, PostgreSQL is too slow with a frame whose start moves.
const FRAMED_ROWS_MAX: usize = 2000;

impl Generator<'_> {
    pub fn window(&mut self, scope: &Scope, ty: Ty, depth: u8) -> Option<Node> {
        let (windows, inside) = (scope.windows.as_ref()?, scope.without_windows());
        let may_count = !(scope.ties.repeats && windows.counted.get());
        let counting = u32::from(may_count);
        let role =
            self.weighted(&[(45, "aggregate"), (15, "peers"), (38 * counting, "position"), (3 * counting, "sequence")]);
        let (role, form) = [role, "aggregate"].into_iter().find_map(|role| Some((role, self.form(role, ty)?)))?;
        let counts = matches!(role, "position" | "sequence") || role == "aggregate" && may_count && self.chance(40);
        windows.counted.set(windows.counted.get() || counts);
        let suffix = match role {
            "sequence" => self.order(&inside, true),
            "aggregate" => {
                let filter = self.aggregate_filter(&Scope { ungrouped: None, ..inside.clone() });
                Node::syntax("@0@1", [filter, self.over(&inside, windows, counts)])
            }
            _ => self.over(&inside, windows, counts),
        };
        Some(self.fill(form, &inside, ty, depth, Some(suffix)))
    }

    /// If the function `counts` rows, no two that differ are peers.
    fn over(&mut self, scope: &Scope, windows: &Windows, counts: bool) -> Node {
        let framed = scope.rows <= FRAMED_ROWS_MAX && self.chance(55);
        let (order, frame) = match self.rng.u8(..3) {
            0 if framed && !counts => self.range(scope),
            _ => {
                let shared = windows.shared.borrow().clone().filter(|_| !counts && self.chance(40));
                let order = shared.unwrap_or_else(|| self.order(scope, counts));
                let is_sorted = !order.children[1].children.is_empty();
                let unit = self.weighted(&[
                    (6 * u32::from(counts), "rows"),
                    (3 * u32::from(is_sorted), "groups"),
                    (1, "range"),
                ]);
                let offsets: &[&str] = if unit == "range" { &[] } else { &["1", "1", "2", "0", "3"] };
                *windows.shared.borrow_mut() = Some(order.clone());
                (order, self.frame(unit, offsets))
            }
        };
        let frame = Node::list(" @0", framed.then_some(frame));
        if self.chance(85) {
            return Node::syntax(" over (@0@1)", [order, frame]);
        }
        let name = self.name("w");
        let (definition, call) = match self.chance(50) {
            true => (Node::syntax(format!("{name} as (@0@1)"), [order, frame]), Node::word(format!(" over {name}"))),
            false => {
                (Node::syntax(format!("{name} as (@0)"), [order]), Node::syntax(format!(" over ({name}@0)"), [frame]))
            }
        };
        windows.named.borrow_mut().push(definition);
        call
    }

    fn partitions(&mut self, scope: &Scope) -> Node {
        let count = self.weighted(&[(4, 0), (5, 1), (1, 2)]);
        Node::list("partition by @0 ", self.several(count, count, |this| this.key(scope)))
    }

    fn order(&mut self, scope: &Scope, total: bool) -> Node {
        let mut keys = self.sort_keys(scope, 0, 2, "order by @0");
        keys.children.extend(scope.ties.keys.iter().filter(|_| total).map(|key| self.directed(key.clone())));
        Node::syntax("@0@1", [self.partitions(scope), keys])
    }

    /// A frame that reaches as far as a distance from the row's one sort key.
    fn range(&mut self, scope: &Scope) -> (Node, Node) {
        let ty = self.weighted(&[(5, Ty::Int), (2, Ty::Decimal), (2, Ty::Float), (1, Ty::Date), (1, Ty::Instant)]);
        let offsets: &[&str] = match ty {
            Ty::Int => &["1", "2", "0", "5", "9223372036854775807"],
            Ty::Decimal | Ty::Float => &["1", "0.5", "0", "1.25", "0.001"],
            _ => &["interval '1 day'", "interval '1 month'", "interval '36 hours'", "'1 year'"],
        };
        let key = self.value(scope, ty, 0).key();
        let keys = Node::syntax("order by @0", [self.directed(key)]);
        (Node::syntax("@0@1", [self.partitions(scope), keys]), self.frame("range", offsets))
    }

    fn frame(&mut self, unit: &str, offsets: &[&str]) -> Node {
        let places: &[usize] = if offsets.is_empty() { &[0, 2, 4] } else { &[0, 1, 1, 2, 3, 3, 4] };
        let mut ends = [self.pick(&places[..places.len() - 1]), self.pick(&places[1..])];
        ends.sort_unstable();
        let [start, end] = ends.map(|place| match place {
            0 => "unbounded preceding".into(),
            1 => format!("{} preceding", self.pick(offsets)),
            2 => "current row".into(),
            3 => format!("{} following", self.pick(offsets)),
            _ => "unbounded following".to_owned(),
        });
        let text = match ends[1] == 2 && self.chance(50) {
            true => format!("{unit} {start}@0"),
            false => format!("{unit} between {start} and {end}@0"),
        };
        let excluded = self.maybe(25, |this| Node::word(this.pick(&["current row", "group", "ties", "no others"])));
        Node::syntax(text, [Node::list(" exclude @0", excluded)])
    }
}

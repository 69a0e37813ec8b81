//! One `SELECT`.

use std::rc::Rc;

use super::Generator;
use super::from::Relation;
use super::groups::Groups;
use super::queries::{Place, Query};
use super::scope::{Column, Output, Scope, names};
use crate::tree::{Kind, Node};
use crate::values::Ty;

#[derive(Clone, Copy, PartialEq)]
enum Repeats {
    Kept,
    Distinct,
    DistinctOn,
}

impl Generator<'_> {
    /// `scope` is the query's own, with no columns yet.
    pub fn select(&mut self, scope: &Scope, outputs: &[Output], place: Place) -> Query {
        self.selects -= 1;
        if self.chance(3) {
            let items = self.items(scope, outputs, vec![None; outputs.len()]);
            let filter = Node::list(" where @0", self.maybe(30, |this| this.condition(scope)));
            return Query { node: Node::new(Kind::Query, "select @0@1", [items, filter]), rows: 1 };
        }
        let (relation, pairings) = self.sources(scope);
        let inside = self.enter(scope, &relation);
        let filter = Node::list(" where @0", self.filter(&inside, pairings));
        if place == Place::Shown && self.chance(12) {
            return self.star(relation, filter);
        }
        let is_total = self.chance(if place == Place::OneRow { 55 } else { 12 });
        let is_grouped = is_total || self.chance(25);
        let Groups { clause, scope: mut after, items } = match is_grouped {
            true if is_total => self.total(&inside, outputs),
            true => self.groups(&inside, &relation, outputs),
            false => Groups { clause: Node::list("", []), scope: inside.clone(), items: vec![None; outputs.len()] },
        };
        if is_grouped {
            self.lend_aggregate(&inside, &mut after);
        }
        let having = Node::list(" having @0", self.maybe(if is_grouped { 30 } else { 0 }, |this| this.lenient(&after)));
        after.windows = self.maybe(if is_total { 4 } else { 20 }, |_| Rc::default());
        let items = self.items(&after, outputs, items);
        let source = Node::syntax(" from @0@1@2@3", [relation.node, filter, clause, having]);
        // Without an aggregate, a select list does not make one group.
        let has_one_row = is_total && items.children[0].children[0].kind == Kind::Aggregate(outputs[0].ty);
        let place = if place == Place::OneRow && has_one_row { Place::Table } else { place };
        let node = self.finish(&after, outputs, place, items, source);
        Query { node, rows: if has_one_row { 1 } else { relation.rows } }
    }

    /// Lets subqueries of a grouped query use one of its aggregates, as if it were a key.
    fn lend_aggregate(&mut self, ungrouped: &Scope, grouped: &mut Scope) {
        if self.chance(3)
            && let Some(column) = self.column(&ungrouped.columns, |column| column.ty == Ty::Int)
        {
            let node = Node::syntax(self.pick(&["max(@0)", "count(@0)"]), [column]);
            grouped.columns.push(Column { node, ty: Ty::Int, name: "an aggregate".into(), table: None, stored: false });
        }
    }

    fn items(&mut self, scope: &Scope, outputs: &[Output], given: Vec<Option<Node>>) -> Node {
        let item = |(output, given): (&Output, Option<Node>)| {
            let value = given.unwrap_or_else(|| self.expression(scope, output.ty));
            Node::syntax(format!("@0 as {}", output.name), [value]).with_id(output.item)
        };
        Node::list("@0", outputs.iter().zip(given).map(item))
    }

    fn star(&mut self, relation: Relation, filter: Node) -> Query {
        let items = self.several(1, 2, |this| match this.pick(&relation.columns) {
            _ if this.chance(60) => Node::word("*"),
            column if this.chance(50) => column.node,
            column => Node::word(format!("{}.*", column.table.unwrap())),
        });
        let text = self.pick(&["select @0 from @1@2", "select all @0 from @1@2", "select distinct @0 from @1@2"]);
        Query {
            node: Node::new(Kind::Query, text, [Node::list("@0", items), relation.node, filter]),
            rows: relation.rows,
        }
    }

    /// Adds what follows the select list's values: `QUALIFY`, `DISTINCT`, `ORDER BY` and `LIMIT`.
    fn finish(&mut self, scope: &Scope, outputs: &[Output], place: Place, items: Node, source: Node) -> Node {
        let named = |scope: &Scope| Node::list(" window @0", scope.windows.iter().flat_map(|it| it.named.take()));
        if scope.windows.is_some() && matches!(place, Place::Table | Place::Shown) && self.chance(15) {
            let tested = self.window(scope, Ty::Int, 0);
            let text = self.pick(&["@0 = 1", "@0 <= 2", "@0 > 1"]);
            if let Some(test) = tested.map(|tested| Node::syntax(text, [tested])) {
                let parts = [items, source, named(scope), test, names("@0", outputs)];
                let node = Node::new(Kind::Query, "select @0@1@2 qualify @3", parts);
                return node.or_for_postgres("select @4 from (select @0, @3 as kept@1@2) qualified where kept");
            }
        }
        let (may_merge, may_sort) = (place != Place::Shown, !matches!(place, Place::Shown | Place::Unsorted));
        let weights = [
            (84, Repeats::Kept),
            (11 * u32::from(may_merge), Repeats::Distinct),
            (5 * u32::from(may_sort), Repeats::DistinctOn),
        ];
        let repeats = self.weighted(&weights);
        let count = if repeats == Repeats::DistinctOn { self.rng.usize(1..=2) } else { 0 };
        let on = self.several(count, count, |this| this.key(scope));
        let leading = on.iter().map(|key| key.clone().following(key.id)).collect();
        let tail = self.tail(Some(scope).filter(|_| repeats != Repeats::Distinct), outputs, place, leading);
        let distinct = match repeats {
            Repeats::Distinct => Node::list("@0 ", [Node::word("distinct")]),
            _ => Node::list("distinct on (@0) ", on),
        };
        let body = Node::syntax("select @0@1@2@3", [distinct, items, source, named(scope)]);
        tail.after(body)
    }
}

//! `GROUP BY`, and aggregates.

use std::rc::Rc;

use super::Generator;
use super::from::Relation;
use super::scope::{Column, Output, Scope, Ties};
use crate::tree::{Kind, Node, new_id};
use crate::values::Ty;

pub struct Groups {
    pub clause: Node,
    /// The scope after grouping.
    pub scope: Scope,
    /// For each output, the key that it must be, if any.
    pub items: Vec<Option<Node>>,
}

impl Generator<'_> {
    /// All the rows as one group.
    pub fn total(&mut self, scope: &Scope, outputs: &[Output]) -> Groups {
        let clause = Node::list(" group by @0", self.maybe(4, |_| Node::word("()")));
        Groups { clause, scope: grouped(scope, Vec::new()), items: vec![None; outputs.len()] }
    }

    pub fn groups(&mut self, scope: &Scope, relation: &Relation, outputs: &[Output]) -> Groups {
        match self.rng.u8(..10) {
            0 | 1 => self.grouping_sets(scope, outputs),
            2 if !relation.keyed.is_empty() => {
                let (key, columns) = self.pick(&relation.keyed);
                let mut groups = self.plain_groups(scope, outputs, key);
                groups.scope.columns.extend(columns);
                groups
            }
            _ => self.plain_groups(scope, outputs, Vec::new()),
        }
    }

    fn plain_groups(&mut self, scope: &Scope, outputs: &[Output], mut keys: Vec<Column>) -> Groups {
        let mut written: Vec<Node> = keys.iter().map(|key| key.node.clone().key()).collect();
        let mut items = Vec::new();
        for (position, output) in (1..).zip(outputs) {
            let may_be_key = !matches!(output.ty, Ty::Interval | Ty::Approximate);
            let key = self.maybe(if may_be_key { 45 } else { 0 }, |this| this.group_key(scope, output.ty));
            items.push(key.as_ref().map(|key| key.node.clone()));
            written.extend(key.as_ref().map(|key| match self.rng.u8(..6) {
                0 => Node::word(position.to_string()).following(output.item),
                1 if output.name.starts_with('c') => Node::word(&output.name).following(output.item),
                _ => key.node.clone().key(),
            }));
            keys.extend(key);
        }
        while keys.is_empty() || self.chance(25) {
            let ty = self.some_type(scope);
            let key = self.group_key(scope, ty);
            written.push(key.node.clone().key());
            keys.push(key);
        }
        let mut after = grouped(scope, keys);
        let tie = |(key, written): (&Column, &Node)| key.node.clone().key().following(written.id);
        after.ties = Ties { keys: after.columns.iter().zip(&written).map(tie).collect(), repeats: false };
        Groups { clause: Node::list(" group by @0", written), scope: after, items }
    }

    fn group_key(&mut self, scope: &Scope, ty: Ty) -> Column {
        let columns: Vec<_> = scope.columns.iter().filter(|column| column.ty == ty).collect();
        match self.rng.choice(columns) {
            Some(column) if self.chance(70) => Column { stored: false, ..column.clone() },
            _ => expression_key(self.value(scope, ty, 1), ty),
        }
    }

    /// Each key reads a column of its own. Otherwise one could be part of another, and be nulled without it.
    fn grouping_sets(&mut self, scope: &Scope, outputs: &[Output]) -> Groups {
        let count = self.rng.usize(1..=3);
        let columns = self.rng.choose_multiple(scope.columns.iter().filter(|it| it.table.is_some()), count);
        let mut keys = Vec::new();
        for column in columns {
            let alone =
                Scope { level: scope.level, columns: vec![column.clone()], rows: usize::MAX, ..Scope::default() };
            let computed = self.maybe(25, |this| this.value(&alone, column.ty, 1)).filter(|it| alone.is_read_by(it));
            let text = if computed.is_some() { "(@0)" } else { "@0" };
            let node = computed.unwrap_or_else(|| column.node.clone().with_id(new_id()));
            keys.push(expression_key(Node::new(Kind::SetKey, text, [node]).or_for_postgres("same(@0)"), column.ty));
        }
        let nodes: Vec<Node> = keys.iter().map(|key| key.node.clone()).collect();
        let all = |text| Node::list(text, nodes.iter().map(|node| Node::syntax("@0", [node.clone()])));
        let (first, rest) = (Node::syntax("@0", [nodes[0].clone()]), nodes[1..].to_vec());
        let clause = match self.rng.u8(..8) {
            0 | 1 => all(" group by rollup (@0)"),
            2 | 3 => all(" group by cube (@0)"),
            4 if !rest.is_empty() => {
                let text = self.pick(&[
                    " group by @0, rollup (@1)",
                    " group by rollup (@0), cube (@1)",
                    " group by rollup ((@1), @0)",
                ]);
                Node::syntax(text, [first, Node::list("@0", rest)])
            }
            _ => {
                let mut sets = self.several(1, 3, |this| {
                    let some: Vec<_> = nodes.iter().filter(|_| this.chance(45)).cloned().collect();
                    Node::syntax("(@0)", [Node::list("@0", some)])
                });
                match self.chance(50) {
                    true => sets.push(all("(@0)")),
                    false => sets.extend(nodes.iter().map(|node| Node::syntax("@0", [node.clone()]))),
                }
                Node::list(" group by grouping sets (@0)", sets)
            }
        };
        let tie =
            |node: &Node| ["@0", "grouping(@0)"].map(|text| Node::syntax(text, [node.clone()]).following(clause.id));
        let ties = Ties { keys: nodes.iter().flat_map(tie).collect(), repeats: true };
        let mut item = |output: &Output| self.column(&keys, |key| key.ty == output.ty).filter(|_| self.chance(50));
        let items = outputs.iter().map(&mut item).collect();
        Groups { clause, scope: Scope { ties, keys: nodes, ..grouped(scope, keys) }, items }
    }

    pub fn aggregate(&mut self, scope: &Scope, ungrouped: &Scope, ty: Ty, depth: u8) -> Option<Node> {
        if ty == Ty::Int && !scope.keys.is_empty() && self.chance(30) {
            let keys = Node::list("@0", self.several(1, 2, |this| this.pick(&scope.keys)));
            let call = Node::new(Kind::Value(ty), "grouping(@0)", [keys]);
            return Some(call.or_for_postgres("cast(grouping(@0) as bigint)"));
        }
        let role = if self.chance(70) { "aggregate" } else { "group" };
        let form = self.form(role, ty).or_else(|| self.form("group", ty))?;
        let outer = if self.chance(25) { ungrouped.outer.clone() } else { Vec::new() };
        let inside = Scope { outer, ..ungrouped.clone() };
        let filter = self.aggregate_filter(&inside);
        let mut node = self.fill(form, &inside, ty, depth, Some(filter));
        node.kind = Kind::Aggregate(ty);
        // One that reads only outer columns would belong to the outer query.
        (inside.is_read_by(&node) || !inside.outer_is_read_by(&node)).then_some(node)
    }

    pub fn aggregate_filter(&mut self, scope: &Scope) -> Node {
        Node::list(" filter (where @0)", self.maybe(18, |this| this.condition(scope)))
    }
}

fn expression_key(node: Node, ty: Ty) -> Column {
    Column { node, ty, name: String::new(), table: None, stored: false }
}

fn grouped(scope: &Scope, keys: Vec<Column>) -> Scope {
    Scope {
        columns: keys,
        ties: Ties { keys: Vec::new(), repeats: true },
        ungrouped: Some(Rc::new(scope.clone())),
        ..scope.clone()
    }
}

//! Conditions: of the shapes that planners look for, and on subqueries.

use super::Generator;
use super::queries::Place;
use super::scope::{Column, Scope};
use crate::tree::{AND, ATOM, COMPARE, IN, IS, Kind, NOT, Node, OR};
use crate::values::Ty;

const COMPARISONS: [&str; 7] = ["=", "<>", "<", "<=", ">", ">=", "!="];

impl Generator<'_> {
    pub fn condition(&mut self, scope: &Scope) -> Node {
        match self.rng.u8(..20) {
            0 => Node::test(AND, "@0 and @1", [self.condition(scope), self.condition(scope)]),
            1..5 => Node::test(OR, "@0 or @1", [self.condition(scope), self.condition(scope)]),
            5 => Node::test(NOT, "not @0", [self.condition(scope)]),
            6..16 if self.may_nest(scope) => self.subquery_test(scope),
            6..13 => {
                let form = self.form("filter", Ty::Bool).unwrap();
                self.fill(form, scope, Ty::Bool, 0, None)
            }
            _ => self.expression(scope, Ty::Bool),
        }
    }

    /// A condition that some rows are likely to meet.
    pub fn lenient(&mut self, scope: &Scope) -> Node {
        // One that reads no column of this query keeps every row or none.
        let (selects, mut condition) = (self.selects, self.condition(scope));
        if !scope.is_read_by(&condition) && self.chance(80) {
            self.selects = selects;
            condition = self.condition(scope);
        }
        match self.column(&scope.columns, |column| column.ty == Ty::Int).filter(|_| self.chance(25)) {
            Some(column) => Node::test(OR, "@0 or @1", [condition, Node::test(COMPARE, "@0 > 1", [column])]),
            None => condition,
        }
    }

    /// The condition of a `WHERE`, which in a subquery mostly ties it to an outer row.
    pub fn filter(&mut self, scope: &Scope, mut parts: Vec<Node>) -> Option<Node> {
        for percent in [70, 12] {
            parts.extend(self.maybe(percent, |this| this.pairing(&scope.columns, &scope.outer, 60)).flatten());
        }
        let percent = if parts.is_empty() { 35 } else { 20 } + if self.may_nest(scope) { 20 } else { 0 };
        parts.extend(self.maybe(percent, |this| this.lenient(scope)));
        self.rng.shuffle(&mut parts);
        parts.into_iter().reduce(|left, right| match self.chance(8) {
            true => Node::test(OR, "@0 or @1", [left, right]),
            false => Node::test(AND, "@0 and @1", [left, right]),
        })
    }

    /// Compares a column of each side: with `=` that often, and otherwise in any way.
    pub fn pairing(&mut self, left: &[Column], right: &[Column], equal: u32) -> Option<Node> {
        let (ints, keys) = (self.chance(70), self.chance(45));
        let is_number = |column: &Column| matches!(column.ty, Ty::Int | Ty::Decimal | Ty::Float);
        let is_key = |column: &Column| column.name == "k" || column.name.ends_with("id");
        let pairs = left.iter().flat_map(|left| right.iter().map(move |right| [left, right]));
        let pairs: Vec<_> = pairs.filter(|[a, b]| a.ty == b.ty || is_number(a) && is_number(b)).collect();
        let usual = |pair: &&[&Column; 2]| pair.iter().all(|it| !ints || it.ty == Ty::Int && (!keys || is_key(it)));
        let likely: Vec<_> = pairs.iter().filter(usual).collect();
        let pair = self.rng.choice(likely).or_else(|| self.rng.choice(&pairs))?;
        let mut sides = pair.map(|column| self.column(std::slice::from_ref(column), |_| true).unwrap());
        if pair[0].ty == Ty::Int && self.chance(10) {
            let text = self.pick(&["(@0 + 1)", "(@0 % 3)", "coalesce(@0, 1)", "nullif(@0, 2)", "(- @0)"]);
            sides[0] = Node::new(Kind::Value(Ty::Int), text, [sides[0].clone()]);
        }
        self.rng.shuffle(&mut sides);
        Some(match self.rng.u8(..4) {
            _ if self.chance(equal) => Node::test(COMPARE, "@0 = @1", sides),
            0 => Node::test(IS, self.pick(&["@0 is not distinct from @1", "@0 is distinct from @1"]), sides),
            1 => Node::test(IS, "@0 is not distinct from @1", sides),
            _ => Node::test(COMPARE, format!("@0 {} @1", self.pick(&COMPARISONS)), sides),
        })
    }

    pub fn subquery_test(&mut self, scope: &Scope) -> Node {
        if self.chance(30) {
            return self.exists(scope);
        }
        let width = if self.chance(20) { 2 } else { 1 };
        let types = self.several(width, width, |this| if this.chance(50) { Ty::Int } else { this.some_type(scope) });
        let comparison = self.pick(&COMPARISONS);
        let (binds, operator, place) = match self.rng.u8(..10) {
            0..3 => (IN, "in".into(), Place::Table),
            3..6 => (IN, "not in".into(), Place::Table),
            6..9 => (COMPARE, format!("{comparison} {}", self.pick(&["any", "all", "all", "some"])), Place::Table),
            _ => (COMPARE, comparison.into(), Place::OneRow),
        };
        let outputs: Vec<_> = types.iter().map(|&ty| self.output(ty)).collect();
        let query = self.query(scope, &outputs, place).node;
        let mut cells = outputs.iter().map(|output| {
            let ty = if self.chance(15) { self.narrower(output.ty) } else { output.ty };
            let depth = u8::from(self.chance(20));
            (self.value(scope, ty, depth), output.item)
        });
        let left = match width {
            1 => cells.next().unwrap().0,
            _ => Node::list("(@0)", cells.map(|(cell, item)| Node::syntax("@0", [cell]).following(item))),
        };
        Node::test(binds, format!("@0 {operator} (@1)"), [left, query])
    }

    /// Whether any row is left does not depend on their order.
    fn exists(&mut self, scope: &Scope) -> Node {
        let output = self.output(Ty::Int);
        let skip =
            self.maybe(15, |this| this.pick(&[" offset 1", " offset 2", " limit 1", " limit 0", " limit 1 offset 1"]));
        let query = self.query(scope, &[output], if skip.is_some() { Place::Unsorted } else { Place::Table });
        let test = Node::test(ATOM, "exists (@0@1)", [query.node, Node::list("@0", skip.map(Node::word))]);
        if self.chance(40) { Node::test(NOT, "not @0", [test]) } else { test }
    }

    /// A type that becomes this one where the two meet.
    pub fn narrower(&mut self, ty: Ty) -> Ty {
        match ty {
            Ty::Decimal => Ty::Int,
            Ty::Float => self.pick(&[Ty::Int, Ty::Decimal]),
            Ty::Instant => self.pick(&[Ty::Date, Ty::Timestamp]),
            _ => ty,
        }
    }
}

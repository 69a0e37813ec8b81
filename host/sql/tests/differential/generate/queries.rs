//! Whole queries: `WITH`, set operations, `VALUES`, `ORDER BY` and `LIMIT`.

use super::Generator;
use super::scope::{Column, Cte, Output, Scope, names};
use crate::tree::{Kind, LOOSE, Node};
use crate::values::Ty;

const UNION: u8 = 1;
const INTERSECT: u8 = 2;

pub struct Query {
    pub node: Node,
    pub rows: usize,
}

/// Where a query stands, which decides what it must and may do.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// The whole query, whose order is checked if it has one.
    Result,
    /// The whole query, whose columns are never sorted or compared, and so may be of any type.
    Shown,
    Table,
    /// A table with no `ORDER BY` or `LIMIT`, which its user may add.
    Unsorted,
    /// A table in one certain order.
    Sorted,
    OneRow,
}

/// `ORDER BY` and `LIMIT`.
pub struct Tail(Node);

impl Tail {
    pub fn after(self, mut body: Node) -> Node {
        if self.0.children.is_empty() {
            body.kind = Kind::Query;
            return body;
        }
        Node::new(Kind::Query, "@0@1", [body, self.0]).binding(LOOSE)
    }
}

impl Generator<'_> {
    /// A query inside `scope`.
    pub fn query(&mut self, scope: &Scope, outputs: &[Output], place: Place) -> Query {
        let mut scope = scope.nested();
        let percent = if scope.level == 1 { 20 } else { 6 };
        if self.selects < 2 || !self.chance(percent) {
            return self.body(&scope, outputs, place);
        }
        self.selects -= 1;
        let (mut definitions, recursive) = (Vec::new(), self.chance(30));
        while definitions.is_empty() || self.selects > 0 && self.chance(25) {
            let (cte, body) =
                if recursive && definitions.is_empty() { self.recursion(&scope) } else { self.cte(&scope) };
            let listed = names("(@0)", if recursive || self.chance(20) { &cte.outputs } else { &[] });
            let kept = self.pick(&["", "", "", "", "materialized ", "not materialized "]);
            definitions.push(Node::syntax(format!("{}@0 as {kept}(@1)", cte.name), [listed, body]));
            scope.ctes.push(cte);
        }
        self.selects += 1;
        let with = Node::list(if recursive { "with recursive @0 " } else { "with @0 " }, definitions);
        let Query { node, rows } = self.body(&scope, outputs, place);
        Query { node: Node::new(Kind::Query, "@0@1", [with, node]).binding(LOOSE), rows }
    }

    fn body(&mut self, scope: &Scope, outputs: &[Output], place: Place) -> Query {
        let Query { node, rows } = match self.rng.u8(..100) {
            _ if place == Place::Shown => return self.select(scope, outputs, place),
            0..20 if self.selects >= 2 => self.set_operation(scope, outputs),
            20..24 if scope.level > 1 => self.rows(scope, outputs),
            _ => return self.select(scope, outputs, place),
        };
        Query { node: self.tail(None, outputs, place, Vec::new()).after(node), rows }
    }

    fn set_operation(&mut self, scope: &Scope, outputs: &[Output]) -> Query {
        let operators = [(6, "union all"), (4, "union"), (1, "union distinct"), (2, "except"), (3, "except all")];
        let (operator, binds) = match self.chance(22) {
            true => (self.pick(&["intersect", "intersect all"]), INTERSECT),
            false => (self.weighted(&operators), UNION),
        };
        let mut sides = [outputs.to_vec(), outputs.to_vec()];
        for output in &mut sides[self.rng.usize(..2)] {
            output.ty = if self.chance(30) { self.narrower(output.ty) } else { output.ty };
        }
        // Each side gets at least one `SELECT`.
        self.selects -= 1;
        let [left, right] = sides.map(|outputs| {
            let place = if self.chance(75) { Place::Unsorted } else { Place::Table };
            let side = self.body(scope, &outputs, place);
            self.selects += 1;
            side
        });
        self.selects -= 1;
        let node = Node::new(Kind::Query, format!("@0 {operator} @1"), [left.node, right.node]).binding(binds);
        Query { node, rows: left.rows + right.rows }
    }

    fn rows(&mut self, scope: &Scope, outputs: &[Output]) -> Query {
        let mut first = true;
        let rows = self.several(1, 4, |this| {
            let cells = outputs.iter().map(|output| {
                let ty = if !first && this.chance(25) { this.narrower(output.ty) } else { output.ty };
                Node::syntax("@0", [this.value(scope, ty, 0)]).with_id(output.item)
            });
            let row = Node::list("(@0)", cells);
            first = false;
            row
        });
        let (count, text) = (rows.len(), format!("select * from (values @0) {}@1", self.name("t")));
        Query { node: Node::new(Kind::Query, text, [Node::list("@0", rows), names("(@0)", outputs)]), rows: count }
    }

    fn cte(&mut self, scope: &Scope) -> (Cte, Node) {
        let outputs = self.outputs();
        let Query { node, rows } = self.query(scope, &outputs, Place::Table);
        (Cte { name: self.name("r"), outputs, rows }, node)
    }

    /// It ends because it counts its steps, or because `UNION` finds nothing new among a few numbers.
    fn recursion(&mut self, scope: &Scope) -> (Cte, Node) {
        let (name, alias, scope) = (self.name("r"), self.name("t"), scope.nested());
        let ty = self.pick(&[Ty::Int, Ty::Int, Ty::Text, Ty::Bool, Ty::Float, Ty::Date, Ty::Decimal]);
        let outputs = vec![self.output(Ty::Int), self.output(ty)];
        let [step, carried] =
            [0, 1].map(|at| Column::new(Some(&alias), &outputs[at].name, outputs[at].ty, scope.level));
        let (counter, cast) = (format!("{alias}.{}", step.name), ty.name());

        let start = self.table(&scope, false);
        let inside = self.enter(&scope, &start);
        let first = [self.value(&inside, ty, 0), start.node, Node::list(" where @0", self.filter(&inside, Vec::new()))];
        let first = Node::syntax(format!("select cast(0 as bigint), cast(@0 as {cast}) from @1@2"), first);

        let other = self.table(&scope, false);
        let mut inside = self.enter(&Scope { rows: scope.rows * 20, ..scope.clone() }, &other);
        let on = self.pairing(&[step.clone(), carried.clone()], &other.columns, 90).unwrap();
        let join = self
            .maybe(65, |this| Node::syntax(this.pick(&[" join @0 on @1", " left join @0 on @1"]), [other.node, on]));
        inside.columns.retain(|_| join.is_some());
        inside.columns.extend([step, carried.clone(), carried.clone(), carried]);
        let filter = Node::list(" and (@0)", self.maybe(25, |this| this.condition(&inside)));
        let is_closure = ty == Ty::Int && self.chance(40);
        let (union, next) = match is_closure {
            true => ("union", format!("select {counter}, (@0) % 4 from {name} {alias}@1 where true@2")),
            false => {
                let next =
                    format!("select {counter} + 1, cast(@0 as {cast}) from {name} {alias}@1 where {counter} < 2@2");
                (self.pick(&["union", "union all"]), next)
            }
        };
        let next = Node::syntax(next, [self.value(&inside, ty, 1), Node::list("@0", join), filter]);
        let items = outputs.iter().map(|output| Node::word("").with_id(output.item));
        (
            Cte { name, outputs: outputs.clone(), rows: 25 },
            Node::syntax(format!("@0 {union} @1"), [first, next].into_iter().chain(items)),
        )
    }

    /// Without a `scope`, only outputs can be sort keys. `leading` are the keys of a `DISTINCT ON`.
    pub fn tail(&mut self, scope: Option<&Scope>, outputs: &[Output], place: Place, leading: Vec<Node>) -> Tail {
        let must_sort = !leading.is_empty() || matches!(place, Place::Sorted | Place::OneRow);
        let percent = match place {
            Place::Shown | Place::Unsorted => 0,
            Place::Result => 65,
            _ => 22,
        };
        if !must_sort && !self.chance(percent) {
            return Tail(Node::list("", []));
        }
        let has_ties = !must_sort && self.chance(15);
        let mut keys: Vec<Node> = leading.into_iter().map(|key| self.directed(key)).collect();
        keys.extend(self.several(usize::from(has_ties), 2, |this| {
            let key = match scope {
                Some(scope) if this.chance(60) => this.key(scope),
                _ => Node::word(this.pick(outputs).name),
            };
            this.directed(key)
        }));
        if !has_ties {
            keys.extend(self.tie_breakers(scope, outputs));
        }
        let limit = match place {
            Place::OneRow => Some(self.one_row()),
            _ => self.maybe(if place == Place::Result { 40 } else { 80 }, |this| this.limit(has_ties)),
        };
        let kind = if place == Place::Result && !has_ties { Kind::ResultOrder } else { Kind::Syntax };
        let order = Node::new(kind, "@0@1", [Node::list(" order by @0", keys), Node::list(" @0", limit)]);
        Tail(if must_sort { Node::syntax("@0", [order]) } else { Node::list("@0", [order]) })
    }

    /// Keys after which only rows that look alike in the result are tied.
    fn tie_breakers(&mut self, scope: Option<&Scope>, outputs: &[Output]) -> Vec<Node> {
        let by_position = self.chance(25);
        let key = |(position, output): (usize, &Output)| {
            Node::word(if by_position { position.to_string() } else { output.name.clone() }).following(output.item)
        };
        let mut keys = match scope {
            Some(scope) if !scope.ties.repeats && scope.ungrouped.is_none() && self.chance(30) => {
                scope.ties.keys.clone()
            }
            _ => (1..).zip(outputs).map(key).collect(),
        };
        self.rng.shuffle(&mut keys);
        keys.into_iter().map(|key| self.directed(key)).collect()
    }

    fn one_row(&mut self) -> Node {
        let usual = [(30, "limit 1"), (8, "limit 1 offset 1"), (5, "fetch first row only"), (1, "limit 2")];
        Node::word(self.weighted(&usual))
    }

    fn limit(&mut self, has_ties: bool) -> Node {
        let forms: &[&str] = match has_ties {
            true => &["fetch first @0 rows with ties", "fetch next row with ties"],
            false => &[
                "limit @0",
                "limit @0",
                "limit @0",
                "limit @0 offset @1",
                "offset @1 limit @0",
                "offset @1",
                "limit all offset @1",
                "limit null",
                "limit @0 + 1",
                "fetch first @0 rows only",
                "offset @1 rows fetch next @0 rows only",
            ],
        };
        let text = self.pick(forms);
        let counts =
            [self.small(&["1", "2", "3", "1", "2", "3", "5", "8", "0"]), self.small(&["1", "1", "2", "0", "3"])];
        Node::syntax(text, counts)
    }
}

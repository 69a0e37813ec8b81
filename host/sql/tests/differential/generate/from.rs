//! Tables, subqueries and joins.

use super::Generator;
use super::queries::Place;
use super::scope::{Column, Output, Scope, Ties, names};
use crate::tree::{AND, Kind, Node, OR};
use crate::values::Ty;

/// No more is joined once there are this many rows, over all outer rows.
const ROWS_MAX: usize = 250;
/// More than a batch.
const MANY: usize = 9000;

pub struct Relation {
    pub node: Node,
    pub columns: Vec<Column>,
    /// What `*` stands for. A column of `USING` is there once.
    pub star: Vec<Output>,
    pub ties: Ties,
    /// Each table's key, and the columns that depend on it.
    pub keyed: Vec<(Vec<Column>, Vec<Column>)>,
    pub rows: usize,
    is_join: bool,
}

impl Generator<'_> {
    /// The items of a `FROM`, and the equalities that pair them in its `WHERE`.
    pub fn sources(&mut self, scope: &Scope) -> (Relation, Vec<Node>) {
        if scope.rows == 1 && self.rng.u32(..400) == 0 {
            return (self.many_rows(scope), Vec::new());
        }
        let joins = self.weighted(&[(if scope.level == 1 { 45 } else { 65 }, 0), (33, 1), (12, 2), (4, 3)]);
        let (mut left, mut pairings, mut listed) = (self.item(scope, joins == 0), Vec::new(), false);
        for _ in 0..joins {
            if scope.rows * left.rows > ROWS_MAX {
                break;
            }
            // A join after a comma would bind only its neighbour.
            listed |= self.chance(18);
            if listed {
                let right = self.right_side(scope, &left, true);
                pairings.extend(self.maybe(80, |this| this.pairing(&left.columns, &right.columns, 85)).flatten());
                left = joined(left, right, "@0, @1", None, &[]);
            } else {
                left = self.join(scope, left);
            }
        }
        (left, pairings)
    }

    /// The scope in which a relation's columns are visible, some of them also without their table's name.
    pub fn enter(&mut self, scope: &Scope, relation: &Relation) -> Scope {
        let count = |name: &str| relation.star.iter().filter(|output| output.name == name).count();
        let mut columns = relation.columns.clone();
        for output in relation.star.iter().filter(|output| count(&output.name) == 1) {
            let bare = Column::new(None, &output.name, output.ty, scope.level);
            match columns.iter().filter(|column| column.name == output.name).count() {
                1 if self.chance(15) => columns.push(bare),
                1 => {}
                _ => columns.extend([bare.clone(), bare]),
            }
        }
        let is_hidden = |column: &Column| match &column.table {
            None => count(&column.name) > 0,
            table => relation.columns.iter().any(|own| own.table == *table),
        };
        let outer = scope.outer.iter().filter(|column| !is_hidden(column)).cloned().collect();
        Scope { columns, outer, rows: scope.rows * relation.rows.max(1), ties: relation.ties.clone(), ..scope.clone() }
    }

    fn join(&mut self, scope: &Scope, left: Relation) -> Relation {
        let kinds = [(20, "join"), (8, "inner join"), (22, "left join"), (4, "left outer join"), (14, "right join")];
        let kind = if self.chance(18) { self.pick(&["full join", "full outer join"]) } else { self.weighted(&kinds) };
        let is_full = kind.starts_with("full");
        let right = self.right_side(scope, &left, !is_full && kind != "right join");
        let once = |star: &[Output], name: &str| star.iter().filter(|output| output.name == name).count() == 1;
        let mut common: Vec<String> = right.star.iter().map(|output| output.name.clone()).collect();
        common.retain(|name| left.star.iter().any(|output| output.name == *name));
        let is_clear = !common.is_empty() && common.iter().all(|it| once(&left.star, it) && once(&right.star, it));
        match self.rng.u8(..20) {
            0 => joined(left, right, "@0 cross join @1", None, &[]),
            1 if is_clear && common.len() < 3 => joined(left, right, &format!("@0 natural {kind} @1"), None, &common),
            2..6 if is_clear => {
                let count = if self.chance(75) { 1 } else { 2 };
                let mut using = self.rng.choose_multiple(common, count);
                self.rng.shuffle(&mut using);
                joined(left, right, &format!("@0 {kind} @1 using ({})", using.join(", ")), None, &using)
            }
            _ => {
                // PostgreSQL has full joins only on equalities.
                let pairing = self.pairing(&left.columns, &right.columns, if is_full { 100 } else { 75 });
                let second = self.maybe(12, |this| this.pairing(&left.columns, &right.columns, 40)).flatten();
                let mut both = joined(left, right, &format!("@0 {kind} @1 on @2"), Some(Node::word("true")), &[]);
                let inside = self.enter(scope, &both);
                let more = second.or_else(|| self.maybe(22, |this| this.lenient(&inside)));
                both.node.children[2] = match (pairing.filter(|_| is_full || self.chance(92)), more) {
                    (Some(first), Some(more)) if !is_full && self.chance(20) => {
                        Node::test(OR, "@0 or @1", [first, more])
                    }
                    (Some(first), Some(more)) => Node::test(AND, "@0 and @1", [first, more]),
                    (first, more) => first.or(more.filter(|_| !is_full)).unwrap_or(Ty::Bool.simplest()),
                };
                both
            }
        }
    }

    fn right_side(&mut self, scope: &Scope, left: &Relation, may_be_lateral: bool) -> Relation {
        let lateral = self.enter(scope, left);
        match self.rng.u8(..20) {
            0..6 if may_be_lateral && self.may_nest(&lateral) => self.derived(&lateral, "lateral "),
            6 if may_be_lateral => self.series(&lateral),
            7 | 8 if lateral.rows < ROWS_MAX / 5 => {
                let first = self.item(scope, false);
                self.join(scope, first)
            }
            _ => self.item(scope, false),
        }
    }

    /// One that is `alone` may go without an alias, and so hide the same table in an outer query.
    fn item(&mut self, scope: &Scope, alone: bool) -> Relation {
        if !scope.ctes.is_empty() && self.chance(55) {
            let cte = self.pick(&scope.ctes);
            let alias = self.name("t");
            let node = Node::new(Kind::Relation, format!("{} {alias}", cte.name), []);
            return relation(node, &alias, &cte.outputs, cte.rows, scope);
        }
        match self.rng.u8(..40) {
            0..12 if self.may_nest(scope) => self.derived(scope, ""),
            12 => self.series(scope),
            _ => self.table(scope, alone),
        }
    }

    pub fn table(&mut self, scope: &Scope, alone: bool) -> Relation {
        let table = self.rng.choice(self.tables).unwrap();
        let name = &table.spec.name;
        let alias = if alone && self.chance(25) { name.clone() } else { self.name("t") };
        let text = if alias == *name { alias.clone() } else { format!("{name} {}{alias}", self.pick(&["", "as "])) };
        let node = Node::new(Kind::Relation, text, []);
        let output =
            |it: &wasmgrid_client::ColumnDef| Output { name: it.name.clone(), ty: Ty::of(it.ty), item: node.id };
        let outputs: Vec<_> = table.spec.columns.iter().map(output).collect();
        let mut relation = relation(node, &alias, &outputs, table.rows.len(), scope);
        relation.columns.iter_mut().for_each(|column| column.stored = true);
        let key: Vec<_> = relation.columns.iter().filter(|it| table.spec.key.contains(&it.name)).cloned().collect();
        let keys =
            key.iter().map(|it| Node::word(format!("{alias}.{}", it.name)).following(relation.node.id)).collect();
        Relation { ties: Ties { keys, repeats: false }, keyed: vec![(key, relation.columns.clone())], ..relation }
    }

    fn derived(&mut self, scope: &Scope, prefix: &str) -> Relation {
        let (alias, mut outputs) = (self.name("t"), self.outputs());
        let query = self.query(scope, &outputs, Place::Table);
        let renamed = self.chance(12);
        outputs.iter_mut().filter(|_| renamed).for_each(|output| output.name = self.name("c"));
        let names = names("(@0)", if renamed { &outputs } else { &[] });
        let node = Node::new(Kind::Relation, format!("{prefix}(@0) {alias}@1"), [query.node, names]);
        relation(node, &alias, &outputs, query.rows, scope)
    }

    fn series(&mut self, scope: &Scope) -> Relation {
        let ty = self.weighted(&[(12, Ty::Int), (1, Ty::Decimal), (2, Ty::Instant), (1, Ty::Timestamp), (1, Ty::Text)]);
        let (form, alias, output) = (self.form("series", ty).unwrap(), self.name("t"), self.output(ty));
        let selects = std::mem::take(&mut self.selects);
        let mut call = self.fill(form, scope, ty, 0, None);
        call.kind = Kind::Syntax;
        self.selects = selects;
        let mut outputs = vec![output];
        outputs.extend(self.maybe(20, |this| this.output(Ty::Int)));
        let ordinality = if outputs.len() > 1 { " with ordinality" } else { "" };
        let listed = crate::tables::joined(outputs.iter().map(|output| &output.name));
        let node = Node::new(Kind::Relation, format!("@0{ordinality} as {alias}({listed})"), [call]);
        outputs.iter_mut().for_each(|output| output.item = node.id);
        relation(node, &alias, &outputs, 4, scope)
    }

    fn many_rows(&mut self, scope: &Scope) -> Relation {
        let alias = self.name("t");
        let select = "select n as id, nullif(n % 5, 4) as k, cast(n * 7 % 1000 as text) as t";
        let text = format!("({select} from generate_series(cast(1 as bigint), {MANY}) as g(n)) {alias}");
        let node = Node::new(Kind::Relation, text, []);
        let output = |(name, ty): (&str, Ty)| Output { name: name.into(), ty, item: node.id };
        let outputs = [("id", Ty::Int), ("k", Ty::Int), ("t", Ty::Text)].map(output);
        relation(node, &alias, &outputs, MANY, scope)
    }
}

fn relation(node: Node, alias: &str, outputs: &[Output], rows: usize, scope: &Scope) -> Relation {
    let columns = outputs.iter().map(|it| Column::new(Some(alias), &it.name, it.ty, scope.level)).collect();
    let key = |output: &Output| Node::word(format!("{alias}.{}", output.name)).following(output.item);
    let ties = Ties { keys: outputs.iter().map(key).collect(), repeats: true };
    Relation { node, columns, star: outputs.to_vec(), ties, keyed: Vec::new(), rows, is_join: false }
}

fn joined(left: Relation, right: Relation, text: &str, on: Option<Node>, using: &[String]) -> Relation {
    let merged = using.iter().map(|name| left.star.iter().find(|output| output.name == *name).unwrap());
    let others = left.star.iter().chain(&right.star).filter(|output| !using.contains(&output.name));
    let star = merged.chain(others).cloned().collect();
    let product = left.rows * right.rows;
    let rows = if on.is_none() && using.is_empty() { product } else { (product / 3).max(left.rows).max(right.rows) };
    let second = if right.is_join { Node::new(Kind::Relation, "(@0)", [right.node]) } else { right.node };
    Relation {
        node: Node::new(Kind::Relation, text, [left.node, second].into_iter().chain(on)),
        columns: [left.columns, right.columns].concat(),
        star,
        ties: Ties {
            keys: [left.ties.keys, right.ties.keys].concat(),
            repeats: left.ties.repeats || right.ties.repeats,
        },
        keyed: [left.keyed, right.keyed].concat(),
        rows,
        is_join: true,
    }
}

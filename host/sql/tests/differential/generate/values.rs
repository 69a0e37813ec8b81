//! Expressions of a given type.

use super::queries::Place;
use super::scope::{Column, Scope};
use super::{COLUMN_TYPES, Generator};
use crate::tables::{QUARTERS, WIDE};
use crate::tree::{Kind, Node, new_id};
use crate::values::{Ty, quote};

const LEVELS_MAX: u8 = 4;
/// The most rows for which a subquery is run.
const OUTER_ROWS_MAX: usize = 400;

impl Generator<'_> {
    /// An expression of any depth that the query allows.
    pub fn expression(&mut self, scope: &Scope, ty: Ty) -> Node {
        let depth = self.depth + u8::from(self.chance(15));
        self.value(scope, ty, depth)
    }

    pub fn value(&mut self, scope: &Scope, ty: Ty, depth: u8) -> Node {
        let inner = depth.saturating_sub(1);
        let must = ty == Ty::Approximate;
        if scope.windows.is_some()
            && (must || self.chance(45))
            && let Some(node) = self.window(scope, ty, inner)
        {
            return node;
        }
        if let Some(ungrouped) = &scope.ungrouped
            && (must || self.chance(if scope.columns.iter().any(|column| column.ty == ty) { 40 } else { 85 }))
            && let Some(node) = self.aggregate(scope, ungrouped, ty, inner)
        {
            return node;
        }
        match ty {
            Ty::Approximate => {
                let form = self.form("value", ty).unwrap();
                self.fill(form, scope, ty, inner, None)
            }
            Ty::Bool if self.may_nest(scope) && self.chance(35) => self.subquery_test(scope),
            _ if self.may_nest(scope) && self.chance(14) => self.subquery_value(scope, ty),
            _ if depth == 0 || self.chance(20) => self.leaf(scope, ty),
            _ => {
                let form = self.form("value", ty).unwrap();
                self.fill(form, scope, ty, inner, None)
            }
        }
    }

    pub fn may_nest(&self, scope: &Scope) -> bool {
        self.selects > 0 && scope.level < LEVELS_MAX && scope.rows <= OUTER_ROWS_MAX
    }

    /// Mostly the type of a column that is at hand.
    pub fn some_type(&mut self, scope: &Scope) -> Ty {
        match self.rng.choice(&scope.columns) {
            Some(column) if self.chance(85) => column.ty,
            _ => self.weighted(&COLUMN_TYPES),
        }
    }

    /// One of these columns. A group's key keeps its id, so that it shrinks together with its other uses.
    pub fn column(&mut self, columns: &[Column], fits: impl Fn(&Column) -> bool) -> Option<Node> {
        let column = self.rng.choice(columns.iter().filter(|column| fits(column)).collect::<Vec<_>>())?;
        Some(if column.name.is_empty() { column.node.clone() } else { column.node.clone().with_id(new_id()) })
    }

    fn any_column(&mut self, scope: &Scope, fits: impl Fn(&Column) -> bool) -> Option<Node> {
        let [first, second] =
            if self.chance(80) { [&scope.columns, &scope.outer] } else { [&scope.outer, &scope.columns] };
        self.column(first, &fits).or_else(|| self.column(second, &fits))
    }

    fn leaf(&mut self, scope: &Scope, ty: Ty) -> Node {
        let percent = if ty == Ty::Bool { 40 } else { 82 };
        if self.chance(percent)
            && let Some(column) = self.any_column(scope, |column| column.ty == ty)
        {
            return column;
        }
        let lacks_one = ty == Ty::Bool || !scope.columns.iter().any(|column| column.ty == ty);
        match self.form("leaf", ty) {
            Some(form) if lacks_one && self.chance(70) => self.fill(form, scope, ty, 0, None),
            _ => self.constant(ty),
        }
    }

    /// A literal, a parameter or null.
    pub fn constant(&mut self, ty: Ty) -> Node {
        if self.chance(5) {
            return ty.null();
        }
        let texts = [(); 2].map(|()| ty.draw(self.rng, self.extreme));
        self.literal(ty, texts)
    }

    /// A constant that takes its type from its use.
    pub fn quoted(&mut self, ty: Ty) -> Node {
        let (text, ty) = (ty.draw(self.rng, self.extreme), Ty::Text);
        let null = || Node::new(Kind::Literal(ty, Some(wasmgrid_client::Value::Null)), "null", []);
        let node = match self.rng.u8(..8) {
            0 => null(),
            1 => Node::new(Kind::Parameter(ty), "", [ty.literal(text), null()]),
            _ => Node::word(quote(text)),
        };
        Node::syntax("@0", [node])
    }

    pub fn small(&mut self, numbers: &[&str]) -> Node {
        let texts = [(); 2].map(|()| self.pick(numbers));
        self.literal(Ty::Int, texts)
    }

    fn literal(&mut self, ty: Ty, texts: [&str; 2]) -> Node {
        match self.chance(8) && ty.value(texts[0]).is_some() {
            true => Node::new(Kind::Parameter(ty), "", texts.map(|text| ty.literal(text))),
            false => ty.literal(texts[0]),
        }
    }

    /// A value from the narrower range that this letter of `forms.txt` stands for.
    pub fn tame(&mut self, letter: char, scope: &Scope, depth: u8) -> Node {
        let fits = |column: &Column| match letter {
            'c' => column.ty == Ty::Decimal && column.name != WIDE,
            'g' => column.name == QUARTERS,
            'F' => column.ty == Ty::Float,
            _ => false,
        };
        if let Some(column) = self.any_column(scope, |column| column.stored && fits(column)) {
            return Node::syntax("@0", [column]);
        }
        let (ty, text) = match letter {
            'c' => (Ty::Int, "cast((@0) % 1000 as decimal(9,2))"),
            'g' => (Ty::Int, "(cast((@0) % 1000 as double precision) / 4)"),
            'F' => (Ty::Float, "((@0) + 0)"),
            _ => (Ty::Int, "((@0) % 5)"),
        };
        Node::syntax(text, [self.value(scope, ty, depth)])
    }

    fn subquery_value(&mut self, scope: &Scope, ty: Ty) -> Node {
        let (text, element, place) = match ty {
            Ty::Ints if self.chance(50) => ("array(@0)", Ty::Int, Place::Sorted),
            Ty::Texts if self.chance(50) => ("array(@0)", Ty::Text, Place::Sorted),
            Ty::Interval => ("(@0)", Ty::Span, Place::OneRow),
            _ => ("(@0)", ty, Place::OneRow),
        };
        let output = self.output(element);
        Node::new(Kind::Value(ty), text, [self.query(scope, &[output], place).node])
    }

    /// Up to `most` sort keys, as a list with this text.
    pub fn sort_keys(&mut self, scope: &Scope, least: usize, most: usize, text: &str) -> Node {
        let keys = self.several(least, most, |this| {
            let key = this.key(scope);
            this.directed(key)
        });
        Node::list(text, keys)
    }

    /// Something to sort or partition by.
    pub fn key(&mut self, scope: &Scope) -> Node {
        let (ty, depth) = (self.some_type(scope), u8::from(self.chance(25)));
        self.value(scope, ty, depth).key()
    }

    pub fn directed(&mut self, mut key: Node) -> Node {
        let direction = self.pick(&["", "", " asc", " desc", " desc"]);
        let nulls = self.pick(&["", "", "", " nulls first", " nulls last"]);
        let follows = key.follows.take();
        let mut node = Node::syntax(format!("@0{direction}{nulls}"), [key]);
        node.follows = follows;
        node
    }
}

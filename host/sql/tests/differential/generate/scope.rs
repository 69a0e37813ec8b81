//! What an expression may refer to.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::tree::{Id, Kind, Node};
use crate::values::Ty;

#[derive(Clone, Default)]
pub struct Scope {
    /// How many queries are around this one.
    pub level: u8,
    pub columns: Vec<Column>,
    pub outer: Vec<Column>,
    pub ctes: Vec<Cte>,
    /// About how many rows an expression here is computed for, over all outer rows. It keeps queries cheap.
    pub rows: usize,
    pub ties: Ties,
    /// The rows before grouping, if aggregates may be used.
    pub ungrouped: Option<Rc<Scope>>,
    /// The keys that `grouping` may be asked about.
    pub keys: Vec<Node>,
    pub windows: Option<Rc<Windows>>,
}

#[derive(Clone)]
pub struct Column {
    pub node: Node,
    pub ty: Ty,
    /// Empty for a group's key that is an expression. PostgreSQL does not find those in subqueries.
    pub name: String,
    pub table: Option<String>,
    /// It comes straight from a table, so it is not one of several equal values that could stand for a group.
    pub stored: bool,
}

/// A column of a query's result.
#[derive(Clone)]
pub struct Output {
    pub name: String,
    pub ty: Ty,
    /// The id of its item in the select list, and in those of the other sides of a set operation.
    pub item: Id,
}

#[derive(Clone)]
pub struct Cte {
    pub name: String,
    pub outputs: Vec<Output>,
    pub rows: usize,
}

/// Sort keys on which only rows that are alike in every column agree.
#[derive(Clone, Default)]
pub struct Ties {
    pub keys: Vec<Node>,
    /// Whether there may be such rows.
    pub repeats: bool,
}

/// The windows of one `SELECT`.
#[derive(Default)]
pub struct Windows {
    pub named: RefCell<Vec<Node>>,
    /// The last order with peers, which the next function may share.
    pub shared: RefCell<Option<Node>>,
    /// Whether some function has told rows apart by position. Another might pair repeated rows differently.
    pub counted: Cell<bool>,
}

impl Scope {
    /// The scope of a query inside this one, before its `FROM`.
    pub fn nested(&self) -> Self {
        let outer = self.outer.iter().chain(self.columns.iter().filter(|it| !it.name.is_empty())).cloned().collect();
        Self { level: self.level + 1, outer, ctes: self.ctes.clone(), rows: self.rows.max(1), ..Self::default() }
    }

    pub fn without_windows(&self) -> Self {
        Self { windows: None, ..self.clone() }
    }

    /// Whether a node reads a column of this query.
    pub fn is_read_by(&self, node: &Node) -> bool {
        node.all().iter().any(|node| matches!(node.kind, Kind::Column(_, level) if level == self.level))
    }

    pub fn outer_is_read_by(&self, node: &Node) -> bool {
        node.all().iter().any(|node| matches!(node.kind, Kind::Column(_, level) if level < self.level))
    }
}

impl Column {
    pub fn new(table: Option<&str>, name: &str, ty: Ty, level: u8) -> Self {
        let text = table.map_or(name.into(), |table| format!("{table}.{name}"));
        let node = Node::new(Kind::Column(ty, level), text, []);
        Self { node, ty, name: name.into(), table: table.map(Into::into), stored: false }
    }
}

/// The names of a query's columns, as a list that shrinks with them.
pub fn names(text: &str, outputs: &[Output]) -> Node {
    Node::list(text, outputs.iter().map(|output| Node::word(&output.name).following(output.item)))
}

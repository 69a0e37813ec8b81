//! A query as a tree of text, which can be written for either engine, and cut down.

use std::sync::atomic::{AtomicU64, Ordering};

use wasmgrid_client::Value;

use crate::answer::Strictness;
use crate::values::Ty;

/// PostgreSQL's operators, from the loosest to the tightest. A node binds as the place of its name here, from 1.
pub const LEVELS: [&str; 14] =
    ["or", "and", "not", "is", "compare", "in", "other", "add", "times", "power", "zone", "sign", "cast", "atom"];
pub const OR: u8 = 1;
pub const AND: u8 = 2;
pub const NOT: u8 = 3;
pub const IS: u8 = 4;
pub const COMPARE: u8 = 5;
pub const IN: u8 = 6;
pub const SIGN: u8 = 12;
pub const ATOM: u8 = 14;
/// A query with `WITH`, `ORDER BY` or `LIMIT`, which needs parentheses in a set operation.
pub const LOOSE: u8 = 0;

/// Copies of a node share its id, and are changed together.
pub type Id = u64;

#[derive(Clone, Debug)]
pub struct Node {
    pub id: Id,
    pub kind: Kind,
    pub children: Vec<Node>,
    /// An item of a list that stays for just as long as that node does, such as a sort key that breaks ties.
    pub follows: Option<Id>,
    /// Its text, where `@0` stands for the first child.
    ours: String,
    theirs: Option<String>,
    binds: u8,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// Text that cannot be swapped for any other.
    Syntax,
    Value(Ty),
    Aggregate(Ty),
    /// With the depth of the query that it is a column of.
    Column(Ty, u8),
    Literal(Ty, Option<Value>),
    /// Its first child is the literal that is bound. The second takes its turn in another run.
    Parameter(Ty),
    /// Its child, but cast if it is a literal, which would be read as a position or lack a type.
    Key,
    /// A key of a grouping set. Only one that reads a column means the same to both engines.
    SetKey,
    /// Its children with commas between them, as `@0`. Without children it is no text at all.
    List,
    Relation,
    Query,
    /// An `ORDER BY` of the result that leaves no ties.
    ResultOrder,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// With parentheses around every operand that has an operator.
    Plain,
    /// With only the parentheses that PostgreSQL would need.
    Terse,
    Postgres,
}

pub fn new_id() -> Id {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Node {
    pub fn new(kind: Kind, text: impl Into<String>, children: impl IntoIterator<Item = Node>) -> Self {
        let children = children.into_iter().collect();
        Self { id: new_id(), kind, children, follows: None, ours: text.into(), theirs: None, binds: ATOM }
    }

    pub fn syntax(text: impl Into<String>, children: impl IntoIterator<Item = Node>) -> Self {
        Self::new(Kind::Syntax, text, children)
    }

    pub fn word(text: impl Into<String>) -> Self {
        Self::syntax(text, [])
    }

    pub fn list(text: &str, items: impl IntoIterator<Item = Node>) -> Self {
        Self::new(Kind::List, text, items)
    }

    pub fn test(binds: u8, text: impl Into<String>, children: impl IntoIterator<Item = Node>) -> Self {
        Self::new(Kind::Value(Ty::Bool), text, children).binding(binds)
    }

    pub fn key(self) -> Self {
        Self::new(Kind::Key, "@0", [self])
    }

    pub fn or_for_postgres(self, text: impl Into<String>) -> Self {
        Self { theirs: Some(text.into()), ..self }
    }

    pub fn binding(self, binds: u8) -> Self {
        Self { binds, ..self }
    }

    pub fn with_id(self, id: Id) -> Self {
        Self { id, ..self }
    }

    pub fn following(self, id: Id) -> Self {
        Self { follows: Some(id), ..self }
    }

    pub fn ty(&self) -> Option<Ty> {
        match self.kind {
            Kind::Value(ty) | Kind::Aggregate(ty) | Kind::Parameter(ty) => Some(ty),
            Kind::Column(ty, _) | Kind::Literal(ty, _) => Some(ty),
            _ => None,
        }
    }

    /// This node and all below it, the nearest first.
    pub fn all(&self) -> Vec<&Self> {
        let (mut nodes, mut next) = (vec![self], 0);
        while let Some(&node) = nodes.get(next) {
            nodes.extend(&node.children);
            next += 1;
        }
        nodes
    }

    /// Changes every node, children first.
    pub fn edit(&mut self, change: &impl Fn(&mut Self)) {
        self.children.iter_mut().for_each(|child| child.edit(change));
        change(self);
    }

    pub fn strictness(&self) -> Strictness {
        let all = self.all();
        Strictness {
            ordered: all.iter().any(|node| node.kind == Kind::ResultOrder),
            approximate: all.iter().any(|node| node.ty() == Some(Ty::Approximate)),
        }
    }

    /// The text, and the values to bind. PostgreSQL gets them as literals.
    pub fn write(&self, style: Style) -> (String, Vec<Value>) {
        let mut writer = Writer { style, text: String::new(), parameters: Vec::new() };
        writer.node(self);
        (writer.text, writer.parameters.into_iter().map(|(_, value)| value).collect())
    }

    fn is_literal(&self) -> bool {
        matches!(self.kind, Kind::Literal(..) | Kind::Parameter(_))
            || self.binds == SIGN && self.children.iter().all(Self::is_literal)
    }
}

struct Writer {
    style: Style,
    text: String,
    parameters: Vec<(Id, Value)>,
}

impl Writer {
    fn node(&mut self, node: &Node) {
        let form = node.theirs.as_ref().filter(|_| self.style == Style::Postgres).unwrap_or(&node.ours);
        match (&node.kind, &node.children[..]) {
            (Kind::List, []) => {}
            (_, []) => self.text += form,
            (Kind::Parameter(_), [literal, ..]) => self.parameter(node.id, literal),
            (Kind::Key, [child]) if child.is_literal() => {
                self.form(node, &format!("cast(@0 as {})", child.ty().unwrap().name()));
            }
            _ => self.form(node, form),
        }
    }

    fn parameter(&mut self, id: Id, literal: &Node) {
        let (Kind::Literal(_, Some(value)), false) = (&literal.kind, self.style == Style::Postgres) else {
            return self.child(literal, literal.binds < ATOM);
        };
        let known = self.parameters.iter().position(|(other, _)| *other == id);
        let at = known.unwrap_or(self.parameters.len());
        self.parameters.extend(known.is_none().then(|| (id, value.clone())));
        self.text += &format!("${}", at + 1);
    }

    fn form(&mut self, node: &Node, form: &str) {
        let (mut letters, mut open) = (form.char_indices().peekable(), 0);
        while let Some((at, letter)) = letters.next() {
            let Some((_, digit)) = letters.next_if(|(_, next)| letter == '@' && next.is_ascii_digit()) else {
                open += i32::from(matches!(letter, '(' | '[')) - i32::from(matches!(letter, ')' | ']'));
                self.text.push(letter);
                continue;
            };
            if let Kind::List = node.kind {
                for (at, item) in node.children.iter().enumerate() {
                    self.text += if at == 0 { "" } else { ", " };
                    self.node(item);
                }
                continue;
            }
            let child = &node.children[digit as usize - '0' as usize];
            let is_operand = open == 0 && (OR..ATOM).contains(&node.binds);
            let chains = at == 0 && !(IS..=IN).contains(&node.binds);
            // A key adds no text of its own.
            let binds = if child.kind == Kind::Key { child.children[0].binds } else { child.binds };
            let enclose = match self.style {
                Style::Postgres => child.binds < ATOM && (is_operand || child.ty().is_some()),
                Style::Plain => is_operand && binds < ATOM,
                Style::Terse => is_operand && binds < node.binds + u8::from(!chains),
            };
            self.child(child, enclose);
        }
    }

    fn child(&mut self, child: &Node, enclose: bool) {
        self.text += if enclose { "(" } else { "" };
        self.node(child);
        self.text += if enclose { ")" } else { "" };
    }
}

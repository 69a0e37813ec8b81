//! Statements that write, each of which has one right outcome.

use fastrand::Rng;
use wasmgrid_client::{ColumnDef, Type};

use super::Generator;
use super::scope::{Column, Scope};
use crate::tables::{QUARTERS, Table, joined};
use crate::tree::{AND, COMPARE, Node};
use crate::values::Ty;

/// A statement that writes the table at `target`.
pub fn write(rng: &mut Rng, tables: &[Table], target: usize) -> Node {
    let (selects, depth) = rng.choice([(0, 0), (0, 1), (0, 1), (0, 2), (1, 0), (2, 1)]).unwrap();
    let (mut generator, table) = (Generator { rng, tables, extreme: 0, selects, depth, names: 0 }, &tables[target]);
    match generator.rng.u8(..10) {
        0..3 => generator.insert_values(table),
        3 => generator.insert_query(table),
        4..8 => generator.update(table),
        _ => generator.delete(table),
    }
}

impl Generator<'_> {
    fn insert_values(&mut self, table: &Table) -> Node {
        let (columns, is_upsert) = (self.inserted(table), self.chance(50));
        let row = |this: &mut Self| {
            let stored = this.rng.choice(&table.rows).filter(|_| is_upsert && this.rng.bool());
            let cells = columns.iter().map(|column| match (stored, table.spec.key.contains(&column.name)) {
                (Some(row), true) => stored_value(table, row, column),
                (None, true) if **column == table.spec.columns[0] => Node::word(this.rng.u8(10..99).to_string()),
                (None, true) => this.constant(Ty::of(column.ty)),
                (_, false) => this.assigned(&Scope::default().nested(), column, true),
            });
            Node::list("(@0)", cells.collect::<Vec<_>>())
        };
        let rows = if self.chance(50) { vec![row(self)] } else { self.several(2, 5, row) };
        // What follows the rows has no subqueries.
        self.selects = 0;
        let conflict = if is_upsert { self.conflict(table) } else { Node::word("") };
        let text = format!("insert into {} ({}) values @0@1@2", table.spec.name, names(&columns));
        Node::syntax(text, [Node::list("@0", rows), conflict, self.returning(&scope_of(&[(table, &table.spec.name)]))])
    }

    fn insert_query(&mut self, table: &Table) -> Node {
        let (columns, source) = (self.inserted(table), self.rng.choice(self.tables).unwrap());
        let scope = scope_of(&[(source, "src")]);
        let id = format!("{} + row_number() over (order by {})", self.rng.u8(10..99), joined(&source.spec.key));
        let cells = columns.iter().map(|column| match table.spec.key.contains(&column.name) {
            true if **column == table.spec.columns[0] => Node::word(&id),
            true => self.constant(Ty::of(column.ty)),
            false => self.assigned(&scope, column, false),
        });
        let cells = Node::list("@0", cells.collect::<Vec<_>>());
        let filter = Node::list(" where @0", self.filter(&scope, Vec::new()));
        self.selects = 0;
        let text = format!(
            "insert into {} ({}) select @0 from {} src@1@2",
            table.spec.name,
            names(&columns),
            source.spec.name
        );
        Node::syntax(text, [cells, filter, self.returning(&scope_of(&[(table, &table.spec.name)]))])
    }

    fn conflict(&mut self, table: &Table) -> Node {
        if self.chance(30) {
            return Node::word(" on conflict do nothing");
        }
        let scope = scope_of(&[(table, &table.spec.name), (table, "excluded")]);
        let text = format!(" on conflict ({}) do update set @0@1", joined(&table.spec.key));
        Node::syntax(
            text,
            [self.set(table, &scope, false), Node::list(" where @0", self.maybe(30, |it| it.lenient(&scope)))],
        )
    }

    fn update(&mut self, table: &Table) -> Node {
        let (from, scope, filter) = self.chosen(table, "from");
        let moves = self.chance(15);
        let text = format!("update {} w set @0{from}@1@2", table.spec.name);
        Node::syntax(text, [self.set(table, &scope, moves), filter, self.returning(&scope)])
    }

    fn delete(&mut self, table: &Table) -> Node {
        let (using, scope, filter) = self.chosen(table, "using");
        Node::syntax(format!("delete from {} as w{using}@0@1", table.spec.name), [filter, self.returning(&scope)])
    }

    /// The other table, the columns that have one value for each row written, and the `WHERE`.
    fn chosen(&mut self, table: &Table, keyword: &str) -> (String, Scope, Node) {
        let (own, other) = (scope_of(&[(table, "w")]), self.rng.choice(self.tables).unwrap());
        let equal = |left: String, right: Node| Node::test(COMPARE, format!("{left} = @0"), [right]);
        let all =
            |parts: Vec<Node>| parts.into_iter().reduce(|left, right| Node::test(AND, "@0 and @1", [left, right]));
        let key_of = |table: &'_ Table| {
            table.spec.columns.iter().filter(|it| table.spec.key.contains(&it.name)).cloned().collect::<Vec<_>>()
        };
        match (self.rng.u8(..10), self.rng.choice(&table.rows)) {
            (0..4, Some(row)) => {
                let parts =
                    key_of(table).into_iter().map(|it| equal(format!("w.{}", it.name), stored_value(table, row, &it)));
                let parts = parts.chain(self.maybe(25, |it| it.lenient(&own))).collect();
                (String::new(), own, Node::list(" where @0", all(parts)))
            }
            // A row may match several, so none of their values is used.
            (4, _) => {
                let both = scope_of(&[(table, "w"), (other, "o")]);
                let pairing = self.pairing(&own.columns, &both.columns[own.columns.len()..], 85);
                let filter = self.filter(&both, Vec::from_iter(pairing));
                (format!(" {keyword} {} o", other.spec.name), own, Node::list(" where @0", filter))
            }
            (5, _) => {
                let parts = key_of(other)
                    .into_iter()
                    .map(|it| equal(format!("o.{}", it.name), self.value(&own, Ty::of(it.ty), 0)));
                let filter = Node::list(" where @0", all(parts.collect()));
                (format!(" {keyword} {} o", other.spec.name), scope_of(&[(table, "w"), (other, "o")]), filter)
            }
            _ => {
                let filter = self.maybe(85, |it| it.lenient(&own));
                (String::new(), own, Node::list(" where @0", filter))
            }
        }
    }

    fn set(&mut self, table: &Table, scope: &Scope, moves: bool) -> Node {
        let mut columns: Vec<_> = table.spec.columns.iter().filter(|it| !table.spec.key.contains(&it.name)).collect();
        self.rng.shuffle(&mut columns);
        columns.truncate(self.rng.usize(1..4));
        let assign =
            |column: &ColumnDef| Node::syntax(format!("{} = @0", column.name), [self.assigned(scope, column, true)]);
        let mut set: Vec<_> = columns.into_iter().map(assign).collect();
        let (id, step) = (&table.spec.columns[0].name, self.pick(&["+ 100", "* 2", "% 7", "- 1", "+ 0"]));
        set.extend(moves.then(|| Node::word(format!("{id} = w.{id} {step}"))));
        Node::list("@0", set)
    }

    /// A value for a column, at times of another type that is cast unasked.
    fn assigned(&mut self, scope: &Scope, column: &ColumnDef, may_default: bool) -> Node {
        let ty = match Ty::of(column.ty) {
            _ if may_default && self.chance(5) => return Node::word("default"),
            _ if column.name == QUARTERS => return self.small(&["0", "1", "-3", "40"]),
            ty if self.chance(10) => return self.quoted(ty),
            ty if self.chance(80) => ty,
            Ty::Int | Ty::Decimal | Ty::Float => self.pick(&[Ty::Int, Ty::Decimal, Ty::Float]),
            Ty::Date | Ty::Instant => self.pick(&[Ty::Date, Ty::Instant, Ty::Timestamp]),
            Ty::Text => self.pick(&[Ty::Int, Ty::Bool, Ty::Date]),
            ty => ty,
        };
        self.expression(scope, ty)
    }

    /// The key's columns and some others, in any order.
    fn inserted<'t>(&mut self, table: &'t Table) -> Vec<&'t ColumnDef> {
        let is_chosen = |column: &&ColumnDef| table.spec.key.contains(&column.name) || self.chance(60);
        let mut columns: Vec<_> = table.spec.columns.iter().filter(is_chosen).collect();
        self.rng.shuffle(&mut columns);
        columns
    }

    fn returning(&mut self, scope: &Scope) -> Node {
        let item = |this: &mut Self| {
            let ty = this.some_type(scope);
            this.expression(scope, ty)
        };
        match self.rng.u8(..5) {
            0 => Node::word(format!(" returning {}.*", scope.columns[0].table.as_ref().unwrap())),
            1 | 2 => Node::list(" returning @0", self.several(1, 3, item)),
            _ => Node::word(""),
        }
    }
}

/// The scope of some tables, each under an alias.
fn scope_of(tables: &[(&Table, &str)]) -> Scope {
    let mut scope = Scope::default().nested();
    for (table, alias) in tables {
        let column =
            |it: &ColumnDef| Column { stored: true, ..Column::new(Some(alias), &it.name, Ty::of(it.ty), scope.level) };
        let columns: Vec<_> = table.spec.columns.iter().map(column).collect();
        scope.columns.extend(columns);
        scope.rows *= table.rows.len().max(1);
    }
    scope
}

/// One of a row's values, as a literal.
fn stored_value(table: &Table, row: &[wasmgrid_client::Value], column: &ColumnDef) -> Node {
    let value = &row[table.spec.columns.iter().position(|it| it == column).unwrap()];
    Node::word(if column.ty == Type::Int { format!("({value})") } else { crate::tables::literal(value) })
}

fn names(columns: &[&ColumnDef]) -> String {
    joined(columns.iter().map(|column| &column.name))
}

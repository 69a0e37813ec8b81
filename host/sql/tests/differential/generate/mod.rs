//! Makes typed queries that have one right answer.

mod conditions;
mod forms;
mod from;
mod groups;
mod queries;
mod scope;
mod select;
mod values;
mod windows;
mod writes;

use fastrand::Rng;

use self::queries::Place;
use self::scope::{Output, Scope};
pub use self::writes::write;
use crate::tables::Table;
use crate::tree::{Node, new_id};
use crate::values::Ty;

/// The types of a subquery's columns, each as often as it should be drawn.
const COLUMN_TYPES: [(u32, Ty); 13] = [
    (40, Ty::Int),
    (12, Ty::Text),
    (12, Ty::Decimal),
    (10, Ty::Float),
    (10, Ty::Bool),
    (4, Ty::Date),
    (4, Ty::Instant),
    (1, Ty::Bytes),
    (1, Ty::Timestamp),
    (1, Ty::Time),
    (1, Ty::Span),
    (1, Ty::Ints),
    (1, Ty::Texts),
];

struct Generator<'a> {
    rng: &'a mut Rng,
    tables: &'a [Table],
    extreme: u32,
    /// How many more `SELECT`s the query may have.
    selects: i32,
    /// How deeply operators and functions nest.
    depth: u8,
    names: u32,
}

/// A query has many `SELECT`s or deep expressions. With both, it would too often fail or find nothing.
pub fn query(rng: &mut Rng, tables: &[Table], extreme: u32) -> Node {
    let (selects, depth) =
        rng.choice([(1, 3), (1, 2), (2, 2), (2, 1), (3, 1), (3, 0), (4, 1), (5, 0), (7, 0)]).unwrap();
    let mut generator = Generator { rng, tables, extreme: extreme * 2, selects, depth, names: 0 };
    let mut outputs = generator.outputs();
    let place = if generator.chance(40) { Place::Shown } else { Place::Result };
    for output in outputs.iter_mut().filter(|_| place == Place::Shown) {
        output.ty = generator.weighted(&[(80, output.ty), (6, Ty::Interval), (8, Ty::Approximate), (10, Ty::Text)]);
    }
    generator.query(&Scope::default(), &outputs, place).node
}

impl Generator<'_> {
    fn chance(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.rng.choice(choices).unwrap().clone()
    }

    fn weighted<T: Copy>(&mut self, choices: &[(u32, T)]) -> T {
        let mut left = self.rng.u32(..choices.iter().map(|(weight, _)| weight).sum::<u32>());
        choices.iter().find(|(weight, _)| left.checked_sub(*weight).map(|rest| left = rest).is_none()).unwrap().1
    }

    fn maybe<T>(&mut self, percent: u32, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.chance(percent).then(|| make(self))
    }

    fn several<T>(&mut self, least: usize, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.rng.usize(least..=most)).map(|_| make(self)).collect()
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn output(&mut self, ty: Ty) -> Output {
        Output { name: self.name("c"), ty, item: new_id() }
    }

    /// Some are named like the tables' columns, for `USING` and to confuse.
    fn outputs(&mut self) -> Vec<Output> {
        let mut outputs = self.several(1, 3, |this| {
            let ty = this.weighted(&COLUMN_TYPES);
            this.output(ty)
        });
        for (ty, name) in [(Ty::Int, "k"), (Ty::Text, "t"), (Ty::Decimal, "d"), (Ty::Float, "g")] {
            if let Some(output) = outputs.iter_mut().find(|output| output.ty == ty).filter(|_| self.chance(30)) {
                output.name = name.into();
            }
        }
        outputs
    }
}

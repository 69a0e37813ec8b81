//! Where the rows of a part of a plan are, and which of them are known to lie together.

use wasmgrid_expr::Expr;
use wasmgrid_model::GroupId;

use crate::plan::{Column, ExprExt, JoinKey};

#[derive(Clone)]
pub enum Place {
    /// All of them, in any lane that wants them.
    Anywhere,
    /// All of them, on the coordinator.
    Single,
    /// Each in one lane.
    Spread(Layout),
}

#[derive(Clone, Default)]
pub struct Layout {
    /// The group whose partitions the lanes hold. With none, a row's lane is by a hash of its keys.
    pub group: Option<GroupId>,
    /// For each key that chooses a row's lane, the values that are known to be it. Empty if nothing is known.
    pub keys: Vec<Vec<Holder>>,
}

#[derive(Clone, PartialEq)]
pub struct Holder {
    /// In the form that `Expr::key` gives.
    pub value: Expr,
    /// Whether an outer join may have put a null there, in any lane.
    pub padded: bool,
}

impl Layout {
    pub fn by(group: Option<GroupId>, keys: impl IntoIterator<Item = Expr>) -> Self {
        Self { group, keys: keys.into_iter().map(|value| vec![Holder { value, padded: false }]).collect() }
    }

    /// Whether rows that agree on these values, nulls too, are in one lane.
    pub fn gathers<'a>(&self, values: impl Iterator<Item = &'a Expr> + Clone) -> bool {
        let is_among = |holder: &Holder| !holder.padded && values.clone().any(|value| *value == holder.value);
        !self.keys.is_empty() && self.keys.iter().all(|holders| holders.iter().any(is_among))
    }

    /// Whether rows of two sides that match on these keys are in one lane.
    pub fn meets(&self, right: &Self, keys: &[JoinKey]) -> bool {
        let holds = |holders: &[Holder], value: &Expr, key: &JoinKey| {
            holders.iter().any(|holder| holder.value == *value && !(holder.padded && key.nulls_match))
        };
        let equated = |(left, right): (&Vec<Holder>, &Vec<Holder>)| {
            keys.iter().any(|key| holds(left, &key.left, key) && holds(right, &key.right, key))
        };
        self.group == right.group
            && !self.keys.is_empty()
            && self.keys.len() == right.keys.len()
            && self.keys.iter().zip(&right.keys).all(equated)
    }

    /// Notes that some columns have the values of some expressions.
    pub fn copied<'a>(mut self, copies: impl IntoIterator<Item = (Expr, &'a Expr)>) -> Self {
        for (copy, original) in copies {
            for holders in &mut self.keys {
                let known = holders.iter().filter(|holder| holder.value == *original).map(|holder| holder.padded).min();
                holders.extend(
                    known.map(|padded| Holder { value: copy.clone(), padded }).filter(|it| !holders.contains(it)),
                );
            }
        }
        self
    }

    /// Forgets the values that are not among these columns.
    pub fn only(mut self, columns: &[Column]) -> Self {
        for holders in &mut self.keys {
            holders.retain(|holder| columns.iter().any(|column| column.expr() == holder.value));
        }
        self
    }

    pub fn padded(mut self, padded: bool) -> Self {
        for holders in self.keys.iter_mut().filter(|_| padded) {
            // An expression can make a value of the nulls, which then says nothing of the row's lane.
            holders.retain(|holder| holder.value.as_column().is_some());
            holders.iter_mut().for_each(|holder| holder.padded = true);
        }
        self
    }

    /// What is known of the pairs of two sides that meet.
    pub fn beside(mut self, other: Self) -> Self {
        self.keys.iter_mut().zip(other.keys).for_each(|(holders, more)| holders.extend(more));
        self
    }

    /// What is known of both, for the rows of both.
    pub fn united(mut self, other: &Self) -> Self {
        if self.group != other.group || self.keys.len() != other.keys.len() {
            return Self::default();
        }
        self.keys.iter_mut().zip(&other.keys).for_each(|(holders, others)| holders.retain(|it| others.contains(it)));
        self
    }
}

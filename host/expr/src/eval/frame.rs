//! Evaluating nodes over some of a batch's rows, which is what makes `CASE`, `COALESCE`, `AND` and `OR` lazy.

use std::cell::RefCell;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder, NullBuffer};
use arrow_select::filter::{FilterBuilder, FilterPredicate};
use arrow_select::interleave::interleave;
use foldhash::HashMap;
use recursive::recursive;
use wasmgrid_model::Result;

use super::{Budget, Call, Datum, Node, Step, arrow, run_eager};
use crate::{Function, fail};

/// What it costs to pick one row out of a batch and put its answer back, in the unit of [`Node::cost`].
const PICK_COST: u64 = 16;

/// A batch's rows, or some of another frame's.
pub(super) struct Frame<'a> {
    nodes: &'a [Node],
    budget: &'a Budget<'a>,
    source: Source<'a>,
    rows: usize,
    /// The values of the nodes that have several uses.
    values: RefCell<HashMap<usize, Datum>>,
}

enum Source<'a> {
    Batch(&'a [ArrayRef]),
    Picked(&'a Frame<'a>, FilterPredicate),
}

/// A node's values for at least the rows that were wanted.
struct Part {
    datum: Datum,
    /// Whether it has cells for only those.
    packed: bool,
}

/// The rows for which a condition is true, and those for which it is false.
struct Truth {
    yes: BooleanBuffer,
    no: BooleanBuffer,
}

impl<'a> Frame<'a> {
    pub fn new(nodes: &'a [Node], columns: &'a [ArrayRef], rows: usize, budget: &'a Budget<'a>) -> Self {
        Self { nodes, budget, source: Source::Batch(columns), rows, values: RefCell::default() }
    }

    #[recursive]
    pub fn value(&self, id: usize) -> Result<Datum> {
        if let Some(datum) = self.known(id)? {
            return Ok(datum);
        }
        let node = &self.nodes[id];
        let datum = match &node.step {
            Step::Call(Function::And) => self.connective(node, false)?,
            Step::Call(Function::Or) => self.connective(node, true)?,
            Step::Call(Function::Case) => self.case(node)?,
            Step::Call(Function::Coalesce) => self.coalesce(node)?,
            // The values come first, so that the body finds them whichever rows it asks for.
            Step::Call(Function::With) => self.inputs(node)?.swap_remove(node.inputs.len() - 1),
            Step::Call(function) => {
                let (args, types, prepared) = (&self.inputs(node)?, &node.input_types, &node.prepared);
                let (ty, rows, budget) = (node.ty, self.rows, self.budget);
                run_eager(*function, &Call { args, types, ty, rows, budget, prepared, lenient: false })?
            }
            Step::InSet(set) => set.test(&self.value(node.inputs[0])?, node.input_types[0]),
            Step::Input(_) | Step::Constant(_) => return Err(fail("an expression's input is missing")),
        };
        Ok(self.keep(id, datum))
    }

    fn inputs(&self, node: &Node) -> Result<Vec<Datum>> {
        node.inputs.iter().map(|input| self.value(*input)).collect()
    }

    /// A node's values, if this frame or one around it has them already.
    fn known(&self, id: usize) -> Result<Option<Datum>> {
        let node = &self.nodes[id];
        match (&node.step, &self.source) {
            (Step::Constant(datum), _) => return Ok(Some(datum.clone())),
            (Step::Input(at), Source::Batch(columns)) => {
                let fits = |array: &&ArrayRef| array.len() == self.rows && *array.data_type() == node.ty.arrow();
                return Ok(columns.get(*at).filter(fits).cloned().map(Datum::column));
            }
            (Step::Call(_) | Step::InSet(_), _) if node.uses < 2 => return Ok(None),
            _ => {}
        }
        if let Some(datum) = self.values.borrow().get(&id) {
            return Ok(Some(datum.clone()));
        }
        let Source::Picked(outer, filter) = &self.source else { return Ok(None) };
        Ok(match outer.known(id)? {
            Some(Datum { array, constant: false }) => Some(self.keep(id, Datum::column(arrow(filter.filter(&array))?))),
            constant => constant,
        })
    }

    fn keep(&self, id: usize, datum: Datum) -> Datum {
        if self.nodes[id].uses > 1 {
            self.values.borrow_mut().insert(id, datum.clone());
        }
        datum
    }

    /// Evaluates a node for the `wanted` rows, and for the others too if that is harmless and quicker.
    fn part(&self, id: usize, wanted: &BooleanBuffer) -> Result<Part> {
        let (node, rows) = (&self.nodes[id], wanted.count_set_bits());
        let cost = u64::from(node.cost);
        if rows == self.rows || (!node.can_fail && cost * self.rows as u64 <= (cost + PICK_COST) * rows as u64) {
            return Ok(Part { datum: self.value(id)?, packed: false });
        }
        let filter = FilterBuilder::new(&BooleanArray::new(wanted.clone(), None)).build();
        let source = Source::Picked(self, filter);
        let picked = Frame { nodes: self.nodes, budget: self.budget, source, rows, values: RefCell::default() };
        Ok(Part { datum: picked.value(id)?, packed: true })
    }

    /// Which of the `wanted` rows pass a condition, and which fail it.
    fn truth(&self, id: usize, wanted: &BooleanBuffer) -> Result<Truth> {
        let part = self.part(id, wanted)?;
        let cells = part.datum.array.as_boolean();
        let (yes, no) = match cells.nulls() {
            Some(valid) => (cells.values() & valid.inner(), &!cells.values() & valid.inner()),
            None => (cells.values().clone(), !cells.values()),
        };
        Ok(Truth { yes: part.spread(&yes, wanted), no: part.spread(&no, wanted) })
    }

    /// `OR` if `decisive` is true, and `AND` if it is false.
    fn connective(&self, node: &Node, decisive: bool) -> Result<Datum> {
        // The rows that no argument has decided, and those of them that have met no null.
        let (mut open, mut clear) = (BooleanBuffer::new_set(self.rows), BooleanBuffer::new_set(self.rows));
        for input in &node.inputs {
            let Truth { yes, no } = self.truth(*input, &open)?;
            let (decided, passed) = if decisive { (yes, no) } else { (no, yes) };
            (open, clear) = (&open ^ &decided, &clear & &passed);
            if open.count_set_bits() == 0 {
                break;
            }
        }
        let valid = Some(NullBuffer::new(&!&open | &clear)).filter(|valid| valid.null_count() > 0);
        Ok(Datum::column(Arc::new(BooleanArray::new(if decisive { !&open } else { clear }, valid))))
    }

    fn case(&self, node: &Node) -> Result<Datum> {
        let (mut open, mut merge) = (BooleanBuffer::new_set(self.rows), Merge::new(self.rows));
        for arm in node.inputs.chunks(2) {
            let taken = if let [when, _] = arm { self.truth(*when, &open)?.yes } else { open.clone() };
            if taken.count_set_bits() == 0 {
                continue;
            }
            let part = self.part(arm[arm.len() - 1], &taken)?;
            if taken.count_set_bits() == self.rows {
                return Ok(part.datum);
            }
            merge.add(part, &taken);
            open = &open ^ &taken;
            if open.count_set_bits() == 0 {
                break;
            }
        }
        merge.finish(node, self.budget)
    }

    fn coalesce(&self, node: &Node) -> Result<Datum> {
        let (mut open, mut merge) = (BooleanBuffer::new_set(self.rows), Merge::new(self.rows));
        for (at, input) in node.inputs.iter().enumerate() {
            let part = self.part(*input, &open)?;
            let valid = part.datum.array.nulls().filter(|_| at + 1 < node.inputs.len());
            let still_open = valid.map(|valid| part.spread(&!valid.inner(), &open));
            let still_open = still_open.filter(|rows| rows.count_set_bits() > 0);
            if at == 0 && still_open.is_none() {
                return Ok(part.datum);
            }
            merge.add(part, &open);
            let Some(rows) = still_open else { break };
            open = rows;
        }
        merge.finish(node, self.budget)
    }
}

impl Part {
    /// The `wanted` rows whose bit is set, given a bit for each of this part's cells.
    fn spread(&self, bits: &BooleanBuffer, wanted: &BooleanBuffer) -> BooleanBuffer {
        if self.datum.constant {
            return if bits.value(0) { wanted.clone() } else { BooleanBuffer::new_unset(wanted.len()) };
        }
        if !self.packed {
            return bits & wanted;
        }
        let mut spread = BooleanBufferBuilder::new(wanted.len());
        spread.append_n(wanted.len(), false);
        wanted.set_indices().zip(bits).filter(|(_, bit)| *bit).for_each(|(row, _)| spread.set_bit(row, true));
        spread.finish()
    }
}

/// Gathers one array from the parts that each answered some rows. A later part overrides an earlier one.
struct Merge {
    rows: usize,
    parts: Vec<Datum>,
    /// For each row, its part and its cell there.
    picks: Vec<(usize, usize)>,
}

impl Merge {
    fn new(rows: usize) -> Self {
        Self { rows, parts: Vec::new(), picks: Vec::new() }
    }

    fn add(&mut self, part: Part, rows: &BooleanBuffer) {
        self.picks.resize(self.rows, (0, 0));
        for (count, row) in rows.set_indices().enumerate() {
            self.picks[row] = (self.parts.len(), part.datum.cell(if part.packed { count } else { row }));
        }
        self.parts.push(part.datum);
    }

    fn finish(self, node: &Node, budget: &Budget<'_>) -> Result<Datum> {
        for part in self.parts.iter().filter(|part| part.constant) {
            budget.room(part.repeated_bytes(self.rows, node.ty))?;
        }
        let arrays: Vec<&dyn Array> = self.parts.iter().map(|part| &*part.array).collect();
        Ok(Datum::column(arrow(interleave(&arrays, &self.picks))?))
    }
}

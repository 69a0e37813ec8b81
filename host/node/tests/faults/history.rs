//! What clients asked and were told, and the check that each key behaved as one register.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

use crate::journal;

/// In real time. A check that runs out of it fails the run.
const CHECK_TIME_MAX: Duration = Duration::from_secs(120);

/// A cache and a key in it.
pub type Key = (&'static str, i64);

/// A request with its answer. A write's answer is missing if its outcome is unknown.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Read(Option<i64>),
    Put(i64),
    /// The value, and whether it went in.
    Insert(i64, Option<bool>),
    /// Whether there was a row.
    Delete(Option<bool>),
    /// A job that adds one, and the value that it left.
    Add(Option<i64>),
}

/// The moment of a call or an answer. All processes share one thread, so these are in true order.
pub type Moment = i64;

/// Clones share it.
#[derive(Clone, Default)]
pub struct History(Arc<Mutex<Events>>);

#[derive(Default)]
struct Events {
    moment: Moment,
    keys: BTreeMap<Key, Vec<Operation<Register>>>,
}

#[derive(Clone, Debug)]
struct Register;

impl History {
    pub fn moment(&self) -> Moment {
        let mut events = self.0.lock();
        events.moment += 1;
        events.moment
    }

    /// Notes a request that has just been answered.
    pub fn answered(&self, key: Key, called: Moment, op: Op) {
        self.push(key, called, self.moment(), op);
    }

    /// Notes a write that may take effect at any later time, or never.
    pub fn unanswered(&self, key: Key, called: Moment, op: Op) {
        self.push(key, called, Moment::MAX, op);
    }

    /// How many requests were answered.
    pub fn answers(&self) -> usize {
        self.0.lock().keys.values().flatten().filter(|operation| operation.return_time != Moment::MAX).count()
    }

    /// A key whose answers fit no order of its requests, if there is one.
    pub fn violation(&self) -> Option<String> {
        self.0.lock().keys.iter().find_map(|(key, operations)| {
            match check_operations_timeout(operations, CHECK_TIME_MAX) {
                CheckResult::Ok => None,
                CheckResult::Illegal => Some(format!("the history of {key:?} is not linearizable")),
                CheckResult::Unknown => Some(format!("the history of {key:?} took too long to check")),
            }
        })
    }

    fn push(&self, key: Key, call_time: Moment, return_time: Moment, op: Op) {
        let end = if return_time == Moment::MAX { String::new() } else { return_time.to_string() };
        journal::note(format_args!("op {}/{} {op:?} at {call_time}..{end}", key.0, key.1));
        let operation = Operation { client_id: None, call_time, return_time, op, metadata: None };
        self.0.lock().keys.entry(key).or_default().push(operation);
    }
}

impl Model for Register {
    type State = Option<i64>;
    type Op = Op;
    type Metadata = ();

    fn init() -> Option<i64> {
        None
    }

    fn step(&state: &Option<i64>, op: &Op) -> (bool, Option<i64>) {
        match *op {
            Op::Read(seen) => (seen == state, state),
            Op::Put(value) => (true, Some(value)),
            Op::Insert(value, done) => (done.is_none_or(|done| done == state.is_none()), state.or(Some(value))),
            Op::Delete(found) => (found.is_none_or(|found| found == state.is_some()), None),
            Op::Add(left) => {
                let sum = state.unwrap_or(0) + 1;
                (left.is_none_or(|left| left == sum), Some(sum))
            }
        }
    }
}

#[test]
fn the_checker_allows_a_late_unknown_write_but_not_a_stale_read() {
    let (history, key) = (History::default(), ("cache", 1));
    history.unanswered(key, history.moment(), Op::Put(1));
    for op in [Op::Put(2), Op::Read(Some(2)), Op::Read(Some(1))] {
        history.answered(key, history.moment(), op);
    }
    assert_eq!(history.violation(), None);
    history.answered(key, history.moment(), Op::Read(Some(2)));
    assert!(history.violation().unwrap().contains("not linearizable"));
}

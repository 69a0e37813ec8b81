//! What transactions that append to lists saw, and the check that they ran in some order, one at a time.
//!
//! Each item is appended once, so a list that is read tells the order of the writes to it. From those orders follow
//! the dependencies between transactions, and a serial order exists exactly when these have no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::history::{Key, Moment};
use crate::journal;

pub type Item = i64;

#[derive(Clone, Debug)]
pub enum Access {
    /// The list that it found, with its own earlier items.
    Read(Key, Vec<Item>),
    Append(Key, Item),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// It was answered at this moment.
    Committed(Moment),
    Aborted,
    Unknown,
}

/// One attempt at a transaction, a get, or the reads of one snapshot.
#[derive(Clone, Debug)]
pub struct Observed {
    pub called: Moment,
    pub accesses: Vec<Access>,
    pub fate: Fate,
}

/// Clones share it.
#[derive(Clone, Default)]
pub struct Lists(Arc<Mutex<Vec<Observed>>>);

/// For each transaction, those that must come after it.
type Graph = BTreeMap<usize, BTreeSet<usize>>;

struct Check<'a> {
    all: &'a [Observed],
    writers: BTreeMap<(Key, Item), usize>,
    /// The longest list that was read.
    longest: BTreeMap<Key, &'a [Item]>,
    /// The reads of those that committed, or whose items were seen.
    reads: Vec<(usize, Key, &'a [Item])>,
}

impl Lists {
    pub fn note(&self, observed: Observed) {
        journal::note(format_args!("op lists #{} {observed:?}", self.0.lock().len()));
        self.0.lock().push(observed);
    }

    /// How many were answered.
    pub fn answers(&self) -> usize {
        self.0.lock().iter().filter(|observed| matches!(observed.fate, Fate::Committed(_))).count()
    }

    pub fn violation(&self) -> Option<String> {
        let all = self.0.lock();
        let check = Check::new(&all);
        let fault = check.wrong_list().or_else(|| check.stale_read()).or_else(|| cycle(&check.dependencies()));
        fault.map(|fault| format!("the transactions are not serializable: {fault}"))
    }
}

impl<'a> Check<'a> {
    fn new(all: &'a [Observed]) -> Self {
        let accesses = || all.iter().enumerate().flat_map(|(at, one)| one.accesses.iter().map(move |it| (at, it)));
        let (mut writers, mut reads) = (BTreeMap::new(), Vec::new());
        for (at, access) in accesses() {
            match access {
                Access::Append(key, item) => _ = writers.insert((*key, *item), at),
                Access::Read(key, list) => reads.push((at, *key, &list[..])),
            }
        }
        let is_answered = |at: usize| matches!(all[at].fate, Fate::Committed(_));
        let seen = reads.iter().filter(|(at, ..)| is_answered(*at));
        let seen = seen.flat_map(|&(_, key, list)| list.iter().map(move |&item| (key, item)));
        let seen: BTreeSet<usize> = seen.filter_map(|item| writers.get(&item).copied()).collect();
        reads.retain(|(at, ..)| is_answered(*at) || seen.contains(at));
        let mut longest = BTreeMap::<Key, &[Item]>::new();
        for &(_, key, list) in &reads {
            longest
                .entry(key)
                .and_modify(|known| *known = if list.len() > known.len() { list } else { known })
                .or_insert(list);
        }
        Self { all, writers, longest, reads }
    }

    /// A list that lost an item, has one twice, or has one that was never committed.
    fn wrong_list(&self) -> Option<String> {
        if let Some((at, key, _)) = self.reads.iter().find(|(_, key, list)| !self.longest[key].starts_with(list)) {
            return Some(format!("#{at} read a list of {key:?} that is not the start of {:?}", self.longest[key]));
        }
        self.longest.iter().find_map(|(&key, list)| {
            let is_wrong = |&(at, &item): &(usize, &Item)| {
                let writer = self.writers.get(&(key, item));
                list[..at].contains(&item) || writer.is_none_or(|&writer| self.all[writer].fate == Fate::Aborted)
            };
            let (_, item) = list.iter().enumerate().find(is_wrong)?;
            Some(format!("{key:?} has item {item} twice, or from an attempt that failed"))
        })
    }

    /// A read that lacks an item which was acknowledged before it began.
    fn stale_read(&self) -> Option<String> {
        self.writers.iter().find_map(|(&(key, item), &writer)| {
            let Fate::Committed(answered) = self.all[writer].fate else { return None };
            let place = self.place(key, item).unwrap_or(usize::MAX);
            let misses = |&&(at, read, list): &&(usize, Key, &[Item])| {
                read == key && self.all[at].called > answered && list.len() <= place
            };
            self.reads.iter().find(misses).map(|(at, ..)| format!("#{at} missed item {item} of {key:?}"))
        })
    }

    fn dependencies(&self) -> Graph {
        let mut graph = Graph::new();
        let mut order = |first: Option<usize>, then: Option<usize>| {
            if let Some((first, then)) = first.zip(then).filter(|(first, then)| first != then) {
                graph.entry(first).or_default().insert(then);
            }
        };
        let writer = |key: Key, item: Option<&Item>| self.writers.get(&(key, *item?)).copied();
        for (&key, list) in &self.longest {
            list.windows(2).for_each(|pair| order(writer(key, pair.first()), writer(key, pair.last())));
        }
        for &(at, key, list) in &self.reads {
            order(writer(key, list.last()), Some(at));
            order(Some(at), writer(key, self.longest[&key].get(list.len())));
        }
        // An item of a transaction that did commit, which nobody has seen, comes after every read of its list.
        let committed: BTreeSet<usize> = self.reads.iter().map(|(at, ..)| *at).collect();
        for (&(key, item), &writer) in &self.writers {
            if committed.contains(&writer) && self.place(key, item).is_none() {
                self.reads.iter().filter(|read| read.1 == key).for_each(|read| order(Some(read.0), Some(writer)));
            }
        }
        graph
    }

    fn place(&self, key: Key, item: Item) -> Option<usize> {
        self.longest.get(&key)?.iter().position(|&other| other == item)
    }
}

/// Takes away those that nothing follows, until only cycles and what leads to them are left.
fn cycle(graph: &Graph) -> Option<String> {
    let mut left: BTreeSet<usize> = graph.keys().copied().collect();
    loop {
        let last: Vec<usize> = left.iter().copied().filter(|at| graph[at].is_disjoint(&left)).collect();
        if last.is_empty() {
            break;
        }
        last.iter().for_each(|at| _ = left.remove(at));
    }
    let mut path = vec![*left.first()?];
    loop {
        let next = *graph[path.last()?].intersection(&left).next()?;
        if let Some(start) = path.iter().position(|&at| at == next) {
            return Some(format!(
                "each of {:?} must come before the next, and the last before the first",
                &path[start..]
            ));
        }
        path.push(next);
    }
}

#[test]
fn the_checker_finds_each_kind_of_anomaly() {
    use Access::{Append, Read};
    let (x, y) = (("lists", 0), ("lists", 1));
    let violation = |transactions: &[(Moment, &[Access], Fate)]| {
        let lists = Lists::default();
        for &(called, accesses, fate) in transactions {
            lists.note(Observed { called, accesses: accesses.into(), fate });
        }
        lists.violation().unwrap_or_default()
    };
    let (done, both) = (Fate::Committed(9), &[Read(x, vec![]), Append(x, 1), Read(y, vec![]), Append(y, 2)][..]);
    for fate in [done, Fate::Unknown] {
        assert_eq!(violation(&[(0, both, fate), (1, &[Read(x, vec![1]), Read(y, vec![2])], done)]), "");
        assert!(violation(&[(0, both, fate), (1, &[Read(x, vec![1]), Read(y, vec![])], done)]).contains("must come"));
    }
    assert!(violation(&[(0, both, Fate::Aborted), (1, &[Read(x, vec![1])], done)]).contains("that failed"));
    assert!(violation(&[(0, both, done), (10, &[Read(x, vec![])], Fate::Committed(11))]).contains("missed item 1"));
    let skew = |read, write| [Read(read, vec![]), Read(write, vec![]), Append(write, 1)];
    assert!(violation(&[(0, &skew(x, y), done), (0, &skew(y, x), done)]).contains("must come"));
    let lost = |item| [Read(x, vec![]), Append(x, item), Read(x, vec![item])];
    assert!(violation(&[(0, &lost(1), done), (0, &lost(2), done)]).contains("not the start"));
}

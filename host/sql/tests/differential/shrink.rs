//! Cuts a query and its tables down for as long as the symptom stays.

use std::collections::HashSet;

use crate::engines::{Case, Engines, Outcome, Site};
use crate::report::describe;
use crate::tree::{Id, Kind, Node, Style};

const ATTEMPTS_MAX: u32 = 1500;
/// How many of a node's descendants are tried in its place.
const HEIRS_MAX: usize = 5;

struct Shrinker<'a> {
    engines: &'a mut Engines,
    case: Case,
    outcome: Outcome,
    attempts: u32,
}

/// Describes the smallest case that it finds, and leaves the tables as they were.
pub fn shrink(engines: &mut Engines, case: Case, outcome: Outcome) -> String {
    let tables = engines.tables.clone();
    let mut shrinker = Shrinker { engines, case, outcome, attempts: 0 };
    for site in [Site::Job, Site::Cluster] {
        if shrinker.case.site == site || shrinker.attempt(Case { site, ..shrinker.case.clone() }) {
            break;
        }
    }
    shrinker.attempt(Case { style: Style::Plain, ..shrinker.case.clone() });
    while shrinker.cut_query() {}
    let used =
        |name: &str, case: &Case| case.query.write(case.style).0.split([' ', ',', '(', ')']).any(|it| it == name);
    for (at, table) in tables.iter().enumerate() {
        if used(&table.spec.name, &shrinker.case) {
            shrinker.cut_rows(at);
        }
    }
    while shrinker.cut_query() {}
    let Shrinker { engines, case, outcome, .. } = shrinker;
    let description = describe(&case, &outcome, engines.tables.iter().filter(|table| used(&table.spec.name, &case)));
    tables.into_iter().enumerate().for_each(|(at, table)| engines.fill(at, table.rows));
    description
}

impl Shrinker<'_> {
    /// Adopts the case if it has the same symptom.
    fn attempt(&mut self, case: Case) -> bool {
        self.attempts += 1;
        let outcome = match self.outcome.theirs {
            _ if self.attempts > ATTEMPTS_MAX => None,
            Ok(_) => self.engines.run_if_valid(&case),
            Err(_) => Some(self.engines.run(&case)),
        };
        let Some(outcome) = outcome.filter(|it| it.symptom() == self.outcome.symptom()) else { return false };
        (self.case, self.outcome) = (case, outcome);
        true
    }

    /// Tries each node once, from the top, and says whether anything went.
    fn cut_query(&mut self) -> bool {
        let (mut tried, mut changed) = (HashSet::new(), false);
        while let Some(node) = self.case.query.all().into_iter().find(|node| !tried.contains(&node.id)).cloned() {
            tried.insert(node.id);
            for item in node.children.iter().rev().filter(|item| is_optional(&node, item)) {
                changed |= self.attempt_edit(&|other| {
                    if let Kind::List = other.kind {
                        other.children.retain(|child| child.id != item.id);
                    }
                });
            }
            changed |= heirs(&node).iter().any(|heir| {
                self.attempt_edit(&|other| {
                    if other.id == node.id {
                        *other = heir.clone();
                    }
                })
            });
        }
        changed
    }

    fn attempt_edit(&mut self, change: &impl Fn(&mut Node)) -> bool {
        let mut query = self.case.query.clone();
        query.edit(change);
        let ids: HashSet<Id> = query.all().iter().map(|node| node.id).collect();
        query.edit(&|node| node.children.retain(|child| child.follows.is_none_or(|id| ids.contains(&id))));
        let reads = |key: &Node| key.all().iter().any(|node| matches!(node.kind, Kind::Column(..)));
        query.all().into_iter().all(|node| node.kind != Kind::SetKey || reads(node))
            && self.attempt(Case { query, ..self.case.clone() })
    }

    fn cut_rows(&mut self, table: usize) {
        let mut kept = self.engines.tables[table].rows.clone();
        for at in (0..kept.len()).rev() {
            let fewer = [&kept[..at], &kept[at + 1..]].concat();
            self.engines.fill(table, fewer.clone());
            if self.attempt(self.case.clone()) {
                kept = fewer;
            }
        }
        self.engines.fill(table, kept);
    }
}

fn is_optional(parent: &Node, item: &Node) -> bool {
    matches!(parent.kind, Kind::List) && item.follows.is_none()
}

/// Smaller nodes that could take this one's place. PostgreSQL rejects those that do not fit there.
fn heirs(node: &Node) -> Vec<Node> {
    let alike = |other: &&Node| match node.kind {
        Kind::Query | Kind::Relation => other.kind == node.kind,
        _ => node.ty().is_some() && other.ty() == node.ty(),
    };
    let constants = match node.kind {
        Kind::Value(ty) | Kind::Aggregate(ty) => vec![ty.simplest(), ty.null()],
        Kind::Column(ty, _) => vec![ty.simplest()],
        _ => Vec::new(),
    };
    let descendants = node.all().into_iter().skip(1).filter(alike).take(HEIRS_MAX).cloned();
    constants.into_iter().chain(descendants).collect()
}

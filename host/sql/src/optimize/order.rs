//! Orders inner joins by the rows that they would hold, make and move between nodes.

use std::rc::Rc;

use wasmgrid_expr::{Comparison, Expr, Function, SqlType};
use wasmgrid_model::GroupId;

use super::estimate::Estimator;
use crate::plan::{ColumnSet, ExprExt, Join, JoinKind, Method, Op, Plan};

/// Up to this many relations, every order is tried. With more, the cheapest join is taken again and again.
const EXHAUSTIVE_MAX: usize = 9;
/// What it costs to put a row in a hash table and to send one, where looking one up costs 1.
const HOLD_COST: f64 = 2.0;
const SEND_COST: f64 = 5.0;

/// A bit for each relation.
type Members = u128;

/// The relations of some inner joins, and all that is asked of their rows.
struct Graph {
    classes: Vec<Class>,
    others: Vec<Condition>,
    nodes: f64,
}

/// Columns of different relations that must be equal.
struct Class {
    columns: Vec<(usize, Expr)>,
    members: Members,
    domain: f64,
    /// The rows of the cache behind each column.
    rows: Vec<f64>,
    places: Vec<Option<GroupId>>,
}

struct Condition {
    expr: Expr,
    members: Members,
    share: f64,
    is_key: bool,
}

/// One way to join some of the relations.
struct Tree {
    members: Members,
    /// The side that is streamed, and the one that is held. A single relation has neither.
    sides: Option<[Rc<Tree>; 2]>,
    rows: f64,
    cost: f64,
    place: Place,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Everywhere,
    /// In a group's partitions, by the columns of the class with this number.
    Placed(GroupId, usize),
    Scattered,
}

impl Estimator<'_> {
    pub(super) fn order_inner(&mut self, plan: Plan) -> Plan {
        let (mut relations, mut conditions) = (Vec::new(), Vec::new());
        flatten(plan, &mut 2, &mut relations, &mut conditions);
        let mut relations: Vec<Plan> = relations.into_iter().map(|relation| self.order(relation)).collect();
        let random: Vec<Expr> = conditions.extract_if(.., |condition| condition.is_volatile()).collect();
        let graph = self.graph(&mut relations, conditions);
        let leaf = |(at, relation): (usize, &Plan)| {
            let is_everywhere =
                |node: &Plan| !matches!(&node.op, Op::Scan(it) if !self.everywhere.contains(&it.cache.id));
            let placed = graph.classes.iter().enumerate().find_map(|(number, class)| {
                let position = class.columns.iter().position(|(owner, _)| *owner == at)?;
                Some(Place::Placed(class.places[position]?, number))
            });
            let place = if relation.nodes().all(is_everywhere) {
                Place::Everywhere
            } else {
                placed.unwrap_or(Place::Scattered)
            };
            Rc::new(Tree { members: 1 << at, sides: None, rows: relation.rows, cost: 0.0, place })
        };
        let leaves: Vec<_> = relations.iter().enumerate().map(leaf).collect();
        let best = if leaves.len() <= EXHAUSTIVE_MAX { graph.best_of_all(leaves) } else { graph.greedy(leaves) };
        graph.build(&best, &mut relations).filter(random)
    }

    fn graph(&self, relations: &mut [Plan], conditions: Vec<Expr>) -> Graph {
        let columns: Vec<ColumnSet> = relations.iter().map(Plan::column_set).collect();
        let owner = |value: &Expr| columns.iter().position(|own| value.as_column().is_some_and(|id| own.contains(&id)));
        let (mut equated, mut others) = (Vec::<Vec<(usize, Expr)>>::new(), Vec::new());
        for condition in conditions {
            if let Expr::Call(Function::Compare(Comparison::Eq), sides, _) = &condition
                && let (Some(first), Some(second)) = (owner(&sides[0]), owner(&sides[1]))
                && first != second
            {
                let touches = |class: &mut Vec<(usize, Expr)>| {
                    class.iter().any(|(_, it)| sides.iter().any(|side| side.as_column() == it.as_column()))
                };
                let mut class: Vec<_> = equated.extract_if(.., touches).flatten().collect();
                class.extend([(first, sides[0].clone()), (second, sides[1].clone())]);
                class.sort_by_key(|(owner, column)| (*owner, column.as_column()));
                class.dedup_by_key(|(_, column)| column.as_column());
                equated.push(class);
                continue;
            }
            let used = condition.columns();
            let members = (0..columns.len())
                .filter(|&at| !columns[at].is_disjoint(&used))
                .fold(0, |all: Members, at| all | 1 << at);
            if members.count_ones() < 2 {
                restrict(&mut relations[members.trailing_zeros() as usize % Members::BITS as usize], condition);
                continue;
            }
            let is_key = matches!(&condition, Expr::Call(Function::Compare(Comparison::Eq) | Function::Same, sides, _)
                if columns.iter().all(|own| sides.iter().any(|side| side.columns().is_disjoint(own))));
            let most =
                (0..columns.len()).filter(|at| members >> at & 1 == 1).map(|at| relations[at].rows).fold(1.0, f64::max);
            let share = if is_key { 1.0 / most } else { self.share(&condition) };
            others.push(Condition { expr: condition, members, share, is_key });
        }
        let classes = equated.into_iter().map(|class| self.class(class, relations)).collect();
        Graph { classes, others, nodes: self.facts.nodes as f64 }
    }

    /// Leaves one column of each relation in the class, and has the relation itself equate its others with that one.
    fn class(&self, mut columns: Vec<(usize, Expr)>, relations: &mut [Plan]) -> Class {
        columns.dedup_by(|(owner, column), (first_owner, first)| {
            if owner == first_owner {
                restrict(&mut relations[*owner], equal(first, column));
            }
            owner == first_owner
        });
        let values = || columns.iter().map(|(owner, column)| (self.values(column), relations[*owner].rows));
        let rows: Vec<f64> = values().map(|(values, rows)| values.map_or(rows, |it| it.rows)).collect();
        Class {
            members: columns.iter().fold(0, |all, (owner, _)| all | 1 << owner),
            domain: self
                .domain(columns.iter().map(|(_, column)| column), rows.iter().copied().fold(f64::MAX, f64::min)),
            places: values().map(|(values, _)| values?.places).collect(),
            rows,
            columns,
        }
    }
}

/// Takes inner joins apart, as far as there are bits for their relations.
fn flatten(plan: Plan, count: &mut u32, relations: &mut Vec<Plan>, conditions: &mut Vec<Expr>) {
    match plan.op {
        Op::Join(Join { kind: JoinKind::Inner, method: Method::BuildRight, condition }) if *count < Members::BITS => {
            *count += 1;
            plan.inputs.into_iter().for_each(|input| flatten(input, count, relations, conditions));
            conditions.extend(condition);
        }
        _ => relations.push(plan),
    }
}

fn restrict(relation: &mut Plan, condition: Expr) {
    *relation = std::mem::replace(relation, Plan::one_row()).filter(vec![condition]);
}

fn equal(first: &Expr, second: &Expr) -> Expr {
    Expr::Call(Function::Compare(Comparison::Eq), vec![first.clone(), second.clone()], SqlType::Bool)
}

impl Graph {
    fn best_of_all(&self, leaves: Vec<Rc<Tree>>) -> Rc<Tree> {
        // The best tree for each set of relations, at one less than its bits.
        let mut best: Vec<Rc<Tree>> = Vec::new();
        for set in 1usize..1 << leaves.len() {
            let parts = std::iter::successors(Some((set - 1) & set), |part| Some(part.checked_sub(1)? & set));
            let joins = parts
                .take_while(|part| *part > set ^ part)
                .map(|part| self.join(&best[part - 1], &best[(set ^ part) - 1]));
            let cheapest = joins.min_by(|a, b| a.cost.total_cmp(&b.cost));
            best.push(cheapest.map_or_else(|| leaves[set.trailing_zeros() as usize].clone(), Rc::new));
        }
        best.swap_remove(best.len() - 1)
    }

    fn greedy(&self, mut trees: Vec<Rc<Tree>>) -> Rc<Tree> {
        loop {
            let pairs = (0..trees.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
            let added = |tree: &Tree| tree.cost - tree.sides.iter().flatten().map(|side| side.cost).sum::<f64>();
            let joins = pairs.map(|(first, second)| (first, second, self.join(&trees[first], &trees[second])));
            let Some((first, second, tree)) = joins.min_by(|a, b| added(&a.2).total_cmp(&added(&b.2))) else {
                return trees.remove(0);
            };
            trees[first] = Rc::new(tree);
            trees.remove(second);
        }
    }

    /// The classes that have columns on both sides, with their numbers.
    fn across(&self, first: Members, second: Members) -> impl Iterator<Item = (usize, &Class)> {
        self.classes
            .iter()
            .enumerate()
            .filter(move |(_, class)| class.members & first != 0 && class.members & second != 0)
    }

    /// The other conditions that can first be tested on the join of two sides.
    fn completed(&self, first: Members, second: Members) -> impl Iterator<Item = &Condition> {
        let needs = |it: &Condition, side: Members| it.members & side != 0;
        self.others.iter().filter(move |it| !needs(it, !(first | second)) && needs(it, first) && needs(it, second))
    }

    fn join(&self, first: &Rc<Tree>, second: &Rc<Tree>) -> Tree {
        let (large, small) = if first.rows >= second.rows { (first, second) } else { (second, first) };
        let (mut product, mut widest, mut keyed, mut colocated) = (1.0, 1.0_f64, false, false);
        for (number, class) in self.across(large.members, small.members) {
            let rows = |side: Members| {
                let own = class.columns.iter().zip(&class.rows).filter(|((owner, _), _)| side >> owner & 1 == 1);
                own.map(|(_, rows)| *rows).fold(1.0, f64::max)
            };
            // Several columns together have no more values than the smaller cache has rows.
            widest = widest.max(class.domain).max(rows(large.members).min(rows(small.members)));
            (product, keyed) = (product * class.domain, true);
            colocated |= large.place == small.place && matches!(large.place, Place::Placed(_, by) if by == number);
        }
        let mut rows = large.rows * small.rows / widest.min(product);
        let mut pairs = rows;
        for condition in self.completed(large.members, small.members) {
            rows *= condition.share;
            pairs *= if condition.is_key { condition.share } else { 1.0 };
            keyed |= condition.is_key;
        }
        let (broadcast, shuffle) = (small.rows * self.nodes, large.rows + small.rows);
        let (place, held, sent) = match (large.place, small.place) {
            (place, Place::Everywhere) => (place, broadcast, 0.0),
            (Place::Everywhere, place) => (place, small.rows + large.rows * self.nodes / HOLD_COST, 0.0),
            (place, _) if colocated => (place, small.rows, 0.0),
            _ if keyed && shuffle < broadcast => (Place::Scattered, small.rows, shuffle),
            (place, _) => (place, broadcast, broadcast),
        };
        let cost = large.cost + small.cost + large.rows + pairs + held * HOLD_COST + sent * SEND_COST;
        let (members, sides) = (large.members | small.members, Some([large.clone(), small.clone()]));
        Tree { members, sides, rows: rows.clamp(1.0, 1e30), cost, place }
    }

    fn build(&self, tree: &Tree, relations: &mut [Plan]) -> Plan {
        let Some([large, small]) = &tree.sides else {
            return std::mem::replace(&mut relations[tree.members.trailing_zeros() as usize], Plan::one_row());
        };
        let equality = |(_, class): (usize, &Class)| {
            let column =
                |side: Members| class.columns.iter().find(|(owner, _)| side >> owner & 1 == 1).map(|(_, it)| it);
            Some(equal(column(large.members)?, column(small.members)?))
        };
        let others = self.completed(large.members, small.members).map(|condition| condition.expr.clone());
        let condition = self.across(large.members, small.members).filter_map(equality).chain(others).collect();
        Plan {
            rows: tree.rows,
            ..self.build(large, relations).join(JoinKind::Inner, self.build(small, relations), condition)
        }
    }
}

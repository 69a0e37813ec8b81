//! Which patterns give PostgreSQL's match, and its groups, when they are matched in Perl's order.
//!
//! PostgreSQL takes the longest match, or the shortest if the first quantifier is lazy. It then gives each group in
//! turn, and each run of other items between groups, as much of that as it can. Perl makes each choice in turn.
//!
//! If only single characters are repeated, the later ends of any two ways to match also make a way to match. So making
//! each choice greedily gives the longest match, and making each lazily the shortest. Such a pattern is *flat*.

use regex_syntax::hir::{ClassUnicode, Look};
use wasmgrid_model::{Error, Result};

use super::{Need, Node};
use crate::fail;

pub(super) fn ambiguous() -> Error {
    fail(
        "a regular expression can divide its match among its groups in several ways, which is not supported; \
         start each alternative with a different character, and repeat only single characters",
    )
}

/// Refuses a pattern that may give another answer. Otherwise it says whether the first match may not be the longest.
pub(super) fn check(root: &Node, need: Need) -> Result<bool> {
    let Node::Group(_, branches) = root else { return Ok(false) };
    match (root.is_flat(), root.has(false), root.has(true)) {
        _ if need == Need::Whether => Ok(false),
        (true, false, _) | (true, _, false) => Ok(false),
        // The match's end is settled, and each group is all greedy or all lazy.
        (true, ..)
            if matches!(branches[0].last(), Some(Node::Look(Look::End))) && !branches[0].iter().any(Node::is_mixed) =>
        {
            Ok(false)
        }
        (_, true, _) => Err(fail(
            "a regular expression with a lazy quantifier may have no greedy one, no | and no repeated group; \
             write a class such as [^,]* instead",
        )),
        _ if need == Need::Extent => Ok(true),
        _ if (branches.len() == 1 || are_distinct(branches)) && branches.iter().all(|nodes| divides_alike(nodes)) => {
            Ok(true)
        }
        _ => Err(ambiguous()),
    }
}

/// The characters before and after a group, if all else in the pattern has a fixed length. There is then only one way
/// to divide a match.
pub(super) fn margins(root: &Node) -> Option<(usize, usize)> {
    let Node::Group(_, branches) = root else { return None };
    let [nodes] = &branches[..] else { return None };
    let at = nodes.iter().position(|node| matches!(node, Node::Group(Some(_), _)))?;
    Some((length(&nodes[..at])?, length(&nodes[at + 1..])?))
}

fn length(nodes: &[Node]) -> Option<usize> {
    nodes.iter().try_fold(0usize, |sum, node| {
        sum.checked_add(match node {
            Node::Set(_) => 1,
            Node::Look(_) => 0,
            Node::Repeat { node, min, max, .. } if Some(*min) == *max => {
                length(std::slice::from_ref(node))?.checked_mul(*min as usize)?
            }
            _ => return None,
        })
    })
}

/// Whether each group, and each run between groups, takes all that it can when it is matched in Perl's order.
fn divides_alike(nodes: &[Node]) -> bool {
    let (mut start, mut alike) = (0, true);
    for (at, node) in nodes.iter().enumerate().filter(|(_, node)| node.captures()) {
        alike &= is_longest_first(&nodes[start..at]) && node.is_longest_first() && node.groups_divide_alike();
        start = at + 1;
    }
    // What follows the last group only has to reach the match's end, which each search checks.
    alike
}

/// Whether, of the ends that a run may have, Perl's order tries the furthest first.
fn is_longest_first(nodes: &[Node]) -> bool {
    let is_settled = |at: usize| match (&nodes[at], nodes.get(at + 1).and_then(Node::first_letters)) {
        (Node::Repeat { node, .. }, Some(next)) if matches!(&**node, Node::Set(own) if are_apart(own, next)) => true,
        (node, _) => node.is_fixed(),
    };
    let mut choices = (0..nodes.len()).filter(|at| !is_settled(*at));
    nodes.iter().all(Node::is_flat)
        || choices.next().is_none_or(|at| nodes[at].is_longest_first() && nodes[at + 1..].iter().all(Node::is_fixed))
}

fn are_apart(left: &ClassUnicode, right: &ClassUnicode) -> bool {
    let mut both = left.clone();
    both.intersect(right);
    both.ranges().is_empty()
}

/// Whether at most one of the alternatives can match at any one place.
fn are_distinct(branches: &[Vec<Node>]) -> bool {
    const COMPARED_MAX: usize = 100;
    let differ = |left: &[Node], right: &[Node]| {
        for pair in left.iter().zip(right) {
            match (pair.0.first_letters(), pair.1.first_letters(), pair) {
                (Some(left), Some(right), _) if are_apart(left, right) => return true,
                (.., (Node::Set(_), Node::Set(_))) => {}
                _ => break,
            }
        }
        false
    };
    let is_distinct = |(at, left): (usize, &Vec<Node>)| branches[..at].iter().all(|right| differ(left, right));
    branches.len() <= COMPARED_MAX && branches.iter().enumerate().all(is_distinct)
}

impl Node {
    fn any(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self)
            || match self {
                Self::Set(_) | Self::Look(_) => false,
                Self::Group(_, branches) => branches.iter().flatten().any(|node| node.any(test)),
                Self::Repeat { node, .. } => node.any(test),
            }
    }

    /// Whether it has a greedy quantifier, or a lazy one.
    fn has(&self, wanted: bool) -> bool {
        self.any(&|node| matches!(node, Self::Repeat { greedy, .. } if *greedy == Some(wanted)))
    }

    fn is_mixed(&self) -> bool {
        self.has(true) && self.has(false)
    }

    fn captures(&self) -> bool {
        self.any(&|node| matches!(node, Self::Group(Some(_), _)))
    }

    fn is_flat(&self) -> bool {
        !self.any(&|node| match node {
            Self::Group(_, branches) => branches.len() > 1,
            Self::Repeat { node, .. } => !matches!(**node, Self::Set(_)),
            Self::Set(_) | Self::Look(_) => false,
        })
    }

    /// Whether it has no choice to make.
    fn is_fixed(&self) -> bool {
        !self.any(&|node| match node {
            Self::Group(_, branches) => branches.len() > 1,
            Self::Repeat { min, max, .. } => Some(*min) != *max,
            Self::Set(_) | Self::Look(_) => false,
        })
    }

    /// The characters that it must start with, if that is plain to see.
    fn first_letters(&self) -> Option<&ClassUnicode> {
        match self {
            Self::Set(set) => Some(set),
            Self::Repeat { node, min: 1.., .. } => node.first_letters(),
            Self::Group(_, branches) if branches.len() == 1 => branches[0].first()?.first_letters(),
            _ => None,
        }
    }

    fn is_never_empty(&self) -> bool {
        match self {
            Self::Set(_) => true,
            Self::Look(_) => false,
            Self::Group(_, branches) => branches.iter().all(|nodes| nodes.iter().any(Self::is_never_empty)),
            Self::Repeat { node, min, .. } => *min > 0 && node.is_never_empty(),
        }
    }

    fn is_longest_first(&self) -> bool {
        match self {
            Self::Set(_) | Self::Look(_) => true,
            Self::Group(_, branches) => are_distinct(branches) && branches.iter().all(|nodes| is_longest_first(nodes)),
            Self::Repeat { node, max: Some(1), .. } => node.is_never_empty() && node.is_longest_first(),
            Self::Repeat { node, .. } => node.is_never_empty() && node.is_fixed(),
        }
    }

    fn groups_divide_alike(&self) -> bool {
        match self {
            Self::Set(_) | Self::Look(_) => true,
            Self::Group(_, branches) => branches.iter().all(|nodes| divides_alike(nodes)),
            Self::Repeat { node, .. } => node.groups_divide_alike(),
        }
    }
}

//! Random queries from the whole grammar, answered by a cluster or a job, and by a real PostgreSQL.
//!
//! A seed fixes three tables, their placement and [`QUERIES_PER_SEED`] queries. Every query has one right answer, up
//! to the order of its rows. PostgreSQL gets its own spelling of each, in which our listed exceptions mean the same.
//!
//! | Variable | Meaning |
//! | --- | --- |
//! | `SQL_SEEDS=0..800` | The seeds to run. These make 200,000 queries. |
//! | `SQL_WRITE_SEEDS=0..800` | The same for statements that write, which `writes` compares. |
//! | `SQL_SHRINK=10` | How many wrong answers are cut down and shown. |
//! | `SQL_SHRINK_REFUSALS=1` | Also cut down the first refusal with each message. |

mod answer;
mod engines;
mod generate;
mod postgres;
mod report;
mod server;
mod shrink;
mod tables;
mod tree;
mod values;
mod writes;

use fastrand::Rng;

use crate::answer::Verdict::*;
use crate::engines::{Case, Engines, Site};
use crate::report::Report;
use crate::tree::{Kind, Style};

const QUERIES_PER_SEED: usize = 250;
const SEEDS: &str = "0..80";

#[test]
fn random_queries_match_postgres() {
    let mut run = Run {
        engines: Engines::start(),
        report: Report::new(),
        to_shrink: std::env::var("SQL_SHRINK").map_or(10, |count| count.parse().expect("SQL_SHRINK is a number")),
        shrinks_refusals: std::env::var("SQL_SHRINK_REFUSALS").is_ok(),
    };
    seeds("SQL_SEEDS", SEEDS).for_each(|seed| run.seed(seed));

    let report = run.report;
    println!("{report}");
    assert_eq!(report.count(&[Wrong, Broken]), 0, "some answers are wrong");
    assert!(report.percent(&[Refused]) < 1.0, "too many queries are refused");
    // Queries that fail or find nothing would agree too easily.
    assert!(report.percent(&[BothFail, OnlyWeAnswer]) < 10.0 && report.percent_with_rows() > 50.0);
}

/// The range that a variable gives, or else the usual one.
fn seeds(variable: &str, usual: &str) -> std::ops::Range<u64> {
    let seeds = std::env::var(variable).unwrap_or(usual.into());
    let (first, end) = seeds.split_once("..").expect("the seeds are a range");
    first.parse().unwrap()..end.parse().unwrap()
}

struct Run {
    engines: Engines,
    report: Report,
    to_shrink: usize,
    shrinks_refusals: bool,
}

impl Run {
    fn seed(&mut self, seed: u64) {
        let mut rng = Rng::with_seed(seed);
        let extreme = if seed % 4 == 3 { 6 } else { 0 };
        let tables = tables::random(&mut rng, extreme);
        self.engines.create(&tables);
        let mut again = None;
        for number in 0..QUERIES_PER_SEED {
            let case = again.take().unwrap_or_else(|| {
                let site = rng.choice([Site::Job, Site::Cluster, Site::LargeCluster]).unwrap();
                let style = rng.choice([Style::Plain, Style::Terse]).unwrap();
                let case = Case { query: generate::query(&mut rng, &tables, extreme), style, site };
                again = with_other_parameters(&case).filter(|_| rng.bool());
                case
            });
            self.check(case, &format!("seed {seed}, query {number}"));
        }
    }

    fn check(&mut self, case: Case, name: &str) {
        let outcome = self.engines.run(&case);
        let (verdict, seen) = (outcome.verdict, self.report.add(&case, &outcome));
        let is_new = verdict == Wrong || seen == 1;
        match verdict {
            Wrong | Broken if is_new && self.to_shrink > 0 => self.to_shrink -= 1,
            Wrong | Broken => return println!("{verdict:?}: {name}"),
            Refused if is_new && self.shrinks_refusals => {}
            _ => return,
        }
        let whole = case.query.write(case.style).0;
        println!("{verdict:?}: {name}\n{}    cut from: {whole}\n", shrink::shrink(&mut self.engines, case, outcome));
    }
}

/// The same text with other values, which may find the plan that the first left.
fn with_other_parameters(case: &Case) -> Option<Case> {
    let mut other = case.clone();
    other.query.edit(&|node| {
        if let Kind::Parameter(_) = node.kind {
            node.children.reverse();
        }
    });
    (!case.query.write(case.style).1.is_empty()).then_some(other)
}

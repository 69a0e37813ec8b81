//! Random writes. What each returns, and its table afterwards, must be as in PostgreSQL.

use std::cell::RefCell;

use fastrand::Rng;
use wasmgrid_client::{Column, OpenTransaction, Query, Value, ValueRef};
use wasmgrid_model::{CacheDef, Change, Result};
use wasmgrid_sql::LocalWrites;

use crate::answer::Verdict::{self, *};
use crate::answer::{Answer, Cell, Strictness};
use crate::engines::{Case, Engines, Outcome, Site, place};
use crate::report::{Report, describe};
use crate::tables::Table;
use crate::tree::Style;
use crate::{generate, seeds, tables};

const ROUNDS_PER_SEED: usize = 60;
const SEEDS: &str = "0..40";
const EXACTLY: Strictness = Strictness { ordered: false, approximate: false };

#[test]
fn random_writes_match_postgres() {
    let mut run = Run { engines: Engines::start(), report: Report::new() };
    for seed in seeds("SQL_WRITE_SEEDS", SEEDS) {
        let mut rng = Rng::with_seed(seed);
        let first = tables::random(&mut rng, 0);
        run.engines.create(&first);
        for _ in 0..ROUNDS_PER_SEED {
            run.round(&mut rng, &first, seed);
        }
    }
    let report = run.report;
    println!("{report}");
    assert_eq!(report.count(&[Wrong, Broken]), 0, "some outcomes are wrong");
    assert!(report.percent(&[Refused]) < 2.0, "too many writes are refused");
    assert!(report.percent(&[Right]) > 70.0 && report.percent_with_rows() > 50.0);
}

struct Run {
    engines: Engines,
    report: Report,
}

/// Keeps the changes of a job whose scope is all of a table.
struct Kept<'a> {
    table: &'a Table,
    changes: RefCell<Vec<(usize, Vec<Change>)>>,
}

impl Run {
    /// One statement, or several in a transaction. PostgreSQL then starts again from the rows that we have.
    fn round(&mut self, rng: &mut Rng, first: &[Table], seed: u64) {
        let site = rng.choice([Site::Job, Site::Cluster, Site::Cluster, Site::LargeCluster]).unwrap();
        let transaction = (site != Site::Job && rng.bool()).then(|| self.engines.begin());
        let (at, statements) = (rng.usize(..first.len()), if transaction.is_some() { rng.usize(1..6) } else { 1 });
        self.engines.postgres.ask("begin").unwrap();
        let all_are_right = (0..statements).all(|_| {
            let style = rng.choice([Style::Plain, Style::Terse]).unwrap();
            let case = Case { query: generate::write(rng, &self.engines.tables, at), style, site };
            let outcome = self.compare(&case, at, transaction.as_ref());
            if matches!(outcome.verdict, Wrong | Broken) {
                println!(
                    "{:?}: seed {seed}\n{}",
                    outcome.verdict,
                    describe(&case, &outcome, self.engines.tables.iter())
                );
            }
            self.report.add(&case, &outcome);
            outcome.verdict == Right
        });
        let everything = format!("select * from {}", first[at].spec.name);
        let wanted = self.engines.postgres.ask(&everything);
        self.engines.postgres.ask("rollback").unwrap();
        if let Some(transaction) = transaction.filter(|_| all_are_right) {
            self.engines.runtime.block_on(transaction.commit()).unwrap();
            let got = self.rows(self.engines.cluster.grid().sql(&everything));
            assert_eq!(Verdict::of(&got, &wanted, EXACTLY), Right, "a commit, for seed {seed}");
        }
        let stored = self.engines.runtime.block_on(self.engines.cluster.grid().sql(everything).fetch()).unwrap();
        let rows: Vec<Vec<Value>> = stored.iter().map(|row| row.values()).collect();
        self.engines.tables[at].rows.clone_from(&rows);
        self.engines.fill(at, if (3..25).contains(&rows.len()) { rows } else { first[at].rows.clone() });
    }

    /// The outcome for what a statement returns or, if that is right, for its table.
    fn compare(&mut self, case: &Case, at: usize, transaction: Option<&OpenTransaction>) -> Outcome {
        let (text, parameters) = case.query.write(case.style);
        let everything = format!("select * from {}", self.engines.tables[at].spec.name);
        let before = self.engines.postgres.ask(&everything);
        let theirs = self.engines.postgres.ask(&case.query.write(Style::Postgres).0);
        let theirs =
            theirs.map(|rows| if text.contains(" returning ") { rows } else { counted(self.engines.postgres.count) });
        let grid = self.engines.cluster.grid();
        let sql = |text: &str| transaction.map_or_else(|| grid.sql(text), |transaction| transaction.sql(text));
        let (ours, our_table) = if case.site == Site::Job {
            self.in_job(&text, &parameters, at, &everything)
        } else {
            let query = parameters.iter().fold(sql(&text).assume_large(case.site == Site::LargeCluster), Query::bind);
            let ours = if text.contains(" returning ") { self.rows(query) } else { self.count(query) };
            (ours, self.rows(sql(&everything)))
        };
        let outcome = Outcome::new(case, ours, theirs);
        let their_table = match outcome.verdict {
            Right => self.engines.postgres.ask(&everything),
            Refused | BothFail if transaction.is_none() => before,
            _ => return outcome,
        };
        match Verdict::of(&our_table, &their_table, EXACTLY) {
            Right => outcome,
            _ => Outcome { verdict: Wrong, ours: our_table, theirs: their_table },
        }
    }

    /// What it returns, and the job's table afterwards.
    fn in_job(&self, text: &str, parameters: &[Value], at: usize, everything: &str) -> (Answer, Answer) {
        let kept = Kept { table: &self.engines.tables[at], changes: RefCell::default() };
        let (engines, mut after) = (&self.engines, self.engines.snapshots.clone());
        let returned = engines.ask_in_job(text, parameters, &after, Some(&kept));
        for (place, changes) in kept.changes.take() {
            after[at].1[place] = after[at].1[place].overlaid(&changes);
        }
        let table = engines.ask_in_job(everything, &[], &after, None);
        (returned.map_err(|error| error.to_string()), table.map_err(|error| error.to_string()))
    }

    fn rows(&self, query: Query) -> Answer {
        let rows = self.engines.runtime.block_on(query.fetch());
        rows.map(|rows| Cell::rows(rows.batch()).collect()).map_err(|error| error.to_string())
    }

    fn count(&self, query: Query) -> Answer {
        self.engines.runtime.block_on(query.execute()).map(counted).map_err(|error| error.to_string())
    }
}

impl LocalWrites for Kept<'_> {
    fn permit(&self, _: &CacheDef) -> Result<()> {
        Ok(())
    }

    fn place(&self, _: &CacheDef, affinity: ValueRef<'_>) -> Result<usize> {
        Ok(place(self.table, &affinity.to_value()) as usize)
    }

    fn identities(&self, _: &CacheDef, _: u16, _: usize) -> Result<i64> {
        unreachable!("no table has an identity")
    }

    fn new_key(&self, _: &CacheDef) -> Result<Column> {
        unreachable!("no table has a generated key")
    }

    fn write(&self, changes: Vec<(usize, Vec<Change>)>) -> Result<()> {
        self.changes.replace(changes);
        Ok(())
    }
}

fn counted(count: u64) -> Vec<Vec<Cell>> {
    vec![vec![Cell::Int(count as i64)]]
}

//! What a run found, in totals and grouped by message.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Instant;

use crate::answer::{Answer, Verdict, sorted};
use crate::engines::{Case, Outcome};
use crate::tables::{Table, joined};
use crate::tree::Style;

const ROWS_SHOWN: usize = 12;

pub struct Report {
    started: Instant,
    /// For each symptom, how often it was seen, and its shortest query.
    groups: BTreeMap<(Verdict, String), (usize, String)>,
    with_rows: usize,
}

impl Report {
    pub fn new() -> Self {
        Self { started: Instant::now(), groups: BTreeMap::new(), with_rows: 0 }
    }

    /// Returns how often this symptom has now been seen.
    pub fn add(&mut self, case: &Case, outcome: &Outcome) -> usize {
        self.with_rows += usize::from(outcome.theirs.as_ref().is_ok_and(|rows| !rows.is_empty()));
        let (count, shortest) = self.groups.entry(outcome.symptom()).or_default();
        if outcome.verdict != Verdict::Right {
            let text = case.query.write(case.style).0;
            if *count == 0 || text.len() < shortest.len() {
                *shortest = text;
            }
        }
        *count += 1;
        *count
    }

    pub fn count(&self, verdicts: &[Verdict]) -> usize {
        self.groups.iter().filter(|((verdict, _), _)| verdicts.contains(verdict)).map(|(_, (count, _))| count).sum()
    }

    pub fn total(&self) -> usize {
        self.groups.values().map(|(count, _)| count).sum()
    }

    pub fn percent(&self, verdicts: &[Verdict]) -> f64 {
        100.0 * self.count(verdicts) as f64 / self.total() as f64
    }

    pub fn percent_with_rows(&self) -> f64 {
        100.0 * self.with_rows as f64 / self.total() as f64
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Verdict::*;
        let mut groups: Vec<_> = self.groups.iter().filter(|((_, message), _)| !message.is_empty()).collect();
        groups.sort_by_key(|((verdict, _), (count, _))| (*verdict, usize::MAX - count));
        for ((verdict, message), (count, shortest)) in groups {
            writeln!(f, "{verdict:?} {count:>5}  {message}\n        {shortest}")?;
        }
        let (total, seconds) = (self.total(), self.started.elapsed().as_secs_f64());
        writeln!(f, "\n{total} queries in {seconds:.0} s; {:.1}% have rows", self.percent_with_rows())?;
        [Right, Wrong, Broken, Refused, BothFail, OnlyWeAnswer].into_iter().try_for_each(|verdict| {
            writeln!(f, "{:>8} {:>6.2}%  {verdict:?}", self.count(&[verdict]), self.percent(&[verdict]))
        })
    }
}

pub fn describe<'a>(case: &Case, outcome: &Outcome, tables: impl Iterator<Item = &'a Table>) -> String {
    let show = |answer: &Answer| match answer {
        Ok(rows) => {
            let rows =
                if case.query.strictness().ordered { rows.iter().map(Vec::as_slice).collect() } else { sorted(rows) };
            let shown = rows.iter().take(ROWS_SHOWN).map(|row| format!("({})", joined(*row)));
            format!("{} rows: {}", rows.len(), joined(shown))
        }
        Err(message) => message.chars().take(400).collect(),
    };
    let (text, parameters) = case.query.write(case.style);
    let mut lines = vec![text];
    lines.extend((1..).zip(parameters).map(|(number, value)| format!("${number} = {}", value.as_ref().quoted())));
    lines.push(format!("got, in a {:?}: {}", case.site, show(&outcome.ours)));
    lines.push(format!("wanted: {}", show(&outcome.theirs)));
    lines.push(format!("as PostgreSQL read it: {}", case.query.write(Style::Postgres).0));
    lines.extend(tables.map(Table::to_string));
    lines.iter().map(|line| format!("    {line}\n")).collect()
}

//! The right answers, computed without the grid.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use top_customers::Revenue;
use wasmgrid_client::Decimal;

use crate::rows::{INVOICES_EACH, country, genre, invoice_total};

/// A line of the `star-report` job's result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StarLine {
    /// The customers' country, by name.
    pub country: String,
    /// The invoices' genre, by name.
    pub genre: String,
    /// The sum of those invoices.
    pub revenue: Decimal,
}

/// The `n` with the most revenue among customers 1 to `customers`, ties by lower id.
pub fn top_customers(customers: i64, n: usize) -> Vec<Revenue> {
    let revenue = |customer| (1..=INVOICES_EACH).map(|seq| invoice_total(customer, seq)).sum::<i64>();
    let mut totals: Vec<_> = (1..=customers).map(|customer| (Reverse(revenue(customer)), customer)).collect();
    totals.sort_unstable();
    totals.iter().take(n).map(|&(Reverse(total), customer_id)| Revenue { customer_id, total: money(total) }).collect()
}

/// The ten pairs of country and genre with the most revenue from customers 1 to `customers`.
pub fn star_report(customers: i64) -> Vec<StarLine> {
    let mut totals = BTreeMap::<_, i64>::new();
    for (customer, seq) in (1..=customers).flat_map(|customer| (1..=INVOICES_EACH).map(move |seq| (customer, seq))) {
        *totals.entry((country(customer).1, genre(customer, seq).1)).or_default() += invoice_total(customer, seq);
    }
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|&(_, total)| Reverse(total));
    let line = |((country, genre), total): ((&str, &str), i64)| StarLine {
        country: country.into(),
        genre: genre.into(),
        revenue: money(total),
    };
    totals.into_iter().take(10).map(line).collect()
}

fn money(units: i64) -> Decimal {
    Decimal::new(i128::from(units) * 100, 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_top_ten_are_the_published_ones() {
        let ids = [97379, 49251, 95843, 47715, 87651, 72867, 10883, 95011, 9635, 92067];
        let totals = [2668, 2664, 2641, 2634, 2620, 2614, 2608, 2607, 2606, 2606];
        let published =
            ids.into_iter().zip(totals).map(|(customer_id, total)| Revenue { customer_id, total: money(total) });
        assert_eq!(top_customers(100_000, 10), published.collect::<Vec<_>>());
    }

    #[test]
    fn the_star_report_is_the_published_one() {
        let report = star_report(10_000);
        assert_eq!(
            report[0],
            StarLine { country: "United Kingdom".into(), genre: "Jazz".into(), revenue: money(178_479) }
        );
        assert_eq!(report.iter().fold(money(0), |sum, line| sum + line.revenue), money(1_744_150));
    }
}

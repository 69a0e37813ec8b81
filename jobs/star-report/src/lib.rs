//! Revenue by country and genre: colocated customers and invoices, joined to two replicated caches.

use serde::{Deserialize, Serialize};
use wasmgrid_sdk::{Context, Decimal, HashMap, Record, Result, Text, export, job};

#[derive(Record)]
struct Customer {
    #[key]
    id: i64,
    country_code: Text,
}

#[derive(Record)]
struct Invoice {
    #[affinity]
    customer_id: i64,
    genre_code: Text,
    total: Decimal,
}

#[derive(Record)]
struct Named {
    #[key]
    code: String,
    name: String,
}

/// The revenue of one genre in one country.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Line {
    /// The country's name.
    pub country: String,
    /// The genre's name.
    pub genre: String,
    /// The sum of the invoices.
    pub revenue: Decimal,
}

/// A replicated cache of codes and names. The loops work with positions in it, which are cheaper than text.
struct Dimension {
    cache: &'static str,
    positions: HashMap<String, usize>,
    names: Vec<String>,
}

impl Dimension {
    fn read(cx: &Context, cache: &'static str) -> Result<Self> {
        let rows = cx.cache::<Named>(cache)?.scan().enumerate();
        let (positions, names) = rows.map(|(at, row)| ((row.code, at), row.name)).unzip();
        Ok(Self { cache, positions, names })
    }

    #[inline]
    fn position(&self, code: &str) -> Result<usize> {
        Ok(*self.positions.get(code).ok_or_else(|| format!("`{}` has no code {code:?}", self.cache))?)
    }
}

/// Every total in the scope. A country spans scopes, so nothing can be cut before `top_ten`.
#[job(reduce = add, finish = top_ten)]
pub fn star_report(cx: &Context) -> Result<Vec<Line>> {
    let (countries, genres) = (Dimension::read(cx, "countries")?, Dimension::read(cx, "genres")?);
    let customers = cx.cache::<Customer>("customers")?;
    let mut country_of = HashMap::with_capacity_and_hasher(customers.len() as usize, Default::default());
    for customer in customers.scan() {
        country_of.insert(customer.id, countries.position(&customer.country_code)?);
    }
    let mut totals = vec![vec![None; genres.names.len()]; countries.names.len()];
    for Invoice { customer_id, genre_code, total } in cx.cache("invoices")?.scan() {
        let country = country_of.get(&customer_id).ok_or_else(|| format!("there is no customer {customer_id}"))?;
        *totals[*country][genres.position(&genre_code)?].get_or_insert(Decimal::ZERO) += total;
    }
    let mut lines = Vec::new();
    for (country, totals) in countries.names.iter().zip(totals) {
        let sold = genres.names.iter().zip(totals).filter_map(|(genre, total)| Some((genre.clone(), total?)));
        lines.extend(sold.map(|(genre, revenue)| Line { country: country.clone(), genre, revenue }));
    }
    Ok(add(vec![lines]))
}

/// Sums the lines that have the same names.
pub fn add(parts: Vec<Vec<Line>>) -> Vec<Line> {
    let mut totals = HashMap::<(String, String), Decimal>::default();
    for line in parts.into_iter().flatten() {
        *totals.entry((line.country, line.genre)).or_default() += line.revenue;
    }
    totals.into_iter().map(|((country, genre), revenue)| Line { country, genre, revenue }).collect()
}

/// The ten largest, largest first, and ties by name.
pub fn top_ten(mut lines: Vec<Line>) -> Vec<Line> {
    lines.sort_unstable_by(|a, b| (b.revenue, &a.country, &a.genre).cmp(&(a.revenue, &b.country, &b.genre)));
    lines.truncate(10);
    lines
}

export!(star_report);

#[cfg(test)]
mod tests;

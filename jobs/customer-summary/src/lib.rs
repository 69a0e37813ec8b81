//! One customer's invoices and revenue. Call it with the customer's id as the affinity key.

use serde::Serialize;
use wasmgrid_sdk::{Context, Decimal, Record, Result, export, job};

#[derive(Record)]
struct Customer {
    name: String,
    country: String,
}

#[derive(Record)]
struct Invoice {
    #[affinity]
    customer_id: i64,
    total: Decimal,
}

#[derive(Debug, PartialEq, Serialize)]
struct Summary {
    name: String,
    country: String,
    invoices: u64,
    revenue: Decimal,
}

#[job]
fn customer_summary(cx: &Context) -> Result<Summary> {
    let (customers, invoices) = (cx.cache::<Customer>("customers")?, cx.cache::<Invoice>("invoices")?);
    let id = cx.affinity_key::<i64>()?;
    let Customer { name, country } = customers.get(id)?.ok_or_else(|| format!("there is no customer {id}"))?;
    let mut summary = Summary { name, country, invoices: 0, revenue: Decimal::new(0, 2) };
    // The scope is this one affinity key, so the scan gives only this customer's invoices.
    for invoice in invoices.scan() {
        summary.invoices += 1;
        summary.revenue += invoice.total;
    }
    Ok(summary)
}

export!(customer_summary);

#[cfg(test)]
mod tests;

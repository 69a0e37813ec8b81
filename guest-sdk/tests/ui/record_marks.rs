use wasmgrid_sdk::{Decimal, Record};

#[derive(Record)]
struct TwoAffinities {
    #[affinity]
    customer_id: i64,
    #[affinity]
    invoice_id: i64,
}

#[derive(Record)]
struct OneColumnTwice {
    total: Decimal,
    #[column("Total")]
    sum: Decimal,
}

#[derive(Record)]
struct AffinityByName {
    #[affinity("customer_id")]
    id: i64,
}

#[derive(Record)]
struct ScaleAbovePrecision {
    #[decimal(2, 12)]
    total: Decimal,
}

#[derive(Record)]
struct Unnamed(i64);

#[derive(Record)]
struct Borrowed<'a> {
    name: &'a str,
}

fn main() {}

use wasmgrid_sdk::Record;

#[derive(Record)]
struct FloatKey {
    #[key]
    ratio: f64,
}

#[derive(Record)]
struct OptionalAffinity {
    #[affinity]
    customer_id: Option<i64>,
}

#[derive(Record)]
struct DigitsOfAnInt {
    #[decimal(12, 2)]
    total: i64,
}

fn main() {}

use wasmgrid_sdk::{Context, Result, job};

#[job(reduce = describe)]
fn reduces_to_another_type(_: &Context) -> Result<u64> {
    Ok(1)
}

fn describe(parts: Vec<u64>) -> String {
    format!("{parts:?}")
}

fn main() {}

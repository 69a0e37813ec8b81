use wasmgrid_sdk::{Context, Result, export, job};

#[job]
async fn waits(_: &Context) -> Result<()> {
    Ok(())
}

#[job]
fn owns_its_context(_: Context) -> Result<()> {
    Ok(())
}

#[job]
fn two_arguments(_: &Context, _from: i64, _to: i64) -> Result<()> {
    Ok(())
}

#[job]
fn returns_nothing(_: &Context) {}

#[job(finish = last)]
fn finishes_without_reducing(_: &Context) -> Result<()> {
    Ok(())
}

#[job(merge = add)]
fn unknown_option(_: &Context) -> Result<()> {
    Ok(())
}

export!(waits, two_arguments);

fn main() {}

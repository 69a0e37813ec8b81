//! `wasmgrid verify`.

use anyhow::Result;
use serde_json::json;
use wasmgrid_client::{CacheDef, FaultKind, VerifySummary};

use crate::exit::Negative;
use crate::output::{self, Format, count, note};
use crate::session::Session;

/// A cache placed by the wrong column has a fault in every row, and a person needs only a sample.
const TABLE_FAULTS_MAX: u64 = 20;

/// Check that every row of a cache has a parent row, and is placed with it
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wasmgrid verify invoices --on customer_id --parent customers")]
pub struct Args {
    /// The cache whose rows are checked
    child: String,
    /// Its column that holds a parent row's affinity key
    #[arg(long, value_name = "COLUMN")]
    on: String,
    /// The cache of the parent rows
    #[arg(long, value_name = "CACHE")]
    parent: String,
}

/// Prints a line for each fault, and a summary on standard error.
pub async fn run(args: Args, session: &Session) -> Result<()> {
    let grid = session.connect().await?;
    let mut verification = grid.verify(&args.child, &args.on, &args.parent).await?;
    let map = grid.map();
    let (child, parent) = (map.cache_named(&args.child)?, map.cache_named(&args.parent)?);
    let names = || child.schema.key.iter().map(|&at| child.schema.column(at).name.clone());
    let shown_max = if session.format == Format::Table { TABLE_FAULTS_MAX } else { u64::MAX };

    let (mut out, mut shown) = (session.output(["key", "fault", "node", "parent_node"]), 0);
    while shown < shown_max
        && let Some(fault) = verification.next().await?
    {
        let key = names().zip(fault.key.iter().map(|value| output::json(value.as_ref()))).collect();
        let kind = match fault.kind {
            FaultKind::Misplaced => "misplaced",
            FaultKind::NoParent => "no_parent",
        };
        out.row(&[serde_json::Value::Object(key), json!(kind), json!(fault.node), json!(fault.parent_node)])?;
        shown += 1;
    }
    let summary = verification.finish().await?;
    if shown > 0 || session.format != Format::Table {
        out.finish()?;
    }
    let report = describe(&summary, shown, child, &args.on, parent);
    if !summary.is_sound() {
        return Err(Negative(report).into());
    }
    note(report);
    Ok(())
}

fn describe(summary: &VerifySummary, shown: u64, child: &CacheDef, column: &str, parent: &CacheDef) -> String {
    let (name, parent_name, faults) = (&child.name, &parent.name, summary.misplaced + summary.no_parent);
    let mut lines = vec![format!(
        "Checked {} of `{name}` against `{parent_name}`: {}.",
        count(summary.rows, "row"),
        if faults == 0 { "no faults".to_owned() } else { count(faults, "fault") }
    )];
    if summary.misplaced > 0 {
        let cause = if child.group == parent.group {
            format!("`{name}` is placed by `{}`, not `{column}`", child.schema.affinity_column().name)
        } else {
            format!("`{name}` is not colocated with `{parent_name}`")
        };
        lines.push(format!(
            "{} misplaced: {cause}. Create it again with `--affinity {column} --colocate-with {parent_name}`.",
            count(summary.misplaced, "row")
        ));
    }
    if summary.no_parent > 0 {
        let rows = count(summary.no_parent, "row");
        lines.push(format!("{rows} without a parent: add the missing rows to `{parent_name}`, or delete these."));
    }
    if summary.nulls > 0 {
        lines.push(format!("{} with a null `{column}`, which names no parent.", count(summary.nulls, "row")));
    }
    if shown < faults {
        lines.push(format!("The table shows {shown}; `--format json` or `--format csv` lists them all."));
    }
    lines.join("\n")
}

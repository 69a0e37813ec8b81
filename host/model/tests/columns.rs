//! Column definitions, as users mistype them.

use wasmgrid_model::{ColumnDef, Schema};

const PIECES: [&str; 20] = [
    "id",
    "a b",
    " ",
    "  ",
    ",",
    "\"",
    "\"\"",
    "(",
    ")",
    "int",
    "text",
    "decimal",
    "(12,2)",
    "(0,300)",
    " not null",
    "é",
    "\0",
    "\n",
    "x int, ",
    "\"y, z\" decimal(38,38)",
];

#[test]
fn any_list_is_refused_or_reads_back_as_it_prints() {
    let mut accepted = 0;
    for seed in 0..50_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let text: String = (0..random.usize(..8)).map(|_| PIECES[random.usize(..PIECES.len())]).collect();
        let Ok(columns) = ColumnDef::parse_list(&text) else { continue };
        let Some(first) = columns.first() else { continue };
        let Ok(schema) = Schema::new(&columns, std::slice::from_ref(&first.name), None) else { continue };
        let printed: Vec<String> = schema.columns.iter().map(ColumnDef::to_string).collect();
        assert_eq!(ColumnDef::parse_list(&printed.join(", ")), Ok(schema.columns), "seed {seed}: {text:?}");
        accepted += 1;
    }
    assert!(accepted > 500, "only {accepted} lists were accepted");
}

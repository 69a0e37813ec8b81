//! Column definitions, as users mistype them.

use wasmgrid_model::{ColumnDef, Schema};

const PIECES: [&str; 26] = [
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
    "'",
    "v varchar(3) default 'a,''', ",
    "s serial, ",
    " default ",
    "n numeric not null default -1.5, ",
    "g integer generated always as identity, ",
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

#[test]
fn postgresqls_names_give_their_types() {
    for (written, held, declared) in [
        ("int", "int", "bigint"),
        ("INTEGER", "int", "integer"),
        ("smallserial", "int", "smallint"),
        ("double  precision", "float", "double precision"),
        ("float4", "float", "real"),
        ("numeric(5)", "decimal(5,0)", "numeric(5,0)"),
        ("numeric", "decimal(38,10)", "numeric"),
        ("character varying (7)", "text", "character varying(7)"),
        ("bytea", "bytes", "bytea"),
        ("timestamp", "timestamp", "timestamp with time zone"),
        ("timestamp without time zone", "timestamp", "timestamp without time zone"),
    ] {
        let column = ColumnDef::parse_list(&format!("c {written}")).unwrap().remove(0);
        assert_eq!((&*column.ty.to_string(), &*column.sql_type()), (held, declared), "{written}");
    }
}

#[test]
fn a_column_that_contradicts_itself_is_refused() {
    for (written, cause) in [
        ("char(3)", "not supported"),
        ("varchar(0)", "length"),
        ("varchar(2) default 'abc'", "too long"),
        ("varchar(9) default gen_random_uuid()", "too long"),
        ("smallint default 40000", "out of range"),
        ("real default 1e39", "out of range"),
        ("int default now()", "timestamp or date"),
        ("text default upper('a')", "not supported"),
        ("text generated always as identity", "an identity"),
        ("serial default 1", "two defaults"),
        ("int unique", "not a type"),
    ] {
        let columns = ColumnDef::parse_list(&format!("id int, c {written}"));
        let error = columns.and_then(|columns| Schema::new(&columns, &["id".into()], None)).unwrap_err();
        assert!(error.message().contains(cause), "{written}: {error}");
    }
}

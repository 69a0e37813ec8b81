//! Expressions that are large or slow are bound quickly, and can be stopped.

use std::cell::Cell;

use wasmgrid_expr::{Expr, Meter, Stop};
use wasmgrid_model::Error;

use crate::{METER, Table, parse};

fn nodes(expr: &Expr) -> usize {
    let mut count = 0;
    expr.any(&mut |_| {
        count += 1;
        false
    });
    count
}

#[test]
fn long_lists_and_chains_are_answered() {
    let list: Vec<String> = (0..20_000).map(|n| n.to_string()).collect();
    for (text, expected) in [
        (format!("col(19999) in ({})", list.join(",")), "true"),
        (format!("col(2.5) = any (array[{}])", list.join(",")), "false"),
        (format!("col(1){}", " + 1".repeat(250)), "251"),
        (format!("col(false){}", " or col(1) / 1 = 2".repeat(250)), "false"),
    ] {
        assert_eq!(Table::default().answers(&text, 3).unwrap(), [expected; 3]);
    }
}

#[test]
fn nested_rewrites_do_not_multiply() {
    for shape in [
        "nullif(X, false)",
        "(X between symmetric true and true)",
        "case X when false then false when true then true end",
        "((X, 1) >= (true, 1))",
    ] {
        let text = (0..20).fold("col(true)".to_owned(), |inner, _| shape.replace('X', &inner));
        let size = nodes(&Table::default().bind(&text).unwrap());
        assert!(size < 1000, "{shape} has {size} nodes");
        assert_eq!(Table::default().answers(&text, 3).unwrap(), ["true"; 3]);
    }
}

/// Parsing each level twice would take days.
#[test]
fn a_syntax_error_deep_within_calls_is_found_once() {
    for opening in [
        "cast(",
        "ceil(",
        "trim(",
        "substring(",
        "position(",
        "overlay(",
        "case (",
        "not (",
        "convert(",
        "1 in ((select ",
        "((select ",
    ] {
        assert!(parse(&format!("{}1 1", opening.repeat(45))).is_err());
    }
}

#[test]
fn slow_calls_heed_the_meter() {
    for text in [
        "levenshtein(col(repeat('a', 1000000)), repeat('b', 1000000))",
        "col(repeat('a', 1000000)) like '%' || repeat('a_', 100000) || 'b%'",
        "regexp_count(col(repeat('a', 1000000)), 'a.*b|a')",
        "try_cast(col(repeat('a', 1000000)) as int)",
    ] {
        let (mut table, checks) = (Table::default(), Cell::new(0));
        let expr = table.bind(text).unwrap();
        let check = || if checks.replace(checks.get() + 1) < 2 { Ok(()) } else { Err(Error::job_failed("enough")) };
        let outcome = table.metered(&expr, 3, &Meter { check: &check, ..METER });
        assert_eq!((outcome.err(), checks.get()), (Some(Stop::Failed(Error::job_failed("enough"))), 3), "{text}");
    }
}

#[test]
fn text_past_the_limit_is_not_built() {
    for text in [
        "repeat(col('ab'), 9223372036854775807)",
        "repeat(col('a'), 6000000)",
        "replace(repeat(col('a'), 100000), 'a', repeat('b', 100000))",
        "regexp_replace(repeat(col('a'), 1000), 'a', repeat('b', 100000), 'g')",
        "array_to_string(string_to_array(repeat(col('a'), 1000), null), repeat('b', 100000))",
        "format('%9000000000s', col('a'))",
    ] {
        let mut table = Table::default();
        let expr = table.bind(text).unwrap();
        assert!(matches!(table.metered(&expr, 3, &METER), Err(Stop::TooLarge(_))), "{text}");
    }
    assert!(matches!(Table::default().bind("repeat('a', 2000000)"), Ok(Expr::Call(..))));
}

//! Seeded checks of what must hold for all values.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array};
use arrow_buffer::i256;
use chrono::{Datelike, NaiveDate};
use fastrand::Rng;
use wasmgrid_expr::SqlType;
use wasmgrid_expr::numeric::{quotient, to_float};

use crate::Table;

fn ints(columns: &[(&str, Vec<Option<i64>>)]) -> Table {
    // What lies under a null must not matter, so it is the value most likely to make something fail.
    let array = |cells: &[Option<i64>]| -> ArrayRef {
        let values = cells.iter().map(|cell| cell.unwrap_or(i64::MIN)).collect();
        Arc::new(Int64Array::new(values, Some(cells.iter().map(Option::is_some).collect())))
    };
    Table {
        columns: columns.iter().map(|(name, cells)| (name.to_string(), SqlType::Int, array(cells))).collect(),
        ..Table::default()
    }
}

/// A bool or an int of `a` and `b`, which often fails for some rows.
fn generate(rng: &mut Rng, is_bool: bool, depth: u32) -> String {
    let shapes: &[&str] = match (is_bool, depth) {
        (true, 0) => &["a = 0", "b <> 0", "a < b", "a is null", "b in (0, 1, 2, 3, 4, 5, 6, null)"],
        (false, 0) => &["a", "b", "1", "6 / a", "6 / b", "a * b", "- a"],
        (true, _) => {
            &["(B and B)", "(B or B or B)", "(not B)", "(I between I and I)", "(I in (I, I))", "((I, I) < (I, I))"]
        }
        (false, _) => {
            &["case when B then I when B then I end", "coalesce(I, I, I)", "nullif(I, I)", "greatest(I, I)", "(I + I)"]
        }
    };
    let shape = rng.choice(shapes).unwrap();
    let mut part = |letter| match letter {
        'B' | 'I' => {
            let depth = rng.u32(..depth);
            generate(rng, letter == 'B', depth)
        }
        _ => letter.to_string(),
    };
    shape.chars().map(&mut part).collect()
}

#[test]
fn a_batch_gives_what_its_rows_give_alone() {
    let mut rng = Rng::with_seed(1);
    let values = [None, Some(0), Some(1), Some(-2), Some(3)];
    for _ in 0..300 {
        let is_bool = rng.bool();
        let text = generate(&mut rng, is_bool, 3);
        let alone = |(a, b)| Some((a, b, ints(&[("a", vec![a]), ("b", vec![b])]).answers(&text, 1).ok()?.remove(0)));
        let sound: Vec<_> = values.iter().flat_map(|a| values.map(|b| (*a, b))).filter_map(alone).collect();
        let rows: Vec<_> = (0..100).filter_map(|_| rng.choice(&sound)).collect();
        let mut table =
            ints(&[("a", rows.iter().map(|row| row.0).collect()), ("b", rows.iter().map(|row| row.1).collect())]);
        let expected: Vec<String> = rows.iter().map(|row| row.2.clone()).collect();
        assert_eq!(table.answers(&text, rows.len()), Ok(expected), "{text}");
    }
}

#[test]
fn a_quotient_is_the_nearest_decimal() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..5000 {
        let mut any = || i256::from_i128(rng.i128(..) >> rng.u32(1..127));
        let (dividend, divisor, shift) = (any(), any(), rng.u8(..38));
        let scaled = dividend * i256::from(10).wrapping_pow(shift.into());
        match quotient(dividend, divisor, shift) {
            Ok(found) => {
                let miss = (i256::from_i128(found) * divisor).wrapping_abs() - scaled.wrapping_abs();
                let size = divisor.wrapping_abs();
                assert!(-size < miss + miss && miss + miss <= size, "{dividend} / {divisor}, {shift}");
                assert!(found == 0 || (found < 0) == (dividend.is_negative() != divisor.is_negative()));
            }
            Err(_) => assert!(
                divisor == i256::ZERO || (scaled / divisor).wrapping_abs() >= i256::from_i128(10i128.pow(38) - 1)
            ),
        }
    }
}

#[test]
fn a_decimal_becomes_the_nearest_float() {
    let mut rng = Rng::with_seed(6);
    for _ in 0..20_000 {
        let (digits, scale) = (rng.i128(..) >> rng.u32(1..128), rng.u8(..=38));
        assert_eq!(Ok(to_float(digits, scale)), format!("{digits}e-{scale}").parse(), "{digits}, {scale}");
    }
}

#[test]
fn the_calendar_agrees_with_chrono() {
    let mut rng = Rng::with_seed(3);
    let days: Vec<i64> = (0..3000).map(|_| rng.i64(-719_162..2_932_896)).collect();
    let expected = days.iter().map(|days| {
        let date = NaiveDate::from_epoch_days(*days as i32).unwrap();
        format!("'{date} {:02} {:03} {}'", date.iso_week().week(), date.ordinal(), date.weekday())
    });
    let mut table = ints(&[("n", days.iter().copied().map(Some).collect())]);
    assert_eq!(table.answers("to_char(date '1970-01-01' + n, 'YYYY-MM-DD IW DDD Dy')", 3000), Ok(expected.collect()));
}

#[test]
fn values_read_back_from_their_text() {
    let mut rng = Rng::with_seed(4);
    let mut table =
        ints(&[("n", (0..500).map(|_| Some(rng.i64(-200_000_000_000..200_000_000_000) >> rng.u32(..36))).collect())]);
    for (value, ty) in [
        ("date '1970-01-01' + abs(n) % 2000000000 - 2000000", "date"),
        ("to_timestamp(n + 1e-3)", "timestamptz"),
        ("make_interval(months => n % 1000, days => n % 77 - 30, secs => - n / 7e0)", "interval"),
        ("(n / 7e0) ^ 9", "float"),
        ("n * 0.001", "decimal(20,3)"),
        ("array[chr(abs(n) % 127 + 1) || 'x', null]", "text[]"),
    ] {
        let text = format!("({value})::text::{ty} = ({value})");
        assert_eq!(table.answers(&text, 500).unwrap(), ["true"; 500], "{text}");
    }
}

#[test]
fn extreme_arguments_give_values_or_errors() {
    let mut rng = Rng::with_seed(5);
    let extremes: [(char, &[&str]); 7] = [
        ('I', &["0", "-1", "2", "400", "9223372036854775807", "-9223372036854775808"]),
        (
            'N',
            &[
                "0.0",
                "-0.5",
                "99999999999999999999999999999999999999",
                "-0.99999999999999999999999999999999999999",
                "0.00000000000000000000000000000000000001",
            ],
        ),
        ('F', &["0e0", "-1e308", "5e-324", "'NaN'::float", "'inf'::float"]),
        (
            'T',
            &[
                "''",
                "'é'",
                "'\\'",
                "'1e999999999'",
                "'9999999999999999999:00'",
                "'2024-01-01 é'",
                "'(é|'",
                "'P.'",
                "'%1$'",
            ],
        ),
        ('D', &["date '5874897-12-31'", "date '4714-11-24 BC'"]),
        ('S', &["timestamp '294247-01-10'", "timestamp '4714-11-24 BC'"]),
        (
            'V',
            &[
                "interval '-2147483648 months -2147483648 days -9223372036854775807 us'",
                "interval '2147483647 days 9223372036854775807 us'",
                "interval '1 us'",
            ],
        ),
    ];
    let shapes = "I / I; I % I; I << I; lcm(I, I); N + N; N * N; N / N; N % N; N < N; N ^ N; N ^ I; log(N, N); sqrt(N); exp(N); \
        div(N, N); round(N, I); trunc(N, I); ceil(N); round(F, I); F::decimal(38,38); N::int; N::float; N = I; factorial(I); \
        width_bucket(N, N, N, I); width_bucket(F, F, F, I); substr(T, I, I); left(T, I); right(T, I); lpad(T, I, T); \
        overlay(T placing T from I for I); split_part(T, T, I); T::numeric; T::interval; T::timestamptz; T::int[]; T::bytea; \
        T like T; T similar to T; regexp_instr(T, T, I, I); regexp_replace(T, T, T, I, I); format(T, T); to_date(T, T); \
        (array[1])[I]; (array[1])[I:I]; D + I; D - I; D + V; S - V; S - S; age(S, S); V * F; V / F; - V; justify_interval(V); \
        date_bin(V, S, S); date_trunc('millennium', S); date_trunc('week', S); extract(epoch from V); extract(epoch from D); \
        extract(isoyear from D); S at time zone 'Asia/Tokyo'; S at time zone V; S::timestamp(0); to_char(S, 'IYYY CC J'); \
        to_char(N, '9.9'); to_timestamp(F); make_date(I, I, I); make_time(I, I, F); make_interval(I, I, I, I, I, I, F)";
    let (mut answered, mut failed) = (0, 0);
    for shape in shapes.split("; ").flat_map(|shape| [shape; 30]) {
        let mut quoted = false;
        let mut part = |letter: char| {
            quoted ^= letter == '\'';
            let choices = extremes.iter().find(|(kind, _)| *kind == letter && !quoted);
            choices.map_or(letter.to_string(), |(_, choices)| format!("col({})", rng.choice(*choices).unwrap()))
        };
        match Table::default().answers(&shape.chars().map(&mut part).collect::<String>(), 3) {
            Ok(_) => answered += 1,
            Err(_) => failed += 1,
        }
    }
    assert!(answered > 1000 && failed > 300, "{answered} answered, and {failed} failed");
}

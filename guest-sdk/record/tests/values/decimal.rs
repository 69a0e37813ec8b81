use std::hash::{BuildHasher, RandomState};

use fastrand::Rng;
use num_bigint::BigInt;
use wasmgrid_record::Decimal;

use crate::for_random_cases;

/// Of any length and scale, and often near a limit or ending in zeros.
pub fn random(rng: &mut Rng) -> Decimal {
    let mantissa = match rng.u8(..8) {
        0 => [i128::MAX, i128::MIN, i64::MAX.into(), i64::MIN.into(), i32::MIN.into(), 0, 1, -1][rng.usize(..8)],
        1 | 2 => rng.i128(-99..100) * 10i128.pow(rng.u32(..36)),
        _ => rng.i128(..) >> rng.u32(..128),
    };
    let scale_max = if rng.bool() { 4 } else { 38 };
    Decimal::new(mantissa, rng.u8(..=scale_max))
}

fn parse(text: &str) -> Decimal {
    text.parse().unwrap()
}

fn power(exponent: u8) -> BigInt {
    BigInt::from(10).pow(exponent.into())
}

/// The mantissa at a scale that is at least its own.
fn at(number: Decimal, scale: u8) -> BigInt {
    number.mantissa() * power(scale - number.scale())
}

fn fits(number: &BigInt) -> bool {
    i128::try_from(number).is_ok()
}

#[test]
fn sums_and_differences_are_exact_or_fail() {
    for_random_cases(|rng| {
        let (a, b) = (random(rng), random(rng));
        let scale = a.scale().max(b.scale());
        let (x, y) = (at(a, scale), at(b, scale));
        for (got, exact) in [(a.checked_add(b), &x + &y), (a.checked_sub(b), &x - &y)] {
            let wanted = (fits(&x) && fits(&y) && fits(&exact)).then_some((exact, scale));
            assert_eq!(got.map(|got| (got.mantissa().into(), got.scale())), wanted, "{a} and {b}");
        }
    });
}

#[test]
fn small_steps_carry_and_overflow_at_the_ends_of_64_and_128_bits() {
    let ends = [0, i64::MAX.into(), i64::MIN.into(), u64::MAX.into(), i128::MAX, i128::MIN, i128::MAX - (1 << 63)];
    let near = || ends.into_iter().flat_map(|end: i128| (-2..=2).filter_map(move |step| end.checked_add(step)));
    for (x, y) in near().flat_map(|x| near().map(move |y| (x, y))) {
        let (a, b) = (Decimal::new(x, 2), Decimal::new(y, 2));
        assert_eq!((a.mantissa(), a.is_negative(), a.is_zero(), a.cmp(&b)), (x, x < 0, x == 0, x.cmp(&y)));
        assert_eq!(a.checked_add(b).map(Decimal::mantissa), x.checked_add(y), "{x} + {y}");
        assert_eq!(a.checked_sub(b).map(Decimal::mantissa), x.checked_sub(y), "{x} - {y}");
    }
}

#[test]
fn products_are_exact_or_fail() {
    for_random_cases(|rng| {
        let (a, b) = (random(rng), random(rng));
        let (exact, scale) = (BigInt::from(a.mantissa()) * b.mantissa(), a.scale() + b.scale());
        match a.checked_mul(b) {
            Some(got) => assert!(got.scale() <= 38 && at(got, scale) == exact, "{a} * {b} = {got}"),
            None => assert!(!fits(&exact) || scale > 38, "{a} * {b}"),
        }
    });
}

#[test]
fn quotients_round_a_half_away_from_zero() {
    for_random_cases(|rng| {
        let (a, b, scale) = (random(rng), random(rng), rng.u8(..=38));
        let wanted = (!b.is_zero()).then(|| {
            let dividend = a.mantissa().unsigned_abs() * power(scale + b.scale());
            let divisor = b.mantissa().unsigned_abs() * power(a.scale());
            let magnitude: BigInt = (dividend * 2 + &divisor) / (divisor * 2);
            if a.is_negative() == b.is_negative() { magnitude } else { -magnitude }
        });
        let got = a.checked_divide(b, scale).map(|got| BigInt::from(got.mantissa()));
        assert_eq!(got, wanted.filter(fits), "{a} / {b} at scale {scale}");
    });
    for (number, rounded) in [("2.5", "3"), ("-2.5", "-3"), ("2.49", "2"), ("-0.4", "0")] {
        assert_eq!(parse(number).round(0).to_string(), rounded);
    }
}

#[test]
fn order_and_hash_go_by_value() {
    let hasher = RandomState::new();
    for_random_cases(|rng| {
        let (a, b, scale) = (random(rng), random(rng), rng.u8(..=38));
        assert_eq!(a.cmp(&b), at(a, 38).cmp(&at(b, 38)), "{a} and {b}");
        let exact = at(a, 38) % power(38 - scale) == BigInt::ZERO && fits(&(at(a, 38) / power(38 - scale)));
        assert_eq!(a.rescale(scale).is_some(), exact, "{a} at scale {scale}");
        if let Some(same) = a.rescale(scale) {
            assert_eq!((same, hasher.hash_one(same)), (a, hasher.hash_one(a)));
        }
    });
}

#[test]
fn text_reads_back_with_its_scale_and_gives_the_nearest_float() {
    for_random_cases(|rng| {
        let number = random(rng);
        let back = parse(&number.to_string());
        assert_eq!((back.mantissa(), back.scale()), (number.mantissa(), number.scale()));
        assert_eq!(number.to_f64(), number.to_string().parse::<f64>().unwrap());
    });
}

#[test]
fn the_parser_takes_common_forms_and_explains_the_rest() {
    let padded = format!("1.5{}", "0".repeat(300));
    for (text, read) in
        [("+.50", "0.50"), ("7.", "7"), ("-0", "0"), ("1.2e3", "1200"), ("12E-3", "0.012"), (&padded, "1.5")]
    {
        assert_eq!(parse(text).to_string(), read);
    }
    for text in ["", ".", "-", "1,5", " 1", "1.-5", "--1", "1e", "e1", "1e1.5", "NaN", "1é", "1e99999999999"] {
        assert!(text.parse::<Decimal>().unwrap_err().to_string().contains("is not a decimal"), "{text}");
    }
    for text in [&*"9".repeat(40), "1e39", "1e-39", "1e2147483647", "1e-2147483648"] {
        assert!(text.parse::<Decimal>().unwrap_err().to_string().contains("38 digits"), "{text}");
    }
}

#[test]
fn a_format_may_pad_and_round() {
    let number = parse("-1.255");
    assert_eq!(
        format!("{number:.2} {number:.0} {number:.5} {number:>8} {:.1}", Decimal::ONE),
        "-1.26 -1 -1.25500   -1.255 1.0"
    );
}

#[test]
fn json_numbers_are_taken_only_when_they_are_exact() {
    let read = |json| serde_json::from_str::<Decimal>(json).map(|number| number.to_string());
    for (json, number) in [(r#""1.50""#, "1.50"), ("-3", "-3"), ("18446744073709551615", "18446744073709551615")] {
        assert_eq!(read(json).unwrap(), number);
    }
    for json in ["0.1", "0.10000000000000000001", "0.12345678901234567891", "100000000000000000001"] {
        assert!(read(json).unwrap_err().to_string().contains("in quotes"), "{json}");
    }
}

#[test]
#[should_panic(expected = "decimal overflow")]
fn an_operator_never_wraps() {
    let _ = Decimal::from(i128::MAX) + 1;
}

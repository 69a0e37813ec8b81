//! Patterns such as `FM999,990.00`, and writing numbers by them.

use wasmgrid_model::Result;

use super::{check_length, take_literal};
use crate::fail;
use crate::numeric::{self, round_off};

/// The digits of a float that PostgreSQL will write.
const FLOAT_DIGITS_MAX: usize = 15;

#[derive(Default)]
pub(crate) struct NumberPattern {
    before: String,
    /// `9`, `0` and `,` before the point.
    whole: Vec<u8>,
    /// `9` and `0` after it.
    fraction: Vec<u8>,
    after: String,
    /// `FM`.
    unpadded: bool,
    /// `S`.
    shows_plus: bool,
}

impl NumberPattern {
    pub fn new(pattern: &str) -> Result<Self> {
        check_length(pattern)?;
        Self::parse(pattern).ok_or_else(|| {
            fail("a number's pattern may have FM, S, 9, 0, a point and commas, with quoted text around, as in 'FM999,990.00'")
        })
    }

    fn parse(mut rest: &str) -> Option<Self> {
        let mut it = Self { unpadded: eat(&mut rest, &["FM", "fm"]), before: literals(&mut rest), ..Self::default() };
        it.unpadded |= eat(&mut rest, &["FM", "fm"]);
        it.shows_plus = eat(&mut rest, &["S", "s"]);
        let marks: [(&[&str], u8); 3] = [(&["9"], b'9'), (&["0"], b'0'), (&[",", "G", "g"], b',')];
        let run = |rest: &mut &str, kinds: usize| {
            std::iter::from_fn(|| marks[..kinds].iter().find(|(written, _)| eat(rest, written)).map(|mark| mark.1))
                .collect()
        };
        it.whole = run(&mut rest, 3);
        let has_point = eat(&mut rest, &[".", "D", "d"]);
        it.fraction = run(&mut rest, 2);
        it.after = literals(&mut rest);
        let has_digits = [it.whole.first()?, it.whole.last()?].iter().all(|mark| **mark != b',');
        (rest.is_empty() && has_digits && has_point != it.fraction.is_empty()).then_some(it)
    }

    pub fn places(&self) -> usize {
        self.fraction.len()
    }

    pub fn show_decimal(&self, digits: i128, scale: u8) -> String {
        let kept = usize::from(scale).min(self.places()) as u8;
        self.show(&numeric::show(round_off(digits, scale - kept), kept))
    }

    pub fn show_float(&self, value: f64) -> Result<String> {
        if !value.is_finite() || format!("{:.0}", value.abs()).len() + self.places() > FLOAT_DIGITS_MAX {
            return Err(fail(format!(
                "to_char writes at most {FLOAT_DIGITS_MAX} digits of a finite float; cast it to decimal(p,s)"
            )));
        }
        Ok(self.show(&format!("{value:.0$}", self.places())))
    }

    /// Lays out a number that has no more places than the pattern.
    fn show(&self, number: &str) -> String {
        let size = number.trim_start_matches('-');
        let (whole, fraction) = size.split_once('.').unwrap_or((size, ""));
        let slots = self.whole.iter().filter(|mark| **mark != b',').count();
        let (whole, mut fraction) = match whole.len() > slots {
            true => ("#".repeat(slots), "#".repeat(self.places())),
            false => (whole.to_owned(), format!("{fraction:0<0$}", self.places())),
        };
        if self.unpadded {
            let forced = self.fraction.iter().rposition(|mark| *mark == b'0').map_or(0, |at| at + 1);
            fraction.truncate(fraction.trim_end_matches('0').len().max(forced));
        }
        // A lone zero before the point is left out, unless the pattern forces it.
        let whole = if whole == "0" && !fraction.is_empty() { "" } else { &whole };
        let (padding, digits) = self.lay_out(whole, slots);
        let sign = match (number.starts_with('-'), self.shows_plus, self.unpadded) {
            (true, ..) => "-",
            (_, true, _) => "+",
            (.., true) => "",
            _ => " ",
        };
        let padding = " ".repeat(if self.unpadded { 0 } else { padding });
        let point = if self.fraction.is_empty() { "" } else { "." };
        [&self.before, &padding, sign, &digits, point, &fraction, &self.after].concat()
    }

    /// The count of marks before the number starts, and the number from there.
    fn lay_out(&self, whole: &str, slots: usize) -> (usize, String) {
        let mut cells = std::iter::repeat_n(None, slots - whole.len()).chain(whole.chars().map(Some));
        let mut digits = String::new();
        for mark in &self.whole {
            let started = !digits.is_empty();
            digits.extend(match mark {
                b',' => started.then_some(','),
                _ => cells.next().flatten().or((started || *mark == b'0').then_some('0')),
            });
        }
        (self.whole.len() - digits.len(), digits)
    }
}

fn eat(rest: &mut &str, choices: &[&str]) -> bool {
    choices.iter().find_map(|choice| rest.strip_prefix(choice)).map(|after| *rest = after).is_some()
}

/// Quoted text, and the characters that cannot be part of a code.
fn literals(rest: &mut &str) -> String {
    let mut text = String::new();
    while rest.starts_with(|first: char| !first.is_ascii_alphanumeric() && !".,".contains(first)) {
        text += &take_literal(rest);
    }
    text
}

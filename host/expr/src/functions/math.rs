//! Roots, powers, logarithms and trigonometry of floats.

use std::f64::consts::PI;

use arrow_array::ArrayRef;
use wasmgrid_model::{Result, SqlState};

use super::arithmetic::{checked_float, divisor};
use super::overload::{Overload, function};
use crate::SqlType::Float;
use crate::eval::Call;
use crate::fail;

pub(super) static ALL: &[Overload] = &[
    function("sqrt", &[Float], Float, |call| call.map(|x: f64| root_of(x < 0.0).map(|()| x.sqrt()))),
    function("cbrt", &[Float], Float, |call| Ok(call.unary(f64::cbrt))).safe(),
    function("^", &[Float, Float], Float, |call| call.map(power)),
    function("exp", &[Float], Float, |call| {
        call.map(|x: f64| checked_float(x.exp(), x.is_infinite(), x.is_infinite()))
    }),
    function("ln", &[Float], Float, |call| call.map(|x: f64| logarithm_of(x <= 0.0).map(|()| x.ln()))),
    function("log", &[Float], Float, |call| call.map(|x: f64| logarithm_of(x <= 0.0).map(|()| x.log10()))),
    function("log", &[Float, Float], Float, |call| {
        call.map(|base: f64, x: f64| {
            logarithm_of(x <= 0.0 || base <= 0.0).and(divisor(base.log10())).map(|by| x.log10() / by)
        })
    }),
    function("pi", &[], Float, |call| call.each(|_| Ok(Some(PI)))).safe(),
    function("random", &[], Float, |call| call.each(|_| Ok(Some(fastrand::f64())))).volatile().safe(),
    function("degrees", &[Float], Float, |call| {
        call.map(|x: f64| checked_float(x / (PI / 180.0), x.is_infinite(), true))
    }),
    function("radians", &[Float], Float, |call| call.map(|x: f64| checked_float(x * (PI / 180.0), true, x == 0.0))),
    function("sin", &[Float], Float, |call| partial(call, f64::sin)),
    function("cos", &[Float], Float, |call| partial(call, f64::cos)),
    function("tan", &[Float], Float, |call| partial(call, f64::tan)),
    function("cot", &[Float], Float, |call| partial(call, |x| x.tan().recip())),
    function("asin", &[Float], Float, |call| partial(call, f64::asin)),
    function("acos", &[Float], Float, |call| partial(call, f64::acos)),
    function("atan", &[Float], Float, |call| partial(call, f64::atan)),
    function("atan2", &[Float, Float], Float, |call| call.map(f64::atan2)).safe(),
    function("sinh", &[Float], Float, |call| partial(call, f64::sinh)),
    function("cosh", &[Float], Float, |call| partial(call, f64::cosh)),
    function("tanh", &[Float], Float, |call| partial(call, f64::tanh)),
    function("asinh", &[Float], Float, |call| partial(call, libm::asinh)),
    function("acosh", &[Float], Float, |call| partial(call, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) })),
    function("atanh", &[Float], Float, |call| partial(call, libm::atanh)),
];

/// A function that is an error wherever it would give NaN for a number.
fn partial(call: &Call<'_>, function: impl Fn(f64) -> f64) -> Result<ArrayRef> {
    call.map(|x: f64| match function(x) {
        value if value.is_nan() && !x.is_nan() => {
            Err(fail(format!("{x:?} is out of range for this function"))
                .with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE))
        }
        value => Ok(value),
    })
}

pub(super) fn root_of(negative: bool) -> Result<()> {
    if negative {
        Err(fail("a negative number has no square root, and no power but a whole one")
            .with_state(SqlState::INVALID_ARGUMENT_FOR_POWER_FUNCTION))
    } else {
        Ok(())
    }
}

pub(super) fn logarithm_of(not_positive: bool) -> Result<()> {
    if not_positive {
        Err(fail("zero and negative numbers have no logarithm").with_state(SqlState::INVALID_ARGUMENT_FOR_LOGARITHM))
    } else {
        Ok(())
    }
}

fn power(base: f64, exponent: f64) -> Result<f64> {
    if exponent < 0.0 {
        divisor(base)?;
    }
    root_of(base < 0.0 && exponent.floor() != exponent && !exponent.is_nan())?;
    let infinite = base.is_infinite() || exponent.is_infinite();
    checked_float(base.powf(exponent), infinite, infinite || base == 0.0)
}

//! Finds a NaN or an infinity in a value, which serde_json would quietly write as `null`.

use serde::ser::{self, Error as _, Serialize};
use serde_json::Error;

/// Refuses a value that holds a float that JSON has no number for.
pub(crate) fn check(value: &impl Serialize) -> Result<(), Error> {
    value.serialize(Finite)
}

struct Finite;

/// Methods that have nothing to look at, and return `$done`.
macro_rules! pass {
    ($output:ty = $done:expr => $($method:ident($($argument:ty),*))*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<$output, Error> {
            Ok($done)
        }
    )*};
}

/// Methods that look into the value that follows their other arguments.
macro_rules! enter {
    ($this:ty => $($method:ident($($argument:ty),*))*) => {$(
        fn $method<T: Serialize + ?Sized>(self: $this, $(_: $argument,)* value: &T) -> Result<(), Error> {
            value.serialize(Finite)
        }
    )*};
}

macro_rules! containers {
    ($($kind:ident { $($methods:tt)* })*) => {$(
        impl ser::$kind for Finite {
            type Ok = ();
            type Error = Error;

            enter!(&mut Self => $($methods)*);
            pass!(() = () => end());
        }
    )*};
}

impl ser::Serializer for Finite {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    fn serialize_f64(self, number: f64) -> Result<(), Error> {
        if number.is_finite() { Ok(()) } else { Err(Error::custom("it holds a NaN or an infinity")) }
    }

    fn serialize_f32(self, number: f32) -> Result<(), Error> {
        self.serialize_f64(number.into())
    }

    fn collect_str<T: std::fmt::Display + ?Sized>(self, _: &T) -> Result<(), Error> {
        Ok(())
    }

    pass! { () = () =>
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_none() serialize_unit() serialize_unit_struct(&str) serialize_unit_variant(&str, u32, &str)
    }

    pass! { Self = Self =>
        serialize_seq(Option<usize>) serialize_map(Option<usize>) serialize_tuple(usize)
        serialize_tuple_struct(&str, usize) serialize_tuple_variant(&str, u32, &str, usize)
        serialize_struct(&str, usize) serialize_struct_variant(&str, u32, &str, usize)
    }

    enter!(Self => serialize_some() serialize_newtype_struct(&str) serialize_newtype_variant(&str, u32, &str));
}

containers! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeStruct { serialize_field(&str) }
    SerializeStructVariant { serialize_field(&str) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[derive(serde::Serialize)]
    struct Average {
        by_name: BTreeMap<&'static str, Vec<Option<f64>>>,
    }

    #[test]
    fn a_float_that_json_lacks_is_found_at_any_depth() {
        let nested = |number| (1, Average { by_name: [("a", vec![None, Some(number)])].into() });
        assert!(check(&nested(1.5)).is_ok());
        assert!([f64::NAN, f64::NEG_INFINITY].into_iter().all(|number| check(&nested(number)).is_err()));
        assert!(check(&f32::INFINITY).is_err());
    }
}

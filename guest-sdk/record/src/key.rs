//! What can be given as a row's key.

use crate::{AsValue, Date, Decimal, Timestamp, Uuid, Value, ValueRef};

/// A value per key column, in key order: `47`, `"US"`, `(471, 47)`, an [`AffinityKey`], or a slice of values.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a key",
    note = "give one value, a tuple with a value per key column, or an `AffinityKey`; a float is never in a key"
)]
pub trait Key {
    /// Which part the caller takes to be the affinity key, if it says.
    const AFFINITY_PART: Option<usize> = None;

    /// How many values it has.
    fn parts(&self) -> usize;

    /// One of them. `at` is below [`parts`](Self::parts).
    fn part(&self, at: usize) -> ValueRef<'_>;
}

/// The key of a record that has no key fields of its own, with the value that places it.
///
/// It is a key of two columns, `key` and `affinity`, of which the second is the affinity column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AffinityKey<K, A> {
    /// Tells the row from others with the same affinity key.
    pub key: K,
    /// Picks the partition.
    pub affinity: A,
}

impl<K, A> AffinityKey<K, A> {
    /// The row `key`, placed beside all others of `affinity`.
    pub const fn new(key: K, affinity: A) -> Self {
        Self { key, affinity }
    }
}

impl<K: AsValue, A: AsValue> Key for AffinityKey<K, A> {
    const AFFINITY_PART: Option<usize> = Some(1);

    #[inline]
    fn parts(&self) -> usize {
        2
    }

    #[inline]
    fn part(&self, at: usize) -> ValueRef<'_> {
        if at == 0 { self.key.as_value() } else { self.affinity.as_value() }
    }
}

impl<K: Key + ?Sized> Key for &K {
    const AFFINITY_PART: Option<usize> = K::AFFINITY_PART;

    #[inline]
    fn parts(&self) -> usize {
        K::parts(self)
    }

    #[inline]
    fn part(&self, at: usize) -> ValueRef<'_> {
        K::part(self, at)
    }
}

macro_rules! single_keys {
    ($($single:ty),*) => {$(
        impl Key for $single {
            #[inline]
            fn parts(&self) -> usize {
                1
            }

            #[inline]
            fn part(&self, _: usize) -> ValueRef<'_> {
                self.as_value()
            }
        }
    )*};
}

single_keys!(bool, i8, i16, i32, i64, u8, u16, u32, u64, usize, Decimal, Date, Timestamp, Uuid);
single_keys!(str, String, [u8], Vec<u8>, Value, ValueRef<'_>);

macro_rules! list_keys {
    ($($list:ty),*) => {$(
        impl Key for $list {
            #[inline]
            fn parts(&self) -> usize {
                self.len()
            }

            #[inline]
            fn part(&self, at: usize) -> ValueRef<'_> {
                self[at].as_value()
            }
        }
    )*};
}

list_keys!([Value], Vec<Value>, [ValueRef<'_>], Vec<ValueRef<'_>>);

macro_rules! tuple_keys {
    ($(($($at:tt $Part:ident),*))*) => {$(
        impl<$($Part: AsValue),*> Key for ($($Part,)*) {
            #[inline]
            fn parts(&self) -> usize {
                [$($at),*].len()
            }

            #[inline]
            fn part(&self, at: usize) -> ValueRef<'_> {
                [$(self.$at.as_value()),*][at]
            }
        }
    )*};
}

tuple_keys!((0 A) (0 A, 1 B) (0 A, 1 B, 2 C) (0 A, 1 B, 2 C, 3 D) (0 A, 1 B, 2 C, 3 D, 4 E) (0 A, 1 B, 2 C, 3 D, 4 E, 5 F));

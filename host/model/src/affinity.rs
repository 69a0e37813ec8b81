//! The affinity hash. It decides where stored rows live, so it can never change.

use wasmgrid_record::ValueRef;
use xxhash_rust::xxh3::xxh3_64;

/// XXH3-64, with seed 0, of the value's bytes.
///
/// | Value | Bytes |
/// | --- | --- |
/// | int, bool (0 or 1), date (days), timestamp (microseconds) | the number as 8 bytes, little-endian |
/// | decimal that is a whole number of at most 64 bits | as that int |
/// | other decimal | without trailing zeros: the mantissa as 16 bytes, little-endian, then the scale |
/// | text, bytes, uuid | as they are |
#[inline]
pub fn affinity_hash(value: ValueRef<'_>) -> u64 {
    let int = |number: i64| xxh3_64(&number.to_le_bytes());
    match value {
        ValueRef::Int(number) => int(number),
        ValueRef::Bool(flag) => int(flag.into()),
        ValueRef::Date(date) => int(date.days().into()),
        ValueRef::Timestamp(time) => int(time.micros()),
        ValueRef::Text(text) => xxh3_64(text.as_bytes()),
        ValueRef::Bytes(bytes) => xxh3_64(bytes),
        ValueRef::Uuid(id) => xxh3_64(&id.to_bytes()),
        ValueRef::Decimal(decimal) => {
            let decimal = decimal.normalize();
            match i64::try_from(decimal.mantissa()) {
                Ok(number) if decimal.scale() == 0 => int(number),
                _ => {
                    let mut bytes = [decimal.scale(); 17];
                    bytes[..16].copy_from_slice(&decimal.mantissa().to_le_bytes());
                    xxh3_64(&bytes)
                }
            }
        }
        // Neither can be in a key; the write is refused wherever it lands.
        ValueRef::Null | ValueRef::Float(_) => 0,
    }
}

/// The partition, among `partitions`, of the rows with this affinity key: its hash modulo the count.
#[inline]
pub fn partition_of(value: ValueRef<'_>, partitions: u32) -> u32 {
    (affinity_hash(value) % u64::from(partitions)) as u32
}

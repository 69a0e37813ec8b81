//! The affinity hash decides where stored rows live. These values come from the C library, xxHash 0.8.1.

use wasmgrid_model::{affinity_hash, partition_of};
use wasmgrid_record::{Type, Value};

#[test]
fn the_hash_never_changes() {
    let (decimal, long) = (Type::Decimal { precision: 38, scale: 4 }, "x".repeat(300));
    for (ty, text, hash, partition) in [
        (Type::Int, "0", 0xc77b3abb6f87acd9, 25),
        (Type::Int, "47", 0xac2eb36bc779d187, 7),
        (Type::Int, "-1", 0x5111c7e47d784413, 19),
        (Type::Int, "-9223372036854775808", 0x828f2476789a0e5f, 31),
        (Type::Bool, "false", 0xc77b3abb6f87acd9, 25),
        (Type::Bool, "true", 0x2fbc593564db792e, 46),
        (Type::Date, "2024-03-25", 0x057ab094e8aa977c, 60),
        (Type::Timestamp, "2024-03-25T09:30:00Z", 0x2b6a0b5afbd67c25, 37),
        (decimal, "47.00", 0xac2eb36bc779d187, 7),
        (decimal, "0.000", 0xc77b3abb6f87acd9, 25),
        (decimal, "19.90", 0xbb768e3a3a8a6cf7, 55),
        (decimal, "-0.05", 0xd7d9be3f8c412595, 21),
        (decimal, "10000000000000000000", 0xe30e51a39cae68e7, 39),
        (Type::Text, "", 0x2d06800538d394c2, 2),
        (Type::Text, "Zoë", 0x44e16385af55d1be, 62),
        (Type::Text, &long, 0xa5d1b4607dc83554, 20),
        (Type::Bytes, "0x00ff", 0xa99b043a346c8bf3, 51),
    ] {
        let value = Value::parse(ty, text).unwrap();
        assert_eq!((affinity_hash(value.as_ref()), partition_of(value.as_ref(), 64)), (hash, partition), "{ty} {text}");
    }
}

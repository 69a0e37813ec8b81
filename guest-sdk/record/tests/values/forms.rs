use fastrand::Rng;
use wasmgrid_record::{Date, Timestamp, Type, Value, cells};

use crate::{decimal, for_random_cases};

fn random(rng: &mut Rng) -> Value {
    let date = Date::from_days(rng.i32(-719_162..=2_932_896)).unwrap();
    match rng.u8(..9) {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => rng.i64(..).into(),
        3 => rng.f64().into(),
        4 => decimal::random(rng).into(),
        5 => (0..rng.u8(..5)).map(|_| rng.char(..)).collect::<String>().into(),
        6 => (0..rng.u8(..5)).map(|_| rng.u8(..)).collect::<Vec<_>>().into(),
        7 => date.into(),
        _ => date.midnight().add_micros(rng.i64(0..86_400_000_000)).into(),
    }
}

#[test]
fn cells_read_back_and_damage_is_an_error_or_other_values() {
    for_random_cases(|rng| {
        let values: Vec<Value> = (0..rng.u8(1..6)).map(|_| random(rng)).collect();
        let mut packed = Vec::new();
        values.iter().for_each(|value| cells::push(&mut packed, value.as_ref()));
        let read =
            |packed: &[u8]| cells::Reader::new(packed).map(|cell| cell.map(Value::from)).collect::<Result<Vec<_>, _>>();
        assert_eq!(read(&packed).as_ref(), Ok(&values));
        assert_ne!(read(&packed[..packed.len() - 1]).as_ref(), Ok(&values));

        let at = rng.usize(..packed.len());
        packed[at] = rng.u8(..);
        if let Ok(other) = read(&packed) {
            let mut again = Vec::new();
            other.iter().for_each(|value| cells::push(&mut again, value.as_ref()));
            assert_eq!(again, packed);
        }
    });
}

#[test]
fn json_has_strings_for_what_a_number_cannot_hold() {
    let time: Timestamp = "2024-03-25 09:30".parse().unwrap();
    let values: [Value; 7] =
        [Value::Null, 7.into(), 0.5.into(), f64::NAN.into(), vec![0, 255].into(), time.date().into(), time.into()];
    let json = r#"[null,7,0.5,"NaN","0x00ff","2024-03-25","2024-03-25T09:30:00Z"]"#;
    assert_eq!(serde_json::to_string(&values).unwrap(), json);
    assert_eq!(serde_json::from_str::<Timestamp>(r#""2024-03-25T10:30:00+01:00""#).unwrap(), time);
}

#[test]
fn calendar_parts_agree_with_the_text() {
    for_random_cases(|rng| {
        let Value::Timestamp(time) = random(rng) else { return };
        let (date, hour, minute, second) = (time.date(), time.hour(), time.minute(), time.second());
        let parts =
            format!("{:04}-{:02}-{:02}T{hour:02}:{minute:02}:{second:02}", date.year(), date.month(), date.day());
        assert!(time.to_string().starts_with(&parts), "{time} is not {parts}");
        assert_eq!(Date::from_ymd(date.year(), date.month(), date.day()), Some(date));
    });
    assert_eq!(Date::from_ymd(2024, 3, 25).map(Date::weekday), Some(1));
    assert_eq!((Date::from_ymd(2023, 2, 29), Date::from_ymd(9999, 12, 31).unwrap().add_days(1)), (None, None));
}

#[test]
fn only_real_types_have_codes() {
    for name in ["bool", "int", "float", "decimal(12,2)", "text", "bytes", "date", "timestamp", "uuid"] {
        let ty: Type = name.parse().unwrap();
        assert_eq!(Type::from_codes(ty.codes()), Ok(ty));
    }
    for codes in [(0, 0, 0), (10, 0, 0), (2, 1, 0), (4, 39, 0), (4, 2, 3)] {
        assert!(Type::from_codes(codes).is_err(), "{codes:?}");
    }
}

//! What the relational side relies on: bare columns, parameters, keys, names and conversions.

use wasmgrid_expr::{Expr, Numeric, Places, SqlType, column_name, from_column, to_column};
use wasmgrid_record::{Column, Decimal, Type, Value, ValueRef};

use crate::{Table, parse};

fn table() -> Table {
    let mut table = Table::default();
    let price = Type::Decimal { precision: 12, scale: 2 };
    for (name, ty, text) in [
        ("id", Type::Int, "7"),
        ("price", price, "1.50"),
        ("day", Type::Date, "2024-03-25"),
        ("at", Type::Timestamp, "2024-03-25T09:30:00Z"),
    ] {
        let mut column = Column::new(ty);
        column.push(Value::parse(ty, text).unwrap().as_ref()).unwrap();
        table.columns.push((name.into(), SqlType::of_column(ty), from_column(column)));
    }
    table
}

fn plan(table: &mut Table, text: &str) -> String {
    let expr = table.bind(text).unwrap();
    expr.display(&|id| table.columns[id.0 as usize].0.clone())
}

#[test]
fn a_constant_moves_to_the_type_of_its_column() {
    for (text, expected) in [
        ("id = 2.0", "id = 2"),
        ("2.5 > id", "id <= 2"),
        ("id >= -25e-1", "id > -3"),
        ("id in (1, 2.0, 2.5)", "id IN (1, 2)"),
        ("id = any ('{1,2}')", "id IN (1, 2)"),
        ("price < 5", "price < 5.00"),
        ("price < 5.505", "price <= 5.50"),
        ("not price between 0.06 - 0.01 and '1'", "NOT (price >= 0.05 AND price <= 1.00)"),
        ("day < date '1994-01-01' + interval '1' year", "day < date '1995-01-01'"),
        ("day > now()", "day > date '2024-03-25'"),
        ("at >= date '2024-01-01'", "at >= timestamptz '2024-01-01 00:00:00+00'"),
        ("price::decimal(12,1) = 1.5", "cast(price AS numeric(12,1)) = 1.5"),
    ] {
        assert_eq!(plan(&mut table(), text), expected);
    }
}

#[test]
fn a_parameter_takes_the_type_of_each_use() {
    let mut table = table();
    let values =
        [ValueRef::Text("2024-03-25"), ValueRef::Text("1.505"), ValueRef::Decimal(Decimal::new(70, 1)), ValueRef::Null];
    table.parameters = values.map(|value| Expr::value(value).unwrap()).into();
    assert_eq!(
        plan(&mut table, "day = $1 and price < $2 and id = $3"),
        "day = date '2024-03-25' AND price <= 1.50 AND id = 7"
    );
    assert_eq!(table.answers("length($1) + coalesce($4, id)", 1).unwrap(), ["17"]);
    assert!(table.bind("id = $1").unwrap_err().message().starts_with("$1: '2024-03-25' is not a valid int"));
}

#[test]
fn a_constant_is_a_column_value_only_if_it_is_exactly_one() {
    let value = |text: &str, ty| Table::default().bind(text).unwrap().to_value(ty);
    let price = Type::Decimal { precision: 3, scale: 2 };
    assert_eq!(value("1.5", price), Some(Value::Decimal(Decimal::new(150, 2))));
    assert_eq!(value("2.0", Type::Int), Some(Value::Int(2)));
    for (text, ty) in
        [("1.505", price), ("10", price), ("2.5", Type::Int), ("null", Type::Text), ("date '10000-01-01'", Type::Date)]
    {
        assert_eq!(value(text, ty), None, "{text}");
    }
}

#[test]
fn keys_are_equal_when_values_are() {
    let key = |text: &str| Table::default().bind(text).unwrap().key().unwrap();
    assert_eq!(key("-0e0"), key("0e0"));
    assert_eq!(key("- 'NaN'::float"), key("'NaN'::float"));
    assert_eq!(key("interval '1 month'"), key("interval '720 hours'"));
    assert_eq!(key("array[-0e0]"), key("array[0e0]"));
    assert_ne!(key("array['a', 'b']"), key("array['ab']"));
}

#[test]
fn results_become_columns_or_fail() {
    let column = |text: &str| {
        let mut table = table();
        let expr = table.bind(text).unwrap();
        to_column(&table.run(&expr, 1).unwrap(), expr.ty()).map(|column| column.get(0).to_value())
    };
    assert_eq!(column("price * 2"), Ok(Value::Decimal(Decimal::new(300, 2))));
    assert_eq!(column("at - day"), Ok(Value::Text("09:30:00".into())));
    assert_eq!(column("array[id, null]"), Ok(Value::Text("{7,NULL}".into())));
    assert_eq!(column("null"), Ok(Value::Null));
    assert!(column("day + interval '9000 years'").unwrap_err().message().contains("the years 1 to 9999"));

    let mean = SqlType::Numeric(Numeric { precision: 12, scale: 2, places: Places::Mean });
    let prices = table().columns.swap_remove(1).2;
    assert_eq!(to_column(&prices, mean).unwrap().get(0), ValueRef::Float(1.5));
}

#[test]
fn columns_are_named_as_in_postgresql() {
    for (text, name) in [
        ("t.a", "a"),
        ("(t.a[1])::text", "a"),
        ("1::int", "int4"),
        ("date '2024-01-01'", "date"),
        ("a + 1", "?column?"),
        ("lower(a)", "lower"),
        ("trim(a)", "btrim"),
        ("case when a then 1 end", "case"),
        ("case when a then 1 else b end", "b"),
        ("(select max(a) from t)", "max"),
    ] {
        assert_eq!(column_name(&parse(text).unwrap()), name);
    }
}

#[test]
fn a_subquery_may_start_with_parentheses() {
    for text in [
        "1 > ((select 1 limit 1) union select 2 order by 1 limit 1)",
        "1 in (((select 1) union select 2) except select 3)",
        "1 not in ((select 1), 2)",
        "1 in (((select 1) + 1))",
        "1 = any ((select 1) union (select 2))",
        "1 = all (values (1), (2))",
        "(values (1)) + ((select 1) + 1)",
        "array((select 1) union select 2)",
    ] {
        assert_eq!(Table::default().bind(text).unwrap_err().message(), "no subqueries", "{text}");
    }
    assert!(parse("array_agg((select 1) order by 1)").unwrap().to_string().ends_with("1) ORDER BY 1)"));
}

#[test]
fn a_volatile_operand_is_evaluated_once() {
    for text in [
        "case (random() < 0.5) when true then true when false then true else false end",
        "nullif(random() < 0.5, true) is not true",
        "(random() * 3)::int not between 2 and 1",
        "random() <> random()",
    ] {
        assert_eq!(Table::default().answers(text, 500).unwrap(), vec!["true"; 500], "{text}");
    }
}

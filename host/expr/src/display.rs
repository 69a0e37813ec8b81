//! Expressions as SQL, for `EXPLAIN`.

use recursive::recursive;

use crate::{ColumnId, Constant, Conversion, Expr, Function, SqlType, brief, text_form};

/// A longer list is cut short.
const ITEMS_SHOWN_MAX: usize = 20;

impl Expr {
    /// As SQL, with columns called what `name` says.
    #[recursive]
    pub fn display(&self, name: &dyn Fn(ColumnId) -> String) -> String {
        match self {
            Self::Column(id, _) => name(*id),
            Self::Constant(value, ty) => literal(value, *ty),
            Self::Parameter(number, _) => format!("${}", usize::from(*number) + 1),
            Self::Call(function, arguments, ty) => call(*function, arguments, *ty, name),
        }
    }
}

fn literal(value: &Constant, ty: SqlType) -> String {
    let text = text_form::show(value, ty);
    match value {
        Constant::Bool(value) => value.to_string(),
        Constant::Null | Constant::Int(_) | Constant::Numeric(_) => text,
        Constant::Float(bits) if f64::from_bits(*bits).is_finite() => text,
        Constant::Text(_) | Constant::Array(_) => format!("'{}'", brief(text).replace('\'', "''")),
        _ => format!("{ty} '{}'", brief(text)),
    }
}

fn call(function: Function, arguments: &[Expr], ty: SqlType, name: &dyn Fn(ColumnId) -> String) -> String {
    let operand = |part: &Expr| match part {
        Expr::Call(inner, ..) if needs_parentheses(*inner, function) => format!("({})", part.display(name)),
        _ => part.display(name),
    };
    let joined = |between: &str| arguments.iter().map(operand).collect::<Vec<_>>().join(between);
    let list = |items: &[Expr]| {
        let mut shown: Vec<String> = items.iter().take(ITEMS_SHOWN_MAX).map(|item| item.display(name)).collect();
        shown.extend((items.len() > ITEMS_SHOWN_MAX).then(|| format!("… {} in all", items.len())));
        shown.join(", ")
    };
    match (function, arguments) {
        (Function::And, _) => joined(" AND "),
        (Function::Or, _) => joined(" OR "),
        (Function::Not, _) => format!("NOT {}", joined("")),
        (Function::IsNull, _) => format!("{} IS NULL", joined("")),
        (Function::Compare(comparison), _) => joined(&format!(" {} ", comparison.symbol())),
        (Function::Same, _) => joined(" IS NOT DISTINCT FROM "),
        (Function::InList, _) => {
            let (value, items) = arguments.split_at(1);
            format!("{} IN ({})", operand(&value[0]), list(items))
        }
        (Function::Any(comparison), _) => format!("{})", joined(&format!(" {} ANY (", comparison.symbol()))),
        (Function::Case, _) => {
            let arm = |arm: &[Expr]| match arm {
                [when, then] => format!("WHEN {} THEN {} ", when.display(name), then.display(name)),
                _ => format!("ELSE {} ", list(arm)),
            };
            format!("CASE {}END", arguments.chunks(2).map(arm).collect::<String>())
        }
        (Function::Coalesce, _) => format!("coalesce({})", list(arguments)),
        (Function::OneRow, _) => format!("one_row({})", list(arguments)),
        (Function::Cast(conversion), _) => {
            let size =
                if let SqlType::Numeric(it) = ty { format!("({},{})", it.precision, it.scale) } else { "".into() };
            format!(
                "{}({} AS {ty}{size})",
                if conversion == Conversion::Try { "try_cast" } else { "cast" },
                arguments.iter().map(|it| it.display(name)).collect::<Vec<_>>().join(" IN ZONE ")
            )
        }
        (Function::Now, _) => "now()".into(),
        (Function::With, _) => format!("with({})", list(arguments)),
        (Function::Bound(number), _) => format!("#{}", usize::from(number) + 1),
        (Function::Builtin(builtin), [_]) if builtin.is_operator() => format!("{}{}", builtin.name(), joined("")),
        (Function::Builtin(builtin), [_, _]) if builtin.is_operator() => joined(&format!(" {} ", builtin.name())),
        (Function::Builtin(builtin), _) => format!("{}({})", builtin.name(), list(arguments)),
    }
}

fn needs_parentheses(inner: Function, outer: Function) -> bool {
    let level = |function| match function {
        Function::Or => 0,
        Function::And => 1,
        Function::Not | Function::IsNull | Function::Same => 2,
        Function::Compare(_) | Function::InList | Function::Any(_) => 2,
        Function::Builtin(builtin) if builtin.is_operator() => 3,
        _ => 4,
    };
    level(inner) <= level(outer)
}

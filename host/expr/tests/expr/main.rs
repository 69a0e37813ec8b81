//! Scalar expressions, from their text to their values.

mod answers;
mod limits;
mod plans;
mod properties;

use arrow_array::{Array, ArrayRef};
use wasmgrid_expr::sqlparser::ast;
use wasmgrid_expr::sqlparser::parser::Parser;
use wasmgrid_expr::sqlparser::tokenizer::Token;
use wasmgrid_expr::{ColumnId, Constant, Dialect, Expr, Meter, Program, Scope, SqlType, Stop, Usage, bind, cast};
use wasmgrid_model::{Error, Result};

/// What `now()` is: 2024-03-25 09:30:00.25.
const NOW_MICROS: i64 = 1_711_359_000_250_000;

const METER: Meter<'static> = Meter { bytes_max: 16 << 20, check: &|| Ok(()) };

/// A table's columns, and the types of the parameters.
#[derive(Default)]
struct Table {
    columns: Vec<(String, SqlType, ArrayRef)>,
    parameters: Vec<Expr>,
    collations: usize,
}

impl Scope for Table {
    fn collations(&mut self) -> &mut usize {
        &mut self.collations
    }

    fn column(&mut self, name: &[ast::Ident]) -> Result<Expr> {
        let at = self.columns.iter().position(|(own, ..)| *own == name[name.len() - 1].value);
        at.map(|at| Expr::Column(ColumnId(at as u32), self.columns[at].1))
            .ok_or_else(|| Error::refused("no such column"))
    }

    fn parameter(&mut self, number: u16) -> Result<Expr> {
        let value = self.parameters.get(usize::from(number)).ok_or_else(|| Error::refused("no such parameter"))?;
        Ok(Expr::Parameter(number, value.ty()))
    }

    /// `col(x)` makes a column of three rows, each with the constant `x`.
    fn function(&mut self, call: &ast::Function) -> Result<Option<Expr>> {
        let ast::FunctionArguments::List(list) = &call.args else { return Ok(None) };
        let ("col", [ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(value))]) =
            (&*call.name.to_string(), &list.args[..])
        else {
            return Ok(None);
        };
        let value = bind(value, self)?;
        let ty = if value.ty() == SqlType::Unknown { SqlType::Text } else { value.ty() };
        self.columns.push((String::new(), ty, Self::default().run(&value, 4)?.slice(1, 3)));
        Ok(Some(Expr::Column(ColumnId(self.columns.len() as u32 - 1), ty)))
    }

    fn subquery(&mut self, _: &ast::Query, _: Usage) -> Result<Expr> {
        Err(Error::refused("no subqueries"))
    }
}

impl Table {
    /// Binds an expression, and sends it as a plan is sent.
    fn bind(&mut self, text: &str) -> Result<Expr> {
        let bound = bind(&parse(text)?, self)?;
        let sent: Expr = postcard::from_bytes(&postcard::to_stdvec(&bound).unwrap()).unwrap();
        assert!(sent == bound, "{text} changes when it is sent");
        let resolved = sent.resolve(&self.parameters, NOW_MICROS, &|_| None)?;
        assert_eq!(resolved.ty(), bound.ty(), "{text}");
        Ok(resolved)
    }

    fn metered(&self, expr: &Expr, rows: usize, meter: &Meter<'_>) -> Result<ArrayRef, Stop> {
        let ids: Vec<ColumnId> = (0..self.columns.len() as u32).map(ColumnId).collect();
        let arrays: Vec<ArrayRef> = self.columns.iter().map(|(.., array)| array.clone()).collect();
        let array = Program::new(std::slice::from_ref(expr), &ids).unwrap().run(&arrays, rows, meter)?.remove(0);
        assert_eq!((array.len(), array.data_type()), (rows, &expr.ty().arrow()));
        array.to_data().validate_full().unwrap();
        Ok(array)
    }

    fn run(&self, expr: &Expr, rows: usize) -> Result<ArrayRef> {
        self.metered(expr, rows, &METER).map_err(|(Stop::Failed(error) | Stop::TooLarge(error))| error)
    }

    /// Each row's value, as text.
    fn answers(&mut self, text: &str, rows: usize) -> Result<Vec<String>> {
        let expr = self.bind(text)?;
        let array =
            self.run(&expr, rows).inspect_err(|error| assert!(expr.can_fail(), "{text} cannot fail, but: {error}"))?;
        (0..rows).map(|row| show(Expr::from_cell(&array, row, expr.ty()))).collect()
    }
}

fn parse(text: &str) -> Result<ast::Expr> {
    let parsed = Parser::new(&Dialect).try_with_sql(text).and_then(|mut parser| {
        let expr = parser.parse_expr()?;
        parser.expect_token(&Token::EOF).map(|_| expr)
    });
    parsed.map_err(|error| Error::refused(error.to_string()))
}

fn show(value: Expr) -> Result<String> {
    if let Expr::Constant(Constant::Numeric(digits), SqlType::Numeric(ty)) = value {
        assert!(digits.unsigned_abs() < 10u128.pow(ty.precision.into()), "{digits} is outside {ty:?}");
        return Ok(value.display(&|_| String::new()));
    }
    let quote = if matches!(value.ty(), SqlType::Text | SqlType::Unknown) { "'" } else { "" };
    Ok(match Expr::from_cell(&Table::default().run(&cast(value, SqlType::Text)?, 1)?, 0, SqlType::Text) {
        Expr::Constant(Constant::Text(text), _) => format!("{quote}{}{quote}", text.replace('\n', "\\n")),
        _ => "null".into(),
    })
}

//! A column's definition: its type, whether it may be null, and its default.

use wasmgrid_expr::sqlparser::ast::{self, CastKind, ColumnOption, DataType, GeneratedAs, SequenceOptions};
use wasmgrid_expr::{Constant, Expr, PgKind, PgType, Scope, Usage, assign, bind, bind_declared};
use wasmgrid_model::{ColumnDef, ColumnDefault, Declared, Error, Result, SqlState};
use wasmgrid_record::Type;

use super::{Definer, unsupported};
use crate::bind::{bare, quote};

const SERIALS: [&str; 6] = ["smallserial", "serial", "bigserial", "serial2", "serial4", "serial8"];
/// The places of a second that a timestamp has.
const TIME_PLACES: i32 = 6;

/// What a default can refer to, which is nothing.
#[derive(Default)]
struct Nothing {
    collations: usize,
}

impl Definer<'_> {
    /// The column, and those of its constraints that are the table's business, as a table would state them.
    pub(super) fn column(&self, syntax: ast::ColumnDef) -> Result<(ColumnDef, Vec<ast::TableConstraint>)> {
        let (ast::ColumnDef { name: own, data_type, options }, mut constraints) = (syntax, Vec::new());
        let in_column = |error: Error| error.context(format_args!("column `{}`", own.value));
        let (mut column, mut says_null) = (typed(self.name(&own), data_type).map_err(in_column)?, false);
        for ast::ColumnOptionDef { name, option } in options {
            let columns = vec![ast::IndexColumn::from(own.clone())];
            match option {
                ColumnOption::Null => says_null = true,
                ColumnOption::NotNull => column.nullable = false,
                ColumnOption::Default(_) | ColumnOption::Generated { .. } if column.default.is_some() => {
                    return Err(in_column(contradiction("it has two defaults")));
                }
                ColumnOption::Default(value) => column.default = self.default(&value, &column).map_err(in_column)?,
                ColumnOption::Generated {
                    generated_as,
                    sequence_options: Some(options),
                    generation_expr: None,
                    ..
                } => {
                    let always = generated_as == GeneratedAs::Always;
                    let start = identity_start(&options).map_err(in_column)?;
                    (column.default, column.nullable) =
                        (Some(ColumnDefault::Identity { always, serial: false, start }), false);
                }
                ColumnOption::PrimaryKey(key) => {
                    constraints.push(ast::TableConstraint::PrimaryKey(ast::PrimaryKeyConstraint {
                        name,
                        columns,
                        ..key
                    }));
                }
                ColumnOption::Unique(unique) => {
                    constraints.push(ast::TableConstraint::Unique(ast::UniqueConstraint { name, columns, ..unique }));
                }
                ColumnOption::ForeignKey(key) => {
                    let columns = vec![own.clone()];
                    constraints.push(ast::TableConstraint::ForeignKey(ast::ForeignKeyConstraint {
                        name,
                        columns,
                        ..key
                    }));
                }
                ColumnOption::Check(check) => constraints.push(ast::TableConstraint::Check(check)),
                ColumnOption::Collation(name) if column.ty == Type::Text && orders_by_bytes(&name) => {}
                other => return Err(in_column(unsupported(quote(other), "leave it out"))),
            }
        }
        if says_null && !column.nullable {
            return Err(in_column(contradiction("it is both NULL and NOT NULL")));
        }
        Ok((column, constraints))
    }

    /// What `DEFAULT value` means for a column.
    pub(super) fn default(&self, value: &ast::Expr, column: &ColumnDef) -> Result<Option<ColumnDefault>> {
        crate::parse::check_size(value)?;
        let written = bare(value).to_string().to_ascii_lowercase();
        match written.strip_prefix("pg_catalog.").unwrap_or(&written) {
            "now()" | "current_timestamp" | "current_timestamp(6)" | "transaction_timestamp()" | "localtimestamp" => {
                return Ok(Some(ColumnDefault::Now));
            }
            "current_date" => return Ok(Some(ColumnDefault::Today)),
            "gen_random_uuid()" => return Ok(Some(ColumnDefault::RandomUuid)),
            _ => {}
        }
        let _zone = self.caller.session.zone.enter();
        let bound = bind(value, &mut Nothing::default()).map_err(|error| match error.state() {
            SqlState::UNDEFINED_FUNCTION => not_constant(),
            _ => error,
        });
        match assign(bound?, column)? {
            Expr::Constant(Constant::Null, _) => Ok(None),
            constant => {
                Ok(Some(ColumnDefault::Constant(constant.to_value(column.ty).ok_or_else(not_constant)?.to_string())))
            }
        }
    }
}

/// The column that holds values of one of PostgreSQL's types.
pub fn holding(name: String, ty: PgType) -> Result<ColumnDef> {
    let (held, declared) = (|ty| ColumnDef::new(&*name, ty), |declared| ColumnDef::declared_as(&*name, declared));
    let refuse = |instead| Err(unsupported(format_args!("a column of the type {ty}"), instead));
    Ok(match ty.kind {
        _ if ty.is_array => return refuse("keep the elements in a table of their own, or as text"),
        PgKind::Timestamp | PgKind::TimestampTz if (0..TIME_PLACES).contains(&ty.modifier) => {
            return refuse("leave out the precision");
        }
        PgKind::Bool => held(Type::Bool),
        PgKind::Int2 => declared(Declared::Smallint),
        PgKind::Int4 => declared(Declared::Integer),
        PgKind::Int8 => held(Type::Int),
        PgKind::Float4 => declared(Declared::Real),
        PgKind::Float8 => held(Type::Float),
        PgKind::Numeric => match ty.digits() {
            Some((precision, scale)) => held(Type::Decimal { precision, scale }),
            None => declared(Declared::Numeric),
        },
        PgKind::Text | PgKind::Name | PgKind::Unknown => held(Type::Text),
        PgKind::Varchar => declared(Declared::Varchar(ty.length().map(|length| length as u32))),
        PgKind::Bytea => held(Type::Bytes),
        PgKind::Uuid => held(Type::Uuid),
        PgKind::Date => held(Type::Date),
        PgKind::Timestamp => declared(Declared::Timestamp),
        PgKind::TimestampTz => held(Type::Timestamp),
        _ => return refuse("use a boolean, a number, text, bytea, uuid, date, timestamp or timestamptz"),
    })
}

/// A type means in a table what it means in a cast.
fn typed(name: String, data_type: DataType) -> Result<ColumnDef> {
    let written = data_type.to_string();
    if SERIALS.contains(&&*written) {
        return ColumnDef::of_type_named(name, &written);
    }
    let expr = Box::new(ast::Expr::value(ast::Value::Null));
    let cast = ast::Expr::Cast { kind: CastKind::Cast, expr, data_type, array: false, format: None };
    holding(name, bind_declared(&cast, &mut Nothing::default())?.1)
}

fn identity_start(options: &[SequenceOptions]) -> Result<i64> {
    let (number, mut start) = (|value: &ast::Expr| value.to_string().parse::<i64>().ok(), 1);
    for option in options {
        let refusal = || unsupported(quote(option.to_string().trim()), "an identity counts up by 1, from its START");
        match option {
            SequenceOptions::StartWith(value, _) => {
                start = number(value).filter(|&start| start >= 1).ok_or_else(refusal)?
            }
            SequenceOptions::IncrementBy(step, _) if number(step) == Some(1) => {}
            // A cache of any size only makes gaps, and the parser's `Cycle(true)` is NO CYCLE.
            SequenceOptions::MinValue(None)
            | SequenceOptions::MaxValue(None)
            | SequenceOptions::Cache(_)
            | SequenceOptions::Cycle(true) => {}
            _ => return Err(refusal()),
        }
    }
    Ok(start)
}

fn orders_by_bytes(collation: &ast::ObjectName) -> bool {
    let name = collation.0.last().and_then(ast::ObjectNamePart::as_ident);
    name.is_some_and(|name| matches!(&*name.value, "c" | "posix" | "default"))
}

fn contradiction(cause: &str) -> Error {
    Error::refused(format!("{cause}; leave one out")).with_state(SqlState::SYNTAX_ERROR)
}

fn not_constant() -> Error {
    unsupported(
        "this default",
        "write a constant, now(), current_date or gen_random_uuid(), or make the column an identity",
    )
}

impl Scope for Nothing {
    fn column(&mut self, _: &[ast::Ident]) -> Result<Expr> {
        Err(not_constant())
    }

    fn parameter(&mut self, _: u16) -> Result<Expr> {
        Err(not_constant())
    }

    fn function(&mut self, _: &ast::Function) -> Result<Option<Expr>> {
        Ok(None)
    }

    fn subquery(&mut self, _: &ast::Query, _: Usage) -> Result<Expr> {
        Err(not_constant())
    }

    fn collations(&mut self) -> &mut usize {
        &mut self.collations
    }
}

//! What a query can learn of its session and the catalogs: their tables, and the functions that look into them.
//!
//! Such a function becomes a search in a list that is part of the plan, which [`Assumed`] then says is for one use.

use std::rc::Rc;

use wasmgrid_expr::{Constant, Expr, Function, PgKind, PgType, Session, Sought, SqlType, Zone, call, cast, look_up};
use wasmgrid_model::{ClusterMap, Error, Result, SqlState};

use super::{Binder, Field, Relation, Typed};
use crate::exec::now_micros;
use crate::parse::Spelling;
use crate::plan::{Column, Op, Plan};
use crate::system::{self, List, Objects, Table};

/// The lists of the catalogs that one statement's functions may put into its plan.
const LISTED_BYTES_MAX: usize = 64 << 20;

pub const SYSTEM_FUNCTIONS: &str = "col_description current_catalog current_database current_role current_schema \
    current_schemas current_setting current_user getdatabaseencoding obj_description pg_backend_pid \
    pg_collation_is_visible pg_encoding_to_char pg_function_is_visible pg_get_constraintdef pg_get_expr \
    pg_get_function_arguments pg_get_function_result pg_get_indexdef pg_get_partkeydef pg_get_ruledef \
    pg_get_serial_sequence pg_get_statisticsobjdef_columns pg_get_triggerdef pg_get_userbyid pg_get_viewdef \
    pg_is_in_recovery pg_relation_is_publishable pg_table_is_visible pg_type_is_visible session_user set_config \
    shobj_description statement_timestamp to_regclass to_regnamespace to_regrole to_regtype user version";

/// What a plan has in it of the session that it was bound for.
#[derive(Clone, Debug)]
pub struct Assumed {
    zone: Zone,
    /// The whole session, if the plan has any more of it.
    session: Option<Session>,
    /// Whether it has the statement's time, or a part of the catalogs as they were.
    is_for_one_use: bool,
}

impl Assumed {
    pub(super) fn of(zone: Zone) -> Self {
        Self { zone, session: None, is_for_one_use: false }
    }

    /// Whether the plan may be used again, by this session.
    pub fn holds(&self, session: &Session) -> bool {
        !self.is_for_one_use && self.zone == session.zone && self.session.as_ref().is_none_or(|own| own == session)
    }
}

impl Binder<'_> {
    /// A table or view of `pg_catalog` or `information_schema`, if the path names one. A cache of the same name comes first.
    pub(super) fn system_table(&mut self, path: &[&str], alias: &str) -> Result<Option<Relation>> {
        let (schema, name) = match *path {
            [schema @ ("pg_catalog" | "information_schema"), name] => (schema, name),
            [name] if name.starts_with("pg_") && self.catalog.map().is_some_and(|map| is_free(map, name)) => {
                ("pg_catalog", name)
            }
            _ => return Ok(None),
        };
        let (qualified, map) = (format!("{schema}.{name}"), self.map()?);
        if let Some(table) = Table::named(&qualified) {
            let rows = table.rows_about(map);
            let (fields, columns) = self.declare(alias, table.columns.iter().map(|it| (it.name, it.ty)));
            return Ok(Some(Relation { plan: Plan { rows, ..Plan::new(Op::View(qualified, columns), []) }, fields }));
        }
        if qualified == "pg_catalog.pg_settings" {
            let rows =
                self.settings().into_iter().map(|(name, value)| vec![Expr::text(&name), Expr::text(&value)]).collect();
            let (fields, columns) = self.declare(alias, ["name", "setting"].map(|name| (name, PgKind::Text.into())));
            return Ok(Some(Relation { plan: Plan::new(Op::Values(columns, rows), []), fields }));
        }
        let Some(query) = system::view(&qualified) else {
            return if path.len() == 1 { Ok(None) } else { Err(system::unknown(schema, name)) };
        };
        static AS_WRITTEN: Spelling = Spelling::NONE;
        let (ctes, spelling) = (std::mem::take(&mut self.ctes), std::mem::replace(&mut self.spelling, &AS_WRITTEN));
        let relation = self.within(&Rc::default(), |binder| binder.query(query));
        (self.ctes, self.spelling) = (ctes, spelling);
        relation.map(Some)
    }

    pub(super) fn declare<'n>(
        &mut self,
        alias: &str,
        columns: impl IntoIterator<Item = (&'n str, PgType)>,
    ) -> (Vec<Field>, Vec<Column>) {
        let declare = |(name, ty): (&str, PgType)| {
            let column = self.labels.column(format!("{alias}.{name}"), ty.sql_type());
            (Field::typed(name, (column.expr(), ty)), column)
        };
        columns.into_iter().map(declare).unzip()
    }

    /// A call of one of the [`SYSTEM_FUNCTIONS`].
    pub(super) fn system_function(&mut self, name: &str, arguments: &[Expr]) -> Result<Typed> {
        let named = |name: &str| (Expr::text(name), PgType::from(PgKind::Name));
        let value = match (name, arguments) {
            ("current_user" | "session_user" | "current_role" | "user", []) => return Ok(named(&self.session().user)),
            ("current_database" | "current_catalog", []) => return Ok(named(&self.session().database)),
            ("current_schema", []) => return Ok(named("public")),
            ("getdatabaseencoding", []) => return Ok(named("UTF8")),
            ("pg_backend_pid", []) => return Ok((Expr::int(self.session().pid.into()), PgKind::Int4.into())),
            ("current_schemas", [implicit]) => {
                let ty = PgType::from(PgKind::Name).array();
                let [all, own] = ["{pg_catalog,public}", "{public}"].map(|list| cast(Expr::text(list), ty.sql_type()));
                return Ok((either(implicit, all?, own?)?, ty));
            }
            ("version", []) => Expr::text(concat!("PostgreSQL 15.0 (wasmgrid ", env!("CARGO_PKG_VERSION"), ")")),
            ("statement_timestamp", []) => {
                self.assumed.is_for_one_use = true;
                // A transaction may go by the cluster's time, or begin after its first statement is bound.
                let bound = Expr::Constant(Constant::Micros(now_micros()), SqlType::TimestampTz);
                call("greatest", vec![call("now", Vec::new())?, bound])?
            }
            ("current_setting", [name]) => self.setting(name, None, Some(Sought::Setting))?,
            ("current_setting", [name, may_lack]) => {
                either(may_lack, self.setting(name, None, None)?, self.setting(name, None, Some(Sought::Setting))?)?
            }
            ("set_config", [name, value, _]) => self.setting(name, Some(value), Some(Sought::SettingAsItIs))?,
            ("pg_is_in_recovery", []) | ("pg_relation_is_publishable", [_]) => Expr::bool(false),
            _ => return self.catalog_function(name, arguments),
        };
        let ty = PgType::of(value.ty());
        Ok((value, ty))
    }

    fn catalog_function(&mut self, name: &str, arguments: &[Expr]) -> Result<Typed> {
        let int = |value: &Expr| value.clone().coerce(SqlType::Int);
        let text = |value: &Expr| value.clone().coerce(SqlType::Text);
        let joined = |left, right| call("||", vec![call("||", vec![left, Expr::text(" ")])?, right]);
        let (value, kind) = match (name, arguments) {
            // Every schema that has any of these is on the path.
            (
                "pg_table_is_visible" | "pg_type_is_visible" | "pg_function_is_visible" | "pg_collation_is_visible",
                [oid],
            ) => (call(">=", vec![int(oid)?, Expr::int(0)])?, PgKind::Bool),
            // There are no comments, and no such objects.
            ("obj_description", [_] | [_, _])
            | ("col_description" | "shobj_description", [_, _])
            | ("pg_get_triggerdef" | "pg_get_ruledef", [_] | [_, _])
            | ("pg_get_function_arguments" | "pg_get_function_result" | "pg_get_partkeydef", [_])
            | ("pg_get_statisticsobjdef_columns", [_]) => (Expr::null(SqlType::Text), PgKind::Text),
            ("pg_get_expr", [expression, _] | [expression, _, _]) => (text(expression)?, PgKind::Text),
            ("pg_encoding_to_char", [number]) => {
                let is_utf8 = call("=", vec![int(number)?, Expr::int(6)])?;
                (either(&is_utf8, Expr::text("UTF8"), Expr::text(""))?, PgKind::Name)
            }
            ("pg_get_userbyid", [oid]) => (self.listed(List::Names(PgKind::RegRole), int(oid)?)?, PgKind::Name),
            ("pg_get_constraintdef", [oid] | [oid, _]) => (self.listed(List::Constraints, int(oid)?)?, PgKind::Text),
            ("pg_get_viewdef", [view] | [view, _]) => {
                let oid = self.relation_oid(view)?;
                (self.listed(List::Views, oid)?, PgKind::Text)
            }
            ("pg_get_indexdef", [oid]) => {
                return self.catalog_function(name, &[oid.clone(), Expr::int(0), Expr::bool(false)]);
            }
            ("pg_get_indexdef", [oid, column, is_pretty]) => {
                let key = joined(int(oid)?, int(column)?)?;
                let [pretty, full] =
                    [true, false].map(|is_pretty| self.listed(List::Indexes { is_pretty }, key.clone()));
                (either(is_pretty, pretty?, full?)?, PgKind::Text)
            }
            ("pg_get_serial_sequence", [table, column]) => {
                let key = joined(self.relation_oid(table)?, call("lower", vec![text(column)?])?)?;
                (self.listed(List::Sequences, key)?, PgKind::Text)
            }
            (_, [object]) if let Some(kind) = name.strip_prefix("to_").and_then(PgKind::named) => {
                (self.oid_named(kind, text(object)?)?, kind)
            }
            _ => return Err(super::aggregate::no_overload(name, &arguments.iter().map(Expr::ty).collect::<Vec<_>>())),
        };
        Ok((value, kind.into()))
    }

    /// See [`Scope::object`](wasmgrid_expr::Scope::object).
    pub(super) fn object(&mut self, kind: PgKind, value: Expr) -> Result<Expr> {
        if value.ty() == SqlType::Int {
            let number = cast(value.clone(), SqlType::Text)?;
            return call("coalesce", vec![self.listed(List::Names(kind), value)?, number]);
        }
        let sought = match kind {
            PgKind::RegClass => Sought::Table,
            PgKind::RegNamespace => Sought::Schema,
            PgKind::RegRole => Sought::User,
            _ => Sought::Type,
        };
        sought.required(self.oid_named(kind, value.clone())?, value)
    }

    fn relation_oid(&mut self, relation: &Expr) -> Result<Expr> {
        match relation.ty() {
            SqlType::Int => Ok(relation.clone()),
            _ => self.object(PgKind::RegClass, relation.clone().coerce(SqlType::Text)?),
        }
    }

    /// The OID of the object with a name, or null. Quotes, case and a type's modifier make no difference.
    fn oid_named(&mut self, kind: PgKind, name: Expr) -> Result<Expr> {
        let ignored = Expr::text(if kind == PgKind::RegType { r"\([^)]*\)" } else { "\"" });
        let name = call("regexp_replace", vec![call("btrim", vec![name])?, ignored, Expr::text(""), Expr::text("g")])?;
        self.listed(List::Oids(kind), call("lower", vec![name])?)
    }

    fn listed(&mut self, list: List, key: Expr) -> Result<Expr> {
        let entries = Objects::of(self.map()?).list(list);
        self.assumed.is_for_one_use = true;
        self.search(key, entries, if matches!(list, List::Oids(_)) { SqlType::Int } else { SqlType::Text })
    }

    fn search(&mut self, key: Expr, entries: Vec<(Constant, Constant)>, ty: SqlType) -> Result<Expr> {
        // The key counts too, as a call may have it twice, and be the key of another.
        let mut bytes: usize = entries.iter().map(|(key, value)| key.bytes() + value.bytes()).sum();
        key.any(&mut |part| {
            bytes += if let Expr::Constant(constant, _) = part { constant.bytes() } else { size_of::<Expr>() };
            false
        });
        self.listed_bytes += bytes;
        if self.listed_bytes > LISTED_BYTES_MAX {
            let message = "a query's calls of the catalogs' functions are too many; split it";
            return Err(Error::refused(message).with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        look_up(key, entries, ty)
    }

    /// A setting's value, if it has that name and, where one is given, that value already.
    fn setting(&mut self, name: &Expr, value: Option<&Expr>, sought: Option<Sought>) -> Result<Expr> {
        let name = call("lower", vec![name.clone()])?;
        let key = match value {
            Some(value) => call("concat", vec![name.clone(), Expr::text("="), value.clone().coerce(SqlType::Text)?])?,
            None => name.clone(),
        };
        let entry = |(name, own): (String, String)| {
            let key = if value.is_some() { format!("{name}={own}") } else { name };
            (Constant::Text(key.into()), Constant::Text(own.into()))
        };
        let entries = self.settings().into_iter().map(entry).collect();
        let found = self.search(key, entries, SqlType::Text)?;
        sought.map_or(Ok(found.clone()), |sought| sought.required(found, name))
    }

    fn settings(&mut self) -> Vec<(String, String)> {
        let session = self.session();
        let mut settings = (*session.settings).clone();
        settings.entry("timezone".into()).or_insert_with(|| session.zone.to_string());
        settings.into_iter().collect()
    }

    fn session(&mut self) -> &Session {
        self.assumed.session.get_or_insert_with(|| self.catalog.session().clone())
    }

    fn map(&self) -> Result<&ClusterMap> {
        let refuse = || {
            Error::refused(
                "a job's query cannot read the catalogs, which are outside its scope; ask with `wasmgrid sql`",
            )
        };
        self.catalog.map().ok_or_else(refuse)
    }
}

fn is_free(map: &ClusterMap, name: &str) -> bool {
    map.find_cache(name).is_none() && map.find_view(name).is_none()
}

fn either(condition: &Expr, yes: Expr, no: Expr) -> Result<Expr> {
    let ty = yes.ty();
    Ok(Expr::Call(Function::Case, vec![condition.clone().coerce(SqlType::Bool)?, yes, no], ty).fold())
}

//! The lists in which the catalogs' functions and casts find their answers.

use wasmgrid_expr::{Constant, PgKind, PgType, quote_name};
use wasmgrid_model::CacheDef;

use super::objects::{Constraint, Index, Kind, Objects, Relation, SCHEMAS, table_oid};

/// The names of types that are neither in `pg_type` nor written by `format_type`.
const TYPE_ALIASES: [(&str, PgKind); 4] =
    [("int", PgKind::Int4), ("float", PgKind::Float8), ("decimal", PgKind::Numeric), ("dec", PgKind::Numeric)];

#[derive(Clone, Copy)]
pub enum List {
    /// From an OID to the name that it prints as, for a kind such as `regclass`.
    Names(PgKind),
    /// The other way, from each name in lower case, and from the OID's digits.
    Oids(PgKind),
    /// From an OID to its definition.
    Constraints,
    Views,
    /// From an OID and a column's number to that column, or with 0 to the definition.
    Indexes {
        is_pretty: bool,
    },
    /// From a table's OID and a column's name to what gives its identities.
    Sequences,
}

impl Objects<'_> {
    /// A list's keys and values. A key of two parts has a space between them.
    pub fn list(&self, list: List) -> Vec<(Constant, Constant)> {
        let (int, text) = (|oid: u32| Constant::Int(oid.into()), |text: String| Constant::Text(text.into()));
        let relations = self.relations.iter();
        match list {
            List::Names(kind) => self
                .names(kind)
                .into_iter()
                .chain([(0, "-".into())])
                .map(|(oid, name)| (int(oid), text(name)))
                .collect(),
            List::Oids(kind) => {
                self.spellings(kind).into_iter().map(|(name, oid)| (text(name.to_lowercase()), int(oid))).collect()
            }
            List::Constraints => self.constraints.iter().map(|it| (int(it.oid), text(it.definition()))).collect(),
            List::Views => {
                let defined = |it: &Relation<'_>| match it.kind {
                    Kind::View(view) => Some((int(it.oid), text(format!(" {};", view.query)))),
                    _ => None,
                };
                relations.filter_map(defined).collect()
            }
            List::Indexes { is_pretty } => {
                let parts = |it: &Relation<'_>| {
                    if let Kind::Index(index) = &it.kind { index.parts(&it.name, is_pretty) } else { Vec::new() }
                };
                let numbered = |oid: u32| move |(at, part): (usize, String)| (text(format!("{oid} {at}")), text(part));
                relations.flat_map(|it| parts(it).into_iter().enumerate().map(numbered(it.oid))).collect()
            }
            List::Sequences => {
                let owned = |it: &Relation<'_>| {
                    let Kind::Sequence(cache, at) = it.kind else { return None };
                    let key = format!("{} {}", table_oid(cache), cache.schema.column(at).name.to_lowercase());
                    Some((text(key), text(format!("public.{}", quote_name(&it.name)))))
                };
                relations.filter_map(owned).collect()
            }
        }
    }

    fn names(&self, kind: PgKind) -> Vec<(u32, String)> {
        match kind {
            PgKind::RegClass => self.relations.iter().map(|it| (it.oid, quote_name(&it.name))).collect(),
            PgKind::RegNamespace => SCHEMAS.iter().map(|(oid, name)| (*oid, (*name).into())).collect(),
            PgKind::RegRole => self.users.iter().map(|user| (user.oid, user.name.into())).collect(),
            _ => PgType::all().map(|ty| (ty.oid(), ty.to_string())).collect(),
        }
    }

    fn spellings(&self, kind: PgKind) -> Vec<(String, u32)> {
        let both = |schema: &str, name: &str, oid| [(name.to_owned(), oid), (format!("{schema}.{name}"), oid)];
        let names = self.names(kind);
        let mut all: Vec<_> = names.iter().map(|(oid, _)| (oid.to_string(), *oid)).collect();
        match kind {
            PgKind::RegClass => all.extend(self.relations.iter().flat_map(|it| both(it.schema().1, &it.name, it.oid))),
            _ => all.extend(names.into_iter().map(|(oid, name)| (name, oid))),
        }
        if kind == PgKind::RegType {
            for (name, kind) in PgKind::ALL.iter().map(|kind| (kind.name(), *kind)).chain(TYPE_ALIASES) {
                let (oid, array) = (PgType::from(kind).oid(), PgType::from(kind).array().oid());
                all.extend(both("pg_catalog", name, oid));
                let arrays = [format!("{name}[]"), format!("_{name}")];
                all.extend(arrays.iter().filter(|_| array != 0).flat_map(|name| both("pg_catalog", name, array)));
            }
        }
        all
    }
}

impl Index<'_> {
    /// Its definition, and then its columns.
    fn parts(&self, name: &str, is_pretty: bool) -> Vec<String> {
        let column = |at: u16| quote_name(&self.cache.schema.column(at).name);
        let ordered: Vec<_> =
            self.columns.iter().map(|&(at, down)| column(at) + if down { " DESC" } else { "" }).collect();
        let (unique, schema) = (if self.is_key { "UNIQUE " } else { "" }, if is_pretty { "" } else { "public." });
        let (name, table, ordered) = (quote_name(name), quote_name(&self.cache.name), ordered.join(", "));
        let definition = format!("CREATE {unique}INDEX {name} ON {schema}{table} USING btree ({ordered})");
        [definition].into_iter().chain(self.columns.iter().map(|&(at, _)| column(at))).collect()
    }
}

impl Constraint<'_> {
    fn definition(&self) -> String {
        let schema = &self.cache.schema;
        let Some(parent) = self.parent else {
            let key: Vec<_> = schema.key.iter().map(|&at| quote_name(&schema.column(at).name)).collect();
            return format!("PRIMARY KEY ({})", key.join(", "));
        };
        let affinity = |cache: &CacheDef| quote_name(&cache.schema.affinity_column().name);
        format!("FOREIGN KEY ({}) REFERENCES {}({})", affinity(self.cache), quote_name(&parent.name), affinity(parent))
    }
}

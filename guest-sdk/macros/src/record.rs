//! `#[derive(Record)]`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::ParseStream;
use syn::spanned::Spanned;
use syn::{Attribute, Data, DataStruct, DeriveInput, Error, Fields, Ident, LitInt, LitStr, Result, Token, Type};

/// A struct's field and what its attributes say.
struct Column<'a> {
    field: &'a Ident,
    ty: &'a Type,
    name: String,
    key: bool,
    affinity: Option<&'a Attribute>,
    index: bool,
    decimal: Option<(u8, u8)>,
}

/// `record` is the path to `wasmgrid_record`.
pub(crate) fn derive(input: &DeriveInput, record: &TokenStream) -> Result<TokenStream> {
    let columns = columns(input)?;
    let ident = &input.ident;
    let definitions = columns.iter().map(|column| column.definition(record));
    let checks = columns.iter().map(|column| column.checks(record));
    let reads = columns
        .iter()
        .enumerate()
        .map(|(at, Column { field, ty, name, .. })| quote!(#field: source.field::<#ty>(#at, #name)?));
    let values = columns
        .iter()
        .enumerate()
        .map(|(at, Column { field, ty, .. })| quote!(#at => <#ty as #record::AsValue>::as_value(&self.#field)));
    Ok(quote! {
        #(#checks)*

        #[automatically_derived]
        impl #record::Record for #ident {
            const FIELDS: &'static [#record::FieldDef<'static>] = &[#(#definitions),*];

            #[inline(always)]
            fn build(source: &mut impl #record::Source) -> ::core::result::Result<Self, #record::ValueError> {
                ::core::result::Result::Ok(Self { #(#reads),* })
            }

            #[inline]
            fn value(&self, field: usize) -> #record::ValueRef<'_> {
                match field {
                    #(#values,)*
                    _ => ::core::panic!("the record has no such field"),
                }
            }
        }
    })
}

fn columns(input: &DeriveInput) -> Result<Vec<Column<'_>>> {
    let fields = match &input.data {
        Data::Struct(DataStruct { fields: Fields::Named(fields), .. }) if !fields.named.is_empty() => &fields.named,
        _ => return Err(Error::new_spanned(&input.ident, "a record is a struct with one or more named fields")),
    };
    if !input.generics.params.is_empty() {
        return Err(Error::new_spanned(&input.generics, "a record owns its values and has no generic parameters"));
    }
    let mut columns: Vec<Column> = Vec::new();
    for field in fields {
        let column = Column::parse(field)?;
        if let (Some(second), Some(first)) = (column.affinity, columns.iter().find(|other| other.affinity.is_some())) {
            let message = format!("`{}` is already the #[affinity] field; one column places a row", first.field);
            return Err(Error::new_spanned(second, message));
        }
        if let Some(first) = columns.iter().find(|other| other.name.eq_ignore_ascii_case(&column.name)) {
            let message =
                format!("`{}` already stands for the column `{}`; names ignore case", first.field, first.name);
            return Err(Error::new_spanned(column.field, message));
        }
        columns.push(column);
    }
    if columns.iter().any(|column| column.key) {
        columns.iter_mut().for_each(|column| column.key |= column.affinity.is_some());
    }
    Ok(columns)
}

impl<'a> Column<'a> {
    fn parse(field: &'a syn::Field) -> Result<Self> {
        let ident = field.ident.as_ref().expect("the fields are named");
        let name = ident.unraw().to_string();
        let mut column =
            Self { field: ident, ty: &field.ty, name, key: false, affinity: None, index: false, decimal: None };
        for attribute in &field.attrs {
            let Some(mark) = attribute.path().get_ident().map(Ident::to_string) else { continue };
            let usage = |usage: &str| Error::new_spanned(attribute, format!("write it as {usage}"));
            match mark.as_str() {
                "key" | "affinity" | "index" if attribute.meta.require_path_only().is_err() => {
                    return Err(usage(&format!("#[{mark}], with no arguments")));
                }
                "key" => column.key = true,
                "affinity" => column.affinity = Some(attribute),
                "index" => column.index = true,
                "column" => {
                    column.name = attribute.parse_args::<LitStr>().map_err(|_| usage("#[column(\"Name\")]"))?.value();
                }
                "decimal" => {
                    let digits = attribute.parse_args_with(precision_and_scale).ok();
                    let digits =
                        digits.filter(|&(precision, scale)| (1..=38).contains(&precision) && scale <= precision);
                    let wanted = "#[decimal(12, 2)]: a precision of 1 to 38, and a scale of at most that";
                    column.decimal = Some(digits.ok_or_else(|| usage(wanted))?);
                }
                _ => {}
            }
        }
        Ok(column)
    }

    fn definition(&self, record: &TokenStream) -> TokenStream {
        let Self { ty, name, key, index, .. } = self;
        let affinity = self.affinity.is_some();
        let field_type = match self.decimal {
            Some((precision, scale)) => {
                quote!(#record::FieldType::Exactly(#record::Type::Decimal { precision: #precision, scale: #scale }))
            }
            None => quote!(<#ty as #record::Field>::TYPE),
        };
        quote!(#record::FieldDef {
            name: #name,
            ty: #field_type,
            nullable: <#ty as #record::Field>::NULLABLE,
            key: #key,
            affinity: #affinity,
            index: #index,
        })
    }

    /// What only the compiler can check, since an alias may hide the field's type.
    fn checks(&self, record: &TokenStream) -> TokenStream {
        let ty = self.ty;
        let field = quote!(<#ty as #record::Field>);
        let mut rules = Vec::new();
        if self.key || self.affinity.is_some() {
            let float = quote!(#record::FieldType::Exactly(#record::Type::Float));
            rules.push((quote!(!#field::NULLABLE), "a key is never null, so this field cannot be an `Option`"));
            rules
                .push((quote!(!::core::matches!(#field::TYPE, #float)), "a float cannot be in a key; use a `Decimal`"));
        }
        if self.decimal.is_some() {
            let rule = quote!(::core::matches!(#field::TYPE, #record::FieldType::AnyDecimal));
            rules.push((rule, "#[decimal] is for a `Decimal` field"));
        }
        let check = |(rule, message)| quote_spanned!(ty.span()=> const _: () = ::core::assert!(#rule, #message););
        rules.into_iter().map(check).collect()
    }
}

fn precision_and_scale(input: ParseStream) -> Result<(u8, u8)> {
    let precision = input.parse::<LitInt>()?.base10_parse()?;
    input.parse::<Token![,]>()?;
    Ok((precision, input.parse::<LitInt>()?.base10_parse()?))
}

//! `#[job]`.
//!
//! Beside the function it defines a type of the same name, which implements `Job`. Types and functions have separate
//! namespaces, so a `use` of the job brings both, and `export!` takes the same path that a call would.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::spanned::Spanned;
use syn::{Error, FnArg, ItemFn, Path, Result, ReturnType, Signature};

/// The type that stands for the job.
pub(crate) fn entry(options: TokenStream, function: &ItemFn) -> Result<TokenStream> {
    let [reduce, finish, emits] = parse_options(options)?;
    let signature = &function.sig;
    check(signature)?;
    let ident = &signature.ident;
    let name = ident.unraw().to_string();
    let sdk = quote!(::wasmgrid_sdk::__private);
    let type_of = |input: &FnArg| match input {
        FnArg::Typed(typed) => Ok(typed.ty.clone()),
        FnArg::Receiver(_) => Err(Error::new_spanned(input, "a job is a free function, not a method")),
    };
    let access = type_of(&signature.inputs[0])?;
    let syn::Type::Reference(syn::TypeReference { elem: access, mutability: None, .. }) = &*access else {
        return Err(Error::new_spanned(access, "a job's first parameter is `&Context` or `&Transaction`"));
    };
    let (args, call) = match signature.inputs.get(1).map(type_of).transpose()? {
        Some(args) => (quote!(#args), quote!(#ident)),
        None => (quote!(#sdk::NoArgs), quote!(|__access, _| #ident(__access))),
    };
    let ReturnType::Type(_, returned) = &signature.output else {
        return Err(Error::new_spanned(signature, "a job returns a `Result`, such as `Result<()>`"));
    };
    let part = quote!(<#returned as #sdk::JobResult>::Value);
    let reduce = optional(reduce.map(
        |merge| quote_spanned!(merge.span()=> |__args, __parts| #sdk::reduce::<#args, #part, _>(#merge, __args, __parts)),
    ));
    let finish = optional(finish.map(|last| {
        quote_spanned!(last.span()=> |__args, __total| {
            #[allow(unused_imports)]
            use #sdk::{Fallible as _, Infallible as _};
            #sdk::finish::<#args, #part, _, _, _>(#last, |last| (&last).outcome().settle(last), __args, __total)
        })
    }));
    let emits = emits.map_or(quote!(&[]), |row| quote_spanned!(row.span()=> <#row as ::wasmgrid_sdk::Record>::FIELDS));
    Ok(declare(
        function,
        quote!(#sdk::Entry {
            name: #name,
            writes: <#access as ::wasmgrid_sdk::Access>::WRITES,
            run: |__cx, __args| #sdk::run::<#access, #args, #returned>(#call, __cx, __args),
            reduce: #reduce,
            finish: #finish,
            emits: #emits,
        }),
    ))
}

/// The error in place of the entry, so that `export!` adds no second error.
pub(crate) fn failed(function: &ItemFn, error: Error) -> TokenStream {
    declare(function, error.into_compile_error())
}

fn declare(function: &ItemFn, entry: TokenStream) -> TokenStream {
    let (visibility, ident) = (&function.vis, &function.sig.ident);
    quote! {
        #[doc(hidden)]
        #[allow(non_camel_case_types)]
        #visibility enum #ident {}

        impl ::wasmgrid_sdk::Job for #ident {
            const ENTRY: ::wasmgrid_sdk::__private::Entry = #entry;
        }
    }
}

fn optional(value: Option<TokenStream>) -> TokenStream {
    value.map_or(quote!(::core::option::Option::None), |value| quote!(::core::option::Option::Some(#value)))
}

fn parse_options(options: TokenStream) -> Result<[Option<Path>; 3]> {
    let (mut reduce, mut finish, mut emits) = (None, None, None);
    let parser = syn::meta::parser(|option| {
        let slot = match &option.path {
            path if path.is_ident("reduce") => &mut reduce,
            path if path.is_ident("finish") => &mut finish,
            path if path.is_ident("emits") => &mut emits,
            _ => {
                return Err(
                    option.error("a job's options are `reduce = function`, `finish = function` and `emits = Record`")
                );
            }
        };
        match slot.replace(option.value()?.parse::<Path>()?) {
            Some(_) => Err(option.error("this option is given twice")),
            None => Ok(()),
        }
    });
    parser.parse2(options)?;
    if let (None, Some(finish)) = (&reduce, &finish) {
        return Err(Error::new_spanned(finish, "`finish` takes what `reduce` gives; add `reduce = function`"));
    }
    Ok([reduce, finish, emits])
}

fn check(signature: &Signature) -> Result<()> {
    if let Some(keyword) = signature.asyncness {
        return Err(Error::new_spanned(keyword, "a job is not async: its rows are local, so nothing waits"));
    }
    if !signature.generics.params.is_empty() {
        return Err(Error::new_spanned(&signature.generics, "a job has no generic parameters"));
    }
    if let Some(third) = signature.inputs.get(2) {
        return Err(Error::new_spanned(third, "a job takes one argument after its context; put several in a struct"));
    }
    if signature.inputs.is_empty() {
        return Err(Error::new_spanned(signature, "a job's first parameter is `&Context` or `&Transaction`"));
    }
    Ok(())
}

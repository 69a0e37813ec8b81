//! Between a job's Rust signature and the JSON that the cluster passes.

use std::fmt::Display;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};
use wasmgrid_record::FieldDef;

use crate::{Access, Context, finite};

/// A function marked `#[job]`. Its name serves as a type of this trait.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a job", note = "put `#[job]` on the function")]
pub trait Job {
    #[doc(hidden)]
    const ENTRY: Entry;
}

/// A JSON value, or a message for the caller.
pub type Json = Result<Vec<u8>, String>;

/// Takes the arguments and the parts.
pub type Reduce = fn(&[u8], Vec<Vec<u8>>) -> Json;

/// Takes the arguments and the total.
pub type Finish = fn(&[u8], &[u8]) -> Json;

/// A job as the cluster calls it.
pub struct Entry {
    pub name: &'static str,
    pub writes: bool,
    pub run: fn(Context, &[u8]) -> Json,
    pub reduce: Option<Reduce>,
    pub finish: Option<Finish>,
    /// Empty unless it declares them.
    pub emits: &'static [FieldDef<'static>],
}

/// What `export!` lists.
pub trait Module {
    const JOBS: &[Entry];
}

pub const fn names_differ(mut jobs: &[Entry]) -> bool {
    while let [first, rest @ ..] = jobs {
        let mut at = 0;
        while at < rest.len() {
            if first.name.eq_ignore_ascii_case(rest[at].name) {
                return false;
            }
            at += 1;
        }
        jobs = rest;
    }
    true
}

pub fn run<C: Access, A: DeserializeOwned, R: JobResult>(job: fn(&C, A) -> R, cx: Context, args: &[u8]) -> Json {
    let access = C::over(cx);
    let result = to_json(&job(&access, read_args(args)?).settle()?)?;
    access.context().end_rows();
    Ok(result)
}

pub fn reduce<A: DeserializeOwned, T: Serialize + DeserializeOwned, Form>(
    merge: impl Step<Vec<T>, A, Form, Output: Merged<T>>,
    args: &[u8],
    parts: Vec<Vec<u8>>,
) -> Json {
    let parts = parts.into_iter().map(|part| read_part(&part)).collect::<Result<_, _>>()?;
    to_json(&merge.apply(parts, &read_args(args)?).settle()?)
}

pub fn finish<A: DeserializeOwned, T: DeserializeOwned, Form, R, U: Serialize>(
    last: impl Step<T, A, Form, Output = R>,
    settle: impl FnOnce(R) -> Result<U, String>,
    args: &[u8],
    total: &[u8],
) -> Json {
    to_json(&settle(last.apply(read_part(total)?, &read_args(args)?))?)
}

fn read_args<A: DeserializeOwned>(json: &[u8]) -> Result<A, String> {
    let read = |json| serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json));
    let first = match read(json) {
        Ok(args) => return Ok(args),
        Err(error) => error,
    };
    if json.trim_ascii() != b"null" {
        return Err(format!("wrong arguments: {first}"));
    }
    // A struct whose fields all have defaults needs no arguments, and any other then names the field that it lacks.
    read(b"{}").map_err(|error| {
        let reason = error.to_string();
        let wanted = reason.split_once(", expected").map_or(&*reason, |(_, wanted)| wanted);
        let wanted = wanted.split_once(" at line").map_or(wanted, |(wanted, _)| wanted);
        format!("the job needs arguments, and was given none: {}", wanted.trim())
    })
}

fn read_part<T: DeserializeOwned>(json: &[u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|error| format!("the job's result does not read back from JSON: {error}"))
}

fn to_json(value: &impl Serialize) -> Json {
    finite::check(value)
        .map_err(|error| format!("the result cannot be JSON: {error}; return `None` or text for it"))?;
    serde_json::to_vec(value).map_err(|error| {
        format!("the result cannot be JSON: {error}; if a map's keys are not text or numbers, return a list of pairs")
    })
}

/// The argument of a job that takes none. Any that were given would be ignored, so they are refused.
pub struct NoArgs;

impl<'de> Deserialize<'de> for NoArgs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Empty {}

        Option::<Empty>::deserialize(deserializer).map(|_| Self).map_err(|_| D::Error::custom("this job takes none"))
    }
}

/// What a job returns.
#[diagnostic::on_unimplemented(
    message = "a job cannot return `{Self}`",
    note = "return `Result<T>`, where `T` implements `serde::Serialize`"
)]
pub trait JobResult {
    type Value: Serialize;

    fn settle(self) -> Result<Self::Value, String>;
}

impl<T: Serialize, E: Display> JobResult for Result<T, E> {
    type Value = T;

    fn settle(self) -> Result<T, String> {
        self.map_err(|error| error.to_string())
    }
}

/// A `reduce` or `finish` function. `Form` tells those that take the job's argument from those that do not.
#[diagnostic::on_unimplemented(
    message = "this function does not fit the job",
    label = "it must take `{Input}`, and may also take a reference to the job's argument"
)]
pub trait Step<Input, Args, Form> {
    type Output;

    fn apply(self, input: Input, args: &Args) -> Self::Output;
}

impl<F: FnOnce(Input) -> R, Input, Args, R> Step<Input, Args, (Input,)> for F {
    type Output = R;

    fn apply(self, input: Input, _: &Args) -> R {
        self(input)
    }
}

impl<F: FnOnce(Input, &Args) -> R, Input, Args, R> Step<Input, Args, (Input, Args)> for F {
    type Output = R;

    fn apply(self, input: Input, args: &Args) -> R {
        self(input, args)
    }
}

/// What `reduce` returns.
#[diagnostic::on_unimplemented(
    message = "`reduce` must return `{T}`, as the job does, not `{Self}`",
    note = "its result may be reduced again; change the type in a `finish` function"
)]
pub trait Merged<T> {
    fn settle(self) -> Result<T, String>;
}

impl<T> Merged<T> for T {
    fn settle(self) -> Result<T, String> {
        Ok(self)
    }
}

impl<T, E: Display> Merged<T> for Result<T, E> {
    fn settle(self) -> Result<T, String> {
        self.map_err(|error| error.to_string())
    }
}

// `finish` may return any type, so no trait bound can single out a `Result`. Method lookup can: on `&R` it finds
// `Fallible::outcome` first, and only failing that takes another reference and finds `Infallible::outcome`.

pub trait Fallible {
    fn outcome(&self) -> MayFail {
        MayFail
    }
}

impl<T, E> Fallible for Result<T, E> {}

pub trait Infallible {
    fn outcome(&self) -> CannotFail {
        CannotFail
    }
}

impl<T> Infallible for &T {}

pub struct MayFail;

impl MayFail {
    pub fn settle<R: JobResult>(self, result: R) -> Result<R::Value, String> {
        result.settle()
    }
}

pub struct CannotFail;

impl CannotFail {
    pub fn settle<T>(self, value: T) -> Result<T, String> {
        Ok(value)
    }
}

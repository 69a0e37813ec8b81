//! The functions that stand in for DataFusion's operations, to fail where those would not.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::cast;
use datafusion::arrow::compute::kernels::length::length;
use datafusion::arrow::compute::kernels::numeric::neg;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float64Type, Int64Type, Schema};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{ScalarValue, internal_err};
use datafusion::functions::{regex, string, unicode};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal};
use wasmgrid_model::Error;

use crate::error::{Fused, wrap};
use crate::limits::{BUILT_BYTES_MAX, CONSTANT_BYTES_MAX};

const PREFIX: &str = "checked ";

/// What a function stands in for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Guard {
    Operator(Operator),
    Negative,
    /// Takes a scalar subquery's first value and its count of rows.
    OneRow,
    /// A function whose text can be much longer than each of its arguments.
    Text(Arc<ScalarUDF>),
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checked {
    name: String,
    guard: Guard,
    signature: Signature,
}

static TEXT_FUNCTIONS: LazyLock<[Arc<ScalarUDF>; 7]> = LazyLock::new(|| {
    let (pad_left, pad_right) = (unicode::lpad(), unicode::rpad());
    [
        string::concat(),
        string::concat_ws(),
        string::repeat(),
        string::replace(),
        pad_left,
        pad_right,
        regex::regexp_replace(),
    ]
});

/// All of them. A node finds those of a plan that it is sent by name.
pub fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    static ALL: LazyLock<Vec<Arc<ScalarUDF>>> = LazyLock::new(|| {
        let guards = Guard::OPERATORS.map(Guard::Operator).into_iter().chain([Guard::Negative, Guard::OneRow]);
        guards.chain(TEXT_FUNCTIONS.clone().map(Guard::Text)).map(Guard::function).collect()
    });
    ALL.iter().cloned()
}

/// Whether a name is that of one of them, which a query may not call itself.
pub fn is_internal(name: &str) -> bool {
    name.starts_with(PREFIX)
}

impl Guard {
    pub const OPERATORS: [Operator; 6] = [
        Operator::Plus,
        Operator::Minus,
        Operator::Multiply,
        Operator::Divide,
        Operator::Modulo,
        Operator::StringConcat,
    ];

    pub fn of_text_function(name: &str) -> Option<Self> {
        TEXT_FUNCTIONS.iter().find(|function| function.name() == name).cloned().map(Self::Text)
    }

    pub fn call(self, arguments: Vec<Expr>) -> Expr {
        Expr::ScalarFunction(ScalarFunction::new_udf(self.function(), arguments))
    }

    /// An operator's call. `a + b + c` becomes one call, as a plan that nests too deep cannot travel.
    pub fn chain(self, left: Expr, right: Expr) -> Expr {
        let function = self.function();
        let mut operands = match left {
            Expr::ScalarFunction(call) if call.func == function => call.args,
            left => vec![left],
        };
        operands.push(right);
        Expr::ScalarFunction(ScalarFunction::new_udf(function, operands))
    }

    fn function(self) -> Arc<ScalarUDF> {
        let name = match &self {
            Self::Operator(operator) => format!("{PREFIX}{operator}"),
            Self::Negative => format!("{PREFIX}negative"),
            Self::OneRow => format!("{PREFIX}one row"),
            Self::Text(function) => format!("{PREFIX}{}", function.name()),
        };
        Arc::new(Checked { name, guard: self, signature: Signature::variadic_any(Volatility::Immutable) }.into())
    }
}

impl ScalarUDFImpl for Checked {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    /// The name of what it stands in for, since the plan above knows a column by it.
    fn schema_name(&self, arguments: &[Expr]) -> Fused<String> {
        Ok(match (&self.guard, arguments) {
            (Guard::Operator(operator), _) => {
                let operands: Vec<String> = arguments.iter().map(|operand| operand.schema_name().to_string()).collect();
                operands.join(&format!(" {operator} "))
            }
            (Guard::Text(function), _) => function.schema_name(arguments)?,
            (Guard::Negative, [number]) => format!("(- {})", number.schema_name()),
            _ => arguments.first().map(|value| value.schema_name().to_string()).unwrap_or_default(),
        })
    }

    fn return_type(&self, _: &[DataType]) -> Fused<DataType> {
        internal_err!("`return_field_from_args` answers this")
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs<'_>) -> Fused<FieldRef> {
        let fields = arguments.arg_fields;
        match (&self.guard, fields.first()) {
            (Guard::Text(function), _) => function.return_field_from_args(arguments),
            (_, Some(first)) => {
                let nullable = fields.iter().any(|field| field.is_nullable());
                Ok(Arc::new(Field::new(&self.name, first.data_type().clone(), nullable)))
            }
            (_, None) => internal_err!("`{}` has no arguments", self.name),
        }
    }

    fn is_strict(&self) -> bool {
        matches!(self.guard, Guard::Operator(_) | Guard::Negative)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Fused<ColumnarValue> {
        match (&self.guard, &call.args[..]) {
            (Guard::Operator(operator), [first, others @ ..]) => {
                if *operator == Operator::StringConcat {
                    check_text("||", &call.args)?;
                }
                others.iter().try_fold(first.clone(), |left, right| operate(&left, *operator, right, call.number_rows))
            }
            (Guard::Negative, [ColumnarValue::Array(numbers)]) => Ok(ColumnarValue::Array(neg(numbers)?)),
            (Guard::Negative, [ColumnarValue::Scalar(number)]) => {
                Ok(ColumnarValue::Scalar(ScalarValue::try_from_array(&neg(&number.to_array()?)?, 0)?))
            }
            (Guard::OneRow, [value, rows]) => {
                if measure(&rows.to_array(call.number_rows)?)?.iter().flatten().any(|rows| rows > 1) {
                    let message = "a subquery used as a value gave more than one row; aggregate it, or add a LIMIT 1";
                    return Err(wrap(Error::job_failed(message)));
                }
                Ok(value.clone())
            }
            (Guard::Text(function), arguments) => {
                check_text(function.name(), arguments)?;
                function.invoke_with_args(call)
            }
            _ => internal_err!("`{}` has the wrong arguments", self.name),
        }
    }
}

/// DataFusion's own operator, with the switch that its planner cannot set and its protobuf drops.
fn operate(left: &ColumnarValue, operator: Operator, right: &ColumnarValue, rows: usize) -> Fused<ColumnarValue> {
    if matches!(operator, Operator::Divide | Operator::Modulo) {
        check_divisor(&[left.clone(), right.clone()])?;
    }
    let (mut fields, mut arrays) = (Vec::new(), Vec::new());
    let mut operand = |value: &ColumnarValue| -> Arc<dyn PhysicalExpr> {
        match value {
            ColumnarValue::Scalar(scalar) => Arc::new(Literal::new(scalar.clone())),
            ColumnarValue::Array(array) => {
                fields.push(Field::new("", array.data_type().clone(), true));
                arrays.push(array.clone());
                Arc::new(Column::new("", arrays.len() - 1))
            }
        }
    };
    let operation = BinaryExpr::new(operand(left), operator, operand(right)).with_fail_on_overflow(true);
    let count = RecordBatchOptions::new().with_row_count(Some(rows));
    operation.evaluate(&RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &count)?)
}

fn check_divisor(operands: &[ColumnarValue]) -> Fused<()> {
    let operands = ColumnarValue::values_to_arrays(operands)?;
    let divisors = cast(&operands[1], &DataType::Float64)?;
    let mut divisors = divisors.as_primitive::<Float64Type>().iter().enumerate();
    if divisors.any(|(row, divisor)| divisor == Some(0.0) && operands[0].is_valid(row)) {
        return Err(ArrowError::DivideByZero.into());
    }
    Ok(())
}

/// Refuses a call whose text could be too long, before any of it is built.
fn check_text(function: &str, arguments: &[ColumnarValue]) -> Fused<()> {
    let measured = |argument: &ColumnarValue| match argument {
        ColumnarValue::Array(array) => measure(array),
        ColumnarValue::Scalar(scalar) => measure(&scalar.to_array()?),
    };
    let sizes = arguments.iter().map(measured).collect::<Fused<Vec<_>>>()?;
    let bytes = |row: usize| {
        let size = |at: usize| {
            sizes
                .get(at)
                .and_then(|it| it.values().get(row).or(it.values().first()))
                .map_or(0, |&size| size.max(0) as u64)
        };
        let all = || (0..sizes.len()).map(size).fold(0, u64::saturating_add);
        match function {
            "repeat" => size(0).saturating_mul(size(1)),
            "lpad" | "rpad" => size(1),
            "replace" => size(0) + (size(0) + 1) / size(1).max(1) * size(2),
            // Only a flag makes it replace more than once.
            "regexp_replace" if sizes.len() > 3 => size(0) + (size(0) + 1) * size(2),
            "concat_ws" => all().saturating_add(size(0) * sizes.len() as u64),
            _ => all(),
        }
    };
    let constant = arguments.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_)));
    let (limit, of) = if constant { (CONSTANT_BYTES_MAX, "constants") } else { (BUILT_BYTES_MAX, "one batch of rows") };
    let rows = sizes.iter().map(Int64Array::len).max().unwrap_or(0);
    if (0..rows).map(bytes).fold(0, u64::saturating_add) > limit {
        let message = format!("`{function}` builds at most {} MiB of text from {of}; ask for less", limit >> 20);
        return Err(wrap(Error::job_failed(message)));
    }
    Ok(())
}

/// Each cell's length if it is text or bytes, its value if it is an integer, and 0 otherwise.
fn measure(array: &ArrayRef) -> Fused<Int64Array> {
    let numbers = match length(array) {
        _ if array.data_type().is_integer() => array.clone(),
        Ok(lengths) => lengths,
        Err(_) => return Ok(Int64Array::from_value(0, array.len())),
    };
    Ok(cast(&numbers, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
}

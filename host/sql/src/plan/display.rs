//! A plan as lines of text, for `EXPLAIN`.

use wasmgrid_expr::Expr;

use super::{Join, JoinKind, Labels, Limit, Method, Op, Phase, Plan, Route, SortKey};

impl Labels {
    /// A line for each operator, with its inputs indented below it.
    pub fn tree(&self, plan: &Plan, depth: usize, lines: &mut Vec<String>) {
        lines.push(format!("{}{} (about {:.0} rows)", "  ".repeat(depth), self.operator(plan), plan.rows));
        plan.inputs.iter().for_each(|input| self.tree(input, depth + 1, lines));
    }

    pub fn join(&self, join: &Join) -> String {
        let (kind, test) = match &join.kind {
            JoinKind::Inner => ("Inner", None),
            JoinKind::Left => ("Left", None),
            JoinKind::Full => ("Full", None),
            JoinKind::Semi => ("Semi", None),
            JoinKind::Anti => ("Anti", None),
            JoinKind::Mark(_, test) => ("Mark", test.as_ref()),
        };
        match self.list(join.condition.iter().chain(test), " and ") {
            on if on.is_empty() => format!("{kind} join with no condition"),
            on => format!("{kind} join on {on}"),
        }
    }

    fn operator(&self, plan: &Plan) -> String {
        let made = || plan.op.defines().iter().map(|column| self.of(column.id)).collect::<Vec<_>>().join(", ");
        match &plan.op {
            Op::Scan(scan) if scan.filters.is_empty() => format!("Scan {}({})", scan.cache.name, made()),
            Op::Scan(scan) => {
                format!("Scan {}({}) where {}", scan.cache.name, made(), self.list(&scan.filters, " and "))
            }
            Op::View(name, _) => format!("View {name}"),
            Op::Values(..) => "Values".to_owned(),
            Op::Expand(expand) => {
                let all: Vec<_> = expand.series.iter().map(|it| self.list(&it.arguments, ", ")).collect();
                format!("Expand {}", all.join("; "))
            }
            Op::Filter(conditions) => format!("Filter {}", self.list(conditions, " and ")),
            Op::Compute(columns) => format!("Compute {}", self.list(columns.iter().map(|(_, value)| value), ", ")),
            Op::Join(join) => match join.method {
                Method::BuildRight => format!("{}, holding its second input", self.join(join)),
                Method::BuildLeft => format!("{}, holding its first input", self.join(join)),
                Method::Apply(_) => {
                    format!("{}, running its second input for each value of the first", self.join(join))
                }
            },
            Op::Aggregate(aggregate) => match aggregate.phase {
                Phase::Whole => format!("Aggregate {}", made()),
                Phase::Partial => format!("Partial aggregate {}", made()),
                Phase::Final => format!("Final aggregate {}", made()),
            },
            Op::Window(_) => format!("Window {}", made()),
            Op::Sort(keys, None) => format!("Sort by {}", self.order(keys)),
            Op::Sort(keys, Some(limit)) => format!("Sort by {}, for {}", self.order(keys), self.limit(limit)),
            Op::Limit(limit, _) => format!("Take {}", self.limit(limit)),
            Op::Union(_) => "Union".to_owned(),
            Op::Keep(..) => "Keep".to_owned(),
            Op::Recursive(..) => "Recurse".to_owned(),
            Op::Work(..) => "The last round's rows".to_owned(),
            Op::Once => "In one lane only".to_owned(),
            Op::EachPartition(_) => "For each partition".to_owned(),
            Op::Write(write) => format!("Write {}: {}", write.cache.name, write.command()),
            Op::Exchange(exchange) => match &exchange.route {
                Route::Gather => "Send to the coordinator".to_owned(),
                Route::Merge(_) => "Send to the coordinator, in order".to_owned(),
                Route::Broadcast => "Send to every node".to_owned(),
                Route::Hash(keys) => format!("Shuffle by {}", self.list(keys, ", ")),
            },
        }
    }

    fn limit(&self, limit: &Limit) -> String {
        format!("limit {} offset {}", self.expr(&limit.count), self.expr(&limit.offset))
    }

    fn order(&self, keys: &[SortKey]) -> String {
        let key = |key: &SortKey| self.expr(&key.value) + if key.descending { " desc" } else { "" };
        keys.iter().map(key).collect::<Vec<_>>().join(", ")
    }

    fn list<'a>(&self, exprs: impl IntoIterator<Item = &'a Expr>, separator: &str) -> String {
        exprs.into_iter().map(|expr| self.expr(expr)).collect::<Vec<_>>().join(separator)
    }

    fn expr(&self, expr: &Expr) -> String {
        expr.display(&|id| self.of(id).to_owned())
    }
}

//! Ends a node whose own machinery has failed, so that it does not go on heartbeating without serving.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::SetOnce;
use wasmgrid_model::Error;

/// Runs the work that a node cannot go on without, and holds the first fault that ends it. Clones share that.
///
/// The work of a single request, job or query is not vital: a panic there fails only its caller.
#[derive(Clone, Default)]
pub struct Vital(Arc<SetOnce<Error>>);

impl Vital {
    /// Starts a task whose panic ends the node. `what` completes "a panic while …".
    pub fn spawn(&self, what: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.guard(what, task));
    }

    /// The same, for a task that the caller starts.
    pub fn guard<F: Future<Output = ()>>(&self, what: &'static str, task: F) -> impl Future<Output = ()> + use<F> {
        let vital = self.clone();
        AssertUnwindSafe(task).catch_unwind().map(move |outcome| vital.note(what, outcome))
    }

    /// The same, for work that is done in place.
    pub fn run(&self, what: &'static str, work: impl FnOnce()) {
        self.note(what, catch_unwind(AssertUnwindSafe(work)));
    }

    /// Ends the node, with this cause.
    pub fn fail(&self, error: Error) {
        let _ = self.0.set(error);
    }

    /// Returns once the node must end.
    pub async fn failed(&self) -> Error {
        self.0.wait().await.clone()
    }

    fn note(&self, what: &str, outcome: Result<(), Box<dyn Any + Send>>) {
        let Err(panic) = outcome else { return };
        let message = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
        self.fail(Error::unavailable(format!(
            "a panic while {what}: {}; start the node again, and report this with its log",
            message.unwrap_or("(no message)")
        )));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_first_panic_is_the_cause_and_work_that_ends_well_is_none() {
        let (vital, number) = (Vital::default(), 7);
        vital.guard("resting", async {}).await;
        vital.run("resting", || ());
        vital.spawn("counting", async move { panic!("no {number}") });
        assert!(vital.failed().await.message().starts_with("a panic while counting: no 7;"));
        vital.run("tidying", || panic!("later"));
        assert!(vital.failed().await.message().contains("counting"));
    }
}

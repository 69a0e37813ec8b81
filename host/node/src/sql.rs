//! Hands queries to the SQL engine, or says that this binary has none.

pub(crate) use wasmgrid_store::{LocalQuery, LocalTable, LocalWrites};

#[cfg(not(feature = "sql"))]
pub(crate) use self::absent::{RowFilter, Sql, run_local};
#[cfg(feature = "sql")]
pub(crate) use self::present::{RowFilter, Sql, run_local};

#[cfg(feature = "sql")]
mod present {
    use std::sync::Arc;

    use futures::FutureExt;
    use wasmgrid_net::Reply;
    use wasmgrid_net::message::{CallKind, SqlRequest};
    use wasmgrid_sql::Engine;
    pub use wasmgrid_sql::{RowFilter, run_local};

    use crate::Services;

    #[derive(Clone)]
    pub struct Sql {
        pub engine: Arc<Engine>,
    }

    impl Sql {
        pub fn new(Services { cluster, grid, calls, .. }: Services) -> Self {
            // Only the coordinator lists a query. When it stops, the other nodes do.
            let list = move |id, text: &str| {
                let listed = calls.register(id, CallKind::Query, text)?;
                Ok(async move { listed.token().cancelled().await }.boxed())
            };
            Self { engine: Engine::new(cluster, grid, Box::new(list)) }
        }

        /// Returns at once: the engine has threads of its own for all but short statements.
        pub fn serve(&self, request: SqlRequest, reply: Reply) {
            self.engine.serve(request, reply);
        }
    }
}

#[cfg(not(feature = "sql"))]
mod absent {
    use std::sync::Arc;

    use wasmgrid_model::{CacheDef, Error, Memory, Result};
    use wasmgrid_net::Reply;
    use wasmgrid_net::message::SqlRequest;
    use wasmgrid_record::Batch;

    use super::LocalQuery;
    use crate::Services;

    pub struct Sql;

    impl Sql {
        pub fn new(_: Services) -> Self {
            Self
        }

        pub fn serve(&self, _: SqlRequest, reply: Reply) {
            reply.fail(absent());
        }
    }

    pub enum RowFilter {}

    impl RowFilter {
        pub async fn new(_: &str, _: &Arc<CacheDef>, _: &Memory) -> Result<Self> {
            Err(absent())
        }

        pub fn columns(&self) -> &[u16] {
            match *self {}
        }

        pub async fn test(&self, _: Batch, _: usize) -> Result<Vec<bool>> {
            match *self {}
        }
    }

    pub fn run_local(_: &Memory, _: LocalQuery<'_>) -> Result<(Vec<String>, Vec<Batch>)> {
        Err(absent())
    }

    fn absent() -> Error {
        Error::refused(
            "this node was built without SQL; run every node from a binary with the `sql` feature, as \
             `cargo build --release` makes it",
        )
    }
}

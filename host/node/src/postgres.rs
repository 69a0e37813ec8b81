//! Opens the PostgreSQL port, or says that this binary has none.

#[cfg(feature = "sql")]
pub(crate) use wasmgrid_postgres::{Listener, Port};

#[cfg(not(feature = "sql"))]
pub(crate) use self::absent::{Listener, Port, open};
#[cfg(feature = "sql")]
pub(crate) use self::present::open;

#[cfg(feature = "sql")]
mod present {
    use std::sync::Arc;

    use wasmgrid_net::Endpoint;

    use super::{Listener, Port};
    use crate::serve::Dispatcher;

    pub fn open(listener: Listener, dispatcher: &Dispatcher, endpoint: &Endpoint) -> Arc<Port> {
        let requests = dispatcher.requests.clone();
        let observer = Some(Box::new(move |time, ok| requests.add_statement(time, ok)) as _);
        let (cluster, engine) = (dispatcher.services.cluster.clone(), dispatcher.sql.engine.clone());
        listener.serve(cluster, engine, endpoint.io_threads().cloned().collect(), observer)
    }
}

#[cfg(not(feature = "sql"))]
mod absent {
    use std::sync::Arc;

    use wasmgrid_model::{Error, Result};
    use wasmgrid_net::{Credentials, Endpoint};

    use crate::serve::Dispatcher;

    pub enum Listener {}

    pub enum Port {}

    impl Listener {
        pub async fn bind(_: &str, _: &Credentials) -> Result<Self> {
            Err(Error::refused("--postgres needs a binary with the `sql` feature, as `cargo build --release` makes it"))
        }
    }

    impl Port {
        pub fn connections(&self) -> usize {
            match *self {}
        }

        pub fn failed_logins(&self) -> u64 {
            match *self {}
        }

        pub fn cancel(&self, _: u64) -> bool {
            match *self {}
        }

        pub async fn stop(&self) {}
    }

    pub fn open(listener: Listener, _: &Dispatcher, _: &Endpoint) -> Arc<Port> {
        match listener {}
    }
}

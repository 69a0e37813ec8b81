//! Who asks, and with what settings.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use crate::Zone;

/// What a statement can learn of its caller. Binding puts it into the plan as constants, so it reaches every node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session {
    /// `current_user`.
    pub user: String,
    /// `current_database()`.
    pub database: String,
    /// `pg_backend_pid()`.
    pub pid: i32,
    /// The zone in which a `timestamptz` is read, shown and taken apart.
    pub zone: Zone,
    /// What `current_setting` gives, by names in lower case.
    pub settings: Arc<BTreeMap<String, String>>,
}

impl Session {
    /// The default one.
    pub fn usual() -> &'static Self {
        static USUAL: LazyLock<Session> = LazyLock::new(Session::default);
        &USUAL
    }
}

impl Default for Session {
    /// The session of a caller that did not come through the PostgreSQL port.
    fn default() -> Self {
        Self { user: "wasmgrid".into(), database: "wasmgrid".into(), pid: 0, zone: Zone::UTC, settings: Arc::default() }
    }
}

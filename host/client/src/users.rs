//! The users who log in to the PostgreSQL port.

use wasmgrid_model::{Result, Role, unknown_name};
use wasmgrid_net::Verifier;
use wasmgrid_net::message::AdminRequest;

use crate::Grid;

impl Grid {
    /// Adds a user, and gives its new password. The cluster keeps only a verifier, so nobody can ask for it again.
    pub async fn add_user(&self, name: &str, role: Role) -> Result<String> {
        let (password, verifier) = Verifier::generate();
        self.change(AdminRequest::AddUser { name: name.into(), role, verifier: verifier.to_string() }).await?;
        Ok(password)
    }

    /// Each user's name and role, in the order of their names.
    pub async fn users(&self) -> Result<Vec<(String, Role)>> {
        Ok(self.refresh().await?.users.values().map(|user| (user.name.clone(), user.role)).collect())
    }

    /// Drops a user, and ends its connections.
    pub async fn drop_user(&self, name: &str) -> Result<()> {
        let map = self.refresh().await?;
        if !map.users.contains_key(name) {
            return Err(unknown_name("user", name, map.users.keys().map(String::as_str)));
        }
        self.change(AdminRequest::DropUser(name.into())).await.map(drop)
    }
}

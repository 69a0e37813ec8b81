//! The catalog and the cluster. What it lists has the names that the command line gives in JSON.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::{Value, json};
use wasmgrid_client::{Alteration, CacheSpec, ColumnDef, Credentials, Definition, Grid, Result, Role};
use wasmgrid_model::unknown_name;

use crate::cache::Cache;
use crate::compute::Module;
use crate::driver::{Answer, Held, Later, raise};
use crate::values::{self, from_json};

#[pyclass(frozen, module = "wasmgrid")]
pub struct Admin {
    pub grid: Held<Grid>,
    pub credentials: Credentials,
}

/// A cache with these settings, still without columns.
pub fn spec(name: String, settings: Option<&Bound<'_, PyDict>>) -> PyResult<CacheSpec> {
    let mut spec = CacheSpec { name, ..CacheSpec::default() };
    values::settings(settings)?.iter().try_for_each(|(name, value)| spec.set(name, value)).map_err(raise)?;
    Ok(spec)
}

fn list<T>(items: impl IntoIterator<Item = T>, describe: impl Fn(T) -> Value) -> Later {
    from_json(Value::from_iter(items.into_iter().map(describe)))
}

#[pymethods]
impl Admin {
    #[pyo3(signature = (name, columns, **settings))]
    fn create_cache(&self, py: Python<'_>, name: String, columns: &str, settings: Option<Bound<'_, PyDict>>) -> Answer {
        let spec =
            CacheSpec { columns: ColumnDef::parse_list(columns).map_err(raise)?, ..spec(name, settings.as_ref())? };
        let mode = self.grid.mode;
        self.grid.run(py, |grid| async move { Ok(Cache::later(mode, grid.create_untyped(&spec).await?)) })
    }

    #[pyo3(signature = (name, **settings))]
    fn alter_cache(&self, py: Python<'_>, name: String, settings: Option<Bound<'_, PyDict>>) -> Answer {
        let settings = values::settings(settings.as_ref())?;
        self.grid.run(py, |grid| async move {
            let cache = grid.untyped(&name).await?.definition().id;
            let steps = settings
                .iter()
                .map(|(name, value)| Ok(Definition::AlterCache(cache, Alteration::setting(name, value)?)));
            grid.define(steps.collect::<Result<_>>()?).await.map(Later::none)
        })
    }

    fn drop_cache(&self, py: Python<'_>, name: String) -> Answer {
        self.grid.run(py, |grid| async move { grid.drop_cache(&name).await.map(Later::none) })
    }

    #[pyo3(signature = (name, *, accept_data_loss))]
    fn recover_cache(&self, py: Python<'_>, name: String, accept_data_loss: bool) -> Answer {
        if !accept_data_loss {
            return Err(crate::driver::refuse("recovering may lose rows; pass accept_data_loss=True"));
        }
        self.grid.run(py, |grid| async move {
            Ok(list(grid.recover_cache(&name).await?, |(at, node)| json!({ "partition": at, "from_node": node })))
        })
    }

    fn caches(&self, py: Python<'_>) -> Answer {
        self.grid.run(py, |grid| async move { Ok(list(grid.refresh().await?.whole_caches(), |it| json!(it.name))) })
    }

    fn status(&self, py: Python<'_>) -> Answer {
        self.grid.run(py, |grid| async move {
            Ok(list(grid.status().await?, |node| {
                json!({
                    "name": node.member.name,
                    "address": node.member.address,
                    "zone": node.member.zone,
                    "state": node.state(),
                    "primary_partitions": node.primary_partitions,
                    "backup_partitions": node.backup_partitions,
                    "pending_copies": node.pending_copies,
                    "memory_bytes": node.report.map(|report| report.memory_bytes),
                })
            }))
        })
    }

    fn problems(&self, py: Python<'_>) -> Answer {
        let credentials = self.credentials.clone();
        self.grid
            .run(py, |grid| async move { Ok(Later::of(grid.health(&grid.status().await?, &credentials)?.problems)) })
    }

    fn remove_node(&self, py: Python<'_>, name: String) -> Answer {
        self.grid.run(py, |grid| async move { grid.remove_node(&name).await.map(Later::none) })
    }

    fn deploy(&self, py: Python<'_>, name: String, module: &Module) -> Answer {
        let module = module.0.clone();
        self.grid.run(py, |grid| async move { grid.deploy(&name, &module).await.map(Later::none) })
    }

    fn deployments(&self, py: Python<'_>) -> Answer {
        self.grid.run(py, |grid| async move {
            Ok(list(grid.deployments().await?, |it| {
                let functions = Vec::from_iter(it.jobs.iter().map(|job| &job.name));
                json!({ "name": it.name, "functions": functions, "hash": it.hash(), "bytes": it.bytes })
            }))
        })
    }

    fn drop_deployment(&self, py: Python<'_>, name: String) -> Answer {
        self.grid.run(py, |grid| async move { grid.drop_deployment(&name).await.map(Later::none) })
    }

    fn create_trigger(&self, py: Python<'_>, name: String, cache: String, job: String) -> Answer {
        self.grid.run(py, |grid| async move { grid.create_trigger(&name, &cache, &job).await.map(Later::none) })
    }

    fn triggers(&self, py: Python<'_>) -> Answer {
        self.grid.run(py, |grid| async move {
            Ok(list(grid.triggers().await?, |it| {
                json!({
                    "name": it.name,
                    "cache": it.cache,
                    "job": it.job,
                    "state": it.state,
                    "pending_keys": it.pending_keys,
                    "failing_keys": it.failing_keys,
                    "error": it.error,
                })
            }))
        })
    }

    fn drop_trigger(&self, py: Python<'_>, name: String) -> Answer {
        self.grid.run(py, |grid| async move { grid.drop_trigger(&name).await.map(Later::none) })
    }

    fn running_calls(&self, py: Python<'_>) -> Answer {
        self.grid.run(py, |grid| async move {
            Ok(list(grid.running_calls().await?, |it| {
                let (id, kind, seconds) = (it.id.to_string(), it.kind.to_string(), it.elapsed.as_secs_f64());
                json!({ "id": id, "kind": kind, "what": it.what, "nodes": it.nodes, "seconds": seconds })
            }))
        })
    }

    fn cancel(&self, py: Python<'_>, id: String) -> Answer {
        self.grid.run(py, |grid| async move { grid.cancel(id.parse()?).await.map(Later::none) })
    }

    fn add_user(&self, py: Python<'_>, name: String, role: &str) -> Answer {
        let roles = [Role::Reader, Role::Writer, Role::Admin];
        let known = roles.into_iter().find(|known| known.name() == role);
        let role = known.ok_or_else(|| raise(unknown_name("role", role, roles.map(Role::name))))?;
        self.grid.run(py, |grid| async move { grid.add_user(&name, role).await.map(Later::of) })
    }

    fn users(&self, py: Python<'_>) -> Answer {
        self.grid.run(py, |grid| async move {
            Ok(list(grid.users().await?, |(name, role)| json!({ "name": name, "role": role.name() })))
        })
    }

    fn drop_user(&self, py: Python<'_>, name: String) -> Answer {
        self.grid.run(py, |grid| async move { grid.drop_user(&name).await.map(Later::none) })
    }
}

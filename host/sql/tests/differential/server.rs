//! A PostgreSQL server in a temporary folder, which ends when it is dropped.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// Where Debian puts PostgreSQL's programs. Elsewhere they are looked for on the `PATH`.
const PROGRAMS: &str = "/usr/lib/postgresql/15/bin";
const NOBODY: u32 = 65534;

pub struct Server {
    process: Option<Child>,
    folder: TempDir,
}

impl Server {
    /// One that has no data yet.
    pub fn empty() -> Self {
        let folder = TempDir::new().unwrap();
        if folder.path().metadata().unwrap().uid() == 0 {
            chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        Self { process: None, folder }
    }

    /// One with a user, who logs in by this `method`.
    pub fn create(method: &str, user: &str, password: &str) -> Self {
        let server = Self::empty();
        server.write("password", password.as_bytes());
        let options =
            format!("--no-sync --username={user} --auth={method} --pwfile=password --encoding=UTF8 --locale=C");
        let made = server.command("initdb").args(options.split(' ')).arg("--lc-ctype=C.UTF-8").status();
        assert!(made.expect("this needs PostgreSQL 15; `scripts/test` installs it").success());
        server
    }

    /// It does not wait until the server answers.
    pub fn start(&mut self, port: u16, settings: &str) {
        let settings = settings.split_whitespace().flat_map(|setting| ["-c", setting]);
        self.process = Some(self.command("postgres").arg(format!("--port={port}")).args(settings).spawn().unwrap());
    }

    /// Writes a file that only the server may read, beside its `data`.
    pub fn write(&self, name: &str, bytes: &[u8]) {
        let (path, owner) = (self.folder.path().join(name), self.folder.path().metadata().unwrap());
        std::fs::write(&path, bytes).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        chown(path, Some(owner.uid()), Some(owner.gid())).unwrap();
    }

    /// A program of the server's, run as the folder's owner, since it refuses to be root.
    pub fn command(&self, name: &str) -> Command {
        let (mut command, folder) = (program(name), self.folder.path());
        if folder.metadata().unwrap().uid() == NOBODY {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
            .current_dir(folder)
            .env("HOME", folder)
            .env("PGDATA", folder.join("data"))
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        command
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        if !self.command("pg_ctl").args(["stop", "--mode=immediate"]).status().is_ok_and(|status| status.success()) {
            let _ = process.kill();
        }
        let _ = process.wait();
    }
}

/// One of PostgreSQL's programs.
pub fn program(name: &str) -> Command {
    let path = Path::new(PROGRAMS).join(name);
    Command::new(if path.exists() { &path } else { Path::new(name) })
}

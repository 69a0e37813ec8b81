//! Cleans up after this process, however it ends.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// Keeps the last line of its input, and acts on it when the input ends. A process that is being killed may still
/// make a file, hence the second try at the folder.
const SCRIPT: &str = r#"
while read -r line; do pids=$line; done
[ -z "$pids" ] || kill -9 $pids
[ -z "$1" ] || rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }
"#;

/// A shell that outlives this process just long enough to kill some others and remove a folder.
///
/// Destructors do not run when a process is killed, or interrupted without a handler, as tests and benchmarks are.
pub(super) struct Janitor(Child);

impl Janitor {
    pub(super) fn start(folder: Option<&Path>) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", SCRIPT, "wasmgrid-janitor"]).args(folder);
        // In a group of its own, which Ctrl-C does not reach.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        shell.spawn().map(Self)
    }

    /// Replaces the list of processes to kill.
    pub(super) fn guard(&mut self, pids: impl Iterator<Item = u32>) {
        let line = pids.map(|pid| format!("{pid} ")).collect::<String>() + "\n";
        // If somebody has killed the janitor, the destructors are still there.
        let _ = self.0.stdin.as_mut().map(|input| input.write_all(line.as_bytes()));
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.0.wait();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn the_end_of_its_input_kills_the_last_listed_and_removes_the_folder() {
        let folder = tempfile::tempdir().unwrap();
        let [mut spared, mut listed] = [(); 2].map(|()| Command::new("sleep").arg("60").spawn().unwrap());
        let mut janitor = Janitor::start(Some(folder.path())).unwrap();
        janitor.guard([spared.id(), listed.id()].into_iter());
        janitor.guard([listed.id()].into_iter());
        drop(janitor);
        assert_eq!(listed.wait().unwrap().signal(), Some(9));
        assert!(!folder.path().exists());
        assert_eq!(spared.try_wait().unwrap(), None);
        spared.kill().and_then(|()| spared.wait()).unwrap();
    }
}

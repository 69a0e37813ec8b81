//! What happened in a run, from every process's log, for printing if the run fails.

use std::cell::RefCell;
use std::fmt::{Display, Write as _};
use std::io;
use std::sync::Once;
use std::time::Duration;

use tracing_subscriber::EnvFilter;

#[derive(Default)]
struct Journal {
    text: String,
    now: Duration,
    speaker: String,
    panicked: bool,
}

thread_local! {
    static JOURNAL: RefCell<Journal> = RefCell::default();
}

/// Starts this thread's journal afresh.
pub fn begin() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let filter = EnvFilter::try_from_env("WASMGRID_LOG")
            .unwrap_or_else(|_| "off,wasmgrid=info,wasmgrid_node::merges=debug".into());
        let format = tracing_subscriber::fmt().without_time().with_ansi(false).with_target(false);
        format.with_env_filter(filter).with_writer(|| Lines).init();
        // tokio would swallow the panic of a node's task.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            note(panic);
            JOURNAL.with_borrow_mut(|journal| journal.panicked = true);
            report(panic);
        }));
    });
    JOURNAL.take();
}

/// Puts what follows down to this process and time.
pub fn turn(speaker: &str, now: Duration) {
    JOURNAL.with_borrow_mut(|journal| {
        speaker.clone_into(&mut journal.speaker);
        journal.now = now;
    });
}

pub fn note(line: impl Display) {
    JOURNAL.with_borrow_mut(|Journal { text, now, speaker, .. }| {
        writeln!(text, "{:8.3} {speaker:6} {line}", now.as_secs_f64()).unwrap();
    });
}

pub fn has_panicked() -> bool {
    JOURNAL.with_borrow(|journal| journal.panicked)
}

pub fn text() -> String {
    JOURNAL.with_borrow(|journal| journal.text.clone())
}

struct Lines;

impl io::Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        note(String::from_utf8_lossy(line).trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! Requests to stop, from the keyboard or a service manager.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// A future that ends at SIGTERM or Ctrl-C. From this call on, neither ends the process by itself.
pub fn stop_requested() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

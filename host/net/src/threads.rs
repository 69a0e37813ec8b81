//! The I/O threads. Each is a runtime of its own, so a request is served on the thread where it arrives.

use std::io;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::runtime::{Builder, Handle};
use tokio_util::sync::CancellationToken;
use wasmgrid_model::number_thread;

/// How long a thread that ends waits for its blocking work, which may still hold the node's folder.
const SHUTDOWN_TIME_MAX: Duration = Duration::from_secs(2);

/// Ends the threads when it is dropped.
#[derive(Default)]
struct Running {
    stop: CancellationToken,
    threads: Vec<JoinHandle<()>>,
}

/// Starts threads that live as long as the current runtime.
pub(crate) fn start(count: usize) -> io::Result<Vec<Handle>> {
    let mut running = Running::default();
    let handles = (0..count).map(|number| running.add(number)).collect::<io::Result<_>>()?;
    tokio::spawn(async move {
        let _running = running;
        std::future::pending::<()>().await;
    });
    Ok(handles)
}

impl Running {
    fn add(&mut self, number: usize) -> io::Result<Handle> {
        let (sender, receiver) = std::sync::mpsc::channel();
        let stop = self.stop.clone();
        // The runtime is made on its thread, since another runtime's thread may not drop one.
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                number_thread(number);
                let _ = sender.send(Ok(runtime.handle().clone()));
                runtime.block_on(stop.cancelled());
                runtime.shutdown_timeout(SHUTDOWN_TIME_MAX);
            }
            Err(error) => drop(sender.send(Err(error))),
        };
        self.threads.push(std::thread::Builder::new().name(format!("io-{number}")).spawn(run)?);
        receiver.recv().map_err(io::Error::other)?
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop.cancel();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

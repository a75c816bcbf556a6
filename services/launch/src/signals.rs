//! SIGINT and SIGTERM. They are caught from the start, since the first process of a container would
//! otherwise ignore them until its models had loaded.

use tandem_kernels::exit;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinHandle;

/// The signals that ask this process to stop.
pub struct Signals {
    own: [Signal; 2],
    /// Ends the process at a signal.
    guard: JoinHandle<()>,
}

fn listen() -> std::io::Result<[Signal; 2]> {
    Ok([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?])
}

/// Whether the next one is SIGTERM.
async fn next([interrupt, terminate]: &mut [Signal; 2]) -> bool {
    tokio::select! {
        _ = interrupt.recv() => false,
        _ = terminate.recv() => true,
    }
}

impl Signals {
    /// Either signal ends the process at once, as it would if it were not caught.
    pub fn catch() -> std::io::Result<Self> {
        let mut early = listen()?;
        let guard = async move {
            let status = if next(&mut early).await { 143 } else { 130 };
            // Another thread may be loading a model onto a GPU.
            exit::immediately(status)
        };
        Ok(Self { own: listen()?, guard: tokio::spawn(guard) })
    }

    /// From now on, they wait for [`Self::next`].
    pub fn take_over(&self) {
        self.guard.abort();
    }

    /// Whether the next one is SIGTERM.
    pub async fn next(&mut self) -> bool {
        next(&mut self.own).await
    }
}

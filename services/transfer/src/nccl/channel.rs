//! A communicator, with the one thread that may call it.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tandem_kernels::cuda::Conveyor;
use tokio::sync::{Mutex, MutexGuard, oneshot};
use tokio_util::sync::CancellationToken;

use super::api::{Communicator, Id, Nccl};
use crate::TransferError;
use crate::link::PATIENCE;

/// Bytes to move, and who waits for that.
type Job = (usize, oneshot::Sender<Result<(), String>>);

pub struct Channel {
    pub id: Id,
    pub conveyor: Arc<Conveyor>,
    jobs: Mutex<mpsc::Sender<Job>>,
    /// Once cancelled, the communicator is aborted.
    pub dead: CancellationToken,
}

/// The sole use of a channel for one piece. Unless it is finished, the two ends may disagree on
/// what comes next, so dropping it then kills the channel.
pub struct Turn<'a> {
    jobs: MutexGuard<'a, mpsc::Sender<Job>>,
    dead: Option<&'a CancellationToken>,
}

impl Channel {
    /// Starts to join the communicator `id` as this rank.
    pub fn start(
        nccl: &'static Nccl,
        conveyor: Conveyor,
        id: Id,
        rank: usize,
    ) -> Result<Arc<Self>, TransferError> {
        let (conveyor, dead, (jobs, queue)) =
            (Arc::new(conveyor), CancellationToken::new(), mpsc::channel());
        let worker = Worker { conveyor: Arc::clone(&conveyor), dead: dead.clone() };
        std::thread::Builder::new()
            .name("tandem-nccl".into())
            .spawn(move || worker.run(nccl, id, rank, queue))?;
        Ok(Arc::new(Self { id, conveyor, jobs: Mutex::new(jobs), dead }))
    }

    /// Waits for the pieces before this one.
    pub async fn turn(&self) -> Result<Turn<'_>, TransferError> {
        let jobs = self.jobs.lock().await;
        if self.dead.is_cancelled() {
            return Err(TransferError::Aborted);
        }
        Ok(Turn { jobs, dead: Some(&self.dead) })
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.dead.cancel();
    }
}

impl Turn<'_> {
    /// Sends or receives the first bytes of the conveyor.
    pub async fn carry(&self, bytes: usize) -> Result<(), TransferError> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.jobs.send((bytes, reply));
        outcome.await.map_err(|_| TransferError::Aborted)?.map_err(TransferError::Nccl)
    }

    pub fn finish(mut self) {
        self.dead = None;
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.dead.inspect(|dead| dead.cancel());
    }
}

struct Worker {
    conveyor: Arc<Conveyor>,
    dead: CancellationToken,
}

impl Worker {
    fn run(self, nccl: &'static Nccl, id: Id, rank: usize, queue: mpsc::Receiver<Job>) {
        let joined =
            self.enter(0).and_then(|_| Communicator::start(nccl, id, rank)).and_then(|made| {
                // The first communicator of a process also starts NCCL itself.
                self.poll(4 * PATIENCE, || made.is_ready()).map(|()| made)
            });
        // A failure to join waits for the first piece, so that its cause is reported.
        for (bytes, reply) in queue {
            let outcome =
                joined.as_ref().map_err(String::clone).and_then(|made| self.carry(made, bytes));
            let has_failed = outcome.is_err();
            if !self.dead.is_cancelled() {
                let _ = reply.send(outcome);
            }
            if has_failed {
                break;
            }
        }
        self.dead.cancel();
        // The communicator is aborted here, before the conveyor waits for its stream.
    }

    fn enter(&self, bytes: usize) -> Result<[*mut std::ffi::c_void; 2], String> {
        self.conveyor.enter(bytes).map_err(|error| error.to_string())
    }

    fn carry(&self, communicator: &Communicator, bytes: usize) -> Result<(), String> {
        // SAFETY: this worker holds the conveyor until after the communicator is dropped.
        unsafe { communicator.start_move(self.enter(bytes)?, bytes) }?;
        // An idle stream means nothing until the call has been put on it.
        self.poll(PATIENCE, || {
            Ok(communicator.is_ready()? && self.conveyor.is_idle().map_err(|e| e.to_string())?)
        })
    }

    fn poll(
        &self,
        patience: Duration,
        is_done: impl Fn() -> Result<bool, String>,
    ) -> Result<(), String> {
        let start = Instant::now();
        while !is_done()? {
            if self.dead.is_cancelled() || start.elapsed() > patience {
                return Err("the peer did not take part in time".into());
            }
            // Promptly at first, and then without taking a core.
            std::thread::sleep((start.elapsed() / 16).min(Duration::from_millis(2)));
        }
        Ok(())
    }
}

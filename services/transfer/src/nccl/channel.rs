//! A communicator, with the one thread that may call it.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use tandem_kernels::cuda::NcclStagingBuffer;
use tandem_kernels::cuda::nccl::{Id, Nccl, PairCommunicator};
use tokio::sync::{Mutex, MutexGuard, oneshot};
use tokio_util::sync::CancellationToken;

use crate::TransferError;
use crate::link::PATIENCE;

/// Bytes to move and who waits for that, or else the word to abort.
type Job = Option<(usize, oneshot::Sender<()>)>;

pub struct Channel {
    pub id: Id,
    pub staging: Arc<NcclStagingBuffer>,
    jobs: Mutex<mpsc::Sender<Job>>,
    /// Once cancelled, the communicator is aborted.
    pub dead: CancellationToken,
    /// Why it died, if NCCL is to blame.
    failure: Arc<OnceLock<String>>,
}

/// The sole use of a channel for one piece. Unless it is finished, the two ends may disagree on
/// what comes next, so dropping it then kills the channel.
pub struct ChannelGuard<'a> {
    jobs: MutexGuard<'a, mpsc::Sender<Job>>,
    channel: &'a Channel,
    is_finished: bool,
}

impl Channel {
    /// Starts to join the communicator `id` as this rank.
    pub fn start(
        nccl: &'static Nccl,
        staging: NcclStagingBuffer,
        id: Id,
        rank: usize,
    ) -> Result<Arc<Self>, TransferError> {
        let staging = Arc::new(staging);
        let dead = CancellationToken::new();
        let (jobs, queue) = mpsc::channel();
        let failure = Arc::default();
        let worker = Worker {
            staging: Arc::clone(&staging),
            dead: dead.clone(),
            failure: Arc::clone(&failure),
        };
        std::thread::Builder::new()
            .name("tandem-nccl".into())
            .spawn(move || worker.run(nccl, id, rank, queue))?;
        Ok(Arc::new(Self { id, staging, jobs: Mutex::new(jobs), dead, failure }))
    }

    /// Waits for the pieces before this one.
    pub async fn lock(&self) -> Result<ChannelGuard<'_>, TransferError> {
        let jobs = self.jobs.lock().await;
        if self.dead.is_cancelled() {
            return Err(self.cause_of_death());
        }
        Ok(ChannelGuard { jobs, channel: self, is_finished: false })
    }

    fn cause_of_death(&self) -> TransferError {
        self.failure.get().cloned().map_or(TransferError::Aborted, TransferError::Nccl)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.dead.cancel();
    }
}

impl ChannelGuard<'_> {
    /// Sends or receives the first bytes of the staging buffer.
    pub async fn carry(&self, bytes: usize) -> Result<(), TransferError> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.jobs.send(Some((bytes, reply)));
        outcome.await.map_err(|_| self.channel.cause_of_death())
    }

    pub fn finish(mut self) {
        self.is_finished = true;
    }
}

impl Drop for ChannelGuard<'_> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.channel.dead.cancel();
            let _ = self.jobs.send(None);
        }
    }
}

struct Worker {
    staging: Arc<NcclStagingBuffer>,
    dead: CancellationToken,
    failure: Arc<OnceLock<String>>,
}

impl Worker {
    fn run(self, nccl: &'static Nccl, id: Id, rank: usize, queue: mpsc::Receiver<Job>) {
        match self.enter(0).and_then(|_| PairCommunicator::start(nccl, id, rank)) {
            // It is aborted at the end of this arm, before the staging buffer waits for its stream.
            Ok(communicator) => self.serve(&communicator, &queue),
            Err(cause) => self.fail(cause),
        }
        // Freeing device memory can wait for other kernels, so this thread is the last to let go.
        queue.iter().for_each(drop);
    }

    fn serve(&self, communicator: &PairCommunicator, queue: &mpsc::Receiver<Job>) {
        // The first communicator of a process also starts NCCL itself.
        if let Err(cause) = self.poll(4 * PATIENCE, || communicator.is_ready()) {
            return self.fail(cause);
        }
        while let Ok(Some((bytes, reply))) = queue.recv() {
            match self.carry(communicator, bytes) {
                Ok(()) => _ = reply.send(()),
                Err(cause) => return self.fail(cause),
            }
        }
    }

    fn fail(&self, cause: String) {
        if !self.dead.is_cancelled() {
            self.failure.get_or_init(|| cause);
        }
        self.dead.cancel();
    }

    fn enter(&self, bytes: usize) -> Result<[*mut std::ffi::c_void; 2], String> {
        self.staging.enter(bytes).map_err(|error| error.to_string())
    }

    fn carry(&self, communicator: &PairCommunicator, bytes: usize) -> Result<(), String> {
        // SAFETY: this worker holds the staging buffer until after the communicator is dropped.
        unsafe { communicator.start_move(self.enter(bytes)?, bytes) }?;
        // An idle stream means nothing until the call has been put on it.
        self.poll(PATIENCE, || {
            Ok(communicator.is_ready()? && self.staging.is_idle().map_err(|e| e.to_string())?)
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

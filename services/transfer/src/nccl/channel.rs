//! A communicator and its staging buffers, as the transfers that share them see them.

use std::sync::{Arc, OnceLock, mpsc};

use tandem_kernels::cuda::NcclStagingBuffers;
use tandem_kernels::cuda::nccl::{Id, Nccl};
use tokio::sync::{Mutex, OwnedMutexGuard, oneshot};
use tokio_util::sync::CancellationToken;

use super::worker::{BUFFERS, Job, Mail, Worker};
use crate::TransferError;
use crate::link::violation;

pub struct Channel {
    pub id: Id,
    pub staging: Arc<NcclStagingBuffers>,
    /// A piece holds its buffer's lock.
    buffers: [Arc<Mutex<()>>; BUFFERS],
    /// On a sender, the buffer whose turn it is. Transfers queue for its lock.
    next_buffer: Mutex<usize>,
    mail: mpsc::Sender<Mail>,
    /// Once cancelled, the communicator is aborted.
    pub dead: CancellationToken,
    /// Why it died, if NCCL is to blame.
    failure: Arc<OnceLock<String>>,
}

/// The sole use of a buffer for one piece. Unless it is finished, the two ends may disagree on
/// what comes next, so dropping it then kills the channel.
pub struct BufferLease {
    pub buffer: usize,
    channel: Arc<Channel>,
    done: Option<oneshot::Receiver<()>>,
    is_finished: bool,
    _lock: OwnedMutexGuard<()>,
}

impl Channel {
    /// Starts to join the communicator `id` as this rank.
    pub fn start(
        nccl: &'static Nccl,
        staging: NcclStagingBuffers,
        id: Id,
        rank: usize,
    ) -> Result<Arc<Self>, TransferError> {
        let staging = Arc::new(staging);
        let dead = CancellationToken::new();
        let (mail, mailbox) = mpsc::channel();
        let failure = Arc::default();
        let worker = Worker {
            staging: Arc::clone(&staging),
            dead: dead.clone(),
            failure: Arc::clone(&failure),
        };
        std::thread::Builder::new()
            .name("tandem-nccl".into())
            .spawn(move || worker.run(nccl, id, rank, mailbox))?;
        let buffers = Default::default();
        Ok(Arc::new(Self { id, staging, buffers, next_buffer: Mutex::new(0), mail, dead, failure }))
    }

    /// On a sender: waits for the buffer whose turn it is. If this is dropped, the turn is not taken.
    pub async fn lease_next(self: &Arc<Self>) -> Result<BufferLease, TransferError> {
        let take_turn = async {
            let mut next_buffer = self.next_buffer.lock().await;
            let buffer = *next_buffer;
            let lock = Arc::clone(&self.buffers[buffer]).lock_owned().await;
            *next_buffer = (buffer + 1) % BUFFERS;
            self.leased(buffer, lock)
        };
        self.dead.run_until_cancelled(take_turn).await.ok_or_else(|| self.cause_of_death())
    }

    /// On a receiver: the buffer that a header names. The sender takes one again only once it has been consumed.
    pub fn lease(self: &Arc<Self>, buffer: usize) -> Result<BufferLease, TransferError> {
        if self.dead.is_cancelled() {
            return Err(self.cause_of_death());
        }
        let lock = self.buffers.get(buffer).and_then(|lock| Arc::clone(lock).try_lock_owned().ok());
        let lock = lock.ok_or_else(|| violation("a piece for a buffer that is not free"))?;
        Ok(self.leased(buffer, lock))
    }

    fn leased(self: &Arc<Self>, buffer: usize, lock: OwnedMutexGuard<()>) -> BufferLease {
        BufferLease {
            buffer,
            channel: Arc::clone(self),
            done: None,
            is_finished: false,
            _lock: lock,
        }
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

impl BufferLease {
    /// Starts to send or to receive the first bytes of the buffer, once the buffer before it has started.
    pub fn start(&mut self, bytes: usize) {
        let (done, awaited) = oneshot::channel();
        let _ = self.channel.mail.send(Mail::Job(Job { buffer: self.buffer, bytes, done }));
        self.done = Some(awaited);
    }

    /// Waits until NCCL is done with the buffer. If this is dropped, it may be called again.
    pub async fn complete(&mut self) -> Result<(), TransferError> {
        let done = self.done.as_mut().expect("it has been started");
        // An abort can take long, and the worker reads no mail meanwhile.
        match self.channel.dead.run_until_cancelled(done).await {
            Some(Ok(())) => Ok(()),
            _ => Err(self.channel.cause_of_death()),
        }
    }

    pub fn finish(mut self) {
        self.is_finished = true;
    }
}

impl Drop for BufferLease {
    fn drop(&mut self) {
        if !self.is_finished {
            self.channel.dead.cancel();
            let _ = self.channel.mail.send(Mail::Wake);
        }
    }
}

//! The one thread that may call a communicator.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tandem_kernels::cuda::NcclStagingBuffers;
use tandem_kernels::cuda::nccl::{Id, Nccl, PairCommunicator};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::link::PATIENCE;
use crate::pipeline::Protocol;

/// The staging buffers of a communicator, which all its transfers share.
pub const BUFFERS: usize = Protocol::NCCL.window;

const TOO_LATE: &str = "the peer did not take part in time";

/// The first bytes of a buffer to send or to receive, and who waits for that.
pub struct Job {
    pub buffer: usize,
    pub bytes: usize,
    pub done: oneshot::Sender<()>,
}

pub enum Mail {
    Job(Job),
    /// The channel has died.
    Wake,
}

pub struct Worker {
    pub staging: Arc<NcclStagingBuffers>,
    pub dead: CancellationToken,
    pub failure: Arc<OnceLock<String>>,
}

/// How long to wait before the next poll: briefly at first, and then so as not to take a core.
fn pause(since: Instant) -> Duration {
    (since.elapsed() / 16).clamp(Duration::from_micros(10), Duration::from_millis(2))
}

impl Worker {
    pub fn run(self, nccl: &'static Nccl, id: Id, rank: usize, mailbox: Receiver<Mail>) {
        // They outlive `fail`, so that whoever waits for one finds the cause.
        let mut jobs = Jobs::default();
        match self.enter().and_then(|()| PairCommunicator::start(nccl, id, rank)) {
            // It is aborted at the end of this arm, before the staging buffers wait for their stream.
            Ok(communicator) => {
                if let Err(cause) = self.serve(&communicator, &mailbox, &mut jobs) {
                    self.fail(cause);
                }
                drop(jobs);
            }
            Err(cause) => self.fail(cause),
        }
        // Freeing device memory can wait for other kernels, so this thread is the last to let go.
        mailbox.iter().for_each(drop);
    }

    fn serve(
        &self,
        communicator: &PairCommunicator,
        mailbox: &Receiver<Mail>,
        jobs: &mut Jobs,
    ) -> Result<(), String> {
        // The first communicator of a process also starts NCCL itself.
        self.wait_until_ready(communicator, 4 * PATIENCE)?;
        let mut last_progress = Instant::now();
        while !self.dead.is_cancelled() {
            let mail = if jobs.is_empty() {
                let mail = mailbox.recv().map_err(RecvTimeoutError::from);
                last_progress = Instant::now();
                mail
            } else {
                mailbox.recv_timeout(pause(last_progress))
            };
            match mail {
                Ok(Mail::Job(job)) => jobs.insert(job),
                Ok(Mail::Wake) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {}
            }
            while let Some(job) = jobs.start_next() {
                self.start(communicator, job)?;
            }
            // It also reports a failure of calls that are on the stream.
            communicator.is_ready()?;
            while let Some(oldest) = jobs.started.front()
                && self.staging.is_done(oldest.buffer).map_err(|error| error.to_string())?
            {
                jobs.started.pop_front().map(|job| job.done.send(()));
                last_progress = Instant::now();
            }
            if last_progress.elapsed() > PATIENCE {
                return Err(TOO_LATE.into());
            }
        }
        Ok(())
    }

    fn fail(&self, cause: String) {
        if !self.dead.is_cancelled() {
            self.failure.get_or_init(|| cause);
        }
        self.dead.cancel();
    }

    fn enter(&self) -> Result<(), String> {
        self.staging.enter().map_err(|error| error.to_string())
    }

    /// Puts a job on the stream, behind those that have not finished.
    fn start(&self, communicator: &PairCommunicator, job: &Job) -> Result<(), String> {
        self.enter()?;
        // SAFETY: this worker holds the staging buffers until after the communicator is dropped.
        unsafe { communicator.start_move(self.staging.raw(job.buffer, job.bytes), job.bytes) }?;
        // An event means nothing until the call has been put on the stream.
        self.wait_until_ready(communicator, PATIENCE)?;
        self.staging.record(job.buffer).map_err(|error| error.to_string())
    }

    fn wait_until_ready(
        &self,
        communicator: &PairCommunicator,
        patience: Duration,
    ) -> Result<(), String> {
        let start = Instant::now();
        while !communicator.is_ready()? {
            if self.dead.is_cancelled() || start.elapsed() > patience {
                return Err(TOO_LATE.into());
            }
            std::thread::sleep(pause(start));
        }
        Ok(())
    }
}

/// Jobs come from several transfers in any order, and start in the order of their buffers.
#[derive(Default)]
struct Jobs {
    /// By buffer. A buffer has one job at a time, since its piece holds it.
    waiting: [Option<Job>; BUFFERS],
    next_buffer: usize,
    /// The oldest first.
    started: VecDeque<Job>,
}

impl Jobs {
    fn is_empty(&self) -> bool {
        self.started.is_empty() && self.waiting.iter().all(Option::is_none)
    }

    fn insert(&mut self, job: Job) {
        let buffer = job.buffer;
        self.waiting[buffer] = Some(job);
    }

    /// The job whose turn it is, if it has come. It counts as started.
    fn start_next(&mut self) -> Option<&Job> {
        self.started.push_back(self.waiting[self.next_buffer].take()?);
        self.next_buffer = (self.next_buffer + 1) % BUFFERS;
        self.started.back()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_start_in_the_order_of_their_buffers_however_they_come() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut jobs = Jobs::default();
        for _ in 0..20 {
            let mut buffers = Vec::from_iter(0..BUFFERS);
            rng.shuffle(&mut buffers);
            for buffer in buffers {
                jobs.insert(Job { buffer, bytes: 1, done: oneshot::channel().0 });
                while jobs.start_next().is_some() {}
            }
            assert!(jobs.started.drain(..).map(|job| job.buffer).eq(0..BUFFERS));
            assert!(jobs.is_empty());
        }
    }
}

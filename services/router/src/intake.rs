//! Queues for parsing and tokenizing, which take many times a request's size in memory.
//!
//! Small, medium and large requests each have their own, so that none waits behind larger ones.

use std::num::NonZero;

use tandem_domain::KeyId;

use crate::error::{ErrorKind, RouterError, overloaded};
use crate::fair_limits::{ByteBudget, HeldBytes, Turn, Workers};

/// Work on fewer bytes takes about a millisecond.
pub const SMALL_BYTES: usize = 64 << 10;
const MEDIUM_BYTES: usize = 2 << 20;
/// The bytes of requests in one queue, and the least that each counts.
const QUEUE_BYTES: usize = 64 << 20;
const LEAST_BYTES: usize = QUEUE_BYTES / 4096;

struct Queue {
    bytes: ByteBudget,
    workers: Workers,
}

pub struct Intake {
    /// By size.
    queues: [Queue; 3],
    /// A grammar can be costly however short it is.
    grammar_workers: Workers,
    /// The bytes of batches' later prompts, which wait here until their first has been served.
    batches: ByteBudget,
}

fn take(room: &ByteBudget, key: KeyId, bytes: usize) -> Result<HeldBytes, RouterError> {
    room.take(key, bytes).ok_or_else(|| overloaded("the router has too many prompts to read", 1000))
}

impl Intake {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get).max(2);
        let queue =
            |workers| Queue { bytes: ByteBudget::new(QUEUE_BYTES), workers: Workers::new(workers) };
        Self {
            queues: [queue(4 * cores), queue(cores), queue(1 + cores / 8)],
            grammar_workers: Workers::new(cores),
            batches: ByteBudget::new(QUEUE_BYTES),
        }
    }

    fn queue(&self, bytes: usize) -> &Queue {
        &self.queues[[SMALL_BYTES, MEDIUM_BYTES].iter().filter(|limit| bytes >= **limit).count()]
    }

    /// A place for a request of this size, unless its queue is full.
    pub fn enter(&self, key: KeyId, bytes: usize) -> Result<HeldBytes, RouterError> {
        take(&self.queue(bytes).bytes, key, bytes.max(LEAST_BYTES))
    }

    /// Room for the prompts of a batch, unless there is none.
    pub fn hold_batch(&self, key: KeyId, bytes: usize) -> Result<HeldBytes, RouterError> {
        take(&self.batches, key, bytes)
    }

    /// Waits for one of the turns to compile a grammar.
    pub async fn grammar_turn(&self, key: KeyId) -> Turn {
        self.grammar_workers.turn(key).await
    }

    /// Does work on `bytes` bytes in its turn, on a thread that may block.
    pub async fn run<T: Send + 'static>(
        &self,
        key: KeyId,
        bytes: usize,
        work: impl FnOnce() -> Result<T, RouterError> + Send + 'static,
    ) -> Result<T, RouterError> {
        // The thread keeps the turn, since it goes on if the client hangs up.
        let turn = self.queue(bytes).workers.turn(key).await;
        let done = tokio::task::spawn_blocking(move || (work(), turn).0).await;
        done.map_err(|error| ErrorKind::Internal.error(error.to_string()))?
    }
}

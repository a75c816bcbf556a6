//! What a node's tasks share, and how they talk to its worker thread.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use tandem_domain::{Handling, Limits, ModelKind, NodeId, Request, SeqId, TokenId, Work};
use tandem_engine::LogitsProcessor;
use tandem_proto::internal;
use tandem_scheduler::{Busy, Load, Output, Totals};
use tandem_transfer::{RecvLease, TransferEngine};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{oneshot, watch};

use crate::health::{Health, Heartbeat};
use crate::kv_events::KvEventPublisher;
use crate::timelines::Timeline;
use crate::wire;

/// The state of the scheduler, for status.
pub type Snapshot = (Load, Totals);

/// Takes effect between two steps.
pub enum Command {
    Generate {
        request: Box<Request>,
        processor: Option<Box<LogitsProcessor>>,
        expects_kv: bool,
        timeline: Option<Box<Timeline>>,
        events: UnboundedSender<Event>,
    },
    Export {
        prompt: Vec<TokenId>,
        handling: Handling,
        peer: u64,
        timeline: Option<Box<Timeline>>,
        events: UnboundedSender<Event>,
    },
    /// The answer is dropped if the sequence is not waiting for a prefill node.
    Reserve(oneshot::Sender<Arc<RecvLease>>),
    EndImport,
    Grant {
        with_draft: bool,
    },
    Remove,
    /// A copy failed. If the device is at fault the worker stops, even if it is idle.
    CheckDevice,
}

/// What the worker tells a sequence's task. There are at most as many as the sequence has tokens
/// times layers, so their queue needs no bound, and the worker never waits for a reader.
pub enum Event {
    Output(Output),
    /// The answer's grammar cannot go on, for this reason.
    Stuck(String),
    /// An export's layer now holds this many leading tokens.
    Stored {
        model: ModelKind,
        layer: usize,
        tokens: usize,
    },
}

pub enum Mail {
    Command(SeqId, Command),
    DraftShare(f64),
    DropDraft,
    /// Stop once the last sequence has gone.
    Drain,
    Stop,
}

pub struct Shared {
    pub id: NodeId,
    pub limits: Limits,
    pub transfer_engine: Arc<TransferEngine>,
    pub mail: mpsc::Sender<Mail>,
    pub next_seq: AtomicU64,
    pub health: watch::Sender<Health>,
    pub heartbeat: Arc<Heartbeat>,
    pub publisher: Mutex<KvEventPublisher>,
    /// Changes whenever there is something to report.
    pub snapshots: watch::Sender<Snapshot>,
}

impl Shared {
    /// Tells routers, and has the worker stop when it has no work left.
    pub fn drain(&self) {
        self.health.send_modify(|health| health.is_draining = true);
        self.snapshots.send_modify(|_| {});
        let _ = self.mail.send(Mail::Drain);
    }

    /// A worker that has stopped drops the command, and with it any sender inside.
    pub fn send(&self, seq: SeqId, command: Command) {
        let _ = self.mail.send(Mail::Command(seq, command));
    }

    /// Starts a sequence with the command that `first` makes, if the admission controller admits its `work`.
    pub fn start(
        self: &Arc<Self>,
        work: Work,
        handling: &internal::Handling,
        first: impl FnOnce(UnboundedSender<Event>) -> Command,
    ) -> Result<Lease, Busy> {
        let seq = SeqId(self.next_seq.fetch_add(1, Ordering::Relaxed));
        let (sender, events) = unbounded_channel();
        // The lock keeps the order of admissions that of the mail.
        let mut publisher = self.publisher.lock();
        publisher.hear(handling.watcher, handling.serial);
        publisher.admission.admit(work, &wire::handling(handling))?;
        self.send(seq, first(sender));
        drop(publisher);
        self.snapshots.send_modify(|_| {});
        Ok(Lease { seq, events, shared: Arc::clone(self) })
    }
}

/// A sequence on this node. Dropping it releases all that the sequence holds.
pub struct Lease {
    pub seq: SeqId,
    pub events: UnboundedReceiver<Event>,
    pub shared: Arc<Shared>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shared.send(self.seq, Command::Remove);
    }
}

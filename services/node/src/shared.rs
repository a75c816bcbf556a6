//! The node core behind a lock, and the channels that carry its effects to the worker and to tasks.

use std::collections::HashMap;
use std::sync::{Arc, Weak, mpsc};
use std::time::Instant;

use parking_lot::Mutex;
use tandem_core::{
    Command, Effect, ExportAction, Health, ImportAction, Input, NodeCore, PullAsk, Refusal,
    Unavailable,
};
use tandem_domain::{Limits, NodeId, SeqId};
use tandem_engine::LogitsProcessor;
use tandem_kernels::Traffic;
use tandem_kv_cache::tiers::TierEvent;
use tandem_proto::internal::Ticket;
use tandem_scheduler::{Load, Output, Totals};
use tandem_transfer::{RecvLease, TransferEngine};
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{oneshot, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::heartbeat::Heartbeat;
use crate::pull::PullCall;
use crate::timelines::Timeline;

pub type Core = NodeCore<Box<LogitsProcessor>>;

/// The state of the scheduler, for status.
pub type Snapshot = (Load, Totals);

/// For the worker thread, which reads it once a step.
pub enum Mail {
    Command(SeqId, Command<Box<LogitsProcessor>>),
    Trace(SeqId, Box<Timeline>),
    /// A copy failed. If the device is at fault the worker stops, even if it is idle.
    CheckDevice,
    Tier(TierEvent),
    /// Asks for an answer once no block waits to be stored in a tier.
    AwaitStores(oneshot::Sender<()>),
    DraftShare(f64),
    DropDraft,
    /// The node's health has changed.
    Wake,
    Stop,
}

/// Reaches the task of a router's call. A sequence has at most as many messages as tokens times layers,
/// so the queue needs no bound, and the worker never waits for a reader.
pub enum TaskSender {
    Answer(UnboundedSender<Output>),
    Export(UnboundedSender<ExportAction>),
}

/// The channels of one sequence.
struct Task {
    sender: TaskSender,
    abort: Option<oneshot::Sender<Unavailable>>,
    /// A sender's connection that waits for its grant, and then the grant.
    waiting_import: Option<oneshot::Sender<Arc<RecvLease>>>,
    recv_lease: Option<Arc<RecvLease>>,
    /// The call to a peer, before it is made and then while it runs.
    pull_call: Option<Box<PullCall>>,
    pulling: Option<AbortOnDropHandle<()>>,
}

struct Driver {
    core: Core,
    tasks: HashMap<SeqId, Task>,
}

pub struct Shared {
    pub id: NodeId,
    pub limits: Limits,
    pub transfer_engine: Arc<TransferEngine>,
    pub heartbeat: Arc<Heartbeat>,
    /// A copy of the core's.
    pub health: watch::Sender<Health>,
    /// Changes whenever there is something to report.
    pub snapshots: watch::Sender<Snapshot>,
    /// The collectives of its first rank.
    pub traffic: Mutex<Traffic>,
    /// The core's times count from here.
    pub epoch: Instant,
    mail: mpsc::Sender<Mail>,
    driver: Mutex<Driver>,
    /// Effects also arise on the worker's thread, which is outside the runtime.
    runtime: Handle,
    this: Weak<Self>,
}

impl Shared {
    pub fn new(
        id: NodeId,
        limits: Limits,
        core: Core,
        transfer_engine: Arc<TransferEngine>,
        heartbeat: Arc<Heartbeat>,
        mail: mpsc::Sender<Mail>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            id,
            limits,
            transfer_engine,
            heartbeat,
            health: watch::Sender::default(),
            snapshots: watch::Sender::default(),
            traffic: Mutex::default(),
            epoch: Instant::now(),
            mail,
            driver: Mutex::new(Driver { core, tasks: HashMap::new() }),
            runtime: Handle::current(),
            this: this.clone(),
        })
    }

    /// A worker that has stopped drops the mail.
    pub fn send(&self, mail: Mail) {
        let _ = self.mail.send(mail);
    }

    /// Calls the core, and carries out the effects.
    pub fn with_core<R>(&self, call: impl FnOnce(&mut Core) -> R) -> R {
        let mut driver = self.driver.lock();
        let result = call(&mut driver.core);
        self.dispatch(&mut driver);
        result
    }

    pub fn handle(&self, seq: SeqId, input: Input) {
        self.with_core(|core| core.handle(self.epoch.elapsed(), seq, input));
    }

    pub fn change_health(&self, change: impl FnOnce(&mut Health)) {
        self.with_core(|core| {
            core.change_health(change);
            self.health.send_replace(core.health());
        });
        self.snapshots.send_modify(|_| {});
        self.send(Mail::Wake);
    }

    /// Starts the sequence that `admit` admits.
    pub fn start(
        self: &Arc<Self>,
        sender: TaskSender,
        timeline: Option<Box<Timeline>>,
        pull_call: Option<Box<PullCall>>,
        admit: impl FnOnce(&mut Core) -> Result<SeqId, Refusal>,
    ) -> Result<(Lease, oneshot::Receiver<Unavailable>), Refusal> {
        let mut driver = self.driver.lock();
        let seq = admit(&mut driver.core)?;
        let (abort, aborted) = oneshot::channel();
        driver.tasks.insert(
            seq,
            Task {
                sender,
                abort: Some(abort),
                waiting_import: None,
                recv_lease: None,
                pull_call,
                pulling: None,
            },
        );
        if let Some(timeline) = timeline {
            self.send(Mail::Trace(seq, timeline));
        }
        self.dispatch(&mut driver);
        drop(driver);
        self.snapshots.send_modify(|_| {});
        Ok((Lease { seq, shared: Arc::clone(self) }, aborted))
    }

    /// Asks for the right to write a sequence's blocks, if it expects so many leading `tokens`.
    pub fn open_import(
        &self,
        seq: SeqId,
        tokens: usize,
    ) -> Option<oneshot::Receiver<Arc<RecvLease>>> {
        let mut driver = self.driver.lock();
        if !driver.core.open_import(self.epoch.elapsed(), seq, tokens) {
            return None;
        }
        let (grant, granted) = oneshot::channel();
        driver.tasks.get_mut(&seq)?.waiting_import = Some(grant);
        self.dispatch(&mut driver);
        Some(granted)
    }

    /// Revoking may wait for a copy, or for a network card to destroy a queue pair, so it holds up neither the
    /// lock nor the engine. The core keeps the blocks reserved until it hears that no write can come.
    fn revoke(&self, seq: SeqId, recv_lease: Arc<RecvLease>) {
        let this = self.this.clone();
        self.runtime.spawn_blocking(move || {
            let (tokens, bytes) = recv_lease.revoke();
            if let Some(shared) = this.upgrade() {
                shared.handle(seq, Input::ImportRevoked { tokens, bytes });
            }
        });
    }

    fn pull(&self, seq: SeqId, call: Box<PullCall>, ask: PullAsk) -> AbortOnDropHandle<()> {
        let this = self.this.clone();
        let ticket = Ticket { node: self.id.0.clone(), seq: seq.0 };
        AbortOnDropHandle::new(self.runtime.spawn(async move {
            let has_ended = call.run(ticket, ask).await;
            if let Some(shared) = this.upgrade() {
                shared.handle(seq, if has_ended { Input::HandoffEnded } else { Input::PullFailed });
            }
        }))
    }

    /// It runs under the lock, so the worker gets commands in the order in which the core gave them.
    fn dispatch(&self, Driver { core, tasks }: &mut Driver) {
        while let Some((seq, effect)) = core.poll() {
            let task = tasks.get_mut(&seq).expect("a sequence has its task until it is removed");
            match (effect, &task.sender) {
                (Effect::Engine(command), _) => {
                    if let Command::Remove = command {
                        tasks.remove(&seq);
                    }
                    self.send(Mail::Command(seq, command));
                }
                (Effect::Reply(output), TaskSender::Answer(sender)) => _ = sender.send(output),
                (Effect::Export(action), TaskSender::Export(sender)) => _ = sender.send(action),
                (Effect::Reply(_) | Effect::Export(_), _) => {
                    unreachable!("an effect for the other role")
                }
                (Effect::Abort(cause), _) => _ = task.abort.take().map(|abort| abort.send(cause)),
                (Effect::Pull(ask), _) => {
                    let call = task.pull_call.take().expect("the router has named a peer");
                    task.pulling = Some(self.pull(seq, call, ask));
                }
                (Effect::Import(ImportAction::Grant(handoff)), _) => {
                    let recv_lease = self.transfer_engine.recv_lease(handoff);
                    task.recv_lease = Some(Arc::clone(&recv_lease));
                    task.waiting_import.take().map(|import| import.send(recv_lease));
                }
                (Effect::Import(ImportAction::Refuse), _) => task.waiting_import = None,
                (Effect::Import(ImportAction::Revoke), _) => {
                    let recv_lease = task.recv_lease.take().expect("it was granted");
                    self.revoke(seq, recv_lease);
                }
            }
        }
    }
}

/// A sequence on this node. Dropping it releases all that the sequence holds.
pub struct Lease {
    pub seq: SeqId,
    pub shared: Arc<Shared>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shared.handle(self.seq, Input::Closed);
    }
}

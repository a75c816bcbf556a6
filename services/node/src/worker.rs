//! The thread that owns the scheduler and the engine.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tandem_domain::{ModelKind, PerModel, SeqId};
use tandem_kernels::{DeviceError, Ops};
use tandem_scheduler::{Handoff, Output};
use tandem_transfer::{RecvLease, TransferEngine};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use crate::EngineCore;
use crate::shared::{Command, Event, Mail, Shared};
use crate::timelines::{Stage, Timelines};

/// How long a draining node is idle before it stops. A request's next answer may be on its way.
const LINGER: Duration = Duration::from_millis(500);

/// The state of a sequence's import.
enum Import {
    Asked(oneshot::Sender<Arc<RecvLease>>),
    Open(Arc<RecvLease>, Instant),
}

pub struct Worker<B: Ops> {
    engine_core: EngineCore<B>,
    shared: Arc<Shared>,
    answers: HashMap<SeqId, UnboundedSender<Event>>,
    exports: HashMap<SeqId, UnboundedSender<Event>>,
    imports: HashMap<SeqId, Import>,
    timelines: Timelines,
}

impl<B: Ops> Worker<B> {
    pub fn new(engine_core: EngineCore<B>, shared: Arc<Shared>) -> Self {
        let (answers, exports, imports, timelines) = Default::default();
        Self { engine_core, shared, answers, exports, imports, timelines }
    }

    /// Works until told to stop. With nothing to compute, it sleeps and holds no turn.
    pub fn run(mut self, mailbox: Receiver<Mail>) -> Result<(), DeviceError> {
        let mut is_draining = false;
        loop {
            self.shared.heartbeat.beat();
            let plan = self.engine_core.scheduler.plan();
            self.deliver()?;
            let first = match plan {
                Some(plan) => {
                    for seq in plan.sequences() {
                        let is_decoding = || self.engine_core.scheduler.is_decoding(seq);
                        self.timelines.enter(seq, || {
                            if is_decoding() { Stage::Decode } else { Stage::Prefill }
                        });
                    }
                    self.engine_core.run(plan, |seq, model, layer, tokens| {
                        self.shared.heartbeat.beat();
                        if let Some(events) = self.exports.get(&seq) {
                            let _ = events.send(Event::Stored { model, layer, tokens });
                        }
                    })?;
                    self.deliver()?;
                    None
                }
                None if is_draining && self.answers.is_empty() && self.exports.is_empty() => {
                    self.engine_core.runner.rest();
                    Some(
                        self.shared
                            .heartbeat
                            .rest(|| mailbox.recv_timeout(LINGER))
                            .unwrap_or(Mail::Stop),
                    )
                }
                None => {
                    self.engine_core.runner.rest();
                    Some(self.shared.heartbeat.rest(|| mailbox.recv()).unwrap_or(Mail::Stop))
                }
            };
            for mail in first.into_iter().chain(mailbox.try_iter()) {
                match mail {
                    Mail::Command(seq, command) => self.apply(seq, command)?,
                    Mail::DraftShare(share) => self.engine_core.scheduler.set_draft_share(share),
                    Mail::DropDraft => self.engine_core.drop_draft()?,
                    Mail::Drain => is_draining = true,
                    Mail::Stop => return Ok(()),
                }
            }
        }
    }

    fn apply(&mut self, seq: SeqId, command: Command) -> Result<(), DeviceError> {
        let scheduler = &mut self.engine_core.scheduler;
        match command {
            Command::Generate { request, processor, expects_kv, timeline, events } => {
                self.timelines.insert(seq, timeline);
                self.answers.insert(seq, events);
                self.engine_core.generate(
                    seq,
                    *request,
                    processor.map(|processor| *processor),
                    expects_kv,
                );
            }
            Command::Export { prompt, handling, peer, timeline, events } => {
                self.timelines.insert(seq, timeline);
                self.exports.insert(seq, events);
                scheduler.export(seq, prompt, handling, peer);
            }
            Command::Reserve(answer) => {
                if scheduler.reserve(seq) {
                    self.imports.insert(seq, Import::Asked(answer));
                }
            }
            Command::EndImport => {
                let (arrived, cost) = self.revoke(seq);
                self.engine_core.scheduler.end_import(seq, arrived, cost);
            }
            Command::Grant { with_draft } => scheduler.grant(seq, with_draft),
            Command::Remove => {
                // First, so that no late write can reach a block that has a new owner.
                self.revoke(seq);
                self.engine_core.scheduler.remove(seq);
                self.engine_core.runner.forget(seq);
                self.answers.remove(&seq);
                self.exports.remove(&seq);
                self.timelines.end(seq);
            }
            Command::CheckDevice => self.engine_core.runner.check()?,
        }
        Ok(())
    }

    /// Ends a sequence's import, and returns the tokens that had arrived, with their bytes and their time.
    fn revoke(&mut self, seq: SeqId) -> (PerModel<usize>, (u64, Duration)) {
        match self.imports.remove(&seq) {
            Some(Import::Open(recv_lease, since)) => {
                let (arrived, bytes) = recv_lease.revoke();
                (arrived, (bytes, since.elapsed()))
            }
            _ => Default::default(),
        }
    }

    /// Passes the scheduler's outputs on, after the snapshot that accounts for them.
    fn deliver(&mut self) -> Result<(), DeviceError> {
        let scheduler = &mut self.engine_core.scheduler;
        let stats = scheduler.stats();
        let changes = scheduler.cache_changes();
        self.shared.publisher.lock().update(stats, changes);
        self.shared.snapshots.send_replace((scheduler.load(), scheduler.totals()));
        while let Some((seq, output)) = scheduler.poll() {
            if let Output::Exported(_) | Output::Tokens { finish: Some(_), .. } = output {
                self.timelines.end(seq);
            }
            if let Output::Exporting(handoff) = &output {
                clear_partial_blocks(&self.shared.transfer_engine, handoff)?;
            }
            if let Output::Reserved(handoff) = output {
                self.timelines.enter(seq, || Stage::Receive);
                let recv_lease = Arc::new(RecvLease::new(&self.shared.transfer_engine, handoff));
                let asked =
                    self.imports.insert(seq, Import::Open(Arc::clone(&recv_lease), Instant::now()));
                if let Some(Import::Asked(answer)) = asked {
                    let _ = answer.send(recv_lease);
                }
            } else if let Some(events) = self.answers.get(&seq).or(self.exports.get(&seq)) {
                let cause =
                    matches!(output, Output::Failed).then(|| self.engine_core.runner.forget(seq));
                let _ = events.send(cause.flatten().map_or(Event::Output(output), Event::Stuck));
            }
        }
        Ok(())
    }
}

/// Blocks move whole, and the slots behind a prompt's last token hold an earlier request's KV. This
/// runs before the step that first writes to them.
fn clear_partial_blocks(
    transfer_engine: &TransferEngine,
    handoff: &Handoff,
) -> Result<(), DeviceError> {
    for model in ModelKind::ALL {
        handoff
            .partial_block(model)
            .map(|block| transfer_engine.store(model).clear(block))
            .transpose()?;
    }
    Ok(())
}

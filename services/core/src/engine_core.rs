//! The engine core: schedules a step, submits it to an executor, and commits what it collects.

use std::collections::BTreeSet;
use std::time::Duration;

use tandem_domain::{Chunk, GroupId, Handling, Request, SeqId, TokenId};
use tandem_scheduler::{Config, Imported, Output, Plan, Scheduler};

use crate::Executor;

/// A change to one sequence. Each variant calls the [`Scheduler`] method of the same name.
#[allow(missing_docs, reason = "the scheduler's methods say it")]
pub enum Command<P> {
    Generate { request: Box<Request>, processor: Option<P>, expects_kv: bool },
    Export { prompt: Vec<TokenId>, handling: Handling, peer: u64 },
    Reserve,
    Grant(Vec<GroupId>),
    EndImport(Imported),
    Remove,
}

/// One layer of one cache group has been written in a step that may still be running.
#[derive(Clone, Copy, Debug)]
pub struct StoredLayer<'a> {
    /// The cache group.
    pub group: GroupId,
    /// The layer within that group.
    pub layer: usize,
    /// The exports in the pass, each with the leading tokens that the layer now holds.
    pub exports: &'a [(SeqId, usize)],
}

/// A step between its submission and its collection.
struct InFlight {
    plan: Plan,
    exports: Vec<(SeqId, usize)>,
    /// The executor's time before the target's pass.
    start: Duration,
}

/// A scheduler and the executor that it plans for.
pub struct EngineCore<E: Executor> {
    /// Owns the sequences and the block ids.
    pub scheduler: Scheduler,
    /// Owns the device.
    pub executor: E,
    /// Whether every free or rejected slot is [poisoned](Executor::poison) before each step. It takes
    /// time in proportion to the pools, and is meant for checks.
    pub poisons_kv: bool,
    in_flight: Option<InFlight>,
    /// How long the last step's slots took to move, which counts as part of the next step.
    move_time: Duration,
}

impl<E: Executor> EngineCore<E> {
    /// The `executor` has to have the cache groups and the proposer of the `config`.
    pub fn new(config: Config, executor: E) -> Self {
        Self {
            scheduler: Scheduler::new(config),
            executor,
            poisons_kv: false,
            in_flight: None,
            move_time: Duration::ZERO,
        }
    }

    /// Whether a step has been submitted and not yet collected.
    pub fn is_busy(&self) -> bool {
        self.in_flight.is_some()
    }

    /// Takes a command between two steps, so that no block changes hands while a step uses it.
    pub fn apply(&mut self, seq: SeqId, command: Command<E::LogitsProcessor>) {
        assert!(!self.is_busy(), "a command in the middle of a step");
        match command {
            Command::Generate { request, processor, expects_kv } => {
                self.generate(seq, *request, processor, expects_kv);
            }
            Command::Export { prompt, handling, peer } => {
                self.scheduler.export(seq, prompt, handling, peer)
            }
            Command::Reserve => _ = self.scheduler.reserve(seq),
            Command::Grant(groups) => self.scheduler.grant(seq, groups),
            Command::EndImport(imported) => self.scheduler.end_import(seq, &imported),
            Command::Remove => {
                self.scheduler.remove(seq);
                self.executor.set_processor(seq, None);
            }
        }
    }

    /// Takes a request, with a logits processor if it [needs one](Request::shapes_logits).
    pub fn generate(
        &mut self,
        seq: SeqId,
        request: Request,
        processor: Option<E::LogitsProcessor>,
        expects_kv: bool,
    ) {
        assert_eq!(processor.is_some(), request.shapes_logits());
        self.executor.set_processor(seq, processor);
        self.scheduler.generate(seq, request, expects_kv);
    }

    /// Runs the proposer's rounds for a scheduled step, and starts the target's pass.
    pub fn submit(
        &mut self,
        mut plan: Plan,
        on_stored: &mut dyn FnMut(StoredLayer<'_>),
    ) -> Result<(), E::Error> {
        assert!(!self.is_busy(), "a step is still in flight");
        if self.poisons_kv {
            self.poison()?;
        }
        let mut exporting = BTreeSet::new();
        for seq in plan.sequences() {
            self.executor.update_tokens(seq, self.scheduler.tokens(seq));
            exporting.extend(self.scheduler.is_export(seq).then_some(seq));
        }
        self.draft(&mut plan, &exporting, on_stored)?;

        let work = self.scheduler.target_work(&plan);
        let exports = exports_among(work.iter().map(|work| work.chunk), &exporting);
        let start = self.executor.device_time();
        self.executor.submit(&work, &mut |group, layer| {
            on_stored(StoredLayer { group, layer, exports: &exports });
        })?;
        self.in_flight = Some(InFlight { plan, exports, start });
        Ok(())
    }

    /// Waits for the submitted step, and commits it.
    pub fn collect(&mut self, on_stored: &mut dyn FnMut(StoredLayer<'_>)) -> Result<(), E::Error> {
        let InFlight { plan, exports, start } =
            self.in_flight.take().expect("a step was submitted");
        let outputs = self.executor.collect(&mut |group, layer| {
            on_stored(StoredLayer { group, layer, exports: &exports });
        })?;
        let time = self.executor.device_time() - start + std::mem::take(&mut self.move_time);
        let moves = self.scheduler.commit(plan, outputs, time);
        if !moves.is_empty() {
            let start = self.executor.device_time();
            self.executor.move_slots(&moves)?;
            self.move_time = self.executor.device_time() - start;
        }
        Ok(())
    }

    /// Submits a step and collects it, for a driver that sends no KV while it is computed.
    pub fn run(&mut self, plan: Plan) -> Result<(), E::Error> {
        self.submit(plan, &mut |_| {})?;
        self.collect(&mut |_| {})
    }

    /// The scheduler's next output. A driver that exports polls it dry before it submits a step.
    pub fn poll(&mut self) -> Result<Option<(SeqId, Output)>, E::Error> {
        let output = self.scheduler.poll();
        // Blocks move whole, and the slots behind a prompt's last token hold an earlier request's data.
        if let Some((_, Output::Exporting(handoff))) = &output {
            for group in handoff.goal.ids() {
                if let Some(block) = handoff.partial_block(group) {
                    self.executor.clear_block(group, block)?;
                }
            }
        }
        Ok(output)
    }

    /// Goes on without the proposer, and frees its weights unless another node has them too.
    pub fn drop_proposer(&mut self) -> Result<(), E::Error> {
        self.scheduler.drop_proposer();
        self.executor.drop_proposer()
    }

    fn draft(
        &mut self,
        plan: &mut Plan,
        exporting: &BTreeSet<SeqId>,
        on_stored: &mut dyn FnMut(StoredLayer<'_>),
    ) -> Result<(), E::Error> {
        let Self { scheduler, executor, .. } = self;
        let had_proposer = scheduler.has_proposer();
        let mut speculation = scheduler.speculation();
        while speculation.next_round(plan, &mut |seq, path| executor.is_viable(seq, path)) {
            let work = speculation.draft_work(plan);
            let exports = exports_among(work.iter().map(|work| work.chunk), exporting);
            let start = executor.device_time();
            let proposals = executor.propose(&work, &mut |group, layer| {
                on_stored(StoredLayer { group, layer, exports: &exports });
            });
            if let Err(error) = &proposals {
                // A fault of the device is the target's too.
                executor.check()?;
                tracing::warn!("the draft model failed: {error}");
            }
            speculation.end_round(plan, proposals.ok(), executor.device_time() - start);
        }
        if had_proposer && !scheduler.has_proposer() {
            tracing::warn!(
                "the draft model gives no usable draft tokens, and is switched off; serving on"
            );
            executor.drop_proposer()?;
        }
        Ok(())
    }

    fn poison(&mut self) -> Result<(), E::Error> {
        for group in self.scheduler.groups().ids() {
            for (block, slot) in self.scheduler.dead_slots(group) {
                self.executor.poison(group, block, slot)?;
            }
        }
        Ok(())
    }
}

/// Each export that has rows among the `chunks`, with the position at which its chunk ends.
fn exports_among<'a>(
    chunks: impl Iterator<Item = Chunk<'a>>,
    exporting: &BTreeSet<SeqId>,
) -> Vec<(SeqId, usize)> {
    let exports = chunks.filter(|chunk| exporting.contains(&chunk.seq) && !chunk.tokens.is_empty());
    exports.map(|chunk| (chunk.seq, chunk.end())).collect()
}

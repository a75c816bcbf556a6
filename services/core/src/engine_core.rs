//! The engine core: schedules a step, submits it to an executor, and commits what it collects.
//!
//! With overlap, step n + 1 is planned and its layers are queued while step n runs. Once step n has been committed,
//! the grammars and penalties of step n + 1 are known, and its sampling is queued behind its layers.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use tandem_domain::{Chunk, GroupId, Handling, Request, SeqId, TokenId};
use tandem_scheduler::{CacheWrites, Config, Imported, Output, Plan, Scheduler, StepMode};

use crate::Executor;

/// A change to one sequence. Each variant calls the [`Scheduler`] method of the same name.
#[allow(missing_docs, reason = "the scheduler's methods say it")]
pub enum Command<P> {
    Generate { request: Box<Request>, processor: Option<P>, expects_kv: bool },
    Export { prompt: Vec<TokenId>, handling: Handling, peer: u64 },
    Reserve,
    Grant(Vec<GroupId>),
    EndImport(Imported),
    EndPull(Imported),
    Offer { prompt: Vec<TokenId>, handling: Handling },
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

/// Whether the host plans a step while the device runs the step before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    /// In the [best mode](Scheduler::best_mode), where the executor [can overlap](Executor::can_overlap).
    Auto,
    /// In this mode on any executor, wherever the scheduler allows it.
    Always(StepMode),
}

impl Overlap {
    /// Never.
    pub const OFF: Self = Self::Always(StepMode::Serial);
}

/// A step between its submission and its collection.
struct InFlight {
    plan: Plan,
    exports: Vec<(SeqId, usize)>,
    /// The device's time that has been counted for the target's pass so far.
    time: Duration,
    /// Whether the executor has the tokens that come before the step.
    has_tokens: bool,
    /// Whether nothing more can be planned until it has been collected.
    is_due: bool,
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
    /// Bears on the plans of [`Self::schedule`].
    pub overlap: Overlap,
    /// At most two, oldest first.
    in_flight: VecDeque<InFlight>,
    /// How long the writes after the last step took, which counts as part of the next step.
    write_time: Duration,
}

impl<E: Executor> EngineCore<E> {
    /// The `executor` has to have the cache groups and the proposer of the `config`.
    pub fn new(config: Config, executor: E) -> Self {
        Self {
            scheduler: Scheduler::new(config),
            executor,
            poisons_kv: false,
            overlap: Overlap::Auto,
            in_flight: VecDeque::new(),
            write_time: Duration::ZERO,
        }
    }

    /// Whether a step has been submitted and not yet collected.
    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Whether the next thing to do is to [collect](Self::collect) a step.
    pub fn must_collect(&self) -> bool {
        self.in_flight.front().is_some_and(|step| step.is_due)
    }

    /// Takes a command, while a step is in flight too.
    pub fn apply(&mut self, seq: SeqId, command: Command<E::LogitsProcessor>) {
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
            Command::EndPull(pulled) => self.scheduler.end_pull(seq, &pulled),
            Command::Offer { prompt, handling } => self.scheduler.offer(seq, prompt, handling),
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

    /// Plans the next step, which may follow one in flight. If there is none, a step in flight has to be collected.
    pub fn schedule(&mut self) -> Option<Plan> {
        let mode = match self.overlap {
            Overlap::Always(mode) => mode,
            Overlap::Auto if self.executor.can_overlap() => self.scheduler.best_mode(),
            Overlap::Auto => StepMode::Serial,
        };
        let plan = self.scheduler.schedule_as(mode);
        if let Some(oldest) = self.in_flight.front_mut() {
            oldest.is_due = true;
        }
        plan
    }

    /// Runs the proposer's rounds for a scheduled step, and starts the target's pass.
    pub fn submit(
        &mut self,
        mut plan: Plan,
        on_stored: &mut dyn FnMut(StoredLayer<'_>),
    ) -> Result<(), E::Error> {
        assert!(self.in_flight.len() < 2, "two steps are in flight already");
        if self.poisons_kv {
            self.poison()?;
        }
        let exporting =
            BTreeSet::from_iter(plan.sequences().filter(|seq| self.scheduler.is_export(*seq)));
        // Without drafts no mask is needed before sampling, so masks are computed while the layers run.
        let has_tokens = self.scheduler.speculation().may_draft(&plan);
        if has_tokens {
            self.executor.update_tokens(&self.scheduler.running_tokens(&plan));
            self.draft(&mut plan, &exporting, on_stored)?;
        }

        let work = self.scheduler.target_work(&plan);
        let exports = exports_among(work.iter().map(|work| work.chunk), &exporting);
        let start = self.executor.device_time();
        self.executor.submit(&work, &mut |group, layer| {
            on_stored(StoredLayer { group, layer, exports: &exports });
        })?;
        let time = self.executor.device_time() - start;
        self.scheduler.mark_submitted(&mut plan);
        let is_due = plan.mode() == StepMode::Serial;
        let is_oldest = !self.is_busy();
        self.in_flight.push_back(InFlight { plan, exports, time, has_tokens, is_due });
        if is_oldest { self.sample() } else { Ok(()) }
    }

    /// Waits for the oldest step in flight, and commits it.
    pub fn collect(&mut self, on_stored: &mut dyn FnMut(StoredLayer<'_>)) -> Result<(), E::Error> {
        let InFlight { plan, exports, mut time, .. } =
            self.in_flight.pop_front().expect("a step was submitted");
        let start = self.executor.device_time();
        let outputs = self.executor.collect(&mut |group, layer| {
            on_stored(StoredLayer { group, layer, exports: &exports });
        })?;
        time += self.executor.device_time() - start + std::mem::take(&mut self.write_time);
        let writes = self.scheduler.commit(plan, outputs, time);
        self.scheduler.observe_clock(self.executor.now());
        // Before the writes, which are staged where its batch is. They are of sequences that are not in it.
        self.sample()?;
        if writes != CacheWrites::default() {
            let start = self.executor.device_time();
            self.executor.write_cache(&writes)?;
            self.write_time = self.executor.device_time() - start;
        }
        Ok(())
    }

    /// Submits a step and collects all steps, for a driver that sends no KV while it is computed.
    pub fn run(&mut self, plan: Plan) -> Result<(), E::Error> {
        self.submit(plan, &mut |_| {})?;
        while self.is_busy() {
            self.collect(&mut |_| {})?;
        }
        Ok(())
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

    /// Starts the sampling of the step that has just become the oldest in flight, if there is one.
    fn sample(&mut self) -> Result<(), E::Error> {
        let Some(step) = self.in_flight.front_mut() else { return Ok(()) };
        if !step.has_tokens {
            self.executor.update_tokens(&self.scheduler.running_tokens(&step.plan));
        }
        let start = self.executor.device_time();
        self.executor.sample()?;
        step.time += self.executor.device_time() - start;
        Ok(())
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
        while speculation.next_round(plan, &mut |paths| executor.are_viable(paths)) {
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

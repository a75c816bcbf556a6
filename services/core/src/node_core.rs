//! The node's side of a request, from its admission to its removal.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tandem_domain::{Forecast, Handling, KvEvent, PerGroup, Request, SeqId, TokenId, Work};
use tandem_kv_cache::CacheGroup;
use tandem_scheduler::{AdmissionController, Output, Scheduler, SchedulerStats};

use crate::export::Export;
use crate::import::Import;
use crate::kv_events::KvEventPublisher;
use crate::{
    Caller, Command, Effect, ExportAction, Health, Input, NodeUpdate, Refusal, StoredLayer,
};

/// The link's speed is a mean over about so many tokens, so that a large transfer counts for more.
const LINK_WINDOW_TOKENS: f64 = 2048.0;

enum Sequence {
    /// With whether the router's call has ended.
    Answer {
        import: Import,
        is_closed: bool,
    },
    Export(Export),
}

/// Admits requests, runs both sides of handoffs, and keeps routers informed. It takes inputs at any time,
/// in the middle of a step too, and reaches the engine core only through [`Effect::Engine`].
///
/// `P` is the executor's logits processor. Times count from any fixed moment.
pub struct NodeCore<P> {
    groups: PerGroup<CacheGroup>,
    /// How many layers each transferable group has.
    layers: PerGroup<usize>,
    health: Health,
    admission: AdmissionController,
    publisher: KvEventPublisher,
    sequences: BTreeMap<SeqId, Sequence>,
    next_seq: u64,
    effects: VecDeque<(SeqId, Effect<P>)>,
    /// What sending a token's KV took lately, in seconds.
    link_seconds: f64,
    transfers: u64,
    transfer_time: Duration,
}

impl<P> NodeCore<P> {
    /// For an idle `scheduler`, whose queue may have `max_queue` requests and whose transferable groups
    /// have so many `layers`.
    pub fn new(scheduler: &Scheduler, max_queue: usize, layers: PerGroup<usize>) -> Self {
        Self {
            groups: scheduler.groups().clone(),
            layers,
            health: Health::default(),
            admission: AdmissionController::new(max_queue, scheduler.stats()),
            publisher: KvEventPublisher::default(),
            sequences: BTreeMap::new(),
            next_seq: 0,
            effects: VecDeque::new(),
            link_seconds: 0.0,
            transfers: 0,
            transfer_time: Duration::ZERO,
        }
    }

    /// Admits a request for an answer. If it `expects_kv`, it holds no blocks until a prefill node
    /// [connects](Self::open_import) or the handoff has [ended](Input::HandoffEnded).
    pub fn admit_answer(
        &mut self,
        caller: Caller,
        request: Request,
        processor: Option<P>,
        expects_kv: bool,
    ) -> Result<SeqId, Refusal> {
        // A prompt that is scored has to be computed here.
        let expects_kv = expects_kv && !request.scores_prompt;
        let seq = self.admit(caller, answer_work(&request, expects_kv), &request.handling)?;
        let import = if expects_kv { Import::Expected } else { Import::Over };
        self.sequences.insert(seq, Sequence::Answer { import, is_closed: false });
        let command = Command::Generate { request: request.into(), processor, expects_kv };
        self.effects.push_back((seq, Effect::Engine(command)));
        Ok(seq)
    }

    /// Whether [`Self::admit_answer`] would find room now. It saves compiling a grammar in vain.
    pub fn check_room(&mut self, request: &Request, expects_kv: bool) -> Result<(), Refusal> {
        if !request.handling.is_admitted {
            self.admission.check(answer_work(request, expects_kv), &request.handling)?;
        }
        Ok(())
    }

    /// Admits a prompt whose KV the decode node `peer` needs.
    pub fn admit_export(
        &mut self,
        caller: Caller,
        prompt: Vec<TokenId>,
        handling: Handling,
        peer: u64,
    ) -> Result<SeqId, Refusal> {
        let seq = self.admit(caller, Work::prompt(prompt.len(), handling.cached), &handling)?;
        self.sequences.insert(seq, Sequence::Export(Export::new(prompt.len())));
        self.effects.push_back((seq, Effect::Engine(Command::Export { prompt, handling, peer })));
        Ok(seq)
    }

    fn admit(&mut self, caller: Caller, work: Work, handling: &Handling) -> Result<SeqId, Refusal> {
        if let Some(cause) = self.health.interruption() {
            return Err(cause.into());
        }
        self.publisher.note_call(caller);
        self.admission.admit(work, handling)?;
        self.next_seq += 1;
        Ok(SeqId(self.next_seq))
    }

    /// A prefill node has connected for `seq`. Returns whether one was expected. If so, an
    /// [`ImportAction`](crate::ImportAction) follows, and the end of the connection has to be
    /// [reported](Input::HandoffEnded).
    pub fn open_import(&mut self, seq: SeqId) -> bool {
        let Some(Sequence::Answer { import: import @ Import::Expected, .. }) =
            self.sequences.get_mut(&seq)
        else {
            return false;
        };
        *import = Import::Requested;
        self.effects.push_back((seq, Effect::Engine(Command::Reserve)));
        true
    }

    /// Takes an input. One about a sequence that is gone, or is past the stage in question, is ignored.
    pub fn handle(&mut self, now: Duration, seq: SeqId, input: Input) {
        let mut effects = Vec::new();
        let is_done = match self.sequences.get_mut(&seq) {
            None => false,
            Some(Sequence::Answer { import, is_closed }) => {
                *is_closed |= matches!(input, Input::Closed);
                match input {
                    Input::Engine(Output::Reserved(handoff)) => {
                        import.reserved(now, handoff, &mut effects)
                    }
                    Input::Engine(output) => effects.push(Effect::Reply(output)),
                    Input::Closed | Input::HandoffEnded => import.end(&mut effects),
                    Input::ImportRevoked { tokens, bytes } => {
                        import.revoked(now, tokens, bytes, &mut effects)
                    }
                    Input::Granted(_) | Input::Sent(_) => {}
                }
                // No late write may reach a block that has a new owner.
                *is_closed && *import == Import::Over
            }
            Some(Sequence::Export(export)) => {
                let is_closed = matches!(input, Input::Closed);
                match input {
                    Input::Engine(Output::NeedsReservation) => {
                        effects.push(Effect::Export(ExportAction::Connect))
                    }
                    Input::Granted(held) => export.granted(&held, &self.groups, &mut effects),
                    Input::Engine(Output::Exporting(handoff)) => {
                        export.start(handoff, &self.layers, &mut effects)
                    }
                    Input::Engine(Output::Exported(_)) => export.finish(&mut effects),
                    Input::Sent(time) => {
                        let tokens = export.tokens_to_send();
                        self.note_transfer(tokens, time);
                    }
                    _ => {}
                }
                is_closed
            }
        };
        if is_done {
            self.sequences.remove(&seq);
            effects.push(Effect::Engine(Command::Remove));
        }
        self.effects.extend(effects.into_iter().map(|effect| (seq, effect)));
    }

    /// Takes a layer that the running step has written.
    pub fn handle_stored(&mut self, StoredLayer { group, layer, exports }: StoredLayer<'_>) {
        for &(seq, tokens) in exports {
            if let Some(Sequence::Export(export)) = self.sequences.get_mut(&seq) {
                let mut effects = Vec::new();
                export.stored(group, layer, tokens, &mut effects);
                self.effects.extend(effects.into_iter().map(|effect| (seq, effect)));
            }
        }
    }

    /// Takes the scheduler's stats and KV cache events.
    pub fn update(&mut self, stats: SchedulerStats, kv_events: Vec<KvEvent>) {
        self.admission.update(stats);
        self.publisher.publish(kv_events);
    }

    /// The next thing to do. Poll it dry after every input.
    pub fn poll(&mut self) -> Option<(SeqId, Effect<P>)> {
        self.effects.pop_front()
    }

    /// What keeps the node from serving, if anything.
    pub fn health(&self) -> Health {
        self.health
    }

    /// Changes the node's health. An [interruption](Health::interruption) aborts every sequence even if
    /// it then passes.
    pub fn change_health(&mut self, change: impl FnOnce(&mut Health)) {
        change(&mut self.health);
        if let Some(cause) = self.health.interruption() {
            self.effects.extend(self.sequences.keys().map(|seq| (*seq, Effect::Abort(cause))));
        }
    }

    /// Whether it has no sequence.
    pub fn is_idle(&self) -> bool {
        self.sequences.is_empty()
    }

    /// With all that has been admitted.
    pub fn forecast(&self) -> Forecast {
        self.admission.forecast()
    }

    /// The prompts whose KV it has sent, and their time on the link.
    pub fn transfers(&self) -> (u64, Duration) {
        (self.transfers, self.transfer_time)
    }

    /// A router begins to follow this node.
    pub fn watch(&mut self, watcher: u64) {
        self.publisher.watch(watcher);
    }

    /// A router stops following it.
    pub fn unwatch(&mut self, watcher: u64) {
        self.publisher.unwatch(watcher);
    }

    /// The next update for a router.
    pub fn report(&mut self, watcher: u64) -> NodeUpdate {
        let (changes, serial) = self.publisher.take(watcher);
        NodeUpdate {
            forecast: self.forecast(),
            changes,
            serial,
            link_seconds: self.link_seconds,
            is_draining: self.health.is_draining,
        }
    }

    fn note_transfer(&mut self, tokens: usize, time: Duration) {
        if tokens > 0 {
            let surprise = time.as_secs_f64() - tokens as f64 * self.link_seconds;
            self.link_seconds += surprise / (tokens as f64 + LINK_WINDOW_TOKENS);
            self.transfers += 1;
            self.transfer_time += time;
        }
    }
}

fn answer_work(request: &Request, expects_kv: bool) -> Work {
    let len = request.prompt.len() + request.output_token_ids.len();
    Work::request(len, request.handling.cached, expects_kv)
}

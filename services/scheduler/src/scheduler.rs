//! The scheduler's state, its inputs and its outputs.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, Digest, FinishReason, ModelKind, PerModel};
use tandem_domain::{Handling, Mark, Request, RequestStats, Sampled, SeqId, StepTimes, TokenId};

use crate::block_pool::BlockPool;
use crate::draft::SpecDecoder;
use crate::sequence::{Job, Sequence, Stage};
use crate::{DraftLength, DraftModel, DraftUse, Drafter, Handoff, PoolUse};

/// A node's fixed settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// Roots the hashes of the target's blocks.
    pub revision: Digest,
    /// Blocks in the target's pool.
    pub blocks: Blocks,
    /// The most rows in one pass of either model.
    pub max_step_tokens: usize,
    /// The draft.
    pub drafter: Drafter,
    /// Tokens to draft for a sequence in a step.
    pub draft_length: DraftLength,
    /// The most that the draft takes of the busy time, until [`Scheduler::set_draft_share`].
    pub draft_share: f64,
    /// The tokens that end an answer.
    pub end_tokens: Vec<TokenId>,
}

/// Something for the driver to act on.
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// The answer grew. With a `finish`, the sequence is gone.
    Tokens {
        /// The new tokens.
        tokens: Vec<Sampled>,
        /// The figures so far.
        stats: RequestStats,
        /// Why these are the last.
        finish: Option<FinishReason>,
    },
    /// The log-probabilities of more of the prompt's tokens, from its second on. All come before
    /// the answer.
    Scores(Vec<Sampled>),
    /// A token could not be drawn or scored. The sequence is gone.
    Failed,
    /// The blocks that [`Scheduler::reserve`] asked for are ready to be written.
    Reserved(Handoff),
    /// This export is about to start: ask its decode node for room, then call
    /// [`Scheduler::grant`].
    Ask,
    /// This export has its blocks, and will be computed in the coming steps.
    Exporting(Handoff),
    /// This export has the target's KV, and the draft's part for so many tokens: all the states, or as
    /// much KV as its budget allowed.
    Exported(usize),
}

/// What a node has done since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Totals {
    /// Sequences taken in.
    pub requests: u64,
    /// Rows that the target computed for tokens that were already known.
    pub computed_tokens: u64,
    /// Prompt tokens found in the prefix cache.
    pub cached_tokens: u64,
    /// Tokens generated.
    pub generated_tokens: u64,
    /// Times that a step yielded tokens for a sequence.
    pub yields: u64,
    /// Tokens drafted.
    pub drafted_tokens: u64,
    /// Drafted tokens that were accepted.
    pub accepted_tokens: u64,
    /// Times that the draft model failed, or gave a sequence logits that were not finite.
    pub draft_failures: u64,
    /// Times that a sequence lost its blocks to an older one.
    pub preemptions: u64,
    /// Time on the device.
    pub times: StepTimes,
}

/// What a node is busy with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    /// Sequences that take part in steps.
    pub running: usize,
    /// All other sequences.
    pub waiting: usize,
    /// The pools.
    pub pools: PerModel<PoolUse>,
    /// The draft.
    pub draft: DraftUse,
}

/// The sequences and blocks of one node.
///
/// Inputs come only between steps, so no block changes hands while a step uses it. An input about
/// a sequence that is gone, or that is past the stage in question, is ignored.
pub struct Scheduler {
    pub(crate) config: Config,
    pub(crate) pools: PerModel<BlockPool>,
    pub(crate) sequences: BTreeMap<SeqId, Sequence>,
    pub(crate) unasked: VecDeque<SeqId>,
    pub(crate) waiting: VecDeque<SeqId>,
    /// How many are importing, and the target's blocks that they hold.
    pub(crate) imports: usize,
    pub(crate) reserved: Blocks,
    /// The tokens of the exports that are asking each decode node for room.
    pub(crate) asked: HashMap<u64, usize>,
    /// Most urgent first, and then oldest first.
    pub(crate) running: Vec<SeqId>,
    /// Whether any sequence may have a priority but the default.
    pub(crate) has_priorities: bool,
    /// Whether the draft reads states, or did until it was dropped. The target keeps them either way.
    pub(crate) has_states: bool,
    pub(crate) outputs: VecDeque<(SeqId, Output)>,
    pub(crate) totals: Totals,
    pub(crate) spec_decoder: SpecDecoder,
}

impl Scheduler {
    /// A scheduler with nothing to do.
    pub fn new(config: Config) -> Self {
        let draft = match config.drafter.model {
            Some(DraftModel { revision, blocks, reads_states, .. }) => {
                BlockPool::new(blocks, revision).with_lead(reads_states.into())
            }
            None => BlockPool::new(Blocks(0), Digest::default()),
        };
        Self {
            pools: PerModel { target: BlockPool::new(config.blocks, config.revision), draft },
            spec_decoder: SpecDecoder::new(config.draft_share),
            has_states: config.drafter.model.is_some_and(|model| model.reads_states),
            config,
            sequences: BTreeMap::new(),
            unasked: VecDeque::new(),
            waiting: VecDeque::new(),
            imports: 0,
            reserved: Blocks(0),
            asked: HashMap::new(),
            running: Vec::new(),
            has_priorities: false,
            outputs: VecDeque::new(),
            totals: Totals::default(),
        }
    }

    /// Takes a request that has passed [`Request::check`]. If it `expects_kv`, it holds no blocks
    /// until [`Self::reserve`] or [`Self::end_import`]. One that scores its prompt computes all of
    /// it, and takes no KV.
    pub fn generate(&mut self, seq: SeqId, request: Request, expects_kv: bool) {
        let expects_kv = expects_kv && !request.scores_prompt;
        self.insert(seq, Sequence::generating(request, &self.config.end_tokens));
        if !expects_kv {
            self.enqueue(seq, Stage::Parked, false);
        }
    }

    /// A prefill node is about to start on `seq`. [`Output::Reserved`] follows when there is room.
    /// Returns whether the sequence was waiting for that.
    pub fn reserve(&mut self, seq: SeqId) -> bool {
        self.enqueue(seq, Stage::Parked, true)
    }

    /// Nothing more will be written for `seq`, whose blocks now hold `arrived` leading tokens. What
    /// is missing, be it the last token or all of them, is computed here.
    pub fn end_import(
        &mut self,
        seq: SeqId,
        arrived: PerModel<usize>,
        (bytes, time): (u64, Duration),
    ) {
        let Some(sequence) = self.sequences.get_mut(&seq) else { return };
        match sequence.stage {
            Stage::Parked => _ = self.enqueue(seq, Stage::Parked, false),
            Stage::Waiting { .. } => sequence.stage = Stage::Waiting { to_import: false },
            Stage::Importing => {
                let mut arrived = arrived;
                if self.has_states {
                    let table = &sequence.tables.target;
                    let with_states = std::mem::take(&mut arrived.draft).max(table.computed());
                    self.pools.target.lack_states(table, with_states..arrived.target);
                }
                for model in ModelKind::ALL {
                    let table = &mut sequence.tables[model];
                    let tokens = &sequence.tokens[..arrived[model].max(table.computed())];
                    self.pools[model].advance(table, tokens);
                }
                sequence.stats.kv_bytes = bytes;
                sequence.stats.transfer_time = time;
                self.imports -= 1;
                self.reserved = self.reserved - sequence.tables.target.held();
                sequence.stage = Stage::Running;
                self.running.push(seq);
            }
            _ => {}
        }
    }

    /// Takes a prompt, checked against the limits, whose KV the decode node `peer` needs.
    pub fn export(&mut self, seq: SeqId, prompt: Vec<TokenId>, handling: Handling, peer: u64) {
        let job = Job::Export { peer, wants_draft: false };
        self.insert(seq, Sequence::new(prompt, handling, job, Stage::Unasked));
        self.unasked.push_back(seq);
    }

    /// The decode node has made room for `seq`, and for the draft's KV too if `with_draft`.
    pub fn grant(&mut self, seq: SeqId, with_draft: bool) {
        self.stop_asking(seq);
        if self.enqueue(seq, Stage::Asking, false)
            && let Job::Export { wants_draft, .. } = &mut self.sequence(seq).job
        {
            *wants_draft = with_draft;
        }
    }

    /// Forgets a sequence and releases its blocks. No transfer may touch them afterwards.
    pub fn remove(&mut self, seq: SeqId) {
        self.stop_asking(seq);
        let Some(mut sequence) = self.sequences.remove(&seq) else { return };
        if sequence.stage == Stage::Importing {
            self.imports -= 1;
            self.reserved = self.reserved - sequence.tables.target.held();
        }
        for model in ModelKind::ALL {
            self.pools[model].release(&mut sequence.tables[model]);
        }
        match sequence.stage {
            Stage::Unasked => self.unasked.retain(|other| *other != seq),
            Stage::Waiting { .. } => self.waiting.retain(|other| *other != seq),
            Stage::Running => self.running.retain(|other| *other != seq),
            Stage::Parked | Stage::Asking | Stage::Importing | Stage::Sending => {}
        }
    }

    /// The next thing to act on. Poll it dry after [`Self::plan`] and after [`Self::commit`].
    pub fn poll(&mut self) -> Option<(SeqId, Output)> {
        self.outputs.pop_front()
    }

    /// The prompt and the answer so far of a sequence that is in a plan.
    pub fn tokens(&self, seq: SeqId) -> &[TokenId] {
        &self.sequences[&seq].tokens
    }

    /// Whether such a sequence's next token takes one row.
    pub fn is_decoding(&self, seq: SeqId) -> bool {
        self.sequences[&seq].is_decoding()
    }

    /// What the node is busy with.
    pub fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.sequences.len() - self.running.len(),
            pools: PerModel::from_fn(|model| self.pools[model].usage()),
            draft: self.draft_use(),
        }
    }

    /// The marked blocks that have entered the target's cache or left it since the last call. They
    /// are kept from the first call on.
    pub fn cache_changes(&mut self) -> Vec<(Mark, bool)> {
        self.pools.target.changes.replace(Vec::new()).unwrap_or_default()
    }

    /// The sequences that hold a block. It takes time in proportion to all that they hold.
    pub fn holders(&self, model: ModelKind, block: BlockId) -> Vec<SeqId> {
        let all = self.sequences.iter().filter(|(_, s)| s.tables[model].blocks().contains(&block));
        all.map(|(seq, _)| *seq).collect()
    }

    /// What the node has done.
    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Each block whose content nothing may rely on, with the first such slot. Blocks that an
    /// import is writing are left out.
    pub fn dead_slots(&self, model: ModelKind) -> impl Iterator<Item = (BlockId, usize)> {
        let settled = self.sequences.values().filter(|s| s.stage != Stage::Importing);
        let tails = settled.flat_map(move |sequence| {
            let table = &sequence.tables[model];
            let blocks = table.blocks().iter().zip((0..).step_by(BLOCK_TOKENS));
            let filled = self.pools[model].slots(table.computed());
            blocks.map(move |(block, start)| (*block, filled.saturating_sub(start)))
        });
        let free = self.pools[model].free_blocks().iter().map(|block| (*block, 0));
        free.chain(tails.filter(|(_, slot)| *slot < BLOCK_TOKENS))
    }

    fn stop_asking(&mut self, seq: SeqId) {
        if let Some(Sequence {
            stage: Stage::Asking, job: Job::Export { peer, .. }, tokens, ..
        }) = self.sequences.get(&seq)
        {
            self.asked.entry(*peer).and_modify(|asked| *asked -= tokens.len());
            self.asked.retain(|_, asked| *asked > 0);
        }
    }

    fn insert(&mut self, seq: SeqId, sequence: Sequence) {
        self.overtake(sequence.handling.priority);
        assert!(self.sequences.insert(seq, sequence).is_none(), "{seq:?} is taken");
        self.totals.requests += 1;
    }

    /// Puts `seq` in the queue for blocks, if it is at stage `from`.
    fn enqueue(&mut self, seq: SeqId, from: Stage, to_import: bool) -> bool {
        let Some(sequence) = self.sequences.get_mut(&seq).filter(|s| s.stage == from) else {
            return false;
        };
        sequence.stage = Stage::Waiting { to_import };
        self.waiting.push_back(seq);
        true
    }

    pub(crate) fn sequence(&mut self, seq: SeqId) -> &mut Sequence {
        self.sequences.get_mut(&seq).expect("queues name only live sequences")
    }
}

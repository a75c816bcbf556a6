//! A batch as the records that `step.cuh` declares, with attention planned once for all layers.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use tandem_domain::{Blocks, MAX_TOP_LOGPROBS, MAX_TREE_NODES, Sampled, TokenId};

use super::attention_tiling::AttentionTiling;
use super::driver::{Context, Memory};
use super::limits::SPLIT_KEYS;
use super::recurrence_records::RecurrenceRecords;
use super::stream_context::StreamContext;
use super::variants::Variants;
use crate::{Batch, DeviceError, Feed, Heads, KvShape, LogitsEdits, SlotList, Span};

/// The fewest queries that any kernel takes in a task.
const TASK_QUERIES: usize = 64;
/// A split of few queries costs little and evens out the blocks' work, so their keys are split this much sooner.
const FEW_QUERIES_DIVISOR: usize = 2;
/// Splits that wait to be merged get room for this many rows at full context, but no more than this
/// part of the device's memory. A sequence that finds no room is attended whole, which is slower.
const PARTIAL_ROWS: usize = 256;
const PARTIAL_MEMORY_DIVISOR: u64 = 128;
const FEED_IS_SAMPLED: u32 = 1 << 31;
/// A sampled feed has its rank from this bit on, and its slot below.
const FEED_RANK_SHIFT: u32 = 24;
const NOT_GIVEN: u32 = u32::MAX;
/// Room for edits and masks at first: enough for every row to have a mask of 256,000 tokens.
const EDIT_BYTES_PER_ROW: usize = 32 << 10;
const HEADER_WORDS: usize = 7 + SlotList::ALL.len();
const NO_SLOT: u32 = u32::MAX;
const NO_PARTIALS: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Row {
    feed: u32,
    position: u32,
    slot: u32,
    window_position: u32,
    block_end: u32,
    first_partial: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SampleRequest {
    row: u32,
    slot: u32,
    position: u32,
    key: [u32; 2],
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    top_logprobs: u32,
    reports_processed: u32,
    given: u32,
    candidates: u32,
    logits_edits: LogitsEdits,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Task {
    first_row: u32,
    window_position: u32,
    table: u32,
    first_query: u32,
    queries: u32,
    first_key: u32,
    end_key: u32,
    is_partial: u32,
    in_place: u32,
    displaced: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Ranked {
    token: u32,
    logprob: f32,
}

/// A sampled token as the device leaves it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SampledToken {
    chosen: Ranked,
    rank: u32,
    listed: u32,
    top: [Ranked; MAX_TOP_LOGPROBS],
}

impl From<&SampledToken> for Sampled {
    fn from(SampledToken { chosen, rank, listed, top }: &SampledToken) -> Self {
        let top = top.iter().take(*listed as usize).map(|top| (TokenId(top.token), top.logprob));
        Self {
            token: TokenId(chosen.token),
            logprob: chosen.logprob,
            top: top.collect(),
            rank: *rank,
        }
    }
}

/// The largest step that there is room for.
#[derive(Clone, Copy)]
pub struct Room {
    pub rows: usize,
    pub context: usize,
    pub heads: Heads,
    pub device_memory: u64,
}

impl Room {
    /// One split of one row, for all heads.
    fn partial_bytes(self) -> usize {
        self.heads.query * (self.heads.dim + 2) * size_of::<f32>()
    }

    fn partials(self) -> usize {
        let fitting = (self.device_memory / PARTIAL_MEMORY_DIVISOR) as usize / self.partial_bytes();
        (self.rows.min(PARTIAL_ROWS) * self.context.div_ceil(SPLIT_KEYS)).min(fitting)
    }

    fn record_bytes(self) -> usize {
        let table = Blocks::covering(self.context).0 * size_of::<u32>();
        let slots = (SlotList::ALL.len() + MAX_TREE_NODES) * size_of::<u32>();
        let row_tasks = (self.heads.query / self.heads.kv).div_ceil(TASK_QUERIES);
        HEADER_WORDS * size_of::<u32>()
            + self.rows * (size_of::<Row>() + size_of::<SampleRequest>() + table + slots)
            + (self.rows + self.partials()) * row_tasks * size_of::<Task>()
            + RecurrenceRecords::bytes(self.rows)
    }

    pub fn bytes(self) -> usize {
        self.record_bytes()
            + self.rows * EDIT_BYTES_PER_ROW
            + self.partials() * self.partial_bytes()
    }
}

/// When a sequence's splits of attention get blocks of their own.
#[derive(Clone, Copy)]
pub enum SplitKv {
    Always,
    Never,
    /// When one block would take more than twice its share of the work, with so many at once.
    ToFill(usize),
}

/// The tilings of attention that a check can force.
pub const FORCED_SPLIT_KV: [(&str, SplitKv); 2] =
    [("whole sequences", SplitKv::Never), ("split KV", SplitKv::Always)];

/// A batch on the device.
pub struct Step {
    pub(super) records: Arc<Memory>,
    pub(super) partials: Arc<Memory>,
    pub(super) logits_edit_lists: Arc<Memory>,
    pub(super) shape: KvShape,
    /// The kernel that the tasks are planned for.
    pub(super) tiling: AttentionTiling,
    /// The allowed ones.
    pub(super) tilings: Variants<AttentionTiling>,
    rows: Vec<Row>,
    pub(super) requests: usize,
    /// One more than the highest that the batch names. Kernels do not check them.
    pub(super) limits: Limits,
    pub(super) recurrences: RecurrenceRecords,
    room: Room,
    tasks: Vec<Task>,
    /// The slots of the tasks' displaced keys.
    displaced: Vec<u32>,
    words: Vec<u32>,
}

#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub token: usize,
    pub position: usize,
    pub slot: usize,
    pub given: usize,
    pub state_slots: [usize; SlotList::ALL.len()],
}

impl Step {
    pub(super) fn new(
        context: &Arc<Context>,
        room: Room,
        shape: KvShape,
        tilings: Variants<AttentionTiling>,
    ) -> Result<Self, DeviceError> {
        Ok(Self {
            records: Memory::new(context, room.record_bytes())?,
            partials: Memory::new(context, room.partials() * room.partial_bytes())?,
            logits_edit_lists: Memory::new(context, room.rows * EDIT_BYTES_PER_ROW)?,
            shape,
            tiling: AttentionTiling::Mma,
            tilings,
            rows: Vec::new(),
            requests: 0,
            limits: Limits::default(),
            recurrences: RecurrenceRecords::default(),
            room,
            tasks: Vec::new(),
            displaced: Vec::new(),
            words: Vec::new(),
        })
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn stage(
        &mut self,
        stream_context: &mut StreamContext,
        batch: &Batch,
        split_kv: SplitKv,
    ) -> Result<(), DeviceError> {
        self.list_rows(batch);
        self.plan_attention(batch, split_kv);
        self.requests = batch.sample_requests().len();
        self.stage_logits_edits(stream_context, bytemuck::cast_slice(batch.words()))?;

        let words = &mut self.words;
        words.clear();
        words.extend([0; HEADER_WORDS]);
        words.extend(bytemuck::cast_slice::<_, u32>(&self.rows));
        let requests_at = words.len();
        for request in batch.sample_requests() {
            self.limits.slot = self.limits.slot.max(request.slot + 1);
            self.limits.given =
                self.limits.given.max(request.given.map_or(0, |t| t.0 as usize + 1));
            words.extend(bytemuck::cast_slice::<_, u32>(&[SampleRequest::from(request)]));
        }
        let tasks_at = words.len();
        words.extend(bytemuck::cast_slice::<_, u32>(&self.tasks));
        let places =
            [self.rows.len(), self.requests, self.tasks.len(), requests_at, tasks_at, words.len()];
        words.extend(batch.blocks().iter().map(|block| block.0));
        words.extend(&self.displaced);
        let slots_at = SlotList::ALL.map(|list| {
            let at = words.len();
            let state_slots = batch.state_slots(list);
            assert!(state_slots.len() <= self.room.rows, "more slots than the step has room for");
            let ends = state_slots.iter().flatten().map(|state_slot| state_slot.0 as usize + 1);
            self.limits.state_slots[list as usize] = ends.fold(0, usize::max);
            words.extend(
                state_slots
                    .iter()
                    .map(|state_slot| state_slot.map_or(NO_SLOT, |state_slot| state_slot.0)),
            );
            at
        });
        let header = places.into_iter().chain(slots_at).chain([words.len()]);
        words.iter_mut().zip(header).for_each(|(word, value)| *word = value as u32);
        assert!(
            batch.recurrences().len() <= self.room.rows,
            "more recurrences than the step has room for"
        );
        self.recurrences.stage(batch, words);
        stream_context.write_bytes(&self.records, bytemuck::cast_slice(words))
    }

    /// Many long sequences with penalties can outgrow the room. It then grows, after which the
    /// draws are launched one by one, since their graphs name the old memory.
    fn stage_logits_edits(
        &mut self,
        stream_context: &mut StreamContext,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        if bytes.len() > self.logits_edit_lists.bytes {
            self.logits_edit_lists = Memory::new(&stream_context.stream.context, 2 * bytes.len())?;
        }
        stream_context.write_bytes(&self.logits_edit_lists, bytes)
    }

    fn list_rows(&mut self, batch: &Batch) {
        assert!(batch.feeds().len() <= self.room.rows, "more rows than the step has room for");
        assert!(batch.blocks().iter().all(|block| block.index() < self.shape.blocks.0));
        self.rows.clear();
        let mut limits = Limits::default();
        for span in batch.spans() {
            for row in span.rows.clone() {
                let feed = match batch.feeds()[row] {
                    Feed::Token(token) => {
                        limits.token = limits.token.max(token.0 as usize + 1);
                        token.0
                    }
                    Feed::Sampled { slot, rank } => {
                        limits.slot = limits.slot.max(slot + 1);
                        slot as u32 | (rank as u32) << FEED_RANK_SHIFT | FEED_IS_SAMPLED
                    }
                };
                let position = batch.path(row).position();
                limits.position = limits.position.max(position + 1);
                self.rows.push(Row {
                    feed,
                    position: position as u32,
                    slot: batch.slot(span, span.place(row)).0,
                    window_position: if span.is_block { span.start } else { position } as u32,
                    block_end: if span.is_block { span.end() } else { position + 1 } as u32,
                    first_partial: NO_PARTIALS,
                });
            }
        }
        self.limits = limits;
    }

    fn plan_attention(&mut self, batch: &Batch, split_kv: SplitKv) {
        let kv = self.room.heads.kv;
        let longest = match split_kv {
            SplitKv::Always => 0,
            SplitKv::Never => usize::MAX,
            SplitKv::ToFill(blocks) => {
                let tasks =
                    batch.spans().iter().flat_map(|span| self.whole_tasks(span, span.rows.clone()));
                2 * tasks.map(|task| task.end_key as usize).sum::<usize>() * kv / blocks
            }
        };
        self.tasks.clear();
        self.displaced.clear();
        let mut used = 0;
        for span in batch.spans() {
            let keys = span.end();
            let branches = branches(batch, span);
            let partials = span.rows.len() * keys.div_ceil(SPLIT_KEYS);
            let is_few = span.rows.len() * self.room.heads.query / kv <= TASK_QUERIES;
            let is_long = keys > if is_few { longest / FEW_QUERIES_DIVISOR } else { longest };
            // Whole branches would each read all of the sequence's keys.
            let is_worth_splitting = is_long || (branches.len() > 1 && longest < usize::MAX);
            let is_split =
                is_worth_splitting && keys > SPLIT_KEYS && used + partials <= self.room.partials();
            // All rows go through the splits in which no key is displaced together.
            let mut shared = 0;
            if is_split {
                for row in &mut self.rows[span.rows.clone()] {
                    row.first_partial = used as u32;
                    used += (row.block_end as usize).div_ceil(SPLIT_KEYS);
                }
                if branches.len() > 1 {
                    let in_place = span.rows.clone().map(|row| batch.path(row).in_place);
                    shared = (in_place.fold(keys, usize::min) / SPLIT_KEYS * SPLIT_KEYS) as u32;
                    let tasks = self.whole_tasks(span, span.rows.clone());
                    let splits = Vec::from_iter(
                        tasks.flat_map(|task| Task { end_key: shared, ..task }.splits()),
                    );
                    self.tasks.extend(splits);
                }
            }
            for branch in branches {
                let path = batch.path(branch.end - 1);
                let in_place =
                    if path.displaced.is_empty() { u32::MAX } else { path.in_place as u32 };
                let displaced = (batch.blocks().len() + self.displaced.len()) as u32;
                self.displaced
                    .extend(path.displaced.iter().map(|place| batch.slot(span, *place).0));
                for task in Vec::from_iter(self.whole_tasks(span, branch)) {
                    let task = Task { first_key: shared, in_place, displaced, ..task };
                    if is_split { self.tasks.extend(task.splits()) } else { self.tasks.push(task) }
                }
            }
        }
        // The longest first, so that the blocks finish together.
        self.tasks.sort_unstable_by_key(|task| std::cmp::Reverse(task.end_key - task.first_key));
    }

    /// The queries of some of a span's rows for one KV head, each against all its keys, of which none is displaced.
    fn whole_tasks(&self, span: &Span, rows: Range<usize>) -> impl Iterator<Item = Task> {
        let group = self.room.heads.query / self.room.heads.kv;
        let all = rows.len() * group;
        let task_queries = self.tiling.task_queries();
        (0..all).step_by(task_queries).map(move |first| {
            let queries = task_queries.min(all - first);
            let own = &self.rows[rows.clone()][first / group..(first + queries).div_ceil(group)];
            Task {
                first_row: rows.start as u32,
                window_position: own.iter().map(|row| row.window_position).fold(u32::MAX, u32::min),
                table: span.table.start as u32,
                first_query: first as u32,
                queries: queries as u32,
                first_key: 0,
                end_key: own.iter().map(|row| row.block_end).fold(0, u32::max),
                is_partial: 0,
                in_place: u32::MAX,
                displaced: 0,
            }
        })
    }
}

impl Task {
    /// A task for each of its splits.
    fn splits(self) -> impl Iterator<Item = Self> {
        (self.first_key..self.end_key).step_by(SPLIT_KEYS).map(move |first_key| {
            let end_key = self.end_key.min(first_key + SPLIT_KEYS as u32);
            Self { first_key, end_key, is_partial: 1, ..self }
        })
    }
}

/// A span's runs of rows in which each is the child of the one before. Only they can share tiles of keys.
fn branches(batch: &Batch, span: &Span) -> Vec<Range<usize>> {
    let mut branches = Vec::<Range<usize>>::new();
    for row in span.rows.clone() {
        let path = batch.path(row);
        match branches.last_mut() {
            Some(branch) if path.place(path.position() - 1) == span.place(row - 1) => {
                branch.end += 1
            }
            _ => branches.push(row..row + 1),
        }
    }
    branches
}

impl From<&crate::SampleRequest> for SampleRequest {
    fn from(request: &crate::SampleRequest) -> Self {
        let tandem_domain::Sampler { sampling, key, top_logprobs, .. } = request.sampler;
        assert!(top_logprobs.max(request.candidates) <= MAX_TOP_LOGPROBS);
        Self {
            row: request.row as u32,
            slot: request.slot as u32,
            position: request.position as u32,
            key: [key.0 as u32, (key.0 >> 32) as u32],
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            top_logprobs: top_logprobs as u32,
            reports_processed: request.reports_processed().into(),
            given: request.given.map_or(NOT_GIVEN, |token| token.0),
            candidates: request.candidates as u32,
            logits_edits: request.logits_edits,
        }
    }
}

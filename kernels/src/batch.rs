//! A ragged batch: all that differs from one forward pass to the next, as plain data.

use std::ops::Range;

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, LogprobsMode, MAX_TREE_NODES};
use tandem_domain::{Sampled, Sampler, TokenId};

use crate::{Edit, LogitsEdits, Recurrence, Slot, SlotList, Softmax, Words};

/// Where a row's token comes from.
#[derive(Clone, Copy, Debug)]
pub enum Feed {
    /// The host knows it.
    Token(TokenId),
    /// An earlier pass sampled it, so that drafting need not return to the host.
    Sampled {
        /// The slot that it was sampled into.
        slot: usize,
        /// Which of the [candidates](SampleRequest::candidates). One that does not exist gives the first.
        rank: usize,
    },
}

impl Feed {
    pub(crate) fn token(self, sampled: &[Sampled]) -> usize {
        match self {
            Self::Token(token) => token.0 as usize,
            Self::Sampled { slot, rank } => sampled[slot].candidate(rank).0 as usize,
        }
    }
}

/// Consecutive rows that belong to one sequence.
///
/// A row's *place* is where its KV lies in the block table. Outside a tree, that is its position.
#[derive(Clone, Debug)]
pub struct Span {
    /// The rows.
    pub rows: Range<usize>,
    /// The place of the first row.
    pub start: usize,
    /// Where in [`Batch::blocks`] the sequence's block table is.
    pub table: Range<usize>,
    /// Whether the rows are a block draft's. They share the first row's window, and see each other where
    /// attention [is bidirectional](crate::Softmax::is_bidirectional).
    pub is_block: bool,
}

impl Span {
    /// The place of one of the span's rows.
    pub fn place(&self, row: usize) -> usize {
        self.start + (row - self.rows.start)
    }

    /// The place after the last row.
    pub fn end(&self) -> usize {
        self.start + self.rows.len()
    }
}

/// Where the KV of a row and of its ancestors lies.
#[derive(Clone, Copy, Debug)]
pub struct Path<'a> {
    /// So many leading positions are their own places.
    pub in_place: usize,
    /// The places of the others, up to the row's own.
    pub displaced: &'a [usize],
}

impl Path<'_> {
    /// The row's position.
    pub fn position(&self) -> usize {
        self.in_place + self.displaced.len() - 1
    }

    /// The place of a position. A later one, which only a block sees, is its own place.
    pub fn place(&self, position: usize) -> usize {
        let index = position.checked_sub(self.in_place);
        *index.and_then(|index| self.displaced.get(index)).unwrap_or(&position)
    }
}

/// A token to sample.
#[derive(Clone, Copy, Debug)]
pub struct SampleRequest {
    /// The row whose logits it is sampled from.
    pub row: usize,
    /// The position that the token will have, which selects the noise.
    pub position: usize,
    /// How to draw it.
    pub sampler: Sampler,
    /// The slot that receives it.
    pub slot: usize,
    /// How the logits change before it is sampled. Raw log-probabilities are of the logits as they were.
    pub logits_edits: LogitsEdits,
    /// If set, this token is reported, with its rank, and none is sampled.
    pub given: Option<TokenId>,
    /// If not zero, the list of likeliest tokens is replaced by so many candidates: the sampled token, the one
    /// that would be sampled without it, and so on. Tokens that are ruled out are never among them.
    pub candidates: usize,
}

impl SampleRequest {
    /// Whether processed log-probabilities are reported. A given token and a draft's candidates get raw ones.
    pub fn reports_processed(&self) -> bool {
        self.sampler.logprobs_mode == LogprobsMode::Processed
            && self.given.is_none()
            && self.candidates == 0
    }
}

/// The rows of one forward pass.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    feeds: Vec<Feed>,
    /// Each row's [`Path`], whose displaced places are a run of `displaced`.
    paths: Vec<(usize, Range<usize>)>,
    displaced: Vec<usize>,
    spans: Vec<Span>,
    blocks: Vec<BlockId>,
    /// The tables of the pool that keeps only windows, laid out as `blocks` is.
    window_blocks: Vec<BlockId>,
    recurrences: Vec<Recurrence>,
    sample_requests: Vec<SampleRequest>,
    /// Edits and masks.
    words: Vec<u32>,
    state_slots: [Vec<Option<Slot>>; SlotList::ALL.len()],
}

impl Batch {
    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.feeds.clear();
        self.paths.clear();
        self.displaced.clear();
        self.spans.clear();
        self.blocks.clear();
        self.window_blocks.clear();
        self.recurrences.clear();
        self.sample_requests.clear();
        self.words.clear();
        self.state_slots.iter_mut().for_each(Vec::clear);
    }

    /// Adds rows for one sequence, the first at position `start`.
    pub fn push(&mut self, start: usize, feeds: impl IntoIterator<Item = Feed>, table: &[BlockId]) {
        let first_row = self.feeds.len();
        self.feeds.extend(feeds);
        let rows = first_row..self.feeds.len();
        let first_block = self.blocks.len();
        self.blocks.extend(&table[..Blocks::covering(start + rows.len()).0]);
        self.paths.extend((start..start + rows.len()).map(|position| (position + 1, 0..0)));
        let table = first_block..self.blocks.len();
        self.spans.push(Span { rows, start, table, is_block: false });
    }

    /// Makes the last places of the sequence that was pushed last a tree, whose nodes have these `parents`.
    /// Nodes that come before its rows were stored by an earlier pass. `None` is the place before the tree.
    pub fn set_tree(&mut self, parents: &[Option<usize>]) {
        let span = self.spans.last().expect("a tree follows its rows");
        let first = span.end() - parents.len();
        for row in span.rows.clone().filter(|row| span.place(*row) >= first) {
            let from = self.displaced.len();
            let mut node = Some(span.place(row) - first);
            self.displaced.extend(std::iter::from_fn(|| {
                let own = node?;
                node = parents[own];
                Some(first + own)
            }));
            let path = &mut self.displaced[from..];
            path.reverse();
            let in_place =
                path.iter().zip(first..).take_while(|(place, own)| *place == own).count();
            self.displaced.drain(from..from + in_place);
            assert!(from == self.displaced.len() || parents.len() <= MAX_TREE_NODES);
            self.paths[row] = (first + in_place, from..self.displaced.len());
        }
    }

    /// Makes the rows that were pushed last [a block](Span::is_block).
    pub fn set_block(&mut self) {
        self.spans.last_mut().expect("a block follows its rows").is_block = true;
    }

    /// Gives the sequence that was pushed last its table in the pool that keeps only windows.
    pub fn push_window_table(&mut self, table: &[BlockId]) {
        let span = self.spans.last().expect("a table follows its rows");
        assert_eq!(self.window_blocks.len(), span.table.start, "every sequence has one table");
        self.window_blocks.extend(&table[..span.table.len()]);
    }

    /// Says how a sequence's recurrent state changes. On a model that has such state, each span has one, in order.
    pub fn push_recurrence(&mut self, recurrence: Recurrence) {
        self.recurrences.push(recurrence);
    }

    /// Becomes the rows of `batch` over its [window tables](Self::push_window_table).
    pub fn set_to_windows_of(&mut self, batch: &Self) {
        assert_eq!(batch.window_blocks.len(), batch.blocks.len(), "every sequence has one table");
        self.clear();
        self.feeds.extend(&batch.feeds);
        self.paths.extend_from_slice(&batch.paths);
        self.displaced.extend(&batch.displaced);
        self.spans.extend_from_slice(&batch.spans);
        self.blocks.extend(&batch.window_blocks);
    }

    /// Samples after each of the rows pushed last, as many as there are `slots`.
    pub fn sample(&mut self, sampler: Sampler, slots: Range<usize>) -> &mut [SampleRequest] {
        let span = self.spans.last().expect("a draw follows its rows");
        assert!(slots.len() <= span.rows.len(), "more draws than rows");
        let first = self.sample_requests.len();
        for (row, slot) in (span.rows.end - slots.len()..).zip(slots) {
            self.sample_row(row, sampler, slot);
        }
        &mut self.sample_requests[first..]
    }

    /// Samples the token after one row.
    pub fn sample_row(&mut self, row: usize, sampler: Sampler, slot: usize) -> &mut SampleRequest {
        self.sample_requests.push(SampleRequest {
            row,
            position: self.path(row).position() + 1,
            sampler,
            slot,
            logits_edits: LogitsEdits::NONE,
            given: None,
            candidates: 0,
        });
        self.sample_requests.last_mut().expect("one was pushed")
    }

    /// Changes the logits of one of the [sample requests](Self::sample_requests).
    pub fn set_logits_edits(&mut self, request: usize, edits: LogitsEdits) {
        self.sample_requests[request].logits_edits = edits;
    }

    /// Keeps a list of edits for [`LogitsEdits`]s to name. It has no token twice.
    pub fn add_edits(&mut self, edits: impl IntoIterator<Item = Edit>) -> Words {
        self.add_words(edits.into_iter().flat_map(Edit::pack))
    }

    /// Keeps a mask for [`LogitsEdits`] to name.
    pub fn add_words(&mut self, words: impl IntoIterator<Item = u32>) -> Words {
        let at = self.words.len();
        self.words.extend(words);
        Words { at: at as u32, len: (self.words.len() - at) as u32 }
    }

    /// Extends a list of slots.
    pub fn add_slots(
        &mut self,
        list: SlotList,
        state_slots: impl IntoIterator<Item = Option<Slot>>,
    ) {
        self.state_slots[list as usize].extend(state_slots);
    }

    /// A list of slots.
    pub fn state_slots(&self, list: SlotList) -> &[Option<Slot>] {
        &self.state_slots[list as usize]
    }

    /// All edits and masks, end to end.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// Each row's token.
    pub fn feeds(&self) -> &[Feed] {
        &self.feeds
    }

    /// Each sequence's rows.
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// How each sequence's recurrent state changes.
    pub fn recurrences(&self) -> &[Recurrence] {
        &self.recurrences
    }

    /// All block tables, end to end.
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// The tokens to sample.
    pub fn sample_requests(&self) -> &[SampleRequest] {
        &self.sample_requests
    }

    /// Where a row finds its keys and values.
    pub fn path(&self, row: usize) -> Path<'_> {
        let (in_place, displaced) = self.paths[row].clone();
        Path { in_place, displaced: &self.displaced[displaced] }
    }

    /// The positions of the keys that one of a span's rows sees.
    pub fn visible<R>(&self, span: &Span, row: usize, softmax: &Softmax<'_, R>) -> Range<usize> {
        let position = self.path(row).position();
        let window_end = if span.is_block { span.start } else { position } + 1;
        let end = if span.is_block && softmax.is_bidirectional { span.end() } else { position + 1 };
        window_end.saturating_sub(softmax.window.unwrap_or(usize::MAX))..end
    }

    /// The slot that holds a place of a span's sequence.
    pub fn slot(&self, span: &Span, place: usize) -> Slot {
        Slot::new(self.blocks[span.table.clone()][place / BLOCK_TOKENS], place)
    }

    /// The slots that [`move_slots`](crate::Ops::move_slots) reads and writes, in order.
    pub(crate) fn moves(&self) -> impl Iterator<Item = (Slot, Slot)> {
        let slots = |list| self.state_slots(list).iter().flatten().copied();
        slots(SlotList::MovedFrom).zip(slots(SlotList::MovedTo))
    }
}

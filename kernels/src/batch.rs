//! A ragged batch: all that differs from one forward pass to the next, as plain data.

use std::ops::Range;

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, Sampled, Sampler, TokenId};

use crate::{Edit, LogitsEdits, Slot, SlotList, Words};

/// Where a row's token comes from.
#[derive(Clone, Copy, Debug)]
pub enum Feed {
    /// The host knows it.
    Token(TokenId),
    /// An earlier pass sampled it into this slot, so that drafting need not return to the host.
    Sampled(usize),
}

impl Feed {
    pub(crate) fn token(self, sampled: &[Sampled]) -> usize {
        match self {
            Self::Token(token) => token.0 as usize,
            Self::Sampled(slot) => sampled[slot].token.0 as usize,
        }
    }
}

/// Consecutive rows that belong to one sequence.
#[derive(Clone, Debug)]
pub struct Span {
    /// The rows.
    pub rows: Range<usize>,
    /// The position of the first row.
    pub start: usize,
    /// Where in [`Batch::blocks`] the sequence's block table is.
    pub table: Range<usize>,
}

impl Span {
    /// The position of one of the span's rows.
    pub fn position(&self, row: usize) -> usize {
        self.start + (row - self.rows.start)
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
    /// How the logits change before it is sampled. What is reported is of the logits as they were.
    pub logits_edits: LogitsEdits,
    /// If set, this token is reported and none is sampled.
    pub given: Option<TokenId>,
}

/// The rows of one forward pass.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    feeds: Vec<Feed>,
    spans: Vec<Span>,
    blocks: Vec<BlockId>,
    /// The tables of the pool that keeps only windows, laid out as `blocks` is.
    window_blocks: Vec<BlockId>,
    sample_requests: Vec<SampleRequest>,
    /// Edits and masks.
    words: Vec<u32>,
    state_slots: [Vec<Option<Slot>>; SlotList::ALL.len()],
}

impl Batch {
    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.feeds.clear();
        self.spans.clear();
        self.blocks.clear();
        self.window_blocks.clear();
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
        self.spans.push(Span { rows, start, table: first_block..self.blocks.len() });
    }

    /// Gives the sequence that was pushed last its table in the pool that keeps only windows.
    pub fn push_window_table(&mut self, table: &[BlockId]) {
        let span = self.spans.last().expect("a table follows its rows");
        assert_eq!(self.window_blocks.len(), span.table.start, "every sequence has one table");
        self.window_blocks.extend(&table[..span.table.len()]);
    }

    /// Becomes the rows of `batch` over its [window tables](Self::push_window_table).
    pub fn set_to_windows_of(&mut self, batch: &Self) {
        assert_eq!(batch.window_blocks.len(), batch.blocks.len(), "every sequence has one table");
        self.clear();
        self.feeds.extend(&batch.feeds);
        self.spans.extend_from_slice(&batch.spans);
        self.blocks.extend(&batch.window_blocks);
    }

    /// Samples after each of the rows pushed last, as many as there are `slots`.
    pub fn sample(&mut self, sampler: Sampler, slots: Range<usize>) -> &mut [SampleRequest] {
        let span = self.spans.last().expect("a draw follows its rows");
        assert!(slots.len() <= span.rows.len(), "more draws than rows");
        let first = self.sample_requests.len();
        let logits_edits = LogitsEdits::NONE;
        let given = None;
        for (row, slot) in (span.rows.end - slots.len()..).zip(slots) {
            let position = span.position(row) + 1;
            self.sample_requests.push(SampleRequest {
                row,
                position,
                sampler,
                slot,
                logits_edits,
                given,
            });
        }
        &mut self.sample_requests[first..]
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

    /// All block tables, end to end.
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// The tokens to sample.
    pub fn sample_requests(&self) -> &[SampleRequest] {
        &self.sample_requests
    }

    /// The block and the slot in it that hold `position` of a span's sequence.
    pub fn place(&self, span: &Span, position: usize) -> (BlockId, usize) {
        (self.blocks[span.table.clone()][position / BLOCK_TOKENS], position % BLOCK_TOKENS)
    }
}

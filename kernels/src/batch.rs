//! A ragged batch: all that differs from one forward pass to the next, as plain data.

use std::ops::Range;

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, Sampled, Sampler, TokenId};

/// Where a row's token comes from.
#[derive(Clone, Copy, Debug)]
pub enum Feed {
    /// The host knows it.
    Token(TokenId),
    /// An earlier pass sampled it into this slot, so that drafting need not return to the host.
    Pick(usize),
}

impl Feed {
    pub(crate) fn token(self, picks: &[Sampled]) -> usize {
        match self {
            Self::Token(token) => token.0 as usize,
            Self::Pick(slot) => picks[slot].token.0 as usize,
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
pub struct Draw {
    /// The row whose logits it is drawn from.
    pub row: usize,
    /// The position that the token will have, which selects the noise.
    pub position: usize,
    /// How to draw it.
    pub sampler: Sampler,
    /// The slot that receives it.
    pub slot: usize,
}

/// The rows of one forward pass.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    feeds: Vec<Feed>,
    spans: Vec<Span>,
    blocks: Vec<BlockId>,
    draws: Vec<Draw>,
}

impl Batch {
    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.feeds.clear();
        self.spans.clear();
        self.blocks.clear();
        self.draws.clear();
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

    /// Samples after each of the rows pushed last, as many as there are `slots`.
    pub fn draw(&mut self, sampler: Sampler, slots: Range<usize>) {
        let span = self.spans.last().expect("a draw follows its rows");
        assert!(slots.len() <= span.rows.len(), "more draws than rows");
        for (row, slot) in (span.rows.end - slots.len()..).zip(slots) {
            self.draws.push(Draw { row, position: span.position(row) + 1, sampler, slot });
        }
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
    pub fn draws(&self) -> &[Draw] {
        &self.draws
    }

    /// The block and the slot in it that hold `position` of a span's sequence.
    pub fn place(&self, span: &Span, position: usize) -> (BlockId, usize) {
        (self.blocks[span.table.clone()][position / BLOCK_TOKENS], position % BLOCK_TOKENS)
    }
}

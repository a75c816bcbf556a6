//! A batch, divided into tasks once for all layers.

use std::ops::Range;

use tandem_domain::BLOCK_TOKENS;

use super::attention::TASK_QUERIES;
use crate::recurrence_plan::RecurrencePlan;
use crate::{Batch, Heads, Slot};

/// Rows whose keys and values go to one block.
pub(super) struct Write {
    pub rows: Range<usize>,
    /// The first row's.
    pub slot: Slot,
}

/// Queries of one span that read one KV head.
pub(super) struct Read {
    pub span: usize,
    pub kv_head: usize,
    pub queries: Range<usize>,
}

/// A staged batch.
pub struct Step {
    pub(super) heads: Heads,
    pub(super) batch: Batch,
    pub(super) writes: Vec<Write>,
    pub(super) reads: Vec<Read>,
    pub(super) recurrences: Vec<RecurrencePlan>,
    /// Each row's index in `recurrences`.
    pub(super) recurrence_of_row: Vec<usize>,
}

impl Step {
    pub(super) fn new(heads: Heads) -> Self {
        Self {
            heads,
            batch: Batch::default(),
            writes: Vec::new(),
            reads: Vec::new(),
            recurrences: Vec::new(),
            recurrence_of_row: Vec::new(),
        }
    }

    pub(super) fn plan(&mut self, batch: &Batch) {
        self.batch.clone_from(batch);
        self.recurrences.clear();
        self.recurrences.extend(RecurrencePlan::all(batch));
        self.recurrence_of_row.clear();
        for (index, recurrence) in batch.recurrences().iter().enumerate() {
            let rows = &recurrence.rows;
            assert!(rows.is_empty() || rows.start == self.recurrence_of_row.len());
            self.recurrence_of_row.extend(rows.clone().map(|_| index));
        }
        self.writes.clear();
        for span in batch.spans() {
            let mut row = span.rows.start;
            while row < span.rows.end {
                let place = span.place(row);
                let end = span.rows.end.min(row + BLOCK_TOKENS - place % BLOCK_TOKENS);
                self.writes.push(Write { rows: row..end, slot: batch.slot(span, place) });
                row = end;
            }
        }
        // Heads vary slowest, so that each thread's share has long and short sequences alike.
        self.reads.clear();
        for kv_head in 0..self.heads.kv {
            for (index, span) in batch.spans().iter().enumerate() {
                let count = span.rows.len() * (self.heads.query / self.heads.kv);
                for first in (0..count).step_by(TASK_QUERIES) {
                    let queries = first..count.min(first + TASK_QUERIES);
                    self.reads.push(Read { span: index, kv_head, queries });
                }
            }
        }
    }
}

//! Recurrent state for passes that are timed with no scheduler.

use std::ops::Range;

use tandem_domain::{BlockId, Blocks, LOG_ENTRIES};
use tandem_kernels::{Batch, Recurrence};

/// Gives the rows that were pushed last the work that a node does for them: the replay of the tokens since a block
/// boundary, and a snapshot if they pass one. The last so many rows are `draft_tokens`, and fit in the log.
/// The nth sequence of the batch has the nth snapshot and the nth log.
pub fn add_usual_recurrence(batch: &mut Batch, draft_tokens: usize) {
    let sequence = batch.spans().len() - 1;
    let span = &batch.spans()[sequence];
    let snapshot = BlockId(sequence as u32);
    let boundary_before = |end: usize| Blocks::filled_by(end.saturating_sub(1)).tokens();
    let first = boundary_before(span.start);
    let stored = boundary_before(span.end() - draft_tokens);
    let entries = |own: Range<usize>| own.map(|entry| sequence * LOG_ENTRIES + entry).collect();
    let replayed = span.start - first;
    let logged = span.end() - stored.max(span.start);
    assert!(replayed + logged <= LOG_ENTRIES, "too many draft tokens");
    batch.push_recurrence(Recurrence {
        rows: span.rows.clone(),
        initial: (first > 0).then_some(snapshot),
        replayed: entries(0..replayed),
        stored: (stored > first).then_some((stored - first, snapshot)),
        logged: entries(replayed..replayed + logged),
    });
}

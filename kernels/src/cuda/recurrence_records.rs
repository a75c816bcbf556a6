//! A batch's recurrences as the records that `recurrent.cuh` declares.

use bytemuck::{Pod, Zeroable};
use tandem_domain::{BlockId, MAX_TREE_NODES};

use crate::recurrence_plan::{RecurrencePlan, Source};
use crate::{Batch, MAX_CONV_SIZE, MAX_REPLAYED};

const ABSENT: u32 = u32::MAX;
/// A source has its kind from this bit on, and its index below.
const SOURCE_SHIFT: u32 = 30;
const HEADER_WORDS: usize = 2;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ConvRow {
    window: [u32; MAX_CONV_SIZE],
    entry: u32,
    initial: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Update {
    row: u32,
    entry: u32,
    starts_branch: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Recurrence {
    first_update: u32,
    updates: u32,
    initial: u32,
    stored: u32,
    stored_after: u32,
    trunk: u32,
    window: [u32; MAX_CONV_SIZE],
}

fn word(number: Option<usize>) -> u32 {
    number.map_or(ABSENT, |number| number as u32)
}

fn source_word(source: Source) -> u32 {
    match source {
        Source::Row(row) => row as u32,
        Source::Entry(entry) => 1 << SOURCE_SHIFT | entry as u32,
        Source::Snapshot(back) => 2 << SOURCE_SHIFT | back as u32,
    }
}

/// The records of one step.
#[derive(Default)]
pub struct RecurrenceRecords {
    rows: Vec<ConvRow>,
    recurrences: Vec<Recurrence>,
    updates: Vec<Update>,
    /// One more than the highest entry that they name. Kernels do not check it.
    pub entries: usize,
    /// One more than the highest block that they name.
    pub blocks: usize,
}

impl RecurrenceRecords {
    /// The most that a step of so many `rows` takes. It has no more recurrences than that.
    pub fn bytes(rows: usize) -> usize {
        let updates = (MAX_REPLAYED + MAX_TREE_NODES) * size_of::<Update>();
        HEADER_WORDS * size_of::<u32>()
            + rows * (size_of::<ConvRow>() + size_of::<Recurrence>() + updates)
    }

    /// How many recurrences there are.
    pub fn len(&self) -> usize {
        self.recurrences.len()
    }

    /// How many rows the recurrences have.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// Plans the batch's recurrences, and appends their records to `words`.
    pub fn stage(&mut self, batch: &Batch, words: &mut Vec<u32>) {
        self.rows.clear();
        self.recurrences.clear();
        self.updates.clear();
        self.entries = 0;
        self.blocks = 0;
        RecurrencePlan::all(batch).for_each(|plan| self.push(&plan));
        // The longest first, so that the blocks finish together.
        self.recurrences.sort_by_key(|recurrence| std::cmp::Reverse(recurrence.updates));
        let header: [usize; HEADER_WORDS] = [self.rows.len(), self.recurrences.len()];
        words.extend(header.map(|count| count as u32));
        words.extend(bytemuck::cast_slice::<_, u32>(&self.rows));
        words.extend(bytemuck::cast_slice::<_, u32>(&self.recurrences));
        words.extend(bytemuck::cast_slice::<_, u32>(&self.updates));
    }

    fn push(&mut self, plan: &RecurrencePlan) {
        let recurrence = &plan.recurrence;
        let initial = recurrence.initial.map(BlockId::index);
        let stored = recurrence.stored.map(|(_, block)| block.index());
        let entries = recurrence.replayed.iter().chain(&recurrence.logged);
        self.entries = entries.fold(self.entries, |end, entry| end.max(entry + 1));
        self.blocks =
            initial.iter().chain(&stored).fold(self.blocks, |end, block| end.max(block + 1));

        let first_update = self.updates.len();
        let replay = |entry: &usize| Update { row: ABSENT, entry: *entry as u32, starts_branch: 0 };
        self.updates.extend(recurrence.replayed.iter().map(replay));
        for token in plan.row_tokens() {
            assert_eq!(
                plan.row(token),
                self.rows.len(),
                "recurrences come in the order of their rows"
            );
            let window = plan.window(Some(token)).map(source_word);
            self.rows.push(ConvRow {
                window,
                entry: word(plan.entry(token)),
                initial: word(initial),
            });
            self.push_updates(plan, token);
        }
        let last_stored = plan.stored_tokens().and_then(|tokens| tokens.checked_sub(1));
        self.recurrences.push(Recurrence {
            first_update: first_update as u32,
            updates: (self.updates.len() - first_update) as u32,
            initial: word(initial),
            stored: word(stored),
            stored_after: word(plan.stored_tokens()),
            trunk: plan.trunk as u32,
            window: plan.window(last_stored).map(source_word),
        });
    }

    /// A branch evaluates its ancestors' rows again, since the kernel fetches tokens before their entries are written.
    fn push_updates(&mut self, plan: &RecurrencePlan, token: usize) {
        let first = self.updates.len();
        let update = |token, entry| Update { row: plan.row(token) as u32, entry, starts_branch: 0 };
        if plan.starts_branch(token) {
            self.updates.extend(plan.branch(token).map(|ancestor| update(ancestor, ABSENT)));
            self.updates[first..].reverse();
        }
        self.updates.push(update(token, word(plan.entry(token))));
        self.updates[first].starts_branch = plan.starts_branch(token).into();
    }
}

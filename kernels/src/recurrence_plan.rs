//! Which token of a [`Recurrence`] follows which, and where each one's values lie. It is planned once for all layers.

use std::ops::Range;

use crate::{Batch, MAX_CONV_SIZE, MAX_REPLAYED, Recurrence};

/// Where a token's channels lie, as they were before the convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// In the initial snapshot, so many tokens before its last one.
    Snapshot(usize),
    /// In an entry of the replay log.
    Entry(usize),
    /// In a row of the step's projections.
    Row(usize),
}

/// A recurrence whose tokens are numbered: first the replayed ones, and then its rows.
#[derive(Clone, Debug)]
pub(crate) struct RecurrencePlan {
    pub recurrence: Recurrence,
    /// The token that each one follows. `None` is the initial snapshot.
    parents: Vec<Option<usize>>,
    /// So many leading tokens are ancestors of all the others. Without branches, that is all of them.
    pub trunk: usize,
}

impl RecurrencePlan {
    /// The plans of all of a batch's recurrences.
    pub fn all(batch: &Batch) -> impl Iterator<Item = Self> {
        batch.recurrences().iter().map(|recurrence| Self::new(batch, recurrence.clone()))
    }

    fn new(batch: &Batch, recurrence: Recurrence) -> Self {
        let replayed = recurrence.replayed.len();
        assert!(replayed <= MAX_REPLAYED, "a recurrence replays {replayed} entries");
        let mut parents = Vec::from_iter((0..replayed).map(|token| token.checked_sub(1)));
        for (index, row) in recurrence.rows.clone().enumerate() {
            let path = batch.path(row);
            let position = path.position();
            let parent_place = position.checked_sub(1).map(|parent| path.place(parent));
            let distance = parent_place.map_or(index + 1, |place| path.place(position) - place);
            assert!(distance <= index + 1, "a recurrence's tree lies within its rows");
            parents.push((replayed + index).checked_sub(distance));
        }
        let mut plan = Self { recurrence, trunk: parents.len(), parents };
        let branches = plan.row_tokens().filter(|token| plan.starts_branch(*token));
        let forks = branches.map(|token| plan.parent(token).map_or(0, |parent| parent + 1));
        plan.trunk = forks.min().unwrap_or(plan.trunk);
        let stored = plan.stored_tokens().unwrap_or(0);
        assert!(stored <= plan.trunk, "a snapshot holds no token of a branch");
        assert!(plan.recurrence.logged.len() <= plan.recurrence.rows.len());
        assert!(plan.first_logged() <= plan.trunk, "the tokens of branches are logged");
        plan
    }

    /// The tokens that are rows of the step.
    pub fn row_tokens(&self) -> Range<usize> {
        self.recurrence.replayed.len()..self.parents.len()
    }

    /// The row of one of those tokens.
    pub fn row(&self, token: usize) -> usize {
        self.recurrence.rows.start + (token - self.recurrence.replayed.len())
    }

    /// The token of one of its rows.
    pub fn token(&self, row: usize) -> usize {
        self.recurrence.replayed.len() + (row - self.recurrence.rows.start)
    }

    /// How many tokens the stored snapshot takes in, if there is one.
    pub fn stored_tokens(&self) -> Option<usize> {
        self.recurrence.stored.map(|(tokens, _)| tokens)
    }

    /// The token that `token` follows, unless that is the initial snapshot's last.
    pub fn parent(&self, token: usize) -> Option<usize> {
        self.parents[token]
    }

    /// Whether a token follows another than the one before it.
    pub fn starts_branch(&self, token: usize) -> bool {
        self.parent(token) != token.checked_sub(1)
    }

    /// A token's ancestors beyond the trunk, the latest first. All are logged rows.
    pub fn branch(&self, token: usize) -> impl Iterator<Item = usize> {
        let ancestors = std::iter::successors(self.parent(token), |token| self.parent(*token));
        ancestors.take_while(|token| *token >= self.trunk)
    }

    fn first_logged(&self) -> usize {
        self.parents.len() - self.recurrence.logged.len()
    }

    /// The log's entry that a token is replayed from or written to.
    pub fn entry(&self, token: usize) -> Option<usize> {
        match token.checked_sub(self.first_logged()) {
            Some(index) => Some(self.recurrence.logged[index]),
            None => self.recurrence.replayed.get(token).copied(),
        }
    }

    /// Where the channels of `last` and of its ancestors lie, the latest first.
    pub fn window(&self, last: Option<usize>) -> [Source; MAX_CONV_SIZE] {
        let tokens = std::iter::successors(last, |token| self.parent(*token));
        let own = tokens.map(|token| match self.recurrence.replayed.get(token) {
            Some(entry) => Source::Entry(*entry),
            None => Source::Row(self.row(token)),
        });
        let mut window = [Source::Snapshot(0); MAX_CONV_SIZE];
        let sources = own.chain((0..).map(Source::Snapshot));
        window.iter_mut().zip(sources).for_each(|(slot, source)| *slot = source);
        window
    }
}

//! The small model's recurrent state. It is the fold of all tokens so far, which its KV gives too, so each
//! snapshot and each replayed entry is checked where it is read.

use std::collections::BTreeMap;

use tandem_domain::{BLOCK_TOKENS, BlockId, GroupId, StateUpdate, TokenId};

use crate::model::{LAYERS, Pool, State};

pub const SNAPSHOTS: GroupId = GroupId(1);

pub struct Recurrent {
    /// The state before any token.
    empty: State,
    /// The token of each entry.
    log: BTreeMap<usize, TokenId>,
}

impl Recurrent {
    pub fn new(empty: State) -> Self {
        Self { empty, log: BTreeMap::new() }
    }

    /// Makes an update over a sequence's `own` rows and its `drafted` ones. Returns the state before its rows.
    pub fn update(
        &mut self,
        snapshots: &mut Pool,
        update: &StateUpdate,
        own: &[TokenId],
        drafted: &[TokenId],
    ) -> State {
        let read = |block: BlockId| {
            let pages = &snapshots.0[block.index()];
            assert!(pages.iter().all(|page| *page == pages[0]), "a snapshot's layers differ");
            State(pages[0][0])
        };
        let mut states = vec![update.initial.map_or(self.empty, read)];
        for token in update.replayed.iter().map(|entry| &self.log[entry]).chain(own) {
            let mut state = states[states.len() - 1];
            state.read(*token);
            states.push(state);
        }
        let mut left_out = own.len();
        if let Some((tokens, block)) = update.stored {
            snapshots.0[block.index()] = vec![[states[tokens].0; BLOCK_TOKENS]; LAYERS];
            left_out -= tokens.saturating_sub(update.replayed.len());
        }
        assert!(update.logged.len() == left_out && update.for_drafts.len() >= drafted.len());
        let entries = update.logged.iter().chain(&update.for_drafts);
        for (entry, token) in entries.zip(own[own.len() - left_out..].iter().chain(drafted)) {
            assert!(!update.replayed.contains(entry), "an entry is read and written in one step");
            self.log.insert(*entry, *token);
        }
        states[update.replayed.len()]
    }
}

//! The manager's part in the steps of a model with recurrent state.

use tandem_domain::StateUpdate;

use super::{KvCacheManager, SequenceBlocks};

impl SequenceBlocks {
    /// The position at which its next chunk has to end at the latest.
    pub fn chunk_limit(&self) -> usize {
        self.snapshots.as_ref().map_or(usize::MAX, |(_, cursor)| cursor.chunk_limit())
    }

    /// Plans what its next `rows` do to its recurrent state, if it has any, given its length with any tokens in
    /// flight. The update has to be made, and then [committed](KvCacheManager::commit_state).
    pub fn plan_state(&mut self, rows: usize, len: usize) -> Option<StateUpdate> {
        let (group, cursor) = self.snapshots.as_mut()?;
        Some(cursor.plan(&self.tables[*group], rows, len))
    }
}

impl KvCacheManager {
    /// Ends a sequence's oldest update, in which the draft tokens on a `path` were accepted. Its tokens have been
    /// [cached](Self::cache_blocks).
    pub fn commit_state(
        &mut self,
        blocks: &mut SequenceBlocks,
        update: &StateUpdate,
        path: &[usize],
    ) {
        let (group, cursor) = blocks.snapshots.as_mut().expect("it has recurrent state");
        cursor.commit(&mut self.pools[*group], &mut blocks.tables[*group], update, path);
    }
}

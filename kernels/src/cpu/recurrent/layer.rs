//! One layer's recurrent state, as the tasks of an operation share it.

use super::snapshots::{self, Snapshots};
use crate::cpu::Cpu;
use crate::cpu::pool::Disjoint;
use crate::cpu::step::Step;
use crate::{DeltaHeads, KvStore, RecurrentState};

/// One layer's state, for the tasks of one operation.
pub struct Layer<'a> {
    pub heads: DeltaHeads,
    pub step: &'a Step,
    /// Those of each recurrence.
    pub snapshots: &'a [Snapshots<'a>],
    pub log: Disjoint<'a, f32>,
}

impl Layer<'_> {
    /// Locks the step's snapshots once for all of the tasks of `work`.
    pub fn with(step: &Step, state: &mut RecurrentState<'_, Cpu>, work: impl FnOnce(&Layer<'_>)) {
        let heads = state.heads;
        assert_eq!(state.log.width, heads.log_width());
        assert_eq!(state.snapshots.page_bytes(), heads.snapshot_bytes());
        let mut locks = snapshots::lock(state.snapshots, state.layer, &step.recurrences);
        let snapshots = Vec::from_iter(locks.iter_mut().map(Snapshots::new));
        let log = Disjoint::new(state.log.entries_mut());
        work(&Layer { heads, step, snapshots: &snapshots, log });
    }
}

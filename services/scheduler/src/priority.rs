//! Urgent sequences go first and are preempted last, but none is passed over for ever.

use std::collections::BTreeMap;

use tandem_domain::SeqId;

use crate::Scheduler;
use crate::sequence::Sequence;

/// A sequence that so many more urgent ones have overtaken becomes as urgent as the last of them.
pub(crate) const OVERTAKINGS: u32 = 64;

impl Scheduler {
    /// A sequence of this priority arrives.
    pub(crate) fn overtake(&mut self, priority: i32) {
        self.has_priorities = priority != 0 || (self.has_priorities && !self.sequences.is_empty());
        if !self.has_priorities && !self.has_deferred {
            return;
        }
        for passed in self.sequences.values_mut().filter(|s| s.rank() > (priority, false)) {
            passed.overtaken = (passed.overtaken + 1) % OVERTAKINGS;
            if passed.overtaken == 0 {
                passed.handling.priority = priority;
                passed.drop_deadline();
            }
        }
    }

    /// Equals keep their order.
    pub(crate) fn sort_by_priority(&mut self) {
        if self.has_priorities || self.has_deferred || self.virtual_tokens.is_contended() {
            let sequences: &BTreeMap<SeqId, Sequence> = &self.sequences;
            let queues = [self.unasked.make_contiguous(), self.waiting.make_contiguous()];
            for queue in queues.into_iter().chain([&mut self.running[..]]) {
                queue.sort_by_cached_key(|seq| sequences[seq].place());
            }
        }
    }
}

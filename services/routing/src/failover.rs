//! Whether an answer that has lost a node, or was turned away by one, may try again.

use tandem_domain::NodeId;

/// Nodes that may fail under one answer. The answer may be what kills them.
const FAILURES: usize = 3;

/// An answer that has grown by so many tokens since was not the cause of earlier failures.
const PROGRESS: usize = 32;

/// Nodes that are asked to take one request. They come best first, so the rest are likely full too.
const REFUSALS: usize = 4;

/// Attempts in all, those that ended through nobody's fault included.
const ATTEMPTS: usize = 16;

/// Why an attempt ended before its answer did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptFailure {
    /// The node is draining, and turned the answer away or gave it back.
    Left,
    /// The node has no room for it.
    Busy,
    /// The node died, froze or hung, or its connection broke.
    Failed,
}

/// The setbacks of one answer.
#[derive(Clone, Debug, Default)]
pub struct Attempts {
    lost: Vec<NodeId>,
    failures: usize,
    refusals: usize,
    /// The answer's length at the first of the failures.
    since: usize,
}

impl Attempts {
    /// Notes a setback on `node`, and returns whether another attempt is allowed.
    pub fn may_follow(&mut self, node: NodeId, setback: AttemptFailure) -> bool {
        self.lost.push(node);
        self.failures += usize::from(setback == AttemptFailure::Failed);
        self.refusals += usize::from(setback == AttemptFailure::Busy);
        self.failures < FAILURES && self.refusals < REFUSALS && self.lost.len() < ATTEMPTS
    }

    /// The answer has `len` tokens now.
    pub fn note_length(&mut self, len: usize) {
        if self.failures == 0 || len >= self.since + PROGRESS {
            self.failures = 0;
            self.since = len;
        }
    }

    /// The nodes to pass over while there are others.
    pub fn lost(&self) -> &[NodeId] {
        &self.lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_outlasts_two_failures_and_a_rollout_but_nothing_goes_on_for_ever() {
        let allowed = |setbacks: &[AttemptFailure]| {
            let mut attempts = Attempts::default();
            let all = setbacks.iter().cycle();
            all.take_while(|setback| attempts.may_follow(NodeId("d".into()), **setback)).count()
        };
        assert_eq!(allowed(&[AttemptFailure::Failed]), 2);
        assert_eq!(
            allowed(&[AttemptFailure::Left, AttemptFailure::Left, AttemptFailure::Failed]),
            8
        );
        assert_eq!(allowed(&[AttemptFailure::Left]), 15);
        assert_eq!(allowed(&[AttemptFailure::Busy]), 3);
    }

    #[test]
    fn failures_far_apart_in_an_answer_do_not_add_up() {
        let allowed = [0, 1, PROGRESS].map(|stride| {
            let mut attempts = Attempts::default();
            let all = (1..).take_while(|attempt| {
                attempts.note_length(attempt * stride);
                attempts.may_follow(NodeId("d".into()), AttemptFailure::Failed)
            });
            all.count()
        });
        assert_eq!(allowed, [2, 2, 15]);
    }
}

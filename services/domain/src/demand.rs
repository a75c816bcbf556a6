//! What a node has been asked to do, from which routers tell the mix of prompts and answers.

use crate::Work;

/// Sums since a node started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Demand {
    /// The requests whose prompts it agreed to compute.
    pub admitted: Work,
    /// The requests whose prompts it was to compute, and that it turned away.
    pub refused: Work,
    /// The tokens of its answers.
    pub generated_tokens: u64,
}

impl Demand {
    /// Counts a request that the node has admitted.
    pub fn note_admitted(&mut self, work: Work) {
        self.admitted = self.admitted + with_prompt(work);
    }

    /// Counts a request that the node has turned away.
    pub fn note_refused(&mut self, work: Work) {
        self.refused = self.refused + with_prompt(work);
    }
}

/// A handoff is two requests, and only the prefill node's counts.
fn with_prompt(work: Work) -> Work {
    if work.rows > 0.0 { work } else { Work::default() }
}

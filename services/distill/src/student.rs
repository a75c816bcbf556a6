//! What training needs of a draft.

use candle_core::Tensor;

use crate::Sample;

/// The most tokens that are drafted in a step, in training and for the held-out accept length.
pub const DEPTH: usize = 4;

/// How a draft did on a sample.
pub struct Attempt {
    /// What training lowers.
    pub objective: Tensor,
    /// The sum of the first draft tokens' cross-entropies.
    pub loss: f32,
    /// For each of the sample's draft tokens, how many from there on were right, up to [`DEPTH`].
    pub runs: Vec<usize>,
}

impl Attempt {
    /// The steps that the target would take for the drafted tokens.
    pub fn steps(&self) -> usize {
        let next = |at: &usize| Some(at + self.runs[*at] + 1).filter(|at| *at < self.runs.len());
        std::iter::successors(Some(0), next).count()
    }
}

pub trait Student: Sync {
    /// The objective has a derivative only if it `learns`.
    fn attempt(&self, sample: &Sample, learns: bool) -> candle_core::Result<Attempt>;
}

/// A step takes samples until they have so many tokens.
pub(crate) const STEP_TOKENS: usize = 640;

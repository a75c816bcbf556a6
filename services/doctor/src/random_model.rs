//! A model with random weights, for timing.

use std::sync::Arc;

use tandem_checkpoint::ModelSpec;
use tandem_kernels::Ops;
use tandem_model::Weights;

use crate::subject::Precision;

/// The subject with random weights, and as many of its layers as fit.
pub struct RandomModel<B: Ops> {
    pub precision: Precision,
    pub spec: ModelSpec,
    pub weights: Arc<Weights<B>>,
    /// The weights that a step reads.
    pub step_bytes: usize,
}

impl<B: Ops> Clone for RandomModel<B> {
    fn clone(&self) -> Self {
        Self { spec: self.spec.clone(), weights: Arc::clone(&self.weights), ..*self }
    }
}

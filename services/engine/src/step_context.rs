//! What the target and the proposer share in a step: the ranks, a batch and the logits processors.

use std::collections::HashMap;

use tandem_domain::SeqId;
use tandem_kernels::{Batch, Ops};

use crate::LogitsProcessor;
use crate::rank_group::RankGroup;

pub struct StepContext<B: Ops> {
    pub ranks: RankGroup<B>,
    pub batch: Batch,
    /// For the sequences whose logits are changed.
    pub processors: HashMap<SeqId, LogitsProcessor>,
}

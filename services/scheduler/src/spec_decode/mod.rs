//! Speculative decoding: how much to draft and to verify, for whom, and within what budget.
//!
//! Nothing here can change a token. A draft token only lets the target compute a row sooner.

mod budget;
mod candidates;
mod catch_up;
mod choice;
mod decoder;
mod expansions;
mod latency_estimator;
mod rounds;
mod speedup_model;

use std::collections::BTreeMap;

use tandem_domain::SeqId;
use tandem_kv_cache::KvCacheManager;

pub use self::decoder::MAX_DRAFT_TOKENS;
pub(crate) use self::decoder::SpecDecoder;
use crate::sequence::Sequence;
use crate::{Config, Totals};

/// The parts of a scheduler that speculative decoding works on.
pub struct Speculation<'a> {
    pub(crate) config: &'a Config,
    pub(crate) decoder: &'a mut SpecDecoder,
    pub(crate) cache: &'a mut KvCacheManager,
    pub(crate) sequences: &'a mut BTreeMap<SeqId, Sequence>,
    pub(crate) totals: &'a mut Totals,
    /// How many sequences take part in steps.
    pub(crate) running: usize,
}

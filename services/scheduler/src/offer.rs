//! A prefix for which a peer has asked. It is no sequence: it takes no rows, no place in the queue and no blocks but
//! cached ones.

use tandem_domain::{Handling, TokenId};
use tandem_kv_cache::SequenceBlocks;

use crate::sequence::PrefixLoad;

pub struct Offer {
    pub prompt: Vec<TokenId>,
    pub blocks: SequenceBlocks,
    /// Its `cached` tokens are those that the peer has already.
    pub handling: Handling,
    /// How many steps have to be committed before its blocks are looked up.
    pub after_step: u64,
    /// It starts one load from the tiers at most.
    pub load: PrefixLoad,
    pub is_answered: bool,
}

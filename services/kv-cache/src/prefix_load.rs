//! The stages of loading a prefix from the tiers: planned, under way, and held for its sequence.

use std::ops::Range;

use tandem_domain::{BlockId, GroupId, PerTier, Tier};

use crate::block_table::BlockName;

/// A block of a plan that a tier has to give.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WantedBlock {
    pub group: GroupId,
    pub name: BlockName,
    pub from: Tier,
}

/// One way to get more of a prompt than the pools have. It holds until the manager next changes.
#[derive(Debug, Default)]
pub struct LoadPlan {
    /// The positions that it saves computing.
    pub saved: Range<usize>,
    /// What it reads from each tier.
    pub bytes: PerTier<u64>,
    /// The blocks that the pools have already.
    pub(crate) hits: Vec<(GroupId, BlockId)>,
    pub(crate) wanted: Vec<WantedBlock>,
}

/// Blocks that are kept from eviction for a sequence that has not been allocated yet, each with its place.
#[derive(Debug)]
#[must_use = "it has to be released"]
pub struct HeldPrefix(pub(crate) Vec<(u32, GroupId, BlockId)>);

/// What a load has brought.
#[derive(Debug)]
pub struct LoadedPrefix {
    /// Its blocks, and those before them that the pools had already.
    pub held: HeldPrefix,
    /// What arrived from each tier.
    pub bytes: PerTier<u64>,
}

pub(crate) struct PendingLoad {
    pub held: HeldPrefix,
    pub wanted: Vec<(WantedBlock, BlockId)>,
}

//! What the manager asks of whatever holds the tiers' data, and what it is told in return.

use std::time::Duration;

use tandem_domain::{BlockHash, BlockId, GroupId, KeyId, PerGroup, PerTier, Tier};

/// The most that a disk's stores have under way, give or take a block. They wait in memory, and the rest in the pools.
pub const DISK_BYTES_IN_FLIGHT: u64 = 256 << 20;

/// How much a tier may hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TierSize {
    /// In all.
    pub bytes: u64,
    /// What one block of each cache group takes of those, with all its layers and heads.
    pub block_bytes: PerGroup<u64>,
}

/// One block of one cache group in a tier. A tier that outlasts its node keeps all of this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredBlock {
    /// Names it among the blocks of all groups, revisions and salts.
    pub hash: BlockHash,
    /// Its group. Another run may number the group of the same revision differently.
    pub group: GroupId,
    /// Its place in its sequence.
    pub place: u32,
    /// The start of the hash of the block before, which has to stay longer. 0 if it needs none.
    pub parent: u64,
    /// The key whose share of the tier it takes.
    pub key: KeyId,
}

/// Names a store or a load. A node never uses the same id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CopyId(pub u64);

/// Where a block that is to be stored lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// In its group's pool. No step writes it, and it is pinned until [`TierEvent::Read`].
    Pool(BlockId),
    /// In the host tier, as that is when the action is given.
    Host,
}

/// Copies blocks into a tier. [`TierEvent::Read`] and then [`TierEvent::Stored`] have to follow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TierStore {
    /// For its events.
    pub id: CopyId,
    /// It has room for them once the evictions that were asked for earlier are done.
    pub tier: Tier,
    /// The tier has none of them.
    pub blocks: Vec<(StoredBlock, Source)>,
}

/// One block of a [`TierLoad`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockLoad {
    /// What to load.
    pub block: StoredBlock,
    /// It has the block when the action is given.
    pub from: Tier,
    /// A block of its group's pool, which nothing else reads or writes.
    pub into: BlockId,
}

/// Copies a prefix into the pools, while its request waits. [`TierEvent::Loaded`] has to follow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TierLoad {
    /// For its event.
    pub id: CopyId,
    /// In the order in which they are of use.
    pub blocks: Vec<BlockLoad>,
    /// After so long it has to end with what has arrived, even if a disk hangs.
    pub patience: Duration,
}

/// Something to do beside the steps. A tier takes its evictions and stores in the order given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TierAction {
    /// From a pool or the host tier into a tier.
    Store(TierStore),
    /// From tiers into the pools.
    Load(TierLoad),
    /// Removes blocks from a tier. No event follows.
    Evict(Tier, Vec<StoredBlock>),
}

/// How one block of a load has fared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadOutcome {
    /// It passed its check, and is in the pool.
    Arrived,
    /// It is missing, unreadable or wrong. The manager evicts it from its tier.
    Damaged,
    /// The load ended before it was in the pool.
    Skipped,
}

/// The end of an action, or of a part of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TierEvent {
    /// A store reads no block of a pool any more. This must not wait for a disk.
    Read(CopyId),
    /// A store has ended.
    Stored {
        /// The store.
        id: CopyId,
        /// For each of its blocks, whether the tier has it. Nothing is left of the others.
        is_stored: Vec<bool>,
        /// Whether any failed for lack of room on the disk. Other failures cost no block that is stored already.
        is_full: bool,
    },
    /// A load has ended, and writes nothing more.
    Loaded {
        /// The load.
        id: CopyId,
        /// For each of its blocks.
        outcomes: Vec<LoadOutcome>,
        /// The time spent on each tier's blocks, without any wait behind other loads.
        times: PerTier<Duration>,
    },
}

/// How a tier is used, and what it has done since the node started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TierUse {
    /// Its size in bytes, or 0 if the node has no such tier.
    pub size: u64,
    /// The bytes that its blocks take.
    pub used: u64,
    /// Bytes that were stored in it.
    pub stored_bytes: u64,
    /// Bytes that were loaded from it.
    pub loaded_bytes: u64,
    /// Tokens of the primary group among those.
    pub loaded_tokens: u64,
    /// Tokens that it had, and that were computed since that was faster.
    pub declined_tokens: u64,
    /// Blocks that could not be stored.
    pub failed_stores: u64,
    /// Blocks that were found damaged or missing.
    pub damaged_blocks: u64,
}

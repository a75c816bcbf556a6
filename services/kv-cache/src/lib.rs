//! The KV cache manager: cache groups, their block pools, prefix caching, reservations for imports,
//! the progress of a handoff, and the index of the tiers below the pools.
//!
//! Internal to Tandem. It holds block ids and no data. It does not know which model owns a group, and
//! knows no I/O, clock or device.

mod block_pool;
mod block_table;
mod eviction_queue;
mod group;
mod handoff;
mod manager;
pub mod pool_sizes;
mod prefix_load;
mod snapshots;
#[cfg(test)]
mod tests;
pub mod tiers;
mod window;
#[cfg(test)]
mod window_tests;

pub use block_pool::PoolUse;
pub use block_table::BlockTable;
pub use group::{CacheGroup, CacheLayout, Retention, SlidingWindow, null_block};
pub use handoff::{Handoff, HandoffRole, Misplaced, TransferProgress};
pub use manager::{KvCacheManager, NoRoom, PullReservation, SequenceBlocks};
pub use prefix_load::{HeldPrefix, LoadPlan, LoadedPrefix};

//! NCCL: a communicator between two nodes for handoffs, and one among a node's ranks for collectives.

mod group;
mod library;
mod pair;

pub use self::group::for_ranks;
pub(super) use self::group::{Buffers, Kind, NcclGroup};
pub use self::library::{Id, Nccl};
pub use self::pair::PairCommunicator;

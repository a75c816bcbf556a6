//! The right to write a reservation's blocks.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tandem_domain::{BlockId, PerGroup};
use tandem_kernels::KvStore;
use tandem_kv_cache::{Handoff, TransferProgress};
use tokio_util::sync::CancellationToken;

use crate::piece::Part;
use crate::{Pool, TransferError};

/// The receiver can take this right back at any moment, without the sender's help.
pub struct RecvLease {
    /// The host writes only under this lock. It is first, so that a queue pair goes before the pools.
    state: Mutex<State>,
    pub(crate) pools: PerGroup<Pool>,
    /// Counts what all of the node's transfers move.
    node_bytes: Arc<AtomicU64>,
    pub(crate) handoff: Handoff,
    pub(crate) revoked: CancellationToken,
}

struct State {
    progress: TransferProgress,
    bytes: u64,
    /// Whatever lets the sender write by itself.
    opening: Option<Box<dyn Any + Send>>,
}

impl RecvLease {
    pub(crate) fn new(pools: PerGroup<Pool>, node_bytes: Arc<AtomicU64>, handoff: Handoff) -> Self {
        let layers = pools.map(|_, pool| pool.store.shape().layers);
        let progress = TransferProgress::new(&layers, &handoff.computed, &handoff.goal);
        let state = Mutex::new(State { progress, bytes: 0, opening: None });
        Self { pools, node_bytes, handoff, revoked: CancellationToken::new(), state }
    }

    /// Once this returns, nothing more is written. Gives the leading tokens that are complete in
    /// every layer, and the bytes that arrived.
    pub fn revoke(&self) -> (PerGroup<usize>, u64) {
        let mut state = self.state.lock();
        self.revoked.cancel();
        state.opening = None;
        (state.progress.tokens(), state.bytes)
    }

    /// Whether every required group is there.
    pub(crate) fn is_complete(&self) -> bool {
        let state = self.state.lock();
        let mut pools = self.pools.iter();
        pools.all(|(group, pool)| !pool.is_required || state.progress.is_complete(group))
    }

    /// Keeps `opening` until the receive lease is revoked. Dropping it has to stop the sender's writes.
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    pub(crate) fn hold(&self, opening: impl Any + Send) -> Result<(), TransferError> {
        let mut state = self.state.lock();
        if self.revoked.is_cancelled() {
            return Err(TransferError::Revoked);
        }
        state.opening = Some(Box::new(opening));
        Ok(())
    }

    /// Lends the blocks of a part, if it is the next of its layer. They do not count as written.
    pub(crate) fn access<R>(
        &self,
        part: &Part,
        write: impl FnOnce(&dyn KvStore, &[BlockId]) -> Result<R, TransferError>,
    ) -> Result<R, TransferError> {
        self.lend(&self.state.lock(), part, write)
    }

    /// Lends a part's blocks, which count as arrived if `finish` succeeds.
    pub(crate) fn complete(
        &self,
        part: &Part,
        finish: impl FnOnce(&dyn KvStore, &[BlockId]) -> Result<(), TransferError>,
    ) -> Result<(), TransferError> {
        let mut state = self.state.lock();
        let bytes = self.lend(&state, part, |store, blocks| {
            finish(store, blocks).map(|()| (blocks.len() * store.page_bytes()) as u64)
        })?;
        state.progress.accept(part.group, part.layer, part.places.clone())?;
        state.bytes += bytes;
        self.node_bytes.fetch_add(bytes, Ordering::Relaxed);
        Ok(())
    }

    fn lend<R>(
        &self,
        state: &State,
        Part { group, layer, places }: &Part,
        write: impl FnOnce(&dyn KvStore, &[BlockId]) -> Result<R, TransferError>,
    ) -> Result<R, TransferError> {
        if self.revoked.is_cancelled() {
            return Err(TransferError::Revoked);
        }
        state.progress.expect(*group, *layer, places.clone())?;
        write(&*self.pools[*group].store, &self.handoff.blocks[*group][places.clone()])
    }
}

//! The right to write a reservation's blocks.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tandem_domain::{BlockId, GroupId, PerGroup};
use tandem_kernels::KvStore;
use tandem_kv_cache::{Handoff, TransferProgress};
use tandem_proto::internal::Route;
use tokio_util::sync::CancellationToken;

use crate::link::violation;
use crate::piece::Part;
use crate::route::{Views, views};
use crate::{Pool, TransferError};

/// The receiver can take this right back at any moment, without the sender's help.
pub struct RecvLease {
    /// Empty until the sender has said which heads its ranks have. It is first, so that the routes'
    /// queue pairs go before the pools.
    routes: Mutex<Vec<Arc<RouteLease>>>,
    pools: PerGroup<Pool>,
    /// Counts what all of the node's transfers move.
    node_bytes: Arc<AtomicU64>,
    pub(crate) handoff: Arc<Handoff>,
    pub(crate) revoked: CancellationToken,
}

/// The part of a receive lease that one route writes.
pub(crate) struct RouteLease {
    /// The host writes only under this lock. It is first, so that a queue pair goes before the pools.
    state: Mutex<State>,
    pub views: Views,
    node_bytes: Arc<AtomicU64>,
    pub handoff: Arc<Handoff>,
    revoked: CancellationToken,
    /// A card has all of them registered, and they have to outlive its queue pairs.
    _pools: PerGroup<Pool>,
}

struct State {
    progress: TransferProgress,
    bytes: u64,
    /// Whatever lets the sender write by itself.
    opening: Option<Box<dyn Any + Send>>,
}

impl RecvLease {
    pub(crate) fn new(pools: PerGroup<Pool>, node_bytes: Arc<AtomicU64>, handoff: Handoff) -> Self {
        let handoff = Arc::new(handoff);
        Self {
            routes: Mutex::default(),
            pools,
            node_bytes,
            handoff,
            revoked: CancellationToken::new(),
        }
    }

    fn no_progress(&self) -> TransferProgress {
        let layers = self.pools.map(|_, pool| pool.layers());
        TransferProgress::new(&layers, &self.handoff.computed, &self.handoff.goal)
    }

    /// Divides it among the routes of its transfer, all at once, so that a token counts only when every
    /// route has brought its heads.
    pub(crate) fn divide(&self, routes: &[Route]) -> Result<Vec<Arc<RouteLease>>, TransferError> {
        let of_route = |route: &Route| {
            Ok(Arc::new(RouteLease {
                state: Mutex::new(State { progress: self.no_progress(), bytes: 0, opening: None }),
                views: views(&self.pools, route.receiver, route)?,
                node_bytes: Arc::clone(&self.node_bytes),
                handoff: Arc::clone(&self.handoff),
                revoked: self.revoked.clone(),
                _pools: self.pools.clone(),
            }))
        };
        let leases = routes.iter().map(of_route).collect::<Result<Vec<_>, TransferError>>()?;
        let mut own = self.routes.lock();
        if !own.is_empty() {
            return Err(violation("a second transfer for one request"));
        }
        own.clone_from(&leases);
        Ok(leases)
    }

    pub(crate) fn route(&self, index: usize) -> Option<Arc<RouteLease>> {
        self.routes.lock().get(index).cloned()
    }

    /// Once this returns, nothing more is written. Gives the leading tokens that are complete in
    /// every layer of every rank, and the bytes that arrived.
    ///
    /// It waits for copies that are under way, and for a card to destroy queue pairs, so it is not for
    /// the engine's thread.
    pub fn revoke(&self) -> (PerGroup<usize>, u64) {
        self.revoked.cancel();
        let mut bytes = 0;
        for route in &*self.routes.lock() {
            let mut state = route.state.lock();
            bytes += state.bytes;
            let opening = state.opening.take();
            // The route's task may be about to take this lock, on one of the runtime's few threads.
            drop(state);
            drop(opening);
        }
        (self.tokens(), bytes)
    }

    fn tokens(&self) -> PerGroup<usize> {
        let routes = self.routes.lock();
        self.no_progress().tokens().map(|group, held| {
            let carriers = routes.iter().filter(|route| route.views[group].is_some());
            carriers.map(|route| route.state.lock().progress.tokens()[group]).min().unwrap_or(*held)
        })
    }

    /// Whether every required group is there.
    pub(crate) fn is_complete(&self) -> bool {
        let tokens = self.tokens();
        let is_there = |group: GroupId| tokens[group] == self.handoff.goal[group];
        self.pools.iter().all(|(group, pool)| !pool.is_required || is_there(group))
    }
}

impl RouteLease {
    /// Keeps `opening` until the receive lease is revoked. Dropping it has to stop the sender's writes.
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    pub fn hold(&self, opening: impl Any + Send) -> Result<(), TransferError> {
        let mut state = self.state.lock();
        if self.revoked.is_cancelled() {
            return Err(TransferError::Revoked);
        }
        state.opening = Some(Box::new(opening));
        Ok(())
    }

    /// Lends the blocks of a part, if it is the next of its layer. They do not count as written.
    pub fn access<R>(
        &self,
        part: &Part,
        write: impl FnOnce(&dyn KvStore, &[BlockId]) -> Result<R, TransferError>,
    ) -> Result<R, TransferError> {
        self.lend(&self.state.lock(), part, write)
    }

    /// Lends a part's blocks, which count as arrived if `finish` succeeds.
    pub fn complete(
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
        part: &Part,
        write: impl FnOnce(&dyn KvStore, &[BlockId]) -> Result<R, TransferError>,
    ) -> Result<R, TransferError> {
        if self.revoked.is_cancelled() {
            return Err(TransferError::Revoked);
        }
        state.progress.expect(part.group, part.layer, part.places.clone())?;
        write(self.store(part)?, &self.handoff.blocks[part.group][part.places.clone()])
    }

    /// The size of a part's pages, whether or not it is the next of its layer.
    pub fn page_bytes(&self, part: &Part) -> Result<usize, TransferError> {
        Ok(self.store(part)?.page_bytes())
    }

    fn store(&self, part: &Part) -> Result<&dyn KvStore, TransferError> {
        let view = self.views.get(part.group).and_then(Option::as_ref);
        let view = view.filter(|view| view.first_head == part.first_head);
        let view =
            view.ok_or_else(|| violation("a piece of heads that its route does not carry"))?;
        Ok(&*view.store)
    }
}

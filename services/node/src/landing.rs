//! The right to write a reservation's blocks, and how a node in the same process gets it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use tandem_domain::{BlockId, ModelKind, NodeId, PerModel, SeqId};
use tandem_kernels::{DeviceError, KvStore};
use tandem_proto::internal::Ticket;
use tandem_scheduler::{Handoff, Ledger};
use tandem_transfer::Pages;
use tokio_util::sync::CancellationToken;

use crate::shared::Shared;

#[derive(Debug, thiserror::Error)]
pub enum LandingError {
    #[error("the request is no longer waiting for KV")]
    Revoked,
    #[error(transparent)]
    Misplaced(#[from] tandem_scheduler::Misplaced),
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// The worker can take this right back at any moment, without the sender's help.
pub struct Landing {
    shared: Arc<Shared>,
    pub handoff: Handoff,
    /// What has been written, in tokens and bytes. Writes happen under this lock.
    written: Mutex<(Ledger, u64)>,
    pub revoked: CancellationToken,
}

impl Landing {
    pub fn new(shared: Arc<Shared>, handoff: Handoff) -> Self {
        let written = Mutex::new((Ledger::new(shared.layers(), handoff.computed, handoff.goal), 0));
        Self { shared, handoff, written, revoked: CancellationToken::new() }
    }

    /// Once this returns, nothing more is written. Gives the leading tokens that are complete in
    /// every layer, and the bytes that arrived.
    pub fn revoke(&self) -> (PerModel<usize>, u64) {
        let written = self.written.lock();
        self.revoked.cancel();
        (written.0.tokens(), written.1)
    }

    /// Whether all the target's KV is there.
    pub fn is_complete(&self) -> bool {
        self.written.lock().0.is_complete(ModelKind::Target)
    }

    /// Writes pages that came over a link.
    pub fn write(
        &self,
        Pages { model, layer, places, bytes }: Pages<'_>,
    ) -> Result<(), LandingError> {
        self.land((model, layer), places, |store, blocks| store.write(layer, blocks, bytes))
            .map(drop)
    }

    /// Whether the target's pages can come from `source` by device copy.
    pub fn reaches(&self, source: &dyn KvStore) -> bool {
        self.shared.pools.target.as_ref().is_some_and(|pool| pool.store.reaches(source))
    }

    /// Copies the blocks at `places` in a sender's `table`, and returns their bytes.
    pub fn copy(
        &self,
        (model, layer): (ModelKind, usize),
        source: &dyn KvStore,
        table: &[BlockId],
        places: Range<usize>,
    ) -> Result<u64, LandingError> {
        let from = (source, &table[places.clone()]);
        self.land((model, layer), places, |store, blocks| store.copy(layer, blocks, from))
    }

    fn land(
        &self,
        (model, layer): (ModelKind, usize),
        places: Range<usize>,
        write: impl FnOnce(&dyn KvStore, &[BlockId]) -> Result<(), DeviceError>,
    ) -> Result<u64, LandingError> {
        let mut written = self.written.lock();
        let pool = self.shared.pools[model].as_ref().filter(|_| !self.revoked.is_cancelled());
        let store = &*pool.ok_or(LandingError::Revoked)?.store;
        // Pages count only once they are there, since a copy can fail by the sender's fault.
        let mut ledger = written.0.clone();
        ledger.accept(model, layer, places.clone())?;
        write(store, &self.handoff.blocks[model][places.clone()])?;
        let bytes = (places.len() * store.page_bytes()) as u64;
        *written = (ledger, written.1 + bytes);
        self.shared.kv_bytes.fetch_add(bytes, Ordering::Relaxed);
        Ok(bytes)
    }
}

/// A ticket's node and sequence.
type Key = (String, u64);

/// Nodes in one process. Where their devices reach each other, KV goes by device copy, and their
/// connection carries only the grant and the confirmation.
#[derive(Clone, Default)]
pub struct Neighbours(Arc<Mutex<HashMap<Key, Arc<Landing>>>>);

/// Keeps a landing open to the neighbours.
pub(crate) struct Opening<'a>(&'a Neighbours, Key);

impl Neighbours {
    pub(crate) fn open(&self, node: &NodeId, seq: SeqId, landing: &Arc<Landing>) -> Opening<'_> {
        let key = (node.0.clone(), seq.0);
        self.0.lock().insert(key.clone(), Arc::clone(landing));
        Opening(self, key)
    }

    pub(crate) fn find(&self, ticket: &Ticket) -> Option<Arc<Landing>> {
        self.0.lock().get(&(ticket.node.clone(), ticket.seq)).cloned()
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

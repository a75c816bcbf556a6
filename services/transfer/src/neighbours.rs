//! Lets nodes in one process copy from device to device.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_proto::internal::Ticket;

use crate::RecvLease;

/// The open receive leases of a process, by ticket.
#[derive(Clone, Default)]
pub struct Neighbours(Arc<Mutex<HashMap<Ticket, Arc<RecvLease>>>>);

/// Keeps a receive lease open to the neighbours.
pub(crate) struct Opening(Neighbours, Ticket);

impl Neighbours {
    pub(crate) fn open(&self, ticket: &Ticket, recv_lease: &Arc<RecvLease>) -> Opening {
        self.0.lock().insert(ticket.clone(), Arc::clone(recv_lease));
        Opening(self.clone(), ticket.clone())
    }

    pub(crate) fn find(&self, ticket: &Ticket) -> Option<Arc<RecvLease>> {
        self.0.lock().get(ticket).cloned()
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

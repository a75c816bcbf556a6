//! What carries the collectives of ranks on GPUs, and one such call as plain data.

use std::sync::Arc;

use super::driver::{Memory, Stream};
use super::nccl::{Buffers, Kind, NcclGroup};
use crate::mailboxes::Mailboxes;
use crate::{Communicator, DeviceError, Transport};

/// The transport of a group of GPU queues.
pub enum Link {
    /// Each rank has a GPU of its own.
    Nccl(NcclGroup),
    /// The ranks share a GPU, which NCCL refuses, so their data passes through the host. It serves checks.
    Host(Mailboxes),
}

impl Transport for Link {
    fn abort(&self) {
        if let Self::Nccl(group) = self {
            group.abort();
        }
    }

    fn is_capturable(&self) -> bool {
        matches!(self, Self::Nccl(_))
    }
}

/// One rank's part in a collective of NCCL.
#[derive(Clone)]
pub struct Call {
    communicator: Communicator<Link>,
    kind: Kind,
    buffers: Buffers,
}

/// A queue belongs to one group, so the communicator says nothing more.
impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, self.buffers) == (other.kind, other.buffers)
    }
}

/// The bytes that a rank sends and that it receives, if each sends it so many.
pub fn sizes(kind: Kind, bytes: usize, width: usize) -> [usize; 2] {
    match kind {
        Kind::AllGather => [bytes, width * bytes],
        Kind::AllToAll => [width * bytes, width * bytes],
        Kind::SumWords => [bytes, bytes],
    }
}

impl Call {
    /// Whoever starts it keeps the memory alive until it is done.
    pub fn new(
        communicator: &Communicator<Link>,
        kind: Kind,
        send: &Arc<Memory>,
        receive: &Arc<Memory>,
        bytes: usize,
    ) -> Self {
        let [sent, received] = sizes(kind, bytes, communicator.width());
        let buffers = Buffers { send: send.at(0, sent), receive: receive.at(0, received), bytes };
        Self { communicator: communicator.clone(), kind, buffers }
    }

    fn group(&self) -> &NcclGroup {
        match self.communicator.transport() {
            Link::Nccl(group) => group,
            Link::Host(_) => unreachable!("collectives through the host are not recorded"),
        }
    }

    pub fn start(&self, stream: &Stream) -> Result<(), DeviceError> {
        // NCCL connects on first use, and a call that waits there for a failed rank could not be aborted.
        self.communicator.barrier()?;
        // SAFETY: `new` has checked the ranges, and the queue keeps their memory alive.
        unsafe { self.group().start(self.communicator.rank(), self.kind, self.buffers, stream) }
    }

    /// Starts a graph that has this call, unless the communicator is aborted.
    pub fn replay(
        &self,
        start: impl FnOnce() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        self.communicator.check()?;
        self.group().while_alive(self.communicator.rank(), |_| start())
    }
}

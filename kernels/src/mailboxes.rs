//! An exchange between ranks through the host's memory.

use parking_lot::RwLock;

use crate::{Communicator, DeviceError, Transport};

/// Two buffers for each rank, which exchanges take in turn. A rank can fill its next while slower ones
/// still read its last, so an exchange needs only one barrier.
pub struct Mailboxes(Vec<[RwLock<Vec<f32>>; 2]>);

impl Transport for Mailboxes {}

impl Mailboxes {
    pub(crate) fn new(width: usize) -> Self {
        Self((0..width).map(|_| Default::default()).collect())
    }

    /// `fill` writes this rank's `len` values, and `read` then gets those of every rank. A mailbox keeps
    /// its largest size, so values past those that a rank wrote are stale.
    pub(crate) fn exchange<R>(
        &self,
        communicator: &Communicator<impl Transport>,
        len: usize,
        fill: impl FnOnce(&mut [f32]) -> Result<(), DeviceError>,
        read: impl FnOnce(&[&[f32]]) -> R,
    ) -> Result<R, DeviceError> {
        communicator.check()?;
        let turn = communicator.barriers() % 2;
        let mut own = self.0[communicator.rank()][turn].write();
        if own.len() < len {
            own.resize(len, 0.0);
        }
        fill(&mut own[..len])?;
        drop(own);
        communicator.barrier()?;
        let guards = Vec::from_iter(self.0.iter().map(|buffers| buffers[turn].read()));
        Ok(read(&Vec::from_iter(guards.iter().map(|values| &values[..]))))
    }
}

/// Sets `out` to the values from `first` on, of which at most one rank has any but zero.
pub fn merge_into(out: &mut [f32], first: usize, of_ranks: &[&[f32]]) {
    out.fill(0.0);
    for values in of_ranks {
        for (out, value) in out.iter_mut().zip(&values[first..]) {
            *out = f32::from_bits(out.to_bits() | value.to_bits());
        }
    }
}

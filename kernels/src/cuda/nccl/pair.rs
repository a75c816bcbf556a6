//! A communicator between two nodes. No call blocks, since the peer may be gone.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use cudarc::nccl::sys::{ncclComm_t, ncclConfig_t, ncclDataType_t, ncclUniqueId};

use super::library::{Id, Nccl, OLDEST, SUCCESS};

/// One of two ranks. It stays on the thread that made it, and dropping it aborts whatever it does.
pub struct PairCommunicator {
    nccl: &'static Nccl,
    raw: ncclComm_t,
    rank: usize,
}

impl PairCommunicator {
    /// Starts to join, on the current GPU. Rank 0 sends, and rank 1 receives.
    pub fn start(nccl: &'static Nccl, id: Id, rank: usize) -> Result<Self, String> {
        const UNSET: c_int = c_int::MIN;
        let mut config = ncclConfig_t {
            // Without the padding, which later releases would read as their next field.
            size: std::mem::offset_of!(ncclConfig_t, splitShare) + size_of::<c_int>(),
            magic: 0xcafe_beef,
            version: OLDEST as u32,
            blocking: 0,
            cgaClusterSize: UNSET,
            minCTAs: UNSET,
            // Each takes a multiprocessor from the model while it waits.
            maxCTAs: 4,
            netName: std::ptr::null(),
            splitShare: UNSET,
        };
        let mut made = Self { nccl, raw: null_mut(), rank };
        let id = id.map(|byte| byte as c_char);
        // SAFETY: it writes one pointer, and copies the configuration.
        let result = unsafe {
            (nccl.init)(&mut made.raw, 2, ncclUniqueId { internal: id }, rank as c_int, &mut config)
        };
        nccl.judge(result).map(|_| made)
    }

    /// Whether the last call has finished. No other may be made before that.
    pub fn is_ready(&self) -> Result<bool, String> {
        let mut state = SUCCESS;
        // SAFETY: the communicator is alive, and it writes one number.
        self.nccl.judge(unsafe { (self.nccl.state)(self.raw, &mut state) })?;
        self.nccl.judge(state)
    }

    /// Starts to send or to receive. It is on the stream once the communicator is ready again.
    ///
    /// # Safety
    /// The memory and the stream have to outlive the communicator.
    pub unsafe fn start_move(
        &self,
        [memory, stream]: [*mut c_void; 2],
        bytes: usize,
    ) -> Result<(), String> {
        let start = if self.rank == 0 { self.nccl.send } else { self.nccl.receive };
        let peer = 1 - self.rank as c_int;
        // SAFETY: the communicator is alive, and the caller vouches for the rest.
        self.nccl
            .judge(unsafe {
                start(memory, bytes, ncclDataType_t::ncclUint8, peer, self.raw, stream)
            })
            .map(drop)
    }
}

impl Drop for PairCommunicator {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: it is not used again. Unlike destroying it, this does not wait for the peer.
            unsafe { (self.nccl.abort)(self.raw) };
        }
    }
}

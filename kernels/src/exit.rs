//! Ending a process whose threads may be using a GPU.
//!
//! A normal exit runs the exit handlers of NVIDIA's libraries. They destroy state that those threads
//! still use, so the process may crash or hang instead of ending with its status.

use std::ffi::c_int;

/// Ends the process without running exit handlers or flushing buffers.
pub fn immediately(status: u8) -> ! {
    // SAFETY: POSIX has this function with this signature, and it touches no memory of the process.
    unsafe extern "C" {
        safe fn _exit(status: c_int) -> !;
    }
    _exit(status.into())
}

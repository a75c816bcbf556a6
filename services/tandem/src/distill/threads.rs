//! candle takes its numbers of threads from the environment alone.
//!
//! Without them it reads `/proc/cpuinfo` for every GEMM, heeds neither `--threads` nor a cgroup's
//! quota, and spins on a pool of its own beside the one that trains.

use crate::restart;

/// Starts this program anew with those set. Returns if they are set already, or if that fails, which costs
/// only speed.
pub fn restart_for_candle(threads: usize) {
    let wanted = [("RAYON_NUM_THREADS", threads), ("CANDLE_NUM_THREADS", 1)];
    let _ = restart::with_defaults(&wanted.map(|(name, count)| (name, count.to_string())));
}

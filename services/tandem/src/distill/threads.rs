//! candle takes its numbers of threads from the environment alone.
//!
//! Without them it reads `/proc/cpuinfo` for every GEMM, heeds neither `--threads` nor a cgroup's
//! quota, and spins on a pool of its own beside the one that trains.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Starts this program anew with those set, which is the one safe way to change an environment. Returns
/// if they are set already, or if that fails, which costs only speed.
pub fn restart_for_candle(threads: usize) {
    let wanted = [("RAYON_NUM_THREADS", threads), ("CANDLE_NUM_THREADS", 1)];
    let unset = Vec::from_iter(wanted.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    if let (Ok(program), false) = (env::current_exe(), unset.is_empty()) {
        let variables = unset.into_iter().map(|(name, count)| (name, count.to_string()));
        let _ = Command::new(program).args(env::args_os().skip(1)).envs(variables).exec();
    }
}

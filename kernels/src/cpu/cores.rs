//! Keeps a pool's threads off each other's cores, without pinning any.
//!
//! Linux may wake a worker on the core of the thread that woke it, and leave both there for
//! hundreds of milliseconds while another core idles.

/// The core that this thread is on.
#[cfg(target_os = "linux")]
pub fn current() -> Option<usize> {
    Some(rustix::thread::sched_getcpu())
}

/// Moves this thread to any other core that it may use, and leaves it as free as it was.
#[cfg(target_os = "linux")]
pub fn leave(core: usize) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let Some(allowed) = sched_getaffinity(None).ok().filter(|_| core < CpuSet::MAX_CPU) else {
        return;
    };
    let mut others = allowed;
    others.unset(core);
    if sched_setaffinity(None, &others).is_ok() {
        let _ = sched_setaffinity(None, &allowed);
    }
}

#[cfg(not(target_os = "linux"))]
pub fn current() -> Option<usize> {
    None
}

#[cfg(not(target_os = "linux"))]
pub fn leave(_core: usize) {}

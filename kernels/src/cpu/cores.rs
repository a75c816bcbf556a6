//! Keeps a pool's threads off each other's cores, without pinning any to one.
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

/// The cores that this thread may use.
#[cfg(target_os = "linux")]
pub fn allowed() -> Vec<usize> {
    use rustix::thread::{CpuSet, sched_getaffinity};
    let set = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|core| set.is_set(*core)).collect()
}

/// Keeps this thread to some of the [`allowed`] cores.
#[cfg(target_os = "linux")]
pub fn bind(cores: &[usize]) {
    let mut set = rustix::thread::CpuSet::new();
    cores.iter().for_each(|core| set.set(*core));
    let _ = rustix::thread::sched_setaffinity(None, &set);
}

#[cfg(not(target_os = "linux"))]
pub fn allowed() -> Vec<usize> {
    Vec::new()
}

#[cfg(not(target_os = "linux"))]
pub fn bind(_cores: &[usize]) {}

#[cfg(not(target_os = "linux"))]
pub fn current() -> Option<usize> {
    None
}

#[cfg(not(target_os = "linux"))]
pub fn leave(_core: usize) {}

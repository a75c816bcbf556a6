//! The host's allocator.

/// Keeps the process from holding much memory that it has freed. Call it before any thread starts.
///
/// By default glibc has eight heaps for each core, and puts blocks of up to 32 MiB in them. Each heap
/// keeps the largest request that passed through it, so a router takes twice the memory that it uses.
pub fn limit_retained_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::c_int;

        const M_MMAP_THRESHOLD: c_int = -3;
        const M_ARENA_MAX: c_int = -8;
        // SAFETY: glibc has this function with this signature, and it only sets a parameter, under a lock.
        unsafe extern "C" {
            safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        }
        let cores = std::thread::available_parallelism().map_or(1, std::num::NonZero::get);
        mallopt(M_MMAP_THRESHOLD, 512 << 10);
        mallopt(M_ARENA_MAX, cores.max(2) as c_int);
    }
}

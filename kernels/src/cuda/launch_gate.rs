//! Keeps the calls that wait for whole GPUs apart from the launches of collectives.
//!
//! Freeing memory waits for the kernels of a GPU and of its peers, and holds up that GPU's launches meanwhile.
//! If only some ranks had launched a collective, it would wait for their kernels, and they for the launches
//! that it holds up.

use parking_lot::{Condvar, Mutex};

/// The one for all GPUs of the process.
pub static LAUNCH_GATE: LaunchGate = LaunchGate::new();

const LAUNCHES: usize = 0;
const FREES: usize = 1;

/// Admits any number of launches, or any number of frees. Frees go first.
pub struct LaunchGate {
    /// The launches that are under way, and the frees that are under way or waiting.
    counts: Mutex<[usize; 2]>,
    changed: Condvar,
}

/// A launch or a free, until it is dropped.
pub struct Admission<'a> {
    gate: &'a LaunchGate,
    kind: usize,
}

impl LaunchGate {
    const fn new() -> Self {
        Self { counts: Mutex::new([0; 2]), changed: Condvar::new() }
    }

    /// To be held from before the first rank launches a collective until the last one has.
    pub fn admit_launch(&self) -> Admission<'_> {
        let counts = &mut self.counts.lock();
        self.changed.wait_while(counts, |counts| counts[FREES] > 0);
        counts[LAUNCHES] += 1;
        Admission { gate: self, kind: LAUNCHES }
    }

    /// Frees do not wait for each other, since one may be the abort of the kernel that another waits for.
    pub fn admit_free(&self) -> Admission<'_> {
        let counts = &mut self.counts.lock();
        counts[FREES] += 1;
        self.changed.wait_while(counts, |counts| counts[LAUNCHES] > 0);
        Admission { gate: self, kind: FREES }
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.gate.counts.lock()[self.kind] -= 1;
        self.gate.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn launches_and_frees_never_overlap_but_frees_do() {
        let gate = &LaunchGate::new();
        drop([gate.admit_free(), gate.admit_free()]);
        let inside = &[0, 0].map(AtomicUsize::new);
        std::thread::scope(|scope| {
            for kind in [LAUNCHES, LAUNCHES, FREES, FREES] {
                scope.spawn(move || {
                    for _ in 0..200 {
                        let _admission =
                            if kind == FREES { gate.admit_free() } else { gate.admit_launch() };
                        inside[kind].fetch_add(1, SeqCst);
                        std::thread::yield_now();
                        assert_eq!(inside[1 - kind].load(SeqCst), 0);
                        inside[kind].fetch_sub(1, SeqCst);
                    }
                });
            }
        });
    }
}

//! Checks kernel variants against the plain kernel's bits, and times them.
//!
//! A variant may fault or hang, so this runs in a process of its own, which says what it is about to
//! launch. It stops at the first variant that fails, since that one may have spoiled the GPU's memory.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::launch::arguments;
use super::program::Program;
use super::rows::Rows;
use super::tiling_choice::{ATTENTION_BUCKETS, Allowed, Choice, Problem, Tuning, VariantPolicy};
use super::tuning_workloads::{self, Use, Workload};
use super::variants::{self, Variants};
use super::{Cuda, TOLERANCE};
use crate::conformance::{self, Failure};
use crate::{DeviceError, KernelVariant, Queue, TiledOperation};

/// For work whose length is not known beforehand, such as compiling.
pub const LONG_DEADLINE: Duration = Duration::from_secs(300);
/// A variant gets this long, and so many times what the plain kernel took.
const LEAST_DEADLINE: Duration = Duration::from_secs(5);
const DEADLINE_FACTOR: u32 = 100;

/// A timing is the least of so many replays, or of as many as start within this much of the GPU's time.
const MOST_REPLAYS: usize = 5;
const REPLAY_TIME: Duration = Duration::from_millis(2);

/// What a tuner reports as it goes.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub enum TunerEvent {
    /// Until the next event, any failure is this variant's.
    Trying {
        operation: TiledOperation,
        variant: String,
        deadline: Duration,
    },
    /// The variant that was being tried has ended.
    Tried,
    Chose(Choice),
    /// The rest of a problem is left out, for this reason.
    Skipped(String),
    /// The last event, with its cause.
    Failed(String),
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("its bits differ from the plain kernel's in a step of {0} rows")]
    OtherBits(usize),
    #[error(transparent)]
    Check(#[from] Failure),
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// Finds the choice for each problem at each of its row counts. Returns whether the GPU can still be used.
pub fn tune(cuda: &Cuda, work: &[(Problem, Vec<usize>)], report: &dyn Fn(TunerEvent)) -> bool {
    for (problem, buckets) in work {
        // A queue of its own, which takes its memory with it.
        let tuned = cuda
            .fork()
            .map_err(Error::from)
            .and_then(|cuda| Tuner { cuda: &cuda, problem, report }.tune(buckets));
        match tuned {
            Ok(()) => {}
            Err(
                Error::Device(error @ DeviceError::OutOfMemory { .. })
                | Error::Check(Failure::Device(error @ DeviceError::OutOfMemory { .. })),
            ) => report(TunerEvent::Skipped(error.to_string())),
            Err(error) => {
                let cause = match error {
                    // Its usual advice, to restart the node, does not apply.
                    Error::Device(DeviceError::Fault { cause, .. })
                    | Error::Check(Failure::Device(DeviceError::Fault { cause, .. })) => cause,
                    error => error.to_string(),
                };
                report(TunerEvent::Failed(cause));
                return false;
            }
        }
    }
    true
}

/// The programs of the allowed variants.
fn programs(cuda: &Cuda, problem: &Problem) -> Variants<Program> {
    cuda.device.allowed(problem.operation(), variants::programs(problem, cuda.gpu().capability))
}

/// A hash of each row of each output.
type Hashes = Vec<u8>;

struct Tuner<'a> {
    cuda: &'a Cuda,
    problem: &'a Problem,
    report: &'a dyn Fn(TunerEvent),
}

impl Tuner<'_> {
    fn tune(&self, buckets: &[usize]) -> Result<(), Error> {
        let Self { cuda, problem, .. } = *self;
        let programs = programs(cuda, problem);
        // Side by side. If one fails, it is named below.
        let _ = cuda.load(&Vec::from_iter(programs.iter().map(|(_, program)| program.clone())));
        let mut allowed = Vec::<KernelVariant>::new();
        for (variant, program) in programs {
            self.attempt(&variant, LONG_DEADLINE, || Ok(cuda.load(&[program])?))?;
            if allowed.iter().all(|known| known.name != variant.name) {
                allowed.push(variant);
            }
        }
        let most_rows = buckets.iter().copied().fold(1, usize::max);
        let mut workload = tuning_workloads::new(cuda, problem, most_rows)?;
        let mut checked = HashSet::new();
        for &rows in buckets {
            let fastest = self.fastest(&mut *workload, &allowed, rows)?;
            if !fastest.is_plain && checked.insert(&fastest.name) {
                self.attempt(fastest, LONG_DEADLINE, || self.check_as_a_node_does(fastest))?;
            }
            let variant = fastest.name.clone();
            (self.report)(TunerEvent::Chose(Choice { problem: problem.clone(), rows, variant }));
        }
        Ok(())
    }

    fn fastest<'v>(
        &self,
        workload: &mut dyn Workload,
        allowed: &'v [KernelVariant],
        rows: usize,
    ) -> Result<&'v KernelVariant, Error> {
        let plain = allowed.iter().find(|variant| variant.is_plain).expect("it is always allowed");
        let start = Instant::now();
        let (mut least, want) = self.time(workload, plain, rows)?;
        let deadline = LEAST_DEADLINE + DEADLINE_FACTOR * start.elapsed();
        let same = |is_same: bool| is_same.then_some(()).ok_or(Error::OtherBits(rows));
        let sharing_rows = workload.sharing_rows(rows);
        let mut fastest = plain;
        for variant in allowed.iter().filter(|v| !v.is_plain && !v.is_hopeless(sharing_rows)) {
            let time = self.attempt(variant, deadline, || {
                let (time, got) = self.time(workload, variant, rows)?;
                same(got == want).map(|()| time)
            })?;
            if time < least {
                (least, fastest) = (time, variant);
            }
        }
        // Only the fastest is going to be launched, so only it has to pass in the other uses.
        if !fastest.is_plain {
            let want = self.run(workload, plain, rows, Use::Other)?;
            self.attempt(fastest, deadline, || {
                same(self.run(workload, fastest, rows, Use::Other)? == want)
            })?;
        }
        Ok(fastest)
    }

    /// Does work whose failure is the variant's. A failure of the plain kernel rejects nothing.
    fn attempt<T>(
        &self,
        variant: &KernelVariant,
        deadline: Duration,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        if !variant.is_plain {
            let operation = self.problem.operation();
            (self.report)(TunerEvent::Trying {
                operation,
                variant: variant.name.clone(),
                deadline,
            });
        }
        work().inspect(|_| (self.report)(TunerEvent::Tried))
    }

    /// Attention has more paths than a workload takes: trees, blocks and the edges of splits.
    fn check_as_a_node_does(&self, variant: &KernelVariant) -> Result<(), Error> {
        let Problem::Attention(heads, dtype) = *self.problem else { return Ok(()) };
        let choice =
            |rows| Choice { problem: self.problem.clone(), rows, variant: variant.name.clone() };
        let tuning =
            Tuning { choices: ATTENTION_BUCKETS.map(choice).into(), rejections: Vec::new() };
        let policy = &self.cuda.device.variant_policy;
        let of_node = VariantPolicy { tuning, allowed: Allowed::Chosen };
        let own = std::mem::replace(&mut *policy.write(), of_node);
        let checks = conformance::attention_checks(heads, dtype);
        let checked = checks.iter().try_for_each(|check| check.run(self.cuda, TOLERANCE));
        *policy.write() = own;
        Ok(checked?)
    }

    /// Replays the workload as a graph, as a step would.
    fn time(
        &self,
        workload: &mut dyn Workload,
        variant: &KernelVariant,
        rows: usize,
    ) -> Result<(Duration, Hashes), Error> {
        let cuda = self.cuda;
        let clock = || cuda.stream_context.lock().time;
        cuda.force_tiling(Some(&variant.name));
        workload.queue(rows, Use::Timed)?;
        cuda.build_graph()?;
        self.clear(workload)?;
        let start = clock();
        let mut least = Duration::MAX;
        for _ in 0..MOST_REPLAYS {
            let before = clock();
            workload.queue(rows, Use::Timed)?;
            cuda.wait(0)?;
            least = least.min(clock() - before);
            if clock() - start >= REPLAY_TIME {
                break;
            }
        }
        cuda.drop_graphs()?;
        Ok((least, self.hashes(workload)?))
    }

    fn run(
        &self,
        workload: &mut dyn Workload,
        variant: &KernelVariant,
        rows: usize,
        usage: Use,
    ) -> Result<Hashes, Error> {
        self.cuda.force_tiling(Some(&variant.name));
        self.clear(workload)?;
        workload.queue(rows, usage)?;
        self.hashes(workload)
    }

    /// Otherwise a variant that wrote nothing would pass with the results of the one before.
    fn clear(&self, workload: &dyn Workload) -> Result<(), DeviceError> {
        let stream_context = &mut *self.cuda.stream_context.lock();
        for out in workload.outputs() {
            stream_context.stream.fill((&out.memory, 0), out.len * row_bytes(out), 0)?;
        }
        stream_context.wait(0)
    }

    /// On the GPU, since the logits of a long step would take the host a second to fetch.
    fn hashes(&self, workload: &dyn Workload) -> Result<Hashes, Error> {
        let kernel = self.cuda.device.kernel(Program::hash_pages())?;
        let stream_context = &mut *self.cuda.stream_context.lock();
        let mut all = Hashes::new();
        for out in workload.outputs() {
            let ids = Vec::from_iter(0..out.len as u32);
            let list = stream_context.zeroed(size_of_val(&*ids))?;
            stream_context.write_bytes(&list, bytemuck::cast_slice(&ids))?;
            let mut hashes = vec![0; out.len * size_of::<u64>()];
            let to = stream_context.zeroed(hashes.len())?;
            let size = row_bytes(out) / 16;
            let grid = [out.len, size.next_multiple_of(32).min(kernel.threads as usize)];
            stream_context.record(&kernel, grid, arguments![&out.memory, size, &list, size, &to]);
            stream_context.read(&to, &mut hashes)?;
            all.extend(hashes);
        }
        Ok(all)
    }
}

fn row_bytes(rows: &Rows) -> usize {
    rows.stride() * rows.dtype.bytes()
}

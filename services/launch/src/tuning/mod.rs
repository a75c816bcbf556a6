//! Chooses a GPU's kernel variants: from the kernel cache, or else by timing them in a child process.

mod cache;
mod child;
mod supervisor;

use std::any::Any;
use std::time::Instant;

use tandem_checkpoint::{Checkpoint, ModelError, Rank};
use tandem_kernels::cuda::{Allowed, Cuda, Problem, Rejection, Tuning};
use tandem_kernels::{Device, Ops, Shapes};

use self::cache::Cache;
pub use self::cache::GpuLock;
use self::child::Job;
pub use self::child::run as run_child;

/// What the variants of some models have come to.
#[derive(Default)]
pub struct Outcome {
    /// Buckets of rows that have a choice.
    pub choices: usize,
    /// Of the operations that the models use.
    pub rejections: Vec<Rejection>,
    /// Why some buckets have no choice.
    pub shortfall: Option<String>,
}

/// The backend, if it has variants.
fn as_gpu<B: Ops>(backend: &B) -> Option<&Cuda> {
    (backend as &dyn Any).downcast_ref()
}

/// Tunes a GPU for serving these models, before they are loaded, and warns of all that went wrong.
pub fn tune_for_serving<B: Ops>(backend: &B, models: &[Shapes]) {
    let Some(gpu) = as_gpu(backend) else { return };
    let Outcome { rejections, shortfall, .. } = tune(backend, models, Allowed::Chosen);
    let name = gpu.gpu().name();
    for rejection in rejections {
        tracing::warn!(
            "on {name}, {rejection}; the plain kernel or another variant serves in its place, with the \
             same tokens; please report this with the output of `tandem doctor`"
        );
    }
    if let Some(cause) = shortfall {
        tracing::warn!(
            "{name} serves with the plain kernels, which are slower, where it could not check their \
             variants: {cause}"
        );
    }
}

/// As [`tune_for_serving`], for whole models in steps of up to so many rows.
pub fn tune_for_checkpoints<'a, B: Ops>(
    backend: &B,
    models: impl IntoIterator<Item = &'a Checkpoint>,
    rows: usize,
) -> Result<(), ModelError> {
    let shapes = models.into_iter().map(|model| model.shapes(Rank::ONLY, rows));
    tune_for_serving(backend, &shapes.collect::<Result<Vec<_>, _>>()?);
    Ok(())
}

/// Gives a GPU its choices for these models, at its precision of KV. Whatever fails, it can still be used.
pub fn tune<B: Ops>(backend: &B, models: &[Shapes], allowed: Allowed) -> Outcome {
    let Some(gpu) = as_gpu(backend) else { return Outcome::default() };
    let most_rows = models.iter().map(|model| model.rows).fold(1, usize::max);
    let mut problems = Problem::all(models, gpu.kv_dtype());
    problems.retain(|problem| gpu.has_variants(problem.operation()));
    let missing = |known: &Tuning| {
        let buckets = |problem: &Problem| {
            let mut buckets = problem.buckets(most_rows);
            buckets.retain(|rows| !known.has(problem, *rows));
            (!buckets.is_empty()).then(|| (problem.clone(), buckets))
        };
        Vec::from_iter(problems.iter().filter_map(buckets))
    };

    let cache = Cache::of(gpu);
    let mut known = gpu.tuning();
    known.merge(cache.read());
    let mut shortfall = None;
    if !missing(&known).is_empty() {
        let _alone = cache.lock_exclusive();
        // Whoever held the lock may have done the same work.
        known.merge(cache.read());
        // Each round but the last rejects a variant, which no later round tries.
        while shortfall.is_none() && !missing(&known).is_empty() {
            let start = Instant::now();
            let job = Job {
                ordinal: gpu.gpu().ordinal,
                kernel_cache: gpu.kernel_cache().map(Into::into),
                rejections: known.rejections.clone(),
                work: missing(&known),
            };
            let (found, cause) = supervisor::run(&job);
            let (name, count) = (gpu.gpu().name(), found.choices.len());
            tracing::info!(
                "{name} timed kernel variants at {count} sizes in {:.1?}",
                start.elapsed()
            );
            let unfinished = || "the tuning process ended early".into();
            let has_rejected = !found.rejections.is_empty();
            known.merge(found);
            cache.add(&known);
            if !has_rejected && !missing(&known).is_empty() {
                shortfall = Some(cause.unwrap_or_else(unfinished));
            }
        }
    }

    // Choices for other models would load kernels that these do not need.
    known.choices.retain(|choice| problems.contains(&choice.problem));
    let mut rejections = known.rejections.clone();
    rejections.retain(|rejection| problems.iter().any(|p| p.operation() == rejection.operation));
    let outcome = Outcome { choices: known.choices.len(), rejections, shortfall };
    gpu.apply_tuning(known, allowed);
    outcome
}

/// Waits while another process times kernels on this GPU, and keeps others from starting to. A node
/// holds it while it checks and loads its models.
pub fn lock_against_timings<B: Ops>(backend: &B) -> Option<GpuLock> {
    Cache::of(as_gpu(backend)?).lock_shared()
}

/// All the variants that are known to be rejected on this GPU, for any model.
pub fn rejections<B: Ops>(backend: &B) -> Vec<Rejection> {
    as_gpu(backend).map_or_else(Vec::new, |gpu| gpu.tuning().rejections)
}

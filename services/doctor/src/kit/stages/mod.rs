//! The checks of each stage. A stage lists the same checks in every worker of a call.

pub mod kernels;
pub mod nccl;
pub mod sanitizer;
pub mod serving;
pub mod tensor_cores;
pub mod timings;

use tandem_kernels::cuda::Cuda;

use super::protocol::Job;
use crate::check::Skipped;
use crate::subject::ModelShape;

pub fn subject(job: &Job) -> ModelShape {
    if job.rehearsal.is_some() { ModelShape::toy() } else { ModelShape::llama_8b() }
}

fn needs_gpu() -> Skipped {
    Skipped("it needs a GPU, or the emulated one".into())
}

/// Compiles every kernel, as many at a time as there are cores.
fn load_all_kernels(gpu: &Cuda) -> anyhow::Result<usize> {
    let programs = tandem_kernels::cuda::Program::all(gpu.gpu().capability);
    let cores = tandem_kernels::cpu::Cpu::available_threads();
    let outcomes = Vec::from_iter(programs.chunks(cores).map(|programs| gpu.load(programs)));
    outcomes.into_iter().try_for_each(|outcome| outcome)?;
    Ok(programs.len())
}

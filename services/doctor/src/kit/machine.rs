//! The survey before the stages: what the machine has, and whether that is enough.

use anyhow::ensure;
use bytesize::ByteSize;
use serde_json::{Map, Value};
use tandem_kernels::cuda::{Driver, Gpu};
use tandem_launch::{claim, devices};
use tandem_transfer::nccl_version;

use super::protocol::{Event, Job};
use super::summary::Rehearsal;
use crate::machine::{self, Facts, dotted};
use crate::subject::ModelShape;

/// The checks at an 8B model's shapes hold its output layer and the logits of a step, several times.
const HOST_BYTES: u64 = 3 << 30;
/// For a rehearsal, on the host and on the emulated GPU.
const REHEARSAL_BYTES: u64 = 1 << 30;

pub fn survey(job: &Job) -> anyhow::Result<Event> {
    let (host_bytes, gpu_bytes) = match job.rehearsal {
        Some(_) => (REHEARSAL_BYTES, REHEARSAL_BYTES),
        None => (HOST_BYTES, ModelShape::LARGE_BYTES),
    };
    let mut facts = machine::host();
    let mut gpus = Vec::new();
    if job.rehearsal != Some(Rehearsal::Cpu) {
        gpus = survey_gpus(job, gpu_bytes, &mut facts)?;
    }
    let [free, needed] = [claim::host_memory(), host_bytes].map(ByteSize);
    ensure!(
        free >= needed,
        "the host has {free} of memory free, and the kit needs {needed}; stop other programs, or raise the container's limit"
    );
    let facts =
        Map::from_iter(facts.into_iter().map(|(label, text)| (label.into(), Value::from(text))));
    Ok(Event::Surveyed { facts, gpus })
}

/// Returns the GPU with the most free memory, then the others of its architecture that have enough.
fn survey_gpus(job: &Job, needed: u64, facts: &mut Facts) -> anyhow::Result<Vec<usize>> {
    let (compiler, usable) = devices::usable_gpus(&job.hardware())?;
    let (best, free) = usable[0].clone();
    ensure!(
        free >= needed,
        "{best} has {} of memory free, and the kit needs {}; stop what nvidia-smi shows on it, or use a larger GPU",
        ByteSize(free),
        ByteSize(needed)
    );
    facts.extend(machine::driver(&Driver::start()?));
    facts.push(("GPU under test", best.to_string()));
    facts.extend(machine::libraries(&compiler));
    facts.push(("NCCL", nccl_version().map_or_else(|why| why, |version| dotted(version as usize))));
    let is_peer = |(gpu, free): &&(Gpu, u64)| gpu.capability == best.capability && *free >= needed;
    Ok(usable.iter().filter(is_peer).map(|(gpu, _)| gpu.ordinal).collect())
}

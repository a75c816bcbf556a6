//! The conformance of every kernel, and the promise on a small model.

use std::collections::HashSet;

use tandem_checkpoint::Quantize;
use tandem_checkpoint::tiny::{Tiny, TinyMixer};
use tandem_kernels::cuda::{Cuda, Gpu};
use tandem_kernels::{KvDtype, conformance};

use super::{load_all_kernels, needs_gpu};
use crate::baseline::Baseline;
use crate::check::Check;
use crate::correctness::{WINDOWED, conforms, invariance_check, same_bits_on_ranks};
use crate::kit::protocol::Job;
use crate::subject::{ModelShape, Precision};

/// With `is_repeat`, one check is going to be picked by its name, which may be from a real GPU's run.
pub fn checks<'a, B: Baseline>(
    backend: &'a B,
    gpu: Option<&'a Cuda>,
    job: &Job,
    is_repeat: bool,
) -> Vec<Check<'a>> {
    let conformance = |checks: Vec<_>| checks.into_iter().map(|check| conforms(backend, check));
    let brief = |check| Check { is_brief: true, ..check };
    let mut checks = vec![Check::new("compiling every kernel", move |_| {
        Ok(format!("{} kernels loaded", load_all_kernels(gpu.ok_or_else(needs_gpu)?)?))
    })];
    checks.extend(conformance(conformance::checks()).map(brief));
    checks.push(invariance_check(backend, WINDOWED, None, KvDtype::Bf16));
    checks.extend(conformance(conformance::quantized_checks(B::ROTATES)).map(brief));
    checks.push(invariance_check(backend, WINDOWED, Some(Quantize::Int4), KvDtype::Int8));
    checks.push(invariance_check(
        backend,
        Tiny { experts: Some(6), ..WINDOWED },
        None,
        KvDtype::Bf16,
    ));
    for mixer in [TinyMixer::Hybrid, TinyMixer::Latent] {
        checks.push(invariance_check(
            backend,
            Tiny { mixer, ..Tiny::DEFAULT },
            None,
            KvDtype::Bf16,
        ));
    }
    checks.push(Check::new("same request, same tokens: two ranks on one device", |_| {
        same_bits_on_ranks(&[backend.fork()?, backend.fork()?])
    }));

    // What a node checks at its start.
    let mut subjects = vec![super::subject(job)];
    subjects.extend(is_repeat.then(ModelShape::llama_8b));
    for subject in subjects {
        for (precision, kv) in [(Precision::Bf16, KvDtype::Bf16), (Precision::Int4, KvDtype::Int8)]
        {
            checks.extend(conformance(conformance::shape_checks(
                &subject.shapes::<B>(precision),
                kv,
            )));
            checks.extend(conformance(subject.latent_checks(kv)));
        }
        checks.extend(conformance(subject.hybrid.checks()));
    }
    let mut names = HashSet::new();
    checks.retain(|check| names.insert(check.name.clone()));
    checks
}

/// The command that runs a check on an emulated GPU like this one, which chooses the same tilings.
pub fn repeat_command(gpu: &Gpu, check: &str) -> String {
    let Gpu { capability, multiprocessors, memory, .. } = gpu;
    format!(
        "STAND_IN_GPUS={capability}:{multiprocessors}:{} ./run --rehearse --stage kernels --check '{check}' --out repeat",
        memory >> 20
    )
}

//! Records operands and results of single `mma` instructions, to which the emulated GPU is held.

use std::collections::HashMap;

use anyhow::ensure;
use safetensors::tensor::TensorView;
use tandem_domain::Digest;
use tandem_kernels::Dtype;
use tandem_kernels::cuda::Cuda;
use tandem_kernels::cuda::mma_probe::{COLUMNS, DEPTH_BYTES, Operands, ROWS};

use super::needs_gpu;
use crate::check::Check;
use crate::kit::folder::TENSOR_CORES;
use crate::kit::protocol::Job;

const SAMPLES: usize = 512;

/// Each instruction's name and the precision of its factors.
const INSTRUCTIONS: [(&str, Dtype, safetensors::Dtype); 3] = [
    ("bf16", Dtype::Bf16, safetensors::Dtype::BF16),
    ("f16", Dtype::F16, safetensors::Dtype::F16),
    ("tf32", Dtype::F32, safetensors::Dtype::F32),
];

/// Digests of each instruction's results under the published model of rounding, which the emulated GPU
/// follows.
fn published(capability: u32) -> [&'static str; 3] {
    match capability {
        ..90 => [
            "d9e1fc658ffc2fcf517bd3cc19d8ceeb",
            "503da0082308540ed5a1bba4da0efd39",
            "0afe271ee083dc58f17df8c17ff99595",
        ],
        90.. => [
            "cb19b81410bc6214194640d5ef7123ae",
            "f94c5f90f12c48852492eb2e15c51d9f",
            "3e59f73730204033961d4c07ccce6e8b",
        ],
    }
}

pub fn checks<'a>(gpu: Option<&'a Cuda>, job: &'a Job) -> Vec<Check<'a>> {
    vec![Check::new("the rounding of mma", move |_| record(gpu.ok_or_else(needs_gpu)?, job))]
}

fn record(gpu: &Cuda, job: &Job) -> anyhow::Result<String> {
    let capability = gpu.gpu().capability;
    let mut tensors = Vec::new();
    let mut departures = Vec::new();
    for ((name, dtype, stored), expected) in INSTRUCTIONS.into_iter().zip(published(capability)) {
        let operands = Operands::seeded(dtype, SAMPLES);
        let d = operands.multiply(gpu)?;
        let digest = Digest::of("mma", [&d]).to_string();
        println!("{name}: {digest}");
        departures.extend((digest != expected).then_some(name));
        let depth = DEPTH_BYTES / dtype.bytes();
        tensors.extend([
            (format!("{name}.a"), stored, [ROWS, depth], operands.a),
            (format!("{name}.b"), stored, [COLUMNS, depth], operands.b),
            (format!("{name}.c"), safetensors::Dtype::F32, [ROWS, COLUMNS], operands.c),
            (format!("{name}.d"), safetensors::Dtype::F32, [ROWS, COLUMNS], d),
        ]);
    }
    let mut views = Vec::new();
    for (name, dtype, [rows, columns], bytes) in &tensors {
        views.push((name, TensorView::new(*dtype, vec![SAMPLES, *rows, *columns], bytes)?));
    }
    let metadata = [
        ("format", "tandem-tensor-cores"),
        ("version", "1"),
        ("capability", &capability.to_string()),
    ];
    let metadata = HashMap::from(metadata.map(|(key, value)| (key.into(), value.into())));
    job.folder().write_bytes(TENSOR_CORES, &safetensors::serialize(views, Some(metadata))?)?;

    let results = INSTRUCTIONS.len() * SAMPLES * ROWS * COLUMNS;
    if departures.is_empty() {
        return Ok(format!(
            "{TENSOR_CORES} has {results} results, all as the published model rounds"
        ));
    }
    // On a real GPU this is what the stage is for, and no fault of the GPU's or of the kernels.
    let found = format!(
        "{TENSOR_CORES} has {results} results; {} depart from the published model",
        departures.join(", ")
    );
    ensure!(job.rehearsal.is_none(), found);
    Ok(found)
}

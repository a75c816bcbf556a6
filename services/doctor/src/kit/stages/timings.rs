//! Timings at an 8B model's shape, of Qwen3-30B-A3B's experts and of Qwen3.5's delta rule, beside the read
//! bandwidth, cuBLASLt and PyTorch.

use serde_json::json;

use crate::baseline::Baseline;
use crate::check::{Check, Figure, Record};
use crate::kit::folder::PROFILE;
use crate::kit::process::run_python;
use crate::kit::protocol::Job;
use crate::subject::{Precision, StepShape};
use crate::timings::Timings;

pub fn checks<'a, B: Baseline>(timings: &'a Timings<'_, B>, job: &'a Job) -> Vec<Check<'a>> {
    let mut checks = timings.bf16_steps();
    checks.push(Check::new("a profile for the planner", |_| {
        job.folder().write_stored(PROFILE, &timings.profile()?)?;
        Ok(format!("written to {PROFILE}"))
    }));
    checks.extend(timings.bf16_kernels());
    checks.push(Check::new("PyTorch", |record| time_pytorch(timings, job, record)));
    checks.extend(
        Precision::QUANTIZED.into_iter().flat_map(|precision| timings.quantized(precision)),
    );
    checks.extend(timings.experts(&[Precision::Bf16, Precision::Int4, Precision::Fp8]));
    checks.push(timings.delta_rule());
    // Last, so that it names the variants that any check's tuning has rejected.
    checks.push(timings.variants(&[Precision::Bf16]));
    checks
}

/// Its figures have the names of Tandem's, after "PyTorch: ".
fn time_pytorch<B: Baseline>(
    timings: &Timings<'_, B>,
    job: &Job,
    record: Record<'_>,
) -> anyhow::Result<String> {
    timings.drop_model();
    let subject = &timings.subject;
    let hidden_size = subject.spec.hidden_size;
    let intermediate_size = subject.spec.active_intermediate_size();
    let heads = subject.spec.heads();
    let embeddings = subject.spec.vocab_size;
    let gemms = subject.weights::<B>(Precision::Bf16).map(|(name, weight)| {
        json!({"name": name, "inputs": weight.inputs, "outputs": weight.outputs << u8::from(weight.is_gated)})
    });
    let shapes = |prefix: &str, shapes: &[StepShape]| {
        let describe = |shape: &StepShape| {
            json!({
                "name": format!("{prefix}, {shape}"),
                "sequences": shape.sequences,
                "rows_each": shape.rows_each,
                "sampled_each": shape.sampled_each(),
                "context": shape.context,
            })
        };
        Vec::from_iter(shapes.iter().map(describe))
    };
    let input = json!({
        "device": if job.rehearsal.is_some() { "cpu".into() } else { job.device() },
        "model": {
            "layers": timings.fitting_layers(Precision::Bf16)?,
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "heads": heads.query,
            "kv_heads": heads.kv,
            "head_dim": heads.dim,
            "vocab_size": embeddings,
        },
        "uncached_bytes": subject.uncached_bytes,
        "gemms": gemms,
        "gemm_rows": subject.gemm_rows,
        "attention": shapes("attention, bf16 KV", &subject.attention),
        "steps": ([shapes("step, bf16", &subject.steps), shapes("step, bf16, bf16 KV", &subject.long_steps)].concat()),
    });
    let mut version = String::new();
    run_python(job, include_str!("pytorch_timings.py"), &input, |printed| {
        let text = |field: &str| printed[field].as_str().unwrap_or_default();
        match printed["value"].as_f64() {
            Some(value) => {
                record(Figure::new(format!("PyTorch: {}", text("name")), value, text("unit")))
            }
            None => version = text("version").into(),
        }
    })?;
    Ok(format!("timed with {version}"))
}

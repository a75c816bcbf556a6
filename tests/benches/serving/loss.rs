//! What each lower precision loses against bf16, on real text.

use std::path::Path;

use anyhow::ensure;
use tandem_checkpoint::Quantize;
use tandem_domain::TokenId;
use tandem_kernels::cpu::Cpu;
use tandem_kernels::{Device, KvDtype};
use tandem_tests::llama::gguf;
use tandem_text::Tokenizer;

use crate::bare::{Bare, STEP};
use crate::peers::Precision;
use crate::report::{Report, Target};

/// The text is scored in this many windows of a step each.
const WINDOWS: usize = 20;

/// The log-probability of every token after each one of a window.
fn logprobs(model: &mut Bare, window: &[TokenId]) -> anyhow::Result<Vec<f32>> {
    model.step(window, 0..STEP, [1, STEP])?;
    let mut logits = model.logits()?;
    for row in logits.chunks_mut(model.checkpoint.spec.vocab_size) {
        let peak = row.iter().copied().fold(f32::MIN, f32::max);
        let total =
            row.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln() as f32;
        row.iter_mut().for_each(|logit| *logit = *logit - peak - total);
    }
    Ok(logits)
}

pub async fn run(
    cpu: &Cpu,
    model: &str,
    text: &str,
    precisions: &[Precision],
    report: &mut Report,
) -> anyhow::Result<()> {
    let mut base = Bare::load(cpu, Path::new(model), None, STEP).await?;
    let tokens = Tokenizer::new(&base.checkpoint.text)?.encode(text, false, usize::MAX)?;
    ensure!(
        tokens.len() >= WINDOWS * STEP,
        "the text has {} tokens, and not {}",
        tokens.len(),
        WINDOWS * STEP
    );
    let windows = || tokens.chunks(STEP).take(WINDOWS);
    let wanted =
        windows().map(|window| logprobs(&mut base, window)).collect::<Result<Vec<_>, _>>()?;
    println!(
        "Loss against bf16 over {} tokens of {model}, which has {} MB",
        WINDOWS * STEP,
        base.checkpoint.weight_bytes / 1_000_000
    );
    drop(base);

    // The mean KL divergence in thousandths of a nat, and the megabytes of weights.
    let measure = async |file: &Path, weights, kv| {
        let mut model = Bare::load(&cpu.clone().with_kv_dtype(kv), file, weights, STEP).await?;
        let mut sum = 0.0;
        for (window, wanted) in windows().zip(&wanted) {
            let got = logprobs(&mut model, window)?;
            sum += wanted.iter().zip(got).map(|(p, q)| f64::from(p.exp() * (p - q))).sum::<f64>();
        }
        anyhow::Ok([
            1e3 * sum / (WINDOWS * STEP) as f64,
            model.checkpoint.weight_bytes as f64 / 1e6,
        ])
    };
    for precision in precisions {
        let (name, weights, kind) = match precision {
            Precision::Int8 => ("int8", Quantize::Int8, "Q8_0"),
            Precision::Int4 => ("int4", Quantize::Int4, "Q4_0"),
            Precision::Bf16 => {
                let [loss, _] = measure(Path::new(model), None, KvDtype::Int8).await?;
                report.line("8-bit KV: KL divergence, millinats", [loss], Target::None);
                continue;
            }
        };
        let theirs = measure(&gguf(model, kind).await?, None, KvDtype::Bf16).await?;
        let ours = measure(Path::new(model), Some(weights), KvDtype::Bf16).await?;
        for (at, figure) in ["KL divergence, millinats", "weights, MB"].into_iter().enumerate() {
            report.line(&format!("{kind}: {figure}"), [theirs[at]], Target::None);
            report.line(&format!("{name}: {figure}"), [ours[at]], Target::None);
            report.line(
                &format!("  {name} / {kind}"),
                [ours[at] / theirs[at]],
                Target::AtMost(1.0),
            );
        }
    }
    Ok(())
}

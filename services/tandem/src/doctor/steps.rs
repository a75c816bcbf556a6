//! Times whole steps by the host's clock, and holds the device to its targets.

use std::sync::Arc;
use std::time::Instant;

use tandem_domain::{Blocks, Sampling};
use tandem_kernels::DeviceError;
use tandem_model::{Config, Runner, Weights};

use super::kernels::{batch, fill};
use super::yardstick::{Yardstick, median};
use super::{Section, Subject};

/// Tokens before and in a step.
const CONTEXT: usize = 136;
/// More layers only take a CPU longer.
const CPU_LAYERS: usize = 2;

/// `prefill` is the products' speed as a share of the rival's.
pub fn time<B: Yardstick>(
    backend: &B,
    subject: &Subject,
    (bandwidth, prefill): (f64, Option<f64>),
    section: &mut Section,
) -> Result<(), DeviceError> {
    let sizes = subject
        .weights()
        .map(|(_, w)| (w.outputs * w.format.packed_bytes(w.inputs)) << u8::from(w.is_gated));
    let (layer_bytes, table_bytes) = (sizes[..4].iter().sum::<usize>(), sizes[4]);
    let fitting =
        |free: u64| (free as usize * 9 / 10).saturating_sub(2 * table_bytes) / layer_bytes;
    let layers = backend.free_memory()?.map_or(CPU_LAYERS, fitting).clamp(1, subject.config.layers);

    let config = Config { layers, ..subject.config.clone() };
    let [one, eight] = steps(&backend.fork()?, &config)?;
    // On a shared host it drifts, so it is measured again beside the steps.
    let bandwidth = backend.bandwidth(4 * subject.uncached)?.max(bandwidth);
    let model = format!("{layers} of the {} layers of {}", subject.config.layers, subject.name);
    section.line("step of 1 row", format!("{:9.1} us  {model}", one * 1e6));
    section.line("step of 8 rows", format!("{:9.1} us", eight * 1e6));

    let mut judge = |label: &str, figure: f64, target: Option<(&str, f64, bool)>| {
        let verdict = target.filter(|_| subject.is_large()).map(|(bound, target, is_met)| {
            format!("     target {bound} {target}: {}", if is_met { "met" } else { "missed" })
        });
        section.line(label, format!("{figure:9.2}{}", verdict.unwrap_or_default()));
    };
    let read = (layers * layer_bytes + table_bytes) as f64 / one / bandwidth;
    judge("decoding / bandwidth", read, Some(("at least", 0.8, read >= 0.8)));
    // A CPU is bound by arithmetic well before eight rows.
    let is_gpu = backend.device_time().is_some();
    judge("8 rows / 1 row", eight / one, is_gpu.then_some(("at most", 1.1, eight <= 1.1 * one)));
    if let Some(share) = prefill {
        let target = backend.prefill_target();
        judge(
            &format!("prefill / {}", B::RIVAL),
            share,
            Some(("at least", target, share >= target)),
        );
    }
    Ok(())
}

/// Seconds for a step of one row, and of eight.
fn steps<B: Yardstick>(backend: &B, config: &Config) -> Result<[f64; 2], DeviceError> {
    let (weights, mut picks) = (Arc::new(Weights::random(backend, config)?), backend.picks(8)?);
    let blocks = Blocks::covering(CONTEXT);
    let mut runner = Runner::new(backend, (weights, config.embeddings), 8, blocks, &mut picks)?;
    fill(&**runner.kv())?;
    let mut step = |rows: usize| {
        let batch = batch(1, rows, CONTEXT, Sampling::GREEDY);
        median(|| {
            let start = Instant::now();
            runner.forward(backend, &batch, &mut picks, |_| {})?;
            backend.read_picks(&picks, rows)?;
            Ok(start.elapsed().as_secs_f64())
        })
    };
    Ok([step(1)?, step(8)?])
}

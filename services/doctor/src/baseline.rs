//! What a device's speed is compared with, and how it is timed.

use std::time::{Duration, Instant};

use tandem_kernels::cpu::Cpu;
use tandem_kernels::cpu::probe::{BandwidthProbe, arithmetic_peak};
use tandem_kernels::cuda::{self, Cuda, probe};
use tandem_kernels::{DeviceError, HostMatrix, Ops};

/// A device that can time the baselines that its kernels are compared with.
pub trait Baseline: Ops {
    /// How far it may be from the reference.
    const TOLERANCE: f32;
    /// What [`best_gemm`](Self::best_gemm) times.
    const RIVAL: &'static str;

    /// Bytes a second, over so many bytes.
    fn bandwidth(&self, bytes: usize) -> Result<f64, DeviceError>;

    /// Seconds that the GEMM of `rows` operands `x` with `weight` takes at best, if that can be
    /// told. Where `ours` is given, the rival's result has to agree with it.
    fn best_gemm(
        &self,
        x: &Self::Rows,
        rows: usize,
        weight: &[HostMatrix<'_>],
        ours: Option<&[f32]>,
    ) -> Result<Option<f64>, DeviceError>;

    /// The share of the rival's speed that prefill should reach.
    fn prefill_target(&self) -> f64;
}

impl Baseline for Cpu {
    const TOLERANCE: f32 = 0.0;
    const RIVAL: &'static str = "the arithmetic peak";

    fn bandwidth(&self, bytes: usize) -> Result<f64, DeviceError> {
        Ok(BandwidthProbe::new(bytes)?.measure(self))
    }

    fn best_gemm(
        &self,
        _: &Self::Rows,
        rows: usize,
        weight: &[HostMatrix<'_>],
        _: Option<&[f32]>,
    ) -> Result<Option<f64>, DeviceError> {
        let values: usize = weight.iter().map(|part| part.rows().len() * part.inputs).sum();
        Ok(Some((2 * rows * values) as f64 / arithmetic_peak(self)))
    }

    fn prefill_target(&self) -> f64 {
        0.6
    }
}

impl Baseline for Cuda {
    const TOLERANCE: f32 = cuda::TOLERANCE;
    const RIVAL: &'static str = "cuBLASLt";

    fn bandwidth(&self, bytes: usize) -> Result<f64, DeviceError> {
        probe::bandwidth(self, bytes)
    }

    fn best_gemm(
        &self,
        x: &Self::Rows,
        _: usize,
        weight: &[HostMatrix<'_>],
        ours: Option<&[f32]>,
    ) -> Result<Option<f64>, DeviceError> {
        const REPEATS: usize = 8;
        if probe::cublaslt_version().is_none() {
            return Ok(None);
        }
        let gemm = probe::CublasLtGemm::new(self, x, weight)?;
        let run = |algorithm| median(|| clocked(self, || gemm.submit(algorithm, REPEATS)));
        let times = (0..gemm.algorithms()).map(run).collect::<Result<Vec<_>, _>>()?;
        let Some(best) = times.into_iter().reduce(f64::min) else { return Ok(None) };
        if let Some(ours) = ours {
            let largest = ours.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let is_close = |(a, b): (&f32, f32)| (a - b).abs() <= Self::TOLERANCE * largest;
            if !ours.iter().zip(gemm.result()?).all(is_close) {
                return Err(DeviceError::Unavailable("cuBLASLt computes another product".into()));
            }
        }
        Ok(Some(best / REPEATS as f64))
    }

    /// After Hopper, cuBLASLt has instructions that these kernels do not use.
    fn prefill_target(&self) -> f64 {
        if self.gpu().capability <= 90 { 0.9 } else { 0.6 }
    }
}

/// Seconds that the work takes, by the device's clock if it has one.
fn clocked<B: Ops>(
    backend: &B,
    work: impl FnOnce() -> Result<(), DeviceError>,
) -> Result<f64, DeviceError> {
    let start = Instant::now();
    let before = backend.device_time();
    work()?;
    backend.wait(0)?;
    let spent = backend.device_time().zip(before).map(|(after, before)| after - before);
    Ok(spent.unwrap_or_else(|| start.elapsed()).as_secs_f64())
}

/// The median of up to nine times after a warm-up. Slow work is repeated less.
pub fn median(mut time: impl FnMut() -> Result<f64, DeviceError>) -> Result<f64, DeviceError> {
    const PATIENCE: Duration = Duration::from_millis(200);
    time()?;
    let start = Instant::now();
    let mut times = vec![time()?];
    while times.len() < 9 && start.elapsed() < PATIENCE {
        times.push(time()?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

/// Seconds for one call of `queue`, which is given its number among `calls` in a row. They are
/// replayed as one piece where the backend can.
pub fn seconds<B: Ops>(
    backend: &B,
    calls: usize,
    mut queue: impl FnMut(usize),
) -> Result<f64, DeviceError> {
    backend.wait(0)?;
    if !backend.graph_rows().is_empty() {
        (0..calls).for_each(&mut queue);
        backend.build_graph()?;
    }
    let all = median(|| {
        clocked(backend, || {
            (0..calls).for_each(&mut queue);
            Ok(())
        })
    })?;
    Ok(all / calls as f64)
}

//! Measures what the machine can do at best, with the backend's own threads.

use std::hint::black_box;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, compiler_fence};
use std::time::Instant;

use super::Cpu;
use super::simd::{Integers, Reach, Simd, prefetch, vectorised, with_integers};
use crate::DeviceError;
use crate::host::Buffer;
use crate::math::LANES;

/// Bytes that one task reads.
const PIECE: usize = 2 << 20;

/// Memory to measure read bandwidth on.
pub struct BandwidthProbe(Buffer<f32>);

impl BandwidthProbe {
    /// Takes about `bytes` of memory, which should be far more than the caches hold.
    pub fn new(bytes: usize) -> Result<Self, DeviceError> {
        let mut memory = Buffer::huge(bytes.next_multiple_of(PIECE) / size_of::<f32>())?;
        memory.fill(1.0);
        Ok(Self(memory))
    }

    /// Bytes a second that all threads read together, in the best of several patterns of access.
    /// The patterns take short turns, so that none wins by meeting a quiet moment.
    pub fn measure(&self, cpu: &Cpu) -> f64 {
        const ROUNDS: usize = 4;
        let patterns = [1, 2, 4, 8, 16].map(|streams| [(streams, false), (streams, true)]).concat();
        let pieces: Vec<_> = self.0.chunks(PIECE / size_of::<f32>()).collect();
        let turn = pieces.len().min(32 * cpu.pool.threads());
        let mut turns = pieces.chunks_exact(turn).cycle();
        let mut seconds = vec![0.0; patterns.len()];
        for _ in 0..ROUNDS {
            for ((seconds, &(streams, prefetches)), pieces) in
                seconds.iter_mut().zip(&patterns).zip(&mut turns)
            {
                let start = Instant::now();
                cpu.pool.for_each(turn, |piece| {
                    vectorised!(cpu.vectors, |simd| read(simd, pieces[piece], streams, prefetches));
                });
                *seconds += start.elapsed().as_secs_f64();
            }
        }
        (ROUNDS * turn * PIECE) as f64 / seconds.into_iter().fold(f64::INFINITY, f64::min)
    }
}

#[inline(always)]
fn read<S: Simd>(simd: S, values: &[f32], streams: usize, prefetches: bool) {
    let steps = values.as_chunks::<LANES>().0.as_chunks::<2>().0;
    let apart = steps.len() / streams;
    let mut sums = [simd.splat(0.0); 2];
    for at in 0..apart {
        for stream in 0..streams {
            for (sum, line) in sums.iter_mut().zip(&steps[stream * apart + at]) {
                if prefetches {
                    prefetch(line.as_ptr().cast::<u8>().wrapping_add(2048));
                }
                let v = simd.load(line);
                *sum = simd.fma_exact(v, v, *sum);
            }
        }
    }
    black_box(sums);
}

/// Operations a second, two for each multiply-add, that all threads reach on values in registers,
/// with the faster of the fp32 multiply-add and the bfloat16 dot product.
pub fn arithmetic_peak(cpu: &Cpu) -> f64 {
    let rate = |dot| rate(cpu, || vectorised!(cpu.vectors, |simd| spin(simd, dot)));
    rate(false).max(rate(true))
}

/// The peak for products of bytes that are summed exactly: one instruction with VNNI. Without it
/// there are three, or two if the weights `are_small` enough for sums of 16 bits.
pub fn integer_peak(cpu: &Cpu, are_small: bool) -> f64 {
    rate(cpu, || {
        with_integers!(cpu.integers, |simd| if are_small {
            spin_integers(simd, Reach::Small)
        } else {
            spin_integers(simd, Reach::Medium)
        })
    })
}

/// `work` returns the operations that it has done.
fn rate(cpu: &Cpu, work: impl Fn() -> usize + Sync) -> f64 {
    let operations = AtomicUsize::new(0);
    let start = Instant::now();
    cpu.pool.for_each(64 * cpu.pool.threads(), |_| _ = operations.fetch_add(work(), Relaxed));
    operations.into_inner() as f64 / start.elapsed().as_secs_f64()
}

#[inline(always)]
fn spin_integers<S: Integers>(simd: S, reach: Reach) -> usize {
    #[inline(always)]
    fn chains<S: Integers, const N: usize>(simd: S, reach: Reach) -> usize {
        const ROUNDS: usize = 100_000;
        // Inputs that are read anew keep the compiler from multiplying only once.
        let codes = simd.splat(black_box(3));
        let inputs = black_box(&[1; N]);
        let mut sums = [codes; N];
        for _ in 0..ROUNDS {
            compiler_fence(SeqCst);
            for (sum, input) in sums.iter_mut().zip(inputs) {
                *sum = simd.dot(reach, *sum, codes, simd.splat(*input));
            }
        }
        // Only a value leaves, so that the sums can stay in registers.
        let mut all = codes;
        for sum in sums {
            all = simd.or(all, sum);
        }
        black_box(all);
        ROUNDS * N * LANES * 8
    }
    if S::F::WIDE { chains::<S, 16>(simd, reach) } else { chains::<S, 6>(simd, reach) }
}

#[inline(always)]
fn spin<S: Simd>(simd: S, dot: bool) -> usize {
    match (S::WIDE, dot && S::BF16_DOT) {
        (true, true) => chains::<S, 24, true>(simd),
        (true, false) => chains::<S, 24, false>(simd),
        (false, _) => chains::<S, 6, false>(simd),
    }
}

/// Runs `N` independent chains of multiply-adds, and returns the operations done.
#[inline(always)]
fn chains<S: Simd, const N: usize, const DOT: bool>(simd: S) -> usize {
    const ROUNDS: usize = 200_000;
    let x = simd.splat(black_box(1.0 / 1024.0));
    let mut sums = black_box([x; N]);
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = if DOT { simd.dot_pairs(x, x, *sum) } else { simd.fma_exact(x, x, *sum) };
        }
    }
    black_box(sums);
    ROUNDS * N * LANES * if DOT { 4 } else { 2 }
}

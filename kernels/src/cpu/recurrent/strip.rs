//! One pass over a strip of a value head's matrix.
//!
//! The columns of a matrix are independent, so a task takes a strip of them that fits the first-level cache. A
//! snapshot holds a matrix strip by strip, each as `[key dim][column]`, and the last one may be narrower.

use crate::cpu::simd::{Simd, prefetch};
use crate::math::LANES;

const VECTORS: usize = 2;

/// The columns of a strip.
pub const COLUMNS: usize = VECTORS * LANES;

/// One value for each column.
pub type Line = [f32; COLUMNS];

/// What a token does to a strip.
pub struct Update<'a> {
    pub key: &'a [f32],
    pub delta: Line,
    pub decay: f32,
}

/// Applies updates to a strip, and multiplies the result by a key and a query while it is in registers.
pub struct Pass<'a> {
    /// The strip to start from, unless that is `to`.
    pub from: Option<&'a [Line]>,
    pub to: &'a mut [Line],
    pub updates: &'a [Update<'a>],
    pub key: &'a [f32],
    pub query: &'a [f32],
}

/// `Sᵀk` and `Sᵀq`.
pub struct Products<T> {
    pub by_key: T,
    pub by_query: T,
}

#[inline(always)]
fn load<S: Simd>(simd: S, line: &Line) -> [S::V; VECTORS] {
    let (vectors, _) = line.as_chunks();
    [simd.load(&vectors[0]), simd.load(&vectors[1])]
}

#[inline(always)]
fn store<S: Simd>(simd: S, vectors: [S::V; VECTORS], line: &mut Line) {
    for (vector, to) in vectors.into_iter().zip(line.as_chunks_mut().0) {
        simd.store(vector, to);
    }
}

impl Pass<'_> {
    #[inline(always)]
    pub fn run<S: Simd>(mut self, simd: S) -> Products<Line> {
        let zeros = [simd.splat(0.0); VECTORS];
        let mut sums = Products { by_key: zeros, by_query: zeros };
        let done = if S::WIDE {
            self.run_blocks::<S, 8>(simd, 0, &mut sums)
        } else {
            self.run_blocks::<S, 2>(simd, 0, &mut sums)
        };
        self.run_blocks::<S, 1>(simd, done, &mut sums);
        let mut products = Products { by_key: [0.0; COLUMNS], by_query: [0.0; COLUMNS] };
        store(simd, sums.by_key, &mut products.by_key);
        store(simd, sums.by_query, &mut products.by_query);
        products
    }

    /// Takes the lines from `first` on, `N` at a time. Returns the first line that is left.
    #[inline(always)]
    fn run_blocks<S: Simd, const N: usize>(
        &mut self,
        simd: S,
        mut first: usize,
        sums: &mut Products<[S::V; VECTORS]>,
    ) -> usize {
        let lines = self.to.len();
        while first + N <= lines {
            let from = &self.from.unwrap_or(self.to)[first..first + N];
            let mut block = [[simd.splat(0.0); VECTORS]; N];
            for i in 0..N {
                block[i] = load(simd, &from[i]);
            }
            if self.from.is_some() {
                // In a snapshot, the strip of this thread's next task follows.
                let next = from.as_ptr().wrapping_add(lines).cast::<[f32; LANES]>();
                (0..N * VECTORS).for_each(|vector| prefetch(next.wrapping_add(vector).cast()));
            }
            for update in self.updates {
                let decay = simd.splat(update.decay);
                let delta = load(simd, &update.delta);
                let key = &update.key[first..first + N];
                for i in 0..N {
                    let key = simd.splat(key[i]);
                    for v in 0..VECTORS {
                        block[i][v] = simd.fma(key, delta[v], simd.mul(decay, block[i][v]));
                    }
                }
            }
            let to = &mut self.to[first..first + N];
            let key = &self.key[first..first + N];
            let query = &self.query[first..first + N];
            for i in 0..N {
                let key = simd.splat(key[i]);
                let query = simd.splat(query[i]);
                for (v, values) in block[i].into_iter().enumerate() {
                    sums.by_key[v] = simd.fma(values, key, sums.by_key[v]);
                    sums.by_query[v] = simd.fma(values, query, sums.by_query[v]);
                }
                store(simd, block[i], &mut to[i]);
            }
            first += N;
        }
        first
    }
}

//! Evens out the few directions that hold most of a matrix's inputs.
//!
//! Those directions bound the rate at which the matrix can learn, and leave all others to learn slowly.
//! A run has only some hundred steps, so it cannot wait for that.

use candle_core::{Result, Tensor};

use crate::ops::{dot, edit, rows, transposed, values};

const DIRECTIONS: usize = 64;
/// The share of the running mean that a step keeps.
const MEMORY: f32 = 0.8;

pub struct Preconditioner {
    /// Rows of unit length at right angles, the strongest first.
    directions: Tensor,
    /// A running mean of the inputs' covariance times each direction.
    images: Vec<f32>,
    /// The directions as columns, each times the share that is taken off along it.
    cuts: Tensor,
}

impl Preconditioner {
    pub fn new(inputs: usize) -> Result<Self> {
        let count = (inputs / 4).clamp(1, DIRECTIONS);
        let mut rng = fastrand::Rng::with_seed(0);
        let mut directions = Vec::from_iter((0..count * inputs).map(|_| rng.f32() - 0.5));
        orthonormalise(&mut directions, inputs);
        let images = vec![0.0; directions.len()];
        let directions = rows(directions, inputs)?;
        Ok(Self { cuts: transposed(&directions)?.zeros_like()?, images, directions })
    }

    /// Takes one step of power iteration, on `inputs` that are columns.
    pub fn follow(&mut self, inputs: &Tensor) -> Result<()> {
        let width = inputs.dim(0)?;
        let along = self.directions.matmul(inputs)?;
        let latest = values(&transposed(&inputs.matmul(&along.t()?)?)?)?;
        self.images.iter_mut().zip(latest).for_each(|(mean, x)| *mean = MEMORY * *mean + x);
        let mut directions = self.images.clone();
        let strengths = orthonormalise(&mut directions, width);
        let least = strengths[strengths.len() - 1];
        let mut cuts = directions.clone();
        for (row, strength) in cuts.chunks_mut(width).zip(strengths) {
            let cut = 1.0 - (least / strength).min(1.0).sqrt();
            row.iter_mut().for_each(|x| *x *= cut);
        }
        self.directions = rows(directions, width)?;
        self.cuts = transposed(&rows(cuts, width)?)?;
        Ok(())
    }

    /// Shrinks `columns` along each direction, so that it is no stronger than the last.
    pub fn apply(&self, columns: &Tensor) -> Result<Tensor> {
        let cut = self.cuts.matmul(&self.directions.matmul(columns)?)?;
        edit(&cut, columns, |cut, whole| {
            cut.iter_mut().zip(whole).for_each(|(x, whole)| *x = whole - *x)
        })?;
        Ok(cut)
    }
}

/// By Gram and Schmidt. Returns the length that was left of each row.
fn orthonormalise(all: &mut [f32], width: usize) -> Vec<f32> {
    let firsts = (0..all.len()).step_by(width);
    let one = |first: usize| {
        let (earlier, rest) = all.split_at_mut(first);
        let row = &mut rest[..width];
        // Twice, since rounding spoils the first pass where little is left.
        for other in earlier.chunks(width).chain(earlier.chunks(width)) {
            let along = dot(row, other);
            row.iter_mut().zip(other).for_each(|(x, other)| *x -= along * other);
        }
        let length = dot(row, row).sqrt().max(1e-15);
        row.iter_mut().for_each(|x| *x /= length);
        length
    };
    firsts.map(one).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::tests::random;

    #[test]
    fn a_direction_that_dominates_is_brought_down_to_the_others() {
        let inputs = |seed| {
            (random(seed, 16, 500)
                + random(0, 16, 1).matmul(&random(seed + 9, 1, 500)).unwrap() * 30.0)
                .unwrap()
        };
        let square =
            |columns: &Tensor| values(&columns.sqr().unwrap().mean_all().unwrap()).unwrap()[0];
        let mut preconditioner = Preconditioner::new(16).unwrap();
        (1..20).for_each(|seed| preconditioner.follow(&inputs(seed)).unwrap());
        let noise = square(&random(1, 16, 500));
        let evened = square(&preconditioner.apply(&inputs(50)).unwrap());
        assert!(
            square(&inputs(50)) > 100.0 * noise && (0.8..1.2).contains(&(evened / noise)),
            "{evened}"
        );
    }
}

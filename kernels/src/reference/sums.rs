//! The order of long sums and maxima.

use crate::math::{self, LANES};

/// Term `i` goes to lane `i mod 16`, and the lanes are folded at the end.
pub(crate) fn lane_sum(terms: impl IntoIterator<Item = f32>) -> f32 {
    let mut lanes = [0.0; LANES];
    for (i, term) in terms.into_iter().enumerate() {
        lanes[i % LANES] += term;
    }
    math::fold(lanes)
}

pub(crate) fn largest(values: &[f32]) -> f32 {
    values.iter().copied().fold(f32::NEG_INFINITY, math::max)
}

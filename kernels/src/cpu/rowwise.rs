//! Reductions over one row, written so that they vectorise where they are inlined.

use crate::math::{self, LANES};

/// The sum of `term` over `values`, in the reference's order.
#[inline(always)]
pub fn lane_sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut lanes = [0.0; LANES];
    let (vectors, rest) = values.as_chunks::<LANES>();
    for vector in vectors {
        for i in 0..LANES {
            lanes[i] += term(vector[i]);
        }
    }
    let mut lanes = std::hint::black_box(lanes);
    for (lane, value) in lanes.iter_mut().zip(rest) {
        *lane += term(*value);
    }
    math::fold(lanes)
}

/// The sum of the rounded products of `a` and `b`, in the reference's order.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; LANES];
    let (a_vectors, a_rest) = a.as_chunks::<LANES>();
    let (b_vectors, b_rest) = b.as_chunks::<LANES>();
    for (a, b) in a_vectors.iter().zip(b_vectors) {
        for i in 0..LANES {
            lanes[i] += a[i] * b[i];
        }
    }
    let mut lanes = std::hint::black_box(lanes);
    for (lane, (a, b)) in lanes.iter_mut().zip(a_rest.iter().zip(b_rest)) {
        *lane += a * b;
    }
    math::fold(lanes)
}

#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    let mut lanes = [f32::NEG_INFINITY; LANES];
    let (vectors, rest) = values.as_chunks::<LANES>();
    for vector in vectors {
        for i in 0..LANES {
            lanes[i] = math::max(lanes[i], vector[i]);
        }
    }
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = math::max(lanes[i], lanes[i + half]);
        }
    }
    rest.iter().copied().fold(lanes[0], math::max)
}

/// What brings `x` to a root mean square of one.
#[inline(always)]
fn norm_scale(x: &[f32], eps: f32) -> f32 {
    1.0 / (lane_sum(x, |x| x * x) / x.len() as f32 + eps).sqrt()
}

#[inline(always)]
pub fn rms_norm(x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let scale = norm_scale(x, eps);
    for (out, (x, weight)) in out.iter_mut().zip(x.iter().zip(weight)) {
        *out = x * scale * weight;
    }
}

/// Normalises each run of `weight`'s length in place.
#[inline(always)]
pub fn norm_each(heads: &mut [f32], weight: &[f32], eps: f32) {
    for head in heads.chunks_exact_mut(weight.len()) {
        let scale = norm_scale(head, eps);
        for (x, weight) in head.iter_mut().zip(weight) {
            *x = *x * scale * weight;
        }
    }
}

#[inline(always)]
pub fn gate(x: &[f32], out: &mut [f32]) {
    let (gate, up) = x.split_at(out.len());
    for (out, (gate, up)) in out.iter_mut().zip(gate.iter().zip(up)) {
        *out = math::gated(*gate, *up);
    }
}

//! Gumbel noise as a pure function of a key, a position and a token id.

use tandem_domain::NoiseKey;

use crate::math::ln;

/// The noise for every token at one position.
#[derive(Clone, Copy, Debug)]
pub struct Noise(u64);

/// The `counter`th output of the SplitMix64 generator that starts at `state`.
#[inline(always)]
fn split_mix(state: u64, counter: u64) -> u64 {
    let x = state.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

impl Noise {
    /// The noise at `position`.
    pub fn new(key: NoiseKey, position: usize) -> Self {
        Self(split_mix(key.0, position as u64))
    }

    /// The random bits of token `id`.
    #[inline(always)]
    pub fn bits(self, id: usize) -> u32 {
        (split_mix(self.0, id as u64) >> 32) as u32
    }
}

/// A standard Gumbel variate, finite for all bits.
///
/// Small `bits` give large noise. Floats are dense near zero, so the tail that lets an unlikely
/// token win keeps all 32 bits.
pub fn gumbel(bits: u32) -> f32 {
    let v = ((bits as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON / 2.0);
    // −ln(1 − v), by its series where 1 − v would round.
    let exponential = if v < 1.0 / 64.0 {
        v * v.mul_add(v.mul_add(v.mul_add(0.25, 1.0 / 3.0), 0.5), 1.0)
    } else {
        -ln(1.0 - v)
    };
    -ln(exponential)
}

/// A cheap bound that [`gumbel`] never reaches.
#[inline(always)]
pub fn gumbel_bound(bits: u32) -> f32 {
    (bits.leading_zeros() + 1) as f32 * 0.7
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Both ends of the range, both sides of each power of two, and a sweep between.
    fn probes() -> impl Iterator<Item = u32> {
        let powers = (0..32).flat_map(|shift| [(1 << shift) - 1, 1 << shift]);
        (0..1000).chain(u32::MAX - 1000..=u32::MAX).chain(powers).chain((0..!0).step_by(65_521))
    }

    #[test]
    fn noise_is_finite_and_below_its_bound_at_the_generators_extremes() {
        for bits in probes() {
            let noise = gumbel(bits);
            assert!(noise > -3.0 && noise < gumbel_bound(bits), "{bits} gives {noise}");
        }
    }

    #[test]
    fn the_winning_tail_is_accurate() {
        for bits in probes().filter(|bits| *bits < 1 << 31) {
            let v = (f64::from(bits) + 0.5) / 2f64.powi(32);
            let want = -(-(-v).ln_1p()).ln();
            assert!((f64::from(gumbel(bits)) - want).abs() < 1e-5, "{bits}");
        }
    }
}

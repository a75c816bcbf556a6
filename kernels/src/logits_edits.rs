//! Changes to a row of logits before a token is sampled from it: penalties, biases and masks.

use bytemuck::{Pod, Zeroable};
use tandem_domain::TokenId;

const IS_REPEATED: u32 = 1 << 31;

/// A run of [`Batch::words`](crate::Batch::words).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Words {
    pub(crate) at: u32,
    pub(crate) len: u32,
}

impl Words {
    const NONE: Self = Self { at: 0, len: 0 };

    fn of(self, all: &[u32]) -> &[u32] {
        &all[self.at as usize..][..self.len as usize]
    }
}

/// What becomes of one token's logit.
#[derive(Clone, Copy, Debug)]
pub struct Edit {
    /// The token.
    pub token: TokenId,
    /// Whether the repetition penalty applies.
    pub is_repeated: bool,
    /// Added afterwards. Minus infinity rules the token out.
    pub bias: f32,
}

impl Edit {
    pub(crate) fn pack(self) -> [u32; 2] {
        [self.token.0 | if self.is_repeated { IS_REPEATED } else { 0 }, self.bias.to_bits()]
    }
}

/// One draw's changes. They have to leave some token a finite logit.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct LogitsEdits {
    /// Divides a repeated token's logit if that is positive, and multiplies it otherwise.
    pub repetition: f32,
    /// The edits that a sequence's draws share, then those that replace some for this one.
    pub edits: [Words; 2],
    /// Unless empty, one bit for each token, clear if it is ruled out.
    pub mask: Words,
}

impl LogitsEdits {
    /// No change.
    pub const NONE: Self = Self { repetition: 1.0, edits: [Words::NONE; 2], mask: Words::NONE };

    /// The changed logits, if there is a change.
    pub(crate) fn apply(&self, words: &[u32], raw: &[f32]) -> Option<Vec<f32>> {
        if self.edits[0].len + self.edits[1].len + self.mask.len == 0 {
            return None;
        }
        let mut shaped = raw.to_vec();
        for &[key, bias] in self.edits.iter().flat_map(|edits| edits.of(words).as_chunks().0) {
            let id = (key & !IS_REPEATED) as usize;
            // A draft may draw among fewer tokens than its edits name.
            if id >= raw.len() {
                continue;
            }
            let scaled = match (key & IS_REPEATED != 0, raw[id] > 0.0) {
                (false, _) => raw[id],
                (true, true) => raw[id] / self.repetition,
                (true, false) => raw[id] * self.repetition,
            };
            shaped[id] = scaled + f32::from_bits(bias);
        }
        for (logits, word) in shaped.chunks_mut(32).zip(self.mask.of(words)) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Some(shaped)
    }
}

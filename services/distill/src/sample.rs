//! One prompt with the target's answer, and what the target made of them.

use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use tandem_kernels::math::from_bf16;

use crate::Result;
use crate::files::{Stored, at, damaged};

/// One prompt with the target's answer, and what the target made of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// Those of both.
    pub tokens: Vec<u32>,
    /// How many of them are the prompt's.
    pub prompt: usize,
    /// For each [auxiliary layer](crate::Recipe::aux_hidden_layers), the state at each token but the last.
    pub states: Vec<Vec<f32>>,
    /// The [likeliest](crate::Recipe::top_logprobs) tokens at each place in the answer, with their
    /// log-probabilities.
    pub top: Vec<(u32, f32)>,
}

impl Sample {
    /// A draft proposes from an answer's second token on.
    pub fn draft_tokens(&self) -> usize {
        self.tokens.len().saturating_sub(self.prompt + 1)
    }

    pub(crate) fn stored(&self) -> Vec<Stored> {
        let (top, logprobs): (Vec<_>, Vec<_>) = self.top.iter().copied().unzip();
        let shape = [self.states.len(), self.states.first().map_or(0, Vec::len)];
        vec![
            Stored::new("tokens", Dtype::U32, &self.tokens),
            Stored::new("prompt", Dtype::U32, &[self.prompt as u32]),
            Stored::bf16("states", &shape, &self.states.concat()),
            Stored::new("top", Dtype::U32, &top),
            Stored::new("logprobs", Dtype::F32, &logprobs),
        ]
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(at(path))?;
        let file = SafeTensors::deserialize(&bytes).map_err(damaged(path))?;
        let tensor = |name| file.tensor(name).map_err(damaged(path));
        let words = |name| -> Result<Vec<u32>> {
            Ok(tensor(name)?.data().as_chunks().0.iter().map(|b| u32::from_le_bytes(*b)).collect())
        };
        let states = tensor("states")?;
        let to_f32 = |aux_layer: &[[u8; 2]]| {
            aux_layer.iter().map(|b| from_bf16(u16::from_le_bytes(*b))).collect()
        };
        let layer_len = states.shape().last().map_or(1, |len| 1.max(*len));
        let logprobs = words("logprobs")?.into_iter().map(f32::from_bits);
        Ok(Self {
            tokens: words("tokens")?,
            prompt: words("prompt")?.first().map_or(0, |len| *len as usize),
            states: states.data().as_chunks().0.chunks(layer_len).map(to_f32).collect(),
            top: words("top")?.into_iter().zip(logprobs).collect(),
        })
    }
}

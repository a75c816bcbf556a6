//! What a new draft takes from its training samples: its vocabulary, and the sizes of its inputs.

use std::cmp::Reverse;

use tandem_checkpoint::Checkpoint;

use crate::ops::dot;
use crate::parts::EMBEDDING;
use crate::{Folder, Result, Set};

/// The share of the answers' tokens that a vocabulary is sized to hold.
const COVERAGE: f64 = 0.99;
pub const VOCAB_RANGE: (usize, usize) = (4096, 16_384);
/// States are measured in so many samples.
const MEASURED: u64 = 32;

/// What the training samples are like.
pub struct Survey {
    /// How often each token is in a prompt, and in an answer.
    counts: Vec<[u64; 2]>,
    /// For the embeddings and then each auxiliary layer, how much of the rows' squared length each place holds.
    shares: Vec<Vec<f32>>,
    /// For the same, the mean logarithm of a row's mean square.
    sizes: Vec<f32>,
    pub longest: usize,
}

impl Survey {
    pub fn new(target: &Checkpoint, aux_hidden_layers: usize, folder: &Folder) -> Result<Self> {
        let hidden_size = target.spec.hidden_size;
        let mut counts = vec![[0; 2]; target.vocab];
        let mut longest = 0;
        let mut shares = vec![vec![0.0; hidden_size]; 1 + aux_hidden_layers];
        let mut sizes = vec![0.0; shares.len()];
        let mut tokens = Vec::new();
        let mut add = |aux_layer: usize, rows: &[f32]| {
            for row in rows.chunks(hidden_size) {
                let square = dot(row, row).max(f32::MIN_POSITIVE);
                sizes[aux_layer] += (square / hidden_size as f32).ln();
                shares[aux_layer].iter_mut().zip(row).for_each(|(sum, x)| *sum += x * x / square);
            }
        };
        for number in 0..folder.count(Set::Training) {
            let sample = folder.sample(Set::Training, number)?;
            for (at, token) in sample.tokens.iter().enumerate() {
                counts[*token as usize][usize::from(at >= sample.prompt)] += 1;
            }
            longest = longest.max(sample.tokens.len());
            if number < MEASURED {
                (0..aux_hidden_layers)
                    .for_each(|aux_layer| add(1 + aux_layer, &sample.states[aux_layer]));
                tokens.extend(sample.tokens);
            }
        }
        tokens.sort_unstable();
        tokens.dedup();
        add(0, &target.decode_rows(EMBEDDING, Some(&tokens))?);
        // Each row's shares add up to one.
        sizes
            .iter_mut()
            .zip(&shares)
            .for_each(|(size, shares)| *size /= shares.iter().sum::<f32>());
        Ok(Self { counts, shares, sizes, longest })
    }

    /// The most frequent, in the order of their ids. Among those that it never met, a tokenizer's
    /// lower ids are the more frequent.
    pub fn tokens(&self, size: Option<usize>) -> Vec<u32> {
        let mut ranked = Vec::from_iter(0..self.counts.len() as u32);
        let answered = |id: &u32| self.counts[*id as usize][1];
        ranked.sort_by_key(|id| Reverse((answered(id), self.counts[*id as usize][0])));
        let mut left = (ranked.iter().map(answered).sum::<u64>() as f64 * COVERAGE) as u64;
        let covering = ranked.iter().position(|id| {
            left = left.saturating_sub(answered(id));
            left == 0
        });
        let enough =
            covering.unwrap_or(0).next_multiple_of(1024).clamp(VOCAB_RANGE.0, VOCAB_RANGE.1);
        ranked.truncate(size.unwrap_or(enough));
        ranked.sort_unstable();
        ranked
    }

    /// Norm weights that even out the few places in which a model keeps very large values.
    pub fn weights(&self, aux_layer: usize) -> Vec<f32> {
        let mean = self.shares[aux_layer].iter().sum::<f32>() / self.shares[aux_layer].len() as f32;
        self.shares[aux_layer].iter().map(|share| (mean / share).sqrt().min(8.0)).collect()
    }

    /// Factors that also bring a usual row to a root mean square of one, where no norm does.
    pub fn scales(&self, aux_layer: usize) -> Vec<f32> {
        self.weights(aux_layer)
            .iter()
            .map(|weight| weight / (self.sizes[aux_layer] / 2.0).exp())
            .collect()
    }
}

//! What the target would have said, from the last of a sample's states.

use candle_core::{Result, Tensor};
use tandem_checkpoint::Checkpoint;
use tandem_domain::MAX_TOP_LOGPROBS;

use crate::Sample;
use crate::loss::{Head, Wanted, in_parts, wanted};
use crate::ops::{Norm, rows, values};
use crate::parts::{FINAL_NORM, Parts, head_name};

/// The end of the target, for the tokens that a draft has logits for.
pub struct Teacher {
    final_norm: Norm,
    pub head: Head,
    /// Which of a sample's states it reads.
    aux_layer: usize,
}

/// For each of a sample's draft tokens.
pub struct TeacherOutput {
    pub wanted: Vec<Wanted>,
    /// The rows that gave the target's logits.
    pub normed: Tensor,
    /// Their mean squared distance from their mean.
    pub spread: f32,
}

impl Teacher {
    /// For samples that have the states of `aux_hidden_layers`.
    pub fn new(
        target: &Checkpoint,
        tokens: &[u32],
        aux_hidden_layers: &[usize],
    ) -> crate::Result<Self> {
        let head =
            rows(target.decode_rows(head_name(target), Some(tokens))?, target.spec.hidden_size)?;
        let aux_layer =
            aux_hidden_layers.iter().position(|aux_layer| *aux_layer == target.spec.layers.len());
        let aux_layer = aux_layer.expect("samples have the last layer's output");
        let mut final_norm = Parts::new(target, true).norm(FINAL_NORM)?;
        let divisor = target.spec.logits_divisor();
        final_norm.weights = final_norm.weights.iter().map(|weight| weight / divisor).collect();
        Ok(Self { final_norm, head: Head::new(head)?, aux_layer })
    }

    pub fn lesson(&self, sample: &Sample) -> Result<TeacherOutput> {
        let (columns, hidden_size) = self.head.shape()?;
        let mut all = Vec::new();
        let states =
            rows(sample.states[self.aux_layer][sample.prompt * hidden_size..].into(), hidden_size)?;
        let normed = self.final_norm.apply(&states)?;
        let kept = MAX_TOP_LOGPROBS.min(columns);
        in_parts(&normed, &self.head, |_, logits| {
            for row in logits.chunks(columns) {
                let mut top = Vec::from_iter((0..).zip(row.iter().copied()));
                top.select_nth_unstable_by(kept - 1, |a, b| b.1.total_cmp(&a.1));
                all.push(wanted(top.into_iter().take(kept)));
            }
            Ok(())
        })?;
        let apart = normed.broadcast_sub(&normed.mean_keepdim(0)?)?.sqr()?.sum(1)?;
        let whole = values(&normed.sqr()?.sum(1)?.mean_all()?)?[0];
        // A few rows, or rows that repeat, say nothing of the spread.
        let spread = values(&apart.mean_all()?)?[0].max(whole / 10.0);
        Ok(TeacherOutput { wanted: all, normed, spread })
    }
}

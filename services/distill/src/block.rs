//! A DSpark draft whose blocks are causal, so that a block's rows can be computed one depth after another.

use candle_core::{Result, Tensor};
use tandem_checkpoint::{BlockSpec, Checkpoint};

use crate::attention::Seen;
use crate::layer::{Layers, Pass, select};
use crate::loss::{Head, LIKENESS, distance, judge, misjudgement};
use crate::ops::{Norm, rows, values};
use crate::parts::{FINAL_NORM, Linear, Parts, head_name};
use crate::student::{Attempt, Student};
use crate::teacher::Teacher;
use crate::{DEPTH, Sample};

pub struct BlockDraft {
    spec: BlockSpec,
    /// The token of each logit.
    tokens: Vec<u32>,
    aux_layers: usize,
    embedding: Tensor,
    fusion: Linear,
    state_norm: Norm,
    layers: Layers,
    final_norm: Norm,
    head: Head,
    markov_embedding: Tensor,
    markov_output: Linear,
    confidence: Linear,
    teacher: Teacher,
}

impl BlockDraft {
    /// For a draft that [`blank`](crate::blank) made, and samples of up to `longest` tokens.
    pub fn read(
        parts: &mut Parts,
        draft: &Checkpoint,
        spec: BlockSpec,
        target: &Checkpoint,
        aux_hidden_layers: &[usize],
        longest: usize,
    ) -> crate::Result<Self> {
        let teacher = Teacher::new(target, &draft.tokens, aux_hidden_layers)?;
        // A draft with logits for all tokens has its target's output layer.
        let head = if parts.has(head_name(draft)) {
            Head::new(parts.head()?)?
        } else {
            teacher.head.clone()
        };
        Ok(Self {
            spec,
            tokens: draft.tokens.clone(),
            aux_layers: aux_hidden_layers.len(),
            embedding: parts.embeddings(target)?,
            fusion: parts.scaled_linear("fc.weight")?,
            state_norm: parts.norm("hidden_norm.weight")?,
            layers: Layers::read(parts, &draft.spec, longest)?,
            final_norm: parts.norm(FINAL_NORM)?,
            head,
            markov_embedding: parts.frozen("markov_head.markov_w1.weight")?,
            markov_output: parts.linear(&["markov_head.markov_w2".into()])?,
            confidence: parts.linear(&["confidence_head.proj".into()])?,
            teacher,
        })
    }

    /// The target's states at a sample's first `count` tokens, fused into one row for each.
    fn context(&self, sample: &Sample, count: usize) -> Result<Tensor> {
        let hidden_size = self.embedding.dim(1)?;
        let aux_layer = |states: &Vec<f32>| rows(states[..count * hidden_size].into(), hidden_size);
        let states =
            sample.states[..self.aux_layers].iter().map(aux_layer).collect::<Result<Vec<_>>>()?;
        self.state_norm.apply(&self.fusion.apply(&Tensor::cat(&states, 1)?)?)
    }
}

impl Student for BlockDraft {
    /// Every token of the answer but the last anchors a block. A block goes on only while its draft tokens are
    /// right, since nothing after a wrong one is ever accepted.
    fn attempt(&self, sample: &Sample, learns: bool) -> Result<Attempt> {
        let lesson = self.teacher.lesson(sample)?;
        let answer = &sample.tokens[sample.prompt + 1..];
        let mut keys = sample.tokens.len() - 2;
        let mut earlier = self.layers.read_context(&self.context(sample, keys)?)?;
        // For each row, the position in the answer that it predicts, and what the row before it saw.
        let mut places = Vec::from_iter(0..answer.len() as u32);
        let before_anchor = |anchor| Seen { text: 0..anchor, draft_tokens: Vec::new() };
        let mut seen = Vec::from_iter((sample.prompt..=keys).map(before_anchor));
        let mut runs = vec![0; answer.len()];
        let mut losses = Vec::new();
        for depth in 0..self.spec.size {
            seen = seen.iter().zip(keys..).map(|(seen, key)| seen.and_draft_token(key)).collect();
            keys += seen.len();
            let previous = Vec::from_iter(
                places.iter().map(|place| sample.tokens[sample.prompt + *place as usize]),
            );
            let fed = if depth == 0 {
                previous.clone()
            } else {
                vec![self.spec.mask_token; places.len()]
            };
            let embedded = select(&self.embedding, &fed)?;
            let pass = Pass { seen: &seen, needed: places.len(), earlier: &mut earlier };
            let normed = self.final_norm.apply(&self.layers.run(
                &embedded,
                None,
                embedded.clone(),
                pass,
            )?)?;
            let previous = select(&self.markov_embedding, &previous)?;
            let wanted = Vec::from_iter(places.iter().map(|place| &lesson.wanted[*place as usize]));
            let verdict = judge(
                &normed,
                Some(&self.markov_output.apply(&previous)?),
                &self.head,
                &wanted,
                learns,
            )?;
            let sampled = verdict.sampled.iter().map(|column| self.tokens[*column as usize]);
            let is_right = Vec::from_iter(
                sampled.zip(&places).map(|(token, place)| token == answer[*place as usize]),
            );
            let estimates =
                self.confidence.apply(&Tensor::cat(&[normed.detach(), previous], 1)?)?;
            losses.extend([
                verdict.loss,
                distance(&normed, &select(&lesson.normed, &places)?, LIKENESS / lesson.spread)?,
                misjudgement(&estimates, &is_right)?,
            ]);
            let right = places
                .into_iter()
                .zip(seen)
                .zip(is_right)
                .filter_map(|(row, is)| is.then_some(row));
            let counted = right
                .inspect(|(place, _)| runs[*place as usize - depth] += usize::from(depth < DEPTH));
            let next = counted.map(|(place, seen)| (place + 1, seen));
            (places, seen) = next.filter(|(place, _)| (*place as usize) < answer.len()).unzip();
            if places.is_empty() {
                break;
            }
        }
        let loss = values(&losses[0])?[0];
        Ok(Attempt { objective: Tensor::cat(&losses, 0)?.sum_all()?, loss, runs })
    }
}

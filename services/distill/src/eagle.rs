//! An EAGLE-3 draft. It trains as it is served: from the second draft token on, it reads its own state.

use candle_core::{Result, Tensor};
use tandem_checkpoint::{Checkpoint, EagleSpec, SpeculatorSpec};

use crate::layer::{Layers, Pass, causal, select};
use crate::loss::{Head, LIKENESS, distance, judge};
use crate::ops::{Norm, rows, values};
use crate::parts::{FINAL_NORM, HEAD, Linear, Parts};
use crate::student::{Attempt, Student};
use crate::teacher::Teacher;
use crate::{DEPTH, Sample};

pub struct EagleDraft {
    shape: SpeculatorSpec,
    spec: EagleSpec,
    /// The token of each logit.
    tokens: Vec<u32>,
    embedding: Tensor,
    tap_norms: Vec<Norm>,
    joint_norm: Option<Norm>,
    fusion: Linear,
    state_norm: Norm,
    layers: Layers,
    final_norm: Norm,
    head: Head,
    teacher: Teacher,
    /// Only then do its rows mean what the target's do.
    shares_head: bool,
}

impl EagleDraft {
    /// For samples of up to `longest` tokens, which have the states of `aux_hidden_layers`.
    pub fn read(
        parts: &mut Parts,
        draft: &Checkpoint,
        shape: &SpeculatorSpec,
        spec: EagleSpec,
        target: &Checkpoint,
        aux_hidden_layers: &[usize],
        longest: usize,
    ) -> crate::Result<Self> {
        let teacher = Teacher::new(target, &draft.tokens, aux_hidden_layers)?;
        let head = Head::new(parts.frozen(HEAD)?)?;
        let normed_aux_states = (0..shape.aux_hidden_layers.len()).filter(|_| spec.norms_apart);
        let tap_norms =
            normed_aux_states.map(|aux_layer| parts.norm(&format!("fc_norm.{aux_layer}.weight")));
        Ok(Self {
            tap_norms: tap_norms.collect::<crate::Result<_>>()?,
            joint_norm: spec.norms_together.then(|| parts.norm("input_norm.weight")).transpose()?,
            embedding: parts.embeddings(target)?,
            fusion: parts.linear(&["fc".into()])?,
            state_norm: parts.norm("model.layers.0.hidden_norm.weight")?,
            layers: Layers::read(parts, &draft.spec, longest)?,
            final_norm: parts.norm(FINAL_NORM)?,
            shape: shape.clone(),
            spec,
            tokens: draft.tokens.clone(),
            shares_head: head.is_like(&teacher.head)?,
            head,
            teacher,
        })
    }

    /// The target's states at a sample's first `count` tokens, as one row for each.
    fn fuse(&self, sample: &Sample, count: usize) -> Result<Tensor> {
        let hidden_size = self.shape.target_hidden_size;
        let aux_layer = |index: usize| {
            let states = rows(sample.states[index][..count * hidden_size].into(), hidden_size)?;
            self.tap_norms.get(index).map_or(Ok(states.clone()), |norm| norm.apply(&states))
        };
        let aux_hidden_layers =
            (0..self.shape.aux_hidden_layers.len()).map(aux_layer).collect::<Result<Vec<_>>>()?;
        let joined = Tensor::cat(&aux_hidden_layers, 1)?;
        let normed = self.joint_norm.as_ref().map(|norm| norm.apply(&joined)).transpose()?;
        self.fusion.apply(&normed.unwrap_or(joined))
    }

    /// Returns the states for the next pass, and the rows that give the logits.
    fn pass(&self, tokens: &[u32], states: Tensor, pass: Pass<'_>) -> Result<(Tensor, Tensor)> {
        let embedded = select(&self.embedding, tokens)?;
        let normed = self.state_norm.apply(&states)?;
        let residual = if self.spec.norms_residual { normed.clone() } else { states };
        let output = self.layers.run(&embedded, Some(&normed), residual, pass)?;
        let normed = self.final_norm.apply(&output)?;
        Ok((if self.spec.norms_output { normed.clone() } else { output }, normed))
    }
}

impl Student for EagleDraft {
    /// Row r joins the state at token r with token r + 1, and predicts token r + 2. Only draft tokens that
    /// were right are followed further, since nothing after a wrong one is ever accepted.
    fn attempt(&self, sample: &Sample, learns: bool) -> Result<Attempt> {
        let lesson = self.teacher.lesson(sample)?;
        let answer = &sample.tokens[sample.prompt + 1..];
        let mut keys = sample.tokens.len() - 2;
        let mut states = self.fuse(sample, keys)?;
        let mut seen = causal(keys);
        // For each row that drafts, the position in the answer that it predicts.
        let mut places = Vec::from_iter(0..answer.len() as u32);
        let mut fed = sample.tokens[1..=keys].to_vec();
        let mut runs = vec![0; answer.len()];
        let mut earlier = Vec::new();
        let mut losses = Vec::new();
        for depth in 0..DEPTH {
            let pass = Pass { seen: &seen, needed: places.len(), earlier: &mut earlier };
            let (output, normed) = self.pass(&fed, states, pass)?;
            let place = |row: &u32| places[*row as usize] as usize;
            let wanted = Vec::from_iter(places.iter().map(|place| &lesson.wanted[*place as usize]));
            let verdict = judge(&normed, None, &self.head, &wanted, learns)?;
            losses.push(verdict.loss);
            if self.shares_head {
                losses.push(distance(
                    &normed,
                    &select(&lesson.normed, &places)?,
                    LIKENESS / lesson.spread,
                )?);
            }
            let is_right = |row: &u32| {
                self.tokens[verdict.sampled[*row as usize] as usize] == answer[place(row)]
            };
            let mut right = Vec::from_iter((0..places.len() as u32).filter(is_right));
            right.iter().for_each(|row| runs[place(row) - depth] += 1);
            right.retain(|row| place(row) + 1 < answer.len());
            if right.is_empty() {
                break;
            }
            let before = seen.split_off(seen.len() - places.len());
            let follow = |(row, key): (&u32, usize)| before[*row as usize].and_draft_token(key);
            seen = right.iter().zip(keys..).map(follow).collect();
            states = select(&output, &right)?;
            fed = right.iter().map(|row| answer[place(row)]).collect();
            places = right.iter().map(|row| place(row) as u32 + 1).collect();
            keys += right.len();
        }
        let loss = values(&losses[0])?[0];
        Ok(Attempt { objective: Tensor::cat(&losses, 0)?.sum_all()?, loss, runs })
    }
}

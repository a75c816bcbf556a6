//! A small language model as the draft.

use candle_core::{Result, Tensor};
use tandem_checkpoint::ModelSpec;

use crate::layer::{Layers, Pass, causal, select};
use crate::loss::{Head, judge, wanted};
use crate::ops::{Norm, values};
use crate::parts::{EMBEDDING, FINAL_NORM, Parts};
use crate::student::{Attempt, Student};
use crate::{DEPTH, Sample};

pub struct Small {
    embedding: Tensor,
    layers: Layers,
    final_norm: Norm,
    head: Head,
}

impl Small {
    pub fn read(parts: &mut Parts, spec: &ModelSpec, longest: usize) -> crate::Result<Self> {
        Ok(Self {
            embedding: parts.frozen(EMBEDDING)?,
            layers: Layers::read(parts, spec, longest)?,
            final_norm: parts.norm(FINAL_NORM)?,
            head: Head::new(parts.head()?)?,
        })
    }
}

impl Student for Small {
    /// One pass serves for every depth, since a right draft token is the token that the sample has.
    fn attempt(&self, sample: &Sample, learns: bool) -> Result<Attempt> {
        let Sample { tokens, prompt, top, .. } = sample;
        let needed = sample.draft_tokens();
        let embedded = select(&self.embedding, &tokens[..tokens.len() - 1])?;
        let pass = Pass { seen: &causal(tokens.len() - 1), needed, earlier: &mut Vec::new() };
        let output = self.layers.run(&embedded, None, embedded.clone(), pass)?;
        let places = top.chunks(top.len() / (needed + 1)).skip(1);
        let wanted = Vec::from_iter(places.map(|top| wanted(top.iter().copied())));
        let normed = self.final_norm.apply(&output)?;
        let verdict = judge(&normed, None, &self.head, &Vec::from_iter(&wanted), learns)?;
        let run = |at: usize| {
            let pairs = verdict.sampled[at..].iter().zip(&tokens[prompt + 1 + at..]).take(DEPTH);
            pairs.take_while(|(pick, token)| pick == token).count()
        };
        let loss = values(&verdict.loss)?[0];
        let runs = (0..needed).map(run).collect();
        Ok(Attempt { objective: verdict.loss, loss, runs })
    }
}

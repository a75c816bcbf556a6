//! A draft's tensors, on their way from a checkpoint and back to a file.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Tensor;
use safetensors::Dtype;
use tandem_checkpoint::{COPIES_EMBEDDINGS, Checkpoint, ORIGIN_KEY};

use crate::Result;
use crate::files::Stored;
use crate::matrix::Matrix;
use crate::ops::{Norm, rows, values};

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";
pub const FINAL_NORM: &str = "model.norm.weight";

/// Matrices that take the same input.
#[derive(Clone)]
pub struct Linear {
    matrix: Arc<Matrix>,
    bias: Option<Tensor>,
    /// What each input is multiplied by first, if the matrix learns without those factors.
    scales: Option<Tensor>,
}

impl Linear {
    pub fn apply(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        let scaled = self.scales.as_ref().map(|scales| input.broadcast_mul(scales)).transpose()?;
        let product = self.matrix.apply(scaled.as_ref().unwrap_or(input))?;
        self.bias.as_ref().map_or(Ok(product.clone()), |bias| product.broadcast_add(bias))
    }
}

/// Only matrices inside the model learn: with little data, a table would forget the tokens that it lacks.
pub struct Parts {
    checkpoint: Checkpoint,
    shapes: BTreeMap<String, Vec<usize>>,
    is_trained: bool,
    frozen: BTreeMap<String, Tensor>,
    /// Each with the tensors that it is made of.
    learning: Vec<(Linear, Vec<String>)>,
}

impl Parts {
    pub fn new(checkpoint: &Checkpoint, is_trained: bool) -> Self {
        let shapes = checkpoint.tensor_shapes();
        let checkpoint = checkpoint.clone();
        let shapes = shapes.into_iter().collect();
        Self {
            checkpoint,
            shapes,
            is_trained,
            frozen: Default::default(),
            learning: Default::default(),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.shapes.contains_key(name)
    }

    /// The table that gives the logits.
    pub fn head(&mut self) -> Result<Tensor> {
        self.frozen(head_name(&self.checkpoint))
    }

    fn read(&self, name: &str) -> Result<Tensor> {
        let values = self.checkpoint.decode_rows(name, None)?;
        Ok(rows(values, self.shapes[name][self.shapes[name].len() - 1])?)
    }

    pub fn frozen(&mut self, name: &str) -> Result<Tensor> {
        if !self.frozen.contains_key(name) {
            self.frozen.insert(name.into(), self.read(name)?);
        }
        Ok(self.frozen[name].clone())
    }

    /// The draft's own, or else its target's. Those are saved with it if it keeps a copy.
    pub fn embeddings(&mut self, target: &Checkpoint) -> Result<Tensor> {
        if self.has(EMBEDDING) {
            return self.frozen(EMBEDDING);
        }
        let embeddings = self.checkpoint.spec.vocab_size;
        let hidden_size = self.checkpoint.spec.hidden_size;
        let table = Self::new(target, true).read(EMBEDDING)?.narrow(0, 0, embeddings)?;
        if copies_embeddings(&self.checkpoint) {
            self.shapes.insert(EMBEDDING.into(), vec![embeddings, hidden_size]);
            self.frozen.insert(EMBEDDING.into(), table.clone());
        }
        Ok(table)
    }

    pub fn norm(&mut self, name: &str) -> Result<Norm> {
        let stored = values(&self.frozen(name)?)?;
        let weights = self.checkpoint.spec.norm_factors(stored).into();
        Ok(Norm { weights, eps: self.checkpoint.spec.norm_eps })
    }

    pub fn linear(&mut self, modules: &[String]) -> Result<Linear> {
        let names = |leaf| Vec::from_iter(modules.iter().map(|module| format!("{module}.{leaf}")));
        let biases = names("bias");
        let names = names("weight");
        let weights = names.iter().map(|name| self.read(name)).collect::<Result<Vec<_>>>()?;
        let matrix = Arc::new(Matrix::new(Tensor::cat(&weights, 0)?, self.is_trained)?);
        let mut linear = Linear { matrix, bias: None, scales: None };
        if self.has(&biases[0]) {
            let biases = biases.iter().map(|name| self.frozen(name)).collect::<Result<Vec<_>>>()?;
            linear.bias = Some(Tensor::cat(&biases, 1)?);
        }
        self.learning.push((linear.clone(), names));
        Ok(linear)
    }

    /// A matrix whose inputs differ much in size, which its columns make up for. It learns as if they did not.
    pub fn scaled_linear(&mut self, name: &str) -> Result<Linear> {
        let weights = self.read(name)?;
        let inputs = weights.dim(1)? as f64;
        let scales = (weights.sqr()?.mean_keepdim(0)? * inputs)?.sqrt()?.maximum(1e-12)?;
        let matrix = Arc::new(Matrix::new(weights.broadcast_div(&scales)?, self.is_trained)?);
        let linear = Linear { matrix, bias: None, scales: Some(scales) };
        self.learning.push((linear.clone(), vec![name.into()]));
        Ok(linear)
    }

    pub fn matrices(&self) -> Vec<&Matrix> {
        self.learning.iter().map(|(linear, _)| &*linear.matrix).collect()
    }

    /// All that was read, as it is now, in the checkpoint's layout.
    pub fn stored(&self) -> Result<Vec<Stored>> {
        let mut all = Vec::new();
        for (name, tensor) in &self.frozen {
            all.push(Stored::bf16(name, &self.shapes[name], &values(tensor)?));
        }
        for (Linear { matrix, scales, .. }, names) in &self.learning {
            let scaled =
                scales.as_ref().map(|scales| matrix.rows().broadcast_mul(scales)).transpose()?;
            let weights = values(&scaled.unwrap_or_else(|| matrix.rows()))?;
            let mut rest = &weights[..];
            for name in names {
                let own;
                (own, rest) = rest.split_at(self.shapes[name].iter().product());
                all.push(Stored::bf16(name, &self.shapes[name], own));
            }
        }
        let Checkpoint { spec, settings, tokens, .. } = &self.checkpoint;
        if spec.speculator.is_some() {
            let is_original =
                settings["speculators_model_type"].is_null() && spec.layers.len() == 1;
            let layer = if is_original { "midlayer." } else { "layers.0." };
            for Stored { name, .. } in &mut all {
                *name = name.trim_start_matches("model.").replace("layers.0.", layer);
            }
            all.extend(vocabulary(tokens, spec.vocab_size));
        }
        Ok(all)
    }
}

/// Of the table that gives a model's logits.
pub fn head_name(model: &Checkpoint) -> &'static str {
    if model.tensor_shapes().iter().any(|(name, _)| name == HEAD) { HEAD } else { EMBEDDING }
}

pub fn copies_embeddings(draft: &Checkpoint) -> bool {
    draft.settings[ORIGIN_KEY][COPIES_EMBEDDINGS] == true
}

/// What leads from a draft's logits to their `tokens`, and which of `all` have one.
pub fn vocabulary(tokens: &[u32], all: usize) -> [Stored; 2] {
    let offsets = tokens.iter().zip(0..).map(|(token, column)| i64::from(*token) - column);
    let mut marks = vec![0u8; all];
    tokens.iter().for_each(|token| marks[*token as usize] = 1);
    [
        Stored::new("d2t", Dtype::I64, &Vec::from_iter(offsets)),
        Stored::new("t2d", Dtype::BOOL, &marks),
    ]
}

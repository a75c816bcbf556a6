//! Which tensors a model has, and their packed form on a device.

use std::sync::Arc;

use tandem_domain::Digest;
use tandem_kernels::{ARITHMETIC_VERSION, Backend, DeviceError, HostMatrix};

use crate::tensors::{Tensors, Wanted};
use crate::{Checkpoint, Config, ModelError, Progress};

pub(crate) struct Layer<B: Backend> {
    pub attention_norm: B::Rows,
    pub qkv: B::Matrix,
    pub attention_out: B::Matrix,
    pub mlp_norm: B::Rows,
    pub gate_up: B::Matrix,
    pub down: B::Matrix,
}

/// A model's weights on a device. Nodes on one device share it.
pub struct Model<B: Backend> {
    /// What was loaded.
    pub checkpoint: Checkpoint,
    /// Names the weights, config, tokenizer, device kind and arithmetic. Equal revisions give
    /// equal tokens and equal KV.
    pub revision: Digest,
    pub(crate) embedding: B::Matrix,
    pub(crate) layers: Vec<Layer<B>>,
    pub(crate) final_norm: B::Rows,
    /// Absent where the embedding table serves.
    pub(crate) output: Option<B::Matrix>,
}

/// Tensors that become one weight.
type Group = Vec<Wanted>;

fn tensor(name: &str, shape: &[usize]) -> Wanted {
    Wanted { name: format!("{name}.weight"), shape: shape.into() }
}

/// The embedding table, the final norm and the output layer.
fn outer_groups(config: &Config, tensors: &Tensors) -> (Group, Group, Option<Group>) {
    let table = [config.embeddings, config.width];
    let has_own_output = !config.is_tied || tensors.names().any(|name| name == "lm_head.weight");
    (
        vec![tensor("model.embed_tokens", &table)],
        vec![tensor("model.norm", &[config.width])],
        has_own_output.then(|| vec![tensor("lm_head", &table)]),
    )
}

/// In the order of [`Layer`]'s fields.
fn layer_groups(config: &Config, layer: usize) -> [Group; 6] {
    let Config { width, inner_width, heads, .. } = *config;
    let (queries, keys) = (heads.query * heads.dim, heads.kv * heads.dim);
    let part = |name: &str, shape: &[usize]| tensor(&format!("model.layers.{layer}.{name}"), shape);
    [
        vec![part("input_layernorm", &[width])],
        vec![
            part("self_attn.q_proj", &[queries, width]),
            part("self_attn.k_proj", &[keys, width]),
            part("self_attn.v_proj", &[keys, width]),
        ],
        vec![part("self_attn.o_proj", &[width, queries])],
        vec![part("post_attention_layernorm", &[width])],
        vec![
            part("mlp.gate_proj", &[inner_width, width]),
            part("mlp.up_proj", &[inner_width, width]),
        ],
        vec![part("mlp.down_proj", &[width, inner_width])],
    ]
}

/// Checks every tensor against the config, and returns their size in bytes.
pub(crate) fn check(model: &str, config: &Config, tensors: &Tensors) -> Result<u64, ModelError> {
    let (embedding, norm, output) = outer_groups(config, tensors);
    let layers = (0..config.layers).flat_map(|layer| layer_groups(config, layer));
    let (mut bytes, mut used) = (0, std::collections::HashSet::new());
    for group in [embedding, norm].into_iter().chain(output).chain(layers) {
        bytes += tensors.check(&group)?;
        used.extend(group.into_iter().map(|wanted| wanted.name));
    }
    // A layer's tensor that went unused would mean wrong answers. Old checkpoints store the
    // rotary frequencies, which follow from the config.
    let is_stray = |name: &&str| {
        name.starts_with("model.layers.") && !used.contains(*name) && !name.ends_with(".inv_freq")
    };
    match tensors.names().filter(is_stray).min() {
        Some(name) => {
            let what = format!("config.json has no place for the tensor {name}");
            Err(ModelError::Inconsistent { model: model.into(), what })
        }
        None => Ok(bytes),
    }
}

impl<B: Backend> Model<B> {
    /// Packs the checkpoint's weights on `backend`, and hashes them on the way.
    pub fn load(
        backend: &B,
        checkpoint: Checkpoint,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        let Checkpoint { config, tensors, .. } = &checkpoint;
        let mut loader =
            Loader { backend, checkpoint: &checkpoint, progress, done: 0, digests: Vec::new() };
        let (embedding_group, norm, output) = outer_groups(config, tensors);
        let embedding = loader.matrix(&embedding_group)?;
        let output = output.map(|group| loader.matrix(&group)).transpose()?;
        // Some tied checkpoints store the table twice.
        let output = output.filter(|_| loader.digests[0] != loader.digests[1]);
        let final_norm = loader.vector(&norm)?;
        let layers = (0..config.layers).map(|layer| loader.layer(layer_groups(config, layer)));
        let layers = layers.collect::<Result<_, _>>()?;

        let arithmetic = format!("{} {ARITHMETIC_VERSION}, bf16 KV", backend.kind());
        loader.digests.extend([checkpoint.digest(), Digest::of("arithmetic", [arithmetic])]);
        let revision = Digest::of("revision", loader.digests.iter().map(|digest| digest.0));
        Ok(Arc::new(Self { checkpoint, revision, embedding, layers, final_norm, output }))
    }
}

struct Loader<'a, B> {
    backend: &'a B,
    checkpoint: &'a Checkpoint,
    progress: &'a Progress,
    done: u64,
    digests: Vec<Digest>,
}

impl<B: Backend> Loader<'_, B> {
    fn layer(&mut self, groups: [Group; 6]) -> Result<Layer<B>, ModelError> {
        let [attention_norm, qkv, attention_out, mlp_norm, gate_up, down] = &groups;
        Ok(Layer {
            attention_norm: self.vector(attention_norm)?,
            qkv: self.matrix(qkv)?,
            attention_out: self.matrix(attention_out)?,
            mlp_norm: self.vector(mlp_norm)?,
            gate_up: self
                .load(gate_up, |backend, parts| backend.gated_matrix(parts[0], parts[1]))?,
            down: self.matrix(down)?,
        })
    }

    fn matrix(&mut self, group: &[Wanted]) -> Result<B::Matrix, ModelError> {
        self.load(group, |backend, parts| backend.matrix(parts))
    }

    fn vector(&mut self, group: &[Wanted]) -> Result<B::Rows, ModelError> {
        self.load(group, |backend, parts| {
            let HostMatrix { dtype, inputs, bytes } = parts[0];
            let values: Vec<_> = bytes.chunks(dtype.bytes()).map(|w| dtype.weight(w)).collect();
            backend.upload(&values, inputs)
        })
    }

    fn load<T>(
        &mut self,
        group: &[Wanted],
        pack: impl FnOnce(&B, &[HostMatrix<'_>]) -> Result<T, DeviceError>,
    ) -> Result<T, ModelError> {
        let Checkpoint { name, tensors, weight_bytes, .. } = self.checkpoint;
        let packed = tensors.with(group, |parts| {
            let precision = format!("{:?} weights", parts[0].dtype);
            self.digests.push(Digest::of(&precision, parts.iter().map(|part| part.bytes)));
            self.done += parts.iter().map(|part| part.bytes.len() as u64).sum::<u64>();
            pack(self.backend, parts)
        })??;
        (self.progress)(&format!("loading {name}"), self.done, *weight_bytes);
        Ok(packed)
    }
}

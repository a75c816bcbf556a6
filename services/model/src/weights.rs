//! A model's weights, packed on a device.

use std::collections::HashMap;
use std::sync::Arc;

use tandem_kernels::conformance;
use tandem_kernels::{Backend, DeviceError, Dtype, Format, HostMatrix};

use crate::Config;
use crate::eagle::Fusion;
use crate::layout::{FusionGroups, Group, Groups, LayerGroups, LinearGroups};

pub(crate) struct Linear<B: Backend> {
    pub matrix: B::Matrix,
    pub bias: Option<B::Rows>,
}

impl<B: Backend> Linear<B> {
    pub fn set(&self, backend: &B, x: &B::Rows, out: &mut B::Rows) {
        backend.gemm(x, &self.matrix, out);
        self.bias.iter().for_each(|bias| backend.add_bias(bias, out));
    }

    pub fn add(&self, backend: &B, x: &B::Rows, out: &mut B::Rows) {
        backend.add_gemm(x, &self.matrix, out);
        self.bias.iter().for_each(|bias| backend.add_bias(bias, out));
    }
}

pub(crate) struct Layer<B: Backend> {
    pub attention_norm: B::Rows,
    pub qkv: Linear<B>,
    pub head_norms: Option<B::Rows>,
    pub attention_out: Linear<B>,
    pub mlp_norm: B::Rows,
    /// Gated, unless it has biases, which come first.
    pub gate_up: Linear<B>,
    pub down: Linear<B>,
}

/// All that a forward pass reads.
pub struct Weights<B: Backend> {
    pub(crate) config: Config,
    /// What the inputs of GEMMs are kept in: the precision that all matrices take them in, or else fp32.
    pub(crate) operands: Dtype,
    pub(crate) embedding: Arc<B::Matrix>,
    pub(crate) layers: Vec<Layer<B>>,
    pub(crate) final_norm: B::Rows,
    /// Absent where the embedding table serves.
    pub(crate) output: Option<B::Matrix>,
    /// The outputs of whichever does.
    pub(crate) outputs: usize,
    pub(crate) fusion: Option<Fusion<B>>,
}

/// Where tensors come from.
pub(crate) trait Supply {
    type Error: From<DeviceError>;

    /// See [`Weights::operands`]. It is asked last.
    fn operands(&self) -> Dtype;

    /// Lends a group's tensors to `pack`.
    fn lend<T>(
        &mut self,
        group: &Group,
        pack: impl FnOnce(&[HostMatrix<'_>]) -> Result<T, DeviceError>,
    ) -> Result<T, Self::Error>;

    fn matrix<B: Backend>(&mut self, backend: &B, group: &Group) -> Result<B::Matrix, Self::Error> {
        self.lend(group, |parts| backend.matrix(parts))
    }

    /// A group's vectors, end to end, divided into `rows` rows.
    fn vectors<B: Backend>(
        &mut self,
        backend: &B,
        group: &Group,
        rows: usize,
    ) -> Result<B::Rows, Self::Error> {
        self.lend(group, |parts| {
            let values = Vec::from_iter(
                parts.iter().flat_map(|part| part.format.decode(part.bytes, part.inputs)),
            );
            backend.upload(&values, values.len() / rows)
        })
    }

    fn linear<B: Backend>(
        &mut self,
        backend: &B,
        groups: &LinearGroups,
    ) -> Result<Linear<B>, Self::Error> {
        let bias = groups.bias.as_ref().map(|bias| self.vectors(backend, bias, 1)).transpose()?;
        Ok(Linear { matrix: self.matrix(backend, &groups.weight)?, bias })
    }

    /// For a draft with logits for these `tokens` of a vocabulary.
    fn fusion<B: Backend>(
        &mut self,
        backend: &B,
        groups: &FusionGroups,
        tokens: &[u32],
        vocab: usize,
    ) -> Result<Fusion<B>, Self::Error> {
        let mut columns = vec![-1.0; vocab];
        tokens.iter().zip(0..).for_each(|(token, at)| columns[*token as usize] = at as f32);
        let mut vector = |group| self.vectors(backend, group, 1);
        Ok(Fusion {
            joint_norm: groups.joint_norm.as_ref().map(&mut vector).transpose()?,
            tap_norms: groups.tap_norms.iter().map(&mut vector).collect::<Result<_, _>>()?,
            state_norm: vector(&groups.state_norm)?,
            matrix: self.matrix(backend, &groups.matrix)?,
            columns: backend.upload(&columns, vocab)?,
        })
    }

    fn layer<B: Backend>(
        &mut self,
        backend: &B,
        groups: LayerGroups,
    ) -> Result<Layer<B>, Self::Error> {
        let gated = |parts: &[HostMatrix<'_>]| backend.gated_matrix(parts[0], parts[1]);
        Ok(Layer {
            attention_norm: self.vectors(backend, &groups.attention_norm, 1)?,
            qkv: self.linear(backend, &groups.qkv)?,
            head_norms: groups
                .head_norms
                .map(|norms| self.vectors(backend, &norms, 2))
                .transpose()?,
            attention_out: self.linear(backend, &groups.attention_out)?,
            mlp_norm: self.vectors(backend, &groups.mlp_norm, 1)?,
            gate_up: match groups.gate_up.bias {
                Some(_) => self.linear(backend, &groups.gate_up)?,
                None => Linear { matrix: self.lend(&groups.gate_up.weight, gated)?, bias: None },
            },
            down: self.linear(backend, &groups.down)?,
        })
    }
}

impl<B: Backend> Weights<B> {
    /// Packs the embedding table, then the output layer, then the rest. An EAGLE-3 draft needs the
    /// `tokens` of its logits, and perhaps its target's table.
    pub(crate) fn pack<S: Supply>(
        backend: &B,
        config: &Config,
        groups: &Groups<'_>,
        tokens: &[u32],
        target: Option<&Self>,
        supply: &mut S,
    ) -> Result<Self, S::Error> {
        let embedding = match &groups.embedding {
            Some(group) => Arc::new(supply.matrix(backend, group)?),
            None => Arc::clone(&target.expect("a draft is loaded with its target").embedding),
        };
        let output =
            groups.output.as_ref().map(|group| supply.matrix(backend, group)).transpose()?;
        let final_norm = supply.vectors(backend, &groups.norm, 1)?;
        let layers = groups.layers().map(|layer| supply.layer(backend, layer));
        let layers = layers.collect::<Result<_, _>>()?;
        let fusion = |groups| supply.fusion(backend, groups, tokens, config.embeddings);
        let fusion = groups.fusion.as_ref().map(fusion).transpose()?;
        let config = config.clone();
        let operands = supply.operands();
        let outputs = groups.output.as_ref().map_or(config.embeddings, |group| group[0].rows());
        Ok(Self { config, operands, embedding, layers, final_norm, output, outputs, fusion })
    }

    pub(crate) fn output(&self) -> &B::Matrix {
        self.output.as_ref().unwrap_or(&self.embedding)
    }

    /// Logits in a row that is drawn from.
    pub(crate) fn logits(&self) -> usize {
        if self.fusion.is_some() { self.config.embeddings } else { self.outputs }
    }

    /// Random weights of a model's shape, for timing. The output layer has the format `of_logits`, and
    /// the other matrices `format`. Each is bfloat16 or quantized.
    pub fn random(
        backend: &B,
        config: &Config,
        format: Format,
        of_logits: Format,
    ) -> Result<Self, DeviceError> {
        let groups = Groups::new(config, !config.is_tied);
        let mut noise = Noise { format, of_logits, rows: HashMap::new() };
        Self::pack(backend, config, &groups, &[], None, &mut noise)
    }
}

/// Small random values, repeated as often as a tensor needs.
struct Noise {
    format: Format,
    of_logits: Format,
    /// For each format and length of row, as many rows as any tensor has needed.
    rows: HashMap<(Format, usize), Vec<u8>>,
}

impl Supply for Noise {
    type Error = DeviceError;

    fn operands(&self) -> Dtype {
        Dtype::Bf16
    }

    fn lend<T>(
        &mut self,
        group: &Group,
        pack: impl FnOnce(&[HostMatrix<'_>]) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        let format = match &group[0] {
            vector if vector.shape.len() == 1 => Format::BF16,
            matrix if matrix.gives_logits => self.of_logits,
            _ => self.format,
        };
        for wanted in group {
            let rows = self.rows.entry((format, wanted.inputs())).or_default();
            if rows.len() < wanted.rows() * format.row_bytes(wanted.inputs()) {
                *rows = conformance::noise_weight(format, wanted.rows(), wanted.inputs());
            }
        }
        let parts = group.iter().map(|wanted| {
            let bytes = wanted.rows() * format.row_bytes(wanted.inputs());
            HostMatrix::new(
                format,
                wanted.inputs(),
                &self.rows[&(format, wanted.inputs())][..bytes],
            )
        });
        pack(&Vec::from_iter(parts))
    }
}

//! A model's weights, packed on a device.

use std::sync::Arc;

use tandem_checkpoint::LatentSpec;
use tandem_checkpoint::layout::{
    AttentionGroups, DeltaGroups, LinearGroups, MixerGroups, MlpGroups,
};
use tandem_checkpoint::layout::{CompressionGroups, LatentGroups};
use tandem_checkpoint::layout::{ExpertLinears, FusionGroups, Group, Groups, LayerGroups};
use tandem_checkpoint::{AttentionSpec, DenseSpec, LayerSpec, Mixer as MixerSpec, ModelSpec, Rank};
use tandem_kernels::{Activation, DeltaHeads, DeviceError, Dtype, HostMatrix, Ops, Weight, math};

use crate::attention::Attention;
use crate::decoder::{DecoderLayer, Mixer};
use crate::delta::GatedDelta;
use crate::ffn::{Experts, Ffn, GroupedLinear, Mlp};
use crate::latent::{COMPRESSION_EPS, Compression, HeadWeights, LatentAttention};
use crate::layers::{Linear, Projection, RmsNorm};
use crate::speculator::SpeculatorWeights;

/// All that one rank's forward pass reads.
pub struct Weights<B: Ops> {
    pub(crate) spec: ModelSpec,
    /// Whose part of the model they are.
    pub rank: Rank,
    /// What the inputs of GEMMs are kept in: the precision that all matrices take them in, or else fp32.
    pub(crate) operands: Dtype,
    pub(crate) embedding: Arc<B::Matrix>,
    pub(crate) layers: Vec<DecoderLayer<B>>,
    pub(crate) final_norm: RmsNorm<B>,
    /// Absent where the embedding table serves.
    pub(crate) output: Option<Arc<B::Matrix>>,
    /// All ranks' outputs of the output layer, or of the table that serves as one.
    pub(crate) outputs: usize,
    pub(crate) speculator: Option<Arc<SpeculatorWeights<B>>>,
}

/// Where tensors come from.
pub(crate) trait TensorSource {
    type Error: From<DeviceError>;

    /// See [`Weights::operands`]. It is asked last.
    fn operands(&self) -> Dtype;

    /// Lends a group's tensors to `pack`.
    fn lend<T>(
        &mut self,
        group: &Group,
        pack: impl FnOnce(&[HostMatrix<'_>]) -> Result<T, DeviceError>,
    ) -> Result<T, Self::Error>;

    /// The shape that [`lend`](Self::lend) gives each expert's part of `linears`.
    fn experts_weight(&self, linears: &ExpertLinears) -> Result<Weight, Self::Error>;

    fn matrix<B: Ops>(&mut self, backend: &B, group: &Group) -> Result<B::Matrix, Self::Error> {
        self.lend(group, |parts| backend.matrix(parts))
    }

    /// A group's vectors, end to end, divided into `rows` rows.
    fn vectors<B: Ops>(
        &mut self,
        backend: &B,
        group: &Group,
        rows: usize,
    ) -> Result<B::Rows, Self::Error> {
        let values = self.values(group)?;
        Ok(backend.upload(&values, values.len() / rows)?)
    }

    /// The values of a group's vectors, end to end.
    fn values(&mut self, group: &Group) -> Result<Vec<f32>, Self::Error> {
        let decode = |part: &HostMatrix<'_>| part.format.decode(part.bytes, part.inputs);
        self.lend(group, |parts| Ok(parts.iter().flat_map(decode).collect()))
    }

    fn optional_vector<B: Ops>(
        &mut self,
        backend: &B,
        group: Option<&Group>,
    ) -> Result<Option<B::Rows>, Self::Error> {
        group.map(|group| self.vectors(backend, group, 1)).transpose()
    }

    fn linear<B: Ops>(
        &mut self,
        backend: &B,
        groups: &LinearGroups,
    ) -> Result<Linear<B>, Self::Error> {
        let bias = self.optional_vector(backend, groups.bias.as_ref())?;
        Ok(Linear { matrix: self.matrix(backend, &groups.weight)?, bias })
    }

    fn projection<B: Ops>(
        &mut self,
        backend: &B,
        groups: &LinearGroups,
    ) -> Result<Projection<B>, Self::Error> {
        if !groups.weight[0].is_leaf() {
            return self.linear(backend, groups).map(Projection::Outputs);
        }
        let bias = self.optional_vector(backend, groups.bias.as_ref())?;
        let each =
            |leaves: &[HostMatrix<'_>]| leaves.chunks(1).map(|leaf| backend.matrix(leaf)).collect();
        Ok(Projection::Leaves(self.lend(&groups.weight, each)?, bias))
    }

    fn norm<B: Ops>(
        &mut self,
        backend: &B,
        spec: &ModelSpec,
        group: &Group,
    ) -> Result<RmsNorm<B>, Self::Error> {
        let weight = spec.norm_factors(self.values(group)?);
        Ok(RmsNorm {
            weight: backend.upload(&weight, weight.len() / group.len())?,
            eps: spec.norm_eps,
        })
    }

    /// For a draft with logits for these `tokens` of the vocabulary.
    fn speculator<B: Ops>(
        &mut self,
        backend: &B,
        spec: &ModelSpec,
        groups: &FusionGroups,
        tokens: &[u32],
    ) -> Result<SpeculatorWeights<B>, Self::Error> {
        let mut columns = vec![-1.0; spec.vocab_size];
        tokens.iter().zip(0..).for_each(|(token, at)| columns[*token as usize] = at as f32);
        let mut norm = |group| self.norm(backend, spec, group);
        Ok(SpeculatorWeights {
            spec: spec
                .speculator
                .clone()
                .expect("only a draft that reads states has these tensors"),
            hidden_size: spec.hidden_size,
            joint_norm: groups.joint_norm.as_ref().map(&mut norm).transpose()?,
            aux_norms: groups.aux_norms.iter().map(&mut norm).collect::<Result<_, _>>()?,
            embedding_norm: groups.embedding_norm.as_ref().map(&mut norm).transpose()?,
            state_norm: norm(&groups.state_norm)?,
            fc: self.matrix(backend, &groups.matrix)?,
            columns: backend.upload(&columns, spec.vocab_size)?,
            markov: match &groups.markov {
                Some([embedding, output]) => {
                    Some([self.matrix(backend, embedding)?, self.matrix(backend, output)?])
                }
                None => None,
            },
            confidence: groups
                .confidence
                .as_ref()
                .map(|groups| self.linear(backend, groups))
                .transpose()?,
        })
    }

    fn mlp<B: Ops>(
        &mut self,
        backend: &B,
        spec: DenseSpec,
        groups: &MlpGroups,
    ) -> Result<Mlp<B>, Self::Error> {
        let gated = |parts: &[HostMatrix<'_>]| backend.gated_matrix(parts[0], parts[1]);
        let gate_up = match spec.bias {
            true => self.linear(backend, &groups.gate_up)?,
            false => Linear { matrix: self.lend(&groups.gate_up.weight, gated)?, bias: None },
        };
        Ok(Mlp { spec, gate_up, down: self.projection(backend, &groups.down)? })
    }

    fn grouped_linear<B: Ops>(
        &mut self,
        backend: &B,
        activation: Activation,
        linears: &ExpertLinears,
    ) -> Result<GroupedLinear<B>, Self::Error> {
        let count = linears.weights.len();
        let mut weights = backend.experts(count, self.experts_weight(linears)?)?;
        for (index, group) in linears.weights.iter().enumerate() {
            self.lend(group, |parts| backend.pack_expert(&mut weights, index, parts))?;
        }
        let bias =
            (!linears.biases.is_empty()).then(|| self.vectors(backend, &linears.biases, count));
        Ok(GroupedLinear { weights, bias: bias.transpose()?, activation })
    }

    fn ffn<B: Ops>(
        &mut self,
        backend: &B,
        spec: &LayerSpec,
        groups: &LayerGroups,
    ) -> Result<Ffn<B>, Self::Error> {
        let mlp = spec.ffn.dense().zip(groups.mlp.as_ref());
        let mlp = mlp.map(|(spec, groups)| self.mlp(backend, spec, groups)).transpose()?;
        let Some((spec, groups)) = spec.ffn.experts().zip(groups.experts.as_ref()) else {
            return Ok(Ffn { experts: None, mlp, shared_gate: None });
        };
        let experts = Some(Experts {
            router: self.linear(backend, &groups.router)?,
            selection_bias: self.optional_vector(backend, groups.selection_bias.as_ref())?,
            gate_up: self.grouped_linear(backend, spec.activation, &groups.gate_up)?,
            down: self.grouped_linear(backend, spec.activation, &groups.down)?,
        });
        let shared_gate = groups.shared_gate.as_ref().map(|gate| self.linear(backend, gate));
        Ok(Ffn { experts, mlp, shared_gate: shared_gate.transpose()? })
    }

    /// `attention` has this rank's heads.
    fn attention<B: Ops>(
        &mut self,
        backend: &B,
        spec: &ModelSpec,
        attention: AttentionSpec,
        layer: usize,
        groups: &AttentionGroups,
    ) -> Result<Attention<B>, Self::Error> {
        let AttentionGroups { qkv, output_gate, head_norms, sinks, .. } = groups;
        Ok(Attention {
            spec: attention,
            layer,
            qkv: self.linear(backend, qkv)?,
            qk_norm: head_norms
                .as_ref()
                .map(|group| self.norm(backend, spec, group))
                .transpose()?,
            sinks: self.optional_vector(backend, sinks.as_ref())?,
            output_gate: output_gate.as_ref().map(|gate| self.linear(backend, gate)).transpose()?,
        })
    }

    /// The `heads` are this rank's.
    fn gated_delta<B: Ops>(
        &mut self,
        backend: &B,
        spec: &ModelSpec,
        heads: DeltaHeads,
        layer: usize,
        groups: &DeltaGroups,
    ) -> Result<GatedDelta<B>, Self::Error> {
        let by_channel = self.values(&groups.conv)?;
        let of_token = |token| by_channel.iter().skip(token).step_by(heads.conv_size).copied();
        let conv = Vec::from_iter((0..heads.conv_size).flat_map(of_token));
        let mut rates = self.values(&groups.rates)?;
        rates[..heads.value].iter_mut().for_each(|a_log| *a_log = math::exp(*a_log));
        Ok(GatedDelta {
            heads,
            layer,
            projections: self.linear(backend, &groups.projections)?,
            conv: backend.upload(&conv, heads.channels())?,
            rates: backend.upload(&rates, heads.value)?,
            norm: RmsNorm { weight: self.vectors(backend, &groups.norm, 1)?, eps: spec.norm_eps },
        })
    }

    /// `latent` has this rank's heads.
    fn latent_attention<B: Ops>(
        &mut self,
        backend: &B,
        latent: LatentSpec,
        layer: usize,
        groups: &LatentGroups,
    ) -> Result<LatentAttention<B>, Self::Error> {
        let mut compression = |CompressionGroups { linear, norm }: &_| {
            let norm = RmsNorm { weight: self.vectors(backend, norm, 1)?, eps: COMPRESSION_EPS };
            Ok::<_, Self::Error>(Compression { linear: self.linear(backend, linear)?, norm })
        };
        let pack = |parts: &[HostMatrix<'_>]| HeadWeights::pack(backend, latent.heads, parts[0]);
        Ok(LatentAttention {
            layer,
            scale: latent.scale,
            compressed_queries: groups
                .compressed_queries
                .as_ref()
                .map(&mut compression)
                .transpose()?,
            compressed_kv: compression(&groups.compressed_kv)?,
            queries: self.linear(backend, &groups.queries)?,
            head_weights: self.lend(&groups.expansion, pack)?,
        })
    }

    fn layer<B: Ops>(
        &mut self,
        backend: &B,
        spec: &ModelSpec,
        rank: Rank,
        index: usize,
        groups: &LayerGroups,
    ) -> Result<DecoderLayer<B>, Self::Error> {
        let input_norm = self.norm(backend, spec, &groups.mixer_norm)?;
        let mixer = match (spec.layers[index].mixer, &groups.mixer) {
            (MixerSpec::Attention(whole), MixerGroups::Attention(groups)) => {
                let own = AttentionSpec { heads: rank.heads(whole.heads), ..whole };
                Mixer::Attention(self.attention(backend, spec, own, index, groups)?)
            }
            (MixerSpec::GatedDelta(whole), MixerGroups::GatedDelta(groups)) => {
                let own = rank.delta_heads(whole.heads);
                Mixer::GatedDelta(self.gated_delta(backend, spec, own, index, groups)?)
            }
            (MixerSpec::LatentAttention(whole), MixerGroups::LatentAttention(groups)) => {
                let own = LatentSpec { heads: rank.latent_heads(whole.heads), ..whole };
                Mixer::LatentAttention(self.latent_attention(backend, own, index, groups)?)
            }
            _ => unreachable!("a layer's tensors follow its spec"),
        };
        Ok(DecoderLayer {
            input_norm,
            mixer,
            mixer_output: self.projection(backend, &groups.mixer_out)?,
            post_attention_norm: self.norm(backend, spec, &groups.mlp_norm)?,
            ffn: self.ffn(backend, &spec.layers[index], groups)?,
        })
    }

    /// It also divides by what the logits are divided by, which saves a pass over those.
    fn final_norm<B: Ops>(
        &mut self,
        backend: &B,
        spec: &ModelSpec,
        group: &Group,
    ) -> Result<RmsNorm<B>, Self::Error> {
        let mut weight = spec.norm_factors(self.values(group)?);
        weight.iter_mut().for_each(|weight| *weight /= spec.logits_divisor());
        Ok(RmsNorm { weight: backend.upload(&weight, spec.hidden_size)?, eps: spec.norm_eps })
    }
}

impl<B: Ops> Weights<B> {
    /// Packs the embedding table, then the output layer, then the rest. A draft that reads states needs the
    /// `tokens` of its logits, and perhaps its target's tables.
    pub(crate) fn pack<S: TensorSource>(
        backend: &B,
        spec: &ModelSpec,
        groups: &Groups<'_>,
        tokens: &[u32],
        target: Option<&Self>,
        supply: &mut S,
    ) -> Result<Self, S::Error> {
        let embedding = match &groups.embedding {
            Some(group) => Arc::new(supply.matrix(backend, group)?),
            None => Arc::clone(&target.expect("a draft is loaded with its target").embedding),
        };
        let output = match &groups.output {
            Some(group) => Some(Arc::new(supply.matrix(backend, group)?)),
            None => target
                .filter(|_| spec.speculator.is_some())
                .and_then(|target| target.output.clone()),
        };
        let final_norm = supply.final_norm(backend, spec, &groups.norm)?;
        let rank = groups.rank;
        let layers = groups.layers().enumerate();
        let layers =
            layers.map(|(index, groups)| supply.layer(backend, spec, rank, index, &groups));
        let layers = layers.collect::<Result<_, _>>()?;
        let speculator = |groups| supply.speculator(backend, spec, groups, tokens).map(Arc::new);
        let speculator = groups.fusion.as_ref().map(speculator).transpose()?;
        let spec = spec.clone();
        let operands = supply.operands();
        let outputs = groups.output.as_ref().map_or(spec.vocab_size, |group| group[0].whole_rows());
        Ok(Self {
            spec,
            rank,
            operands,
            embedding,
            layers,
            final_norm,
            output,
            outputs,
            speculator,
        })
    }

    pub(crate) fn lm_head(&self) -> &B::Matrix {
        self.output.as_ref().unwrap_or(&self.embedding)
    }

    /// Logits in a row that is sampled from.
    pub(crate) fn logits(&self) -> usize {
        if self.speculator.is_some() { self.spec.vocab_size } else { self.outputs }
    }
}

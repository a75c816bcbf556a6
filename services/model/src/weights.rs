//! A model's weights, packed on a device.

use tandem_kernels::conformance::{self, Weight};
use tandem_kernels::{Backend, DeviceError, Dtype, HostMatrix};

use crate::Config;
use crate::layout::{Group, Groups};

pub(crate) struct Layer<B: Backend> {
    pub attention_norm: B::Rows,
    pub qkv: B::Matrix,
    pub attention_out: B::Matrix,
    pub mlp_norm: B::Rows,
    pub gate_up: B::Matrix,
    pub down: B::Matrix,
}

/// All that a forward pass reads.
pub struct Weights<B: Backend> {
    pub(crate) config: Config,
    /// What the inputs of products are kept in: the matrices' precision, or fp32 if they differ.
    pub(crate) operands: Dtype,
    pub(crate) embedding: B::Matrix,
    pub(crate) layers: Vec<Layer<B>>,
    pub(crate) final_norm: B::Rows,
    /// Absent where the embedding table serves.
    pub(crate) output: Option<B::Matrix>,
}

/// Where tensors come from.
pub(crate) trait Supply {
    type Error: From<DeviceError>;

    /// Lends a group's tensors to `pack`.
    fn lend<T>(
        &mut self,
        group: &Group,
        pack: impl FnOnce(&[HostMatrix<'_>]) -> Result<T, DeviceError>,
    ) -> Result<T, Self::Error>;

    fn matrix<B: Backend>(&mut self, backend: &B, group: &Group) -> Result<B::Matrix, Self::Error> {
        self.lend(group, |parts| backend.matrix(parts))
    }

    fn vector<B: Backend>(&mut self, backend: &B, group: &Group) -> Result<B::Rows, Self::Error> {
        self.lend(group, |parts| {
            let HostMatrix { dtype, inputs, bytes } = parts[0];
            let values: Vec<_> = bytes.chunks(dtype.bytes()).map(|w| dtype.weight(w)).collect();
            backend.upload(&values, inputs)
        })
    }
}

impl<B: Backend> Weights<B> {
    /// Packs the embedding table, then the output layer, then the rest. `shapes` are the groups'.
    pub(crate) fn pack<S: Supply>(
        backend: &B,
        config: &Config,
        (groups, shapes): (&Groups<'_>, &[Weight]),
        supply: &mut S,
    ) -> Result<Self, S::Error> {
        let embedding = supply.matrix(backend, &groups.embedding)?;
        let output =
            groups.output.as_ref().map(|group| supply.matrix(backend, group)).transpose()?;
        let final_norm = supply.vector(backend, &groups.norm)?;
        let layer = |[attention_norm, qkv, attention_out, mlp_norm, gate_up, down]: [Group; 6]| {
            Ok(Layer {
                attention_norm: supply.vector(backend, &attention_norm)?,
                qkv: supply.matrix(backend, &qkv)?,
                attention_out: supply.matrix(backend, &attention_out)?,
                mlp_norm: supply.vector(backend, &mlp_norm)?,
                gate_up: supply.lend(&gate_up, |parts| backend.gated_matrix(parts[0], parts[1]))?,
                down: supply.matrix(backend, &down)?,
            })
        };
        let layers = groups.layers().map(layer).collect::<Result<_, S::Error>>()?;
        let is_uniform = shapes.iter().all(|shape| shape.dtype == shapes[0].dtype);
        let operands = if is_uniform { shapes[0].dtype } else { Dtype::F32 };
        Ok(Self { config: config.clone(), operands, embedding, layers, final_norm, output })
    }

    /// Random bfloat16 weights of a model's shape, for timing.
    pub fn random(backend: &B, config: &Config) -> Result<Self, DeviceError> {
        let groups = Groups::new(config, !config.is_tied);
        let (shapes, mut noise) = (groups.shapes(|_| Dtype::Bf16), Noise::default());
        Self::pack(backend, config, (&groups, &shapes), &mut noise)
    }
}

/// Small random values, repeated as often as a tensor needs.
#[derive(Default)]
struct Noise(Vec<u8>);

impl Supply for Noise {
    type Error = DeviceError;

    fn lend<T>(
        &mut self,
        group: &Group,
        pack: impl FnOnce(&[HostMatrix<'_>]) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        let dtype = Dtype::Bf16;
        let bytes = |shape: &[usize]| shape.iter().product::<usize>() * dtype.bytes();
        let longest = group.iter().map(|part| bytes(&part.shape)).fold(0, usize::max);
        if self.0.len() < longest {
            self.0 = conformance::noise(longest);
        }
        let part = |shape: &[usize]| HostMatrix {
            dtype,
            inputs: shape[shape.len() - 1],
            bytes: &self.0[..bytes(shape)],
        };
        pack(&Vec::from_iter(group.iter().map(|wanted| part(&wanted.shape))))
    }
}

//! Weights as backends are given them.

use crate::math::{flush, from_bf16, to_bf16};
use crate::quant::{Scheme, WHOLE_ROW};

/// The precision of weights that are not quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Dtype {
    /// bfloat16. Activations are rounded to bfloat16 before a GEMM with such weights.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl Dtype {
    /// Bytes in one value.
    pub const fn bytes(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }
}

/// How the row of one output is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Format {
    /// As little-endian values.
    Plain(Dtype),
    /// As [`crate::quant`] describes.
    Quantized(Scheme),
}

impl Format {
    /// The usual one.
    pub const BF16: Self = Self::Plain(Dtype::Bf16);

    /// Bytes in a row of so many inputs.
    pub fn row_bytes(self, inputs: usize) -> usize {
        match self {
            Self::Plain(dtype) => inputs * dtype.bytes(),
            Self::Quantized(scheme) => scheme.row_bytes(inputs),
        }
    }

    /// Bytes in a row on a device, but for padding.
    pub fn packed_bytes(self, inputs: usize) -> usize {
        match self {
            Self::Plain(_) => self.row_bytes(inputs),
            Self::Quantized(scheme) => scheme.packed_bytes(inputs),
        }
    }

    /// The precision in which a GPU takes the inputs of a GEMM with such weights.
    pub fn operands(self) -> Dtype {
        if let Self::Plain(dtype) = self { dtype } else { Dtype::Bf16 }
    }

    /// The weights of a row.
    pub fn decode(self, row: &[u8], inputs: usize) -> Vec<f32> {
        match self {
            Self::BF16 => {
                let to_f32 =
                    |bits: &[u8; 2]| from_bf16(crate::math::flush(u16::from_le_bytes(*bits)));
                row.as_chunks().0.iter().map(to_f32).collect()
            }
            Self::Plain(dtype) => row.chunks(dtype.bytes()).map(|w| dtype.weight(w)).collect(),
            Self::Quantized(scheme) => scheme.decode(row, inputs),
        }
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = match self {
            Self::Plain(dtype) => format!("{dtype:?}"),
            Self::Quantized(scheme) => {
                let factors = scheme.parts().map(|(part, factor)| match factor.span {
                    WHOLE_ROW => format!("{:?} {part:?} per row", factor.number),
                    span => format!("{:?} {part:?} per {span}", factor.number),
                });
                let rotated = if scheme.is_rotated { "rotated " } else { "" };
                format!("{rotated}{:?} ({})", scheme.code, Vec::from_iter(factors).join(", "))
            }
        };
        f.write_str(&name.to_lowercase())
    }
}

/// How much of its tensor a weight is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Portion {
    /// All of it.
    Whole,
    /// One rank's outputs. Their sums keep the order that they have in the whole tensor.
    Outputs {
        /// The first of them.
        first: usize,
        /// How many the tensor has.
        of: usize,
    },
    /// Some inputs of all outputs, as a leaf in a [tree of partial sums](crate::Collective::add_partial_sums).
    Leaf,
}

impl Portion {
    /// That of so many `outputs` of a tensor with `whole_outputs`, wherever they start.
    pub fn of_shape(is_leaf: bool, outputs: usize, whole_outputs: usize) -> Self {
        match is_leaf {
            true => Self::Leaf,
            false if outputs == whole_outputs => Self::Whole,
            false => Self::Outputs { first: 0, of: whole_outputs },
        }
    }

    /// Its first output among those of its tensor.
    pub fn first_output(self) -> usize {
        if let Self::Outputs { first, .. } = self { first } else { 0 }
    }
}

/// A weight in the host's memory: one row for each output.
#[derive(Clone, Copy, Debug)]
pub struct HostMatrix<'a> {
    /// How a row is stored.
    pub format: Format,
    /// Weights in a row.
    pub inputs: usize,
    /// The rows.
    pub bytes: &'a [u8],
    /// The input that each weight of a quantized row belongs to, unless they are in order.
    pub order: Option<&'a [u32]>,
    /// How much of its tensor it is.
    pub portion: Portion,
}

impl<'a> HostMatrix<'a> {
    /// A whole tensor, with its inputs in order.
    pub fn new(format: Format, inputs: usize, bytes: &'a [u8]) -> Self {
        Self { format, inputs, bytes, order: None, portion: Portion::Whole }
    }

    /// Its first output among those of its tensor.
    pub fn first_output(&self) -> usize {
        self.portion.first_output()
    }

    /// The outputs of its tensor.
    pub fn whole_outputs(&self) -> usize {
        if let Portion::Outputs { of, .. } = self.portion { of } else { self.rows().len() }
    }

    /// The bytes of each output's row.
    pub fn rows(&self) -> std::slice::ChunksExact<'a, u8> {
        self.bytes.chunks_exact(self.format.row_bytes(self.inputs))
    }

    /// Whether the rows of both can be packed as one weight.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.format, self.inputs, self.order) == (other.format, other.inputs, other.order)
    }
}

impl Dtype {
    /// The value that a stored weight has in a GEMM.
    pub fn weight(self, bytes: &[u8]) -> f32 {
        let low = u16::from_le_bytes([bytes[0], bytes[1]]);
        match self {
            Self::Bf16 => from_bf16(flush(low)),
            Self::F16 => half::f16::from_bits(low).to_f32(),
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }

    /// Values as a checkpoint stores them in this precision.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::Bf16 => values.iter().flat_map(|x| to_bf16(*x).to_le_bytes()).collect(),
            Self::F16 => {
                values.iter().flat_map(|x| half::f16::from_f32(*x).to_le_bytes()).collect()
            }
            Self::F32 => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
        }
    }

    /// The value that an activation has in a GEMM with weights of this precision.
    #[inline(always)]
    pub fn activation(self, x: f32) -> f32 {
        if self == Self::Bf16 { from_bf16(flush(to_bf16(x))) } else { x }
    }
}

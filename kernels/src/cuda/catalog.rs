//! The list of all kernels.

use super::grouped_tiling::GROUPED_TILINGS;
use super::limits::HOPPER;
use super::program::Program;
use super::tiling::Tiling;
use crate::quant::Scheme;
use crate::{Dtype, Format, KvDtype, MAX_HEAD_DIM, conformance};

impl Program {
    /// Every kernel that any model can need on a GPU of this compute capability, with quantized weights
    /// in each kind of scheme.
    pub fn all(capability: u32) -> Vec<Self> {
        let schemes = conformance::schemes().into_iter().chain([Scheme::MXFP4]);
        let plain = [Dtype::Bf16, Dtype::F16, Dtype::F32].map(Format::Plain);
        let formats = plain.into_iter().chain(schemes.clone().map(Format::Quantized));
        let grouped_gemms =
            formats.clone().flat_map(|format| GROUPED_TILINGS.map(|tiling| tiling.program(format)));
        let gemms = formats.flat_map(|format| {
            Tiling::all(format, capability).into_iter().map(move |tiling| tiling.program(format))
        });
        let attention = [64, 128, MAX_HEAD_DIM].map(|dim| {
            [KvDtype::Bf16, KvDtype::Int8].map(|dtype| Self::attention(dim, dtype, capability))
        });
        Self::common()
            .into_iter()
            .chain(attention.concat())
            .chain(schemes.map(super::quantized::embedding_program))
            .chain(gemms)
            .chain(Self::routing())
            .chain(grouped_gemms)
            .chain((capability == HOPPER).then(Self::interleave_blocks))
            .chain([
                Self::gather_assignments(),
                Self::slice_columns(),
                Self::join_columns(),
                Self::sum_partials(),
                Self::move_pages(),
                Self::hash_pages(),
                Self::read(),
                Self::mma_probe(),
                Self::reorder(),
                Self::store_int8(),
            ])
            .collect()
    }
}

//! The list of all kernels.

use super::attention_tiling::AttentionTiling;
use super::gemm_programs;
use super::program::Program;
use super::recurrent_programs::RecurrentKernel;
use super::splits::MOST_SPLITS;
use super::tiling::{GROUPED, Tiling};
use crate::quant::Scheme;
use crate::{Dtype, Format, KvDtype, MAX_HEAD_DIM, conformance};

impl Program {
    /// Every kernel that any model can need on a GPU of this compute capability, with quantized weights
    /// in each kind of scheme.
    pub fn all(capability: u32) -> Vec<Self> {
        let schemes = conformance::schemes().into_iter().chain([Scheme::MXFP4]);
        let plain = [Dtype::Bf16, Dtype::F16, Dtype::F32].map(Format::Plain);
        let formats = plain.into_iter().chain(schemes.clone().map(Format::Quantized));
        let gemms = formats.flat_map(|format| Self::gemms(format, capability));
        let attention = [64, 128, MAX_HEAD_DIM].into_iter().flat_map(|dim| {
            AttentionTiling::all(dim, capability).iter().flat_map(move |tiling| {
                [KvDtype::Bf16, KvDtype::Int8].map(|dtype| tiling.program(dim, dtype))
            })
        });
        Self::common()
            .into_iter()
            .chain(attention)
            .chain(Self::latent())
            .chain(schemes.map(Format::Quantized).map(gemm_programs::embedding))
            .chain(gemms)
            .chain(Self::routing())
            .chain(RecurrentKernel::ALL.map(RecurrentKernel::program))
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
            ])
            .collect()
    }

    /// The dense and the grouped GEMMs for weights of one format.
    pub fn gemms(format: Format, capability: u32) -> Vec<Self> {
        let tilings = Tiling::all(format, capability).into_iter();
        let dense = tilings.flat_map(|tiling| {
            [1, MOST_SPLITS].map(|splits| gemm_programs::dense(tiling, format, splits))
        });
        let grouped = GROUPED.map(|tiling| gemm_programs::grouped(tiling, format));
        let mut programs = Vec::from_iter(dense.chain(grouped));
        programs.dedup_by(|a, b| a.name == b.name);
        programs
    }
}

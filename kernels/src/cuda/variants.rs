//! Each operation's kernel variants, and those of them that a GPU may launch.
//!
//! One variant is the plain kernel. It uses only `mma` and `cp.async`, and serves any number of rows.

use std::sync::Arc;

use super::attention_tiling::AttentionTiling;
use super::device::DeviceContext;
use super::gemm_programs;
use super::launch::Kernel;
use super::program::Program;
use super::splits::splits;
use super::tiling::{GROUPED, Mma, PLAIN_MMA, Tiling, Variant};
use super::tiling_choice::Problem;
use crate::{DeviceError, Format, KernelVariant, TiledOperation};

/// Variants, each with what tells it apart to the code that launches it.
pub type Variants<T> = Vec<(KernelVariant, T)>;

pub fn gemm(format: Format, capability: u32) -> Variants<Variant> {
    let describe = |gemm: Variant| KernelVariant {
        name: gemm.name(),
        block_rows: gemm.tiling.rows(),
        is_plain: gemm.tiling == Tiling::plain(format) && !gemm.is_split_k,
    };
    Variant::all(format, capability).into_iter().map(|gemm| (describe(gemm), gemm)).collect()
}

pub fn grouped_gemm() -> Variants<Mma> {
    let describe = |tiling: Mma| KernelVariant {
        name: format!("grouped {}", Tiling::Mma(tiling).shape()),
        block_rows: tiling.rows,
        is_plain: tiling == PLAIN_MMA,
    };
    GROUPED.map(|tiling| (describe(tiling), tiling)).into()
}

pub fn attention(head_dim: usize, capability: u32) -> Variants<AttentionTiling> {
    let describe = |tiling: AttentionTiling| KernelVariant {
        name: format!("{tiling:?}").to_lowercase(),
        block_rows: tiling.task_queries(),
        is_plain: tiling == AttentionTiling::Mma,
    };
    let tilings = AttentionTiling::all(head_dim, capability);
    tilings.iter().map(|tiling| (describe(*tiling), *tiling)).collect()
}

/// All that a GPU of this compute capability has.
pub fn all(operation: TiledOperation, capability: u32) -> Vec<KernelVariant> {
    fn described<T>(variants: Variants<T>) -> Vec<KernelVariant> {
        variants.into_iter().map(|(variant, _)| variant).collect()
    }
    match operation {
        TiledOperation::Gemm(format) => described(gemm(format, capability)),
        TiledOperation::GroupedGemm => described(grouped_gemm()),
        // The smallest heads have every kernel.
        TiledOperation::Attention => described(attention(1, capability)),
    }
}

/// With the programs that a problem needs of them. A variant comes once for each of its programs.
pub fn programs(problem: &Problem, capability: u32) -> Variants<Program> {
    fn of<T>(variants: Variants<T>, program: impl Fn(T) -> Program) -> Variants<Program> {
        variants.into_iter().map(|(variant, own)| (variant, program(own))).collect()
    }
    match problem {
        Problem::Gemm(weight) => {
            let program =
                |gemm: Variant| gemm_programs::dense(gemm.tiling, weight.format, splits(*weight));
            of(gemm(weight.format, capability), program)
        }
        Problem::Experts { weights, .. } => Vec::from_iter(weights.iter().flat_map(|weight| {
            of(grouped_gemm(), |tiling| gemm_programs::grouped(tiling, weight.format))
        })),
        Problem::Attention(heads, dtype) => {
            of(attention(heads.dim, capability), |tiling| tiling.program(heads.dim, *dtype))
        }
    }
}

impl DeviceContext {
    /// Those of an operation's `variants` that this GPU may launch.
    pub fn allowed<T>(&self, operation: TiledOperation, mut variants: Variants<T>) -> Variants<T> {
        let policy = self.variant_policy.read();
        variants.retain(|(variant, _)| policy.allows(operation, variant));
        variants
    }

    /// The allowed `variants` with their kernels. No other is compiled or loaded.
    pub fn load_allowed<T: Copy>(
        &self,
        operation: TiledOperation,
        variants: Variants<T>,
        program: impl Fn(T) -> Program,
    ) -> Result<Variants<(T, Arc<Kernel>)>, DeviceError> {
        let variants = self.allowed(operation, variants);
        let programs = Vec::from_iter(variants.iter().map(|(_, own)| program(*own)));
        let loaded = variants.into_iter().zip(self.kernels(&programs)?);
        Ok(loaded.map(|((variant, own), kernel)| (variant, (own, kernel))).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::Dtype;
    use crate::conformance::schemes;
    use crate::cuda::limits::HOPPER;

    #[test]
    fn every_operation_has_distinct_names_and_one_plain_kernel_that_ampere_has_too() {
        let plain = [Dtype::Bf16, Dtype::F16, Dtype::F32].map(Format::Plain);
        let formats = plain.into_iter().chain(schemes().into_iter().map(Format::Quantized));
        let others = [TiledOperation::GroupedGemm, TiledOperation::Attention];
        for operation in formats.map(TiledOperation::Gemm).chain(others) {
            let plain_names = [80, HOPPER, 120].map(|capability| {
                let mut variants = all(operation, capability);
                let names = HashSet::<_>::from_iter(variants.iter().map(|own| &own.name));
                assert_eq!(names.len(), variants.len(), "{operation}");
                variants.retain(|variant| variant.is_plain);
                assert_eq!(variants.len(), 1, "{operation}");
                variants.remove(0).name
            });
            assert!(plain_names.iter().all(|name| *name == plain_names[0]), "{operation}");
        }
    }
}

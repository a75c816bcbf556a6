//! How a GPU is given its tuning, and how a queue picks the variant of a launch.

use std::path::Path;

use tandem_domain::Digest;

use super::Cuda;
use super::program::Program;
use super::step::{FORCED_SPLIT_KV, SplitKv};
use super::tiling_choice::{Allowed, Problem, Tuning};
use super::variants;
use crate::{KernelVariant, TiledOperation};

/// In the name of a forced variant of attention, it comes between the kernel and the way of splitting keys.
const SEPARATOR: &str = ", ";

impl Cuda {
    /// Adds to the tuning of all this GPU's queues. With [`Allowed::Chosen`] it has to precede the
    /// weights and pools, which load only the kernels that are allowed by then.
    pub fn apply_tuning(&self, tuning: Tuning, allowed: Allowed) {
        let mut policy = self.device.variant_policy.write();
        policy.tuning.merge(tuning);
        policy.allowed = allowed;
    }

    /// All that has been applied.
    pub fn tuning(&self) -> Tuning {
        self.device.variant_policy.read().tuning.clone()
    }

    /// A tuning holds while this stays the same: the GPU's model, the driver, the compiler and the kernels.
    pub fn tuning_key(&self) -> Digest {
        self.device.compiler.tuning_key(self.gpu(), &Program::all(self.gpu().capability))
    }

    /// The folder in which compiled kernels are kept.
    pub fn kernel_cache(&self) -> Option<&Path> {
        self.device.compiler.cache.as_deref()
    }

    /// Whether the operation has another kernel than the plain one.
    pub fn has_variants(&self, operation: TiledOperation) -> bool {
        variants::all(operation, self.gpu().capability).len() > 1
    }

    /// A node forces no kernel, since a variant has passed only where it was chosen.
    pub(super) fn forceable_variants(&self, operation: TiledOperation) -> Vec<KernelVariant> {
        let policy = self.device.variant_policy.read();
        let mut kernels = variants::all(operation, self.gpu().capability);
        kernels.retain(|variant| policy.allows(operation, variant));
        let with_splits = |kernel: &KernelVariant, prefix: &str| {
            FORCED_SPLIT_KV
                .map(|(split, _)| KernelVariant { name: format!("{prefix}{split}"), ..*kernel })
        };
        match (operation, policy.allowed) {
            (TiledOperation::Attention, Allowed::Chosen) => with_splits(&kernels[0], "").into(),
            (TiledOperation::Attention, Allowed::All) => {
                let named = |kernel| with_splits(kernel, &format!("{kernel}{SEPARATOR}"));
                kernels.iter().flat_map(named).collect()
            }
            (_, Allowed::Chosen) => Vec::new(),
            (_, Allowed::All) => kernels,
        }
    }

    pub(super) fn forced_split_kv(&self) -> Option<SplitKv> {
        let forced = self.forced_tiling.lock();
        let name = forced.as_ref()?.rsplit(SEPARATOR).next()?;
        FORCED_SPLIT_KV.into_iter().find(|(own, _)| *own == name).map(|(_, split_kv)| split_kv)
    }

    /// Picks among the allowed `variants` for a step of `rows`, of which `sharing_rows` share a weight.
    pub(super) fn choose_variant<'a, T>(
        &self,
        variants: &'a [(KernelVariant, T)],
        is_problem: impl Fn(&Problem) -> bool,
        rows: usize,
        sharing_rows: usize,
    ) -> &'a T {
        let forced = self.forced_tiling.lock();
        let name = forced.as_ref().and_then(|name| name.split(SEPARATOR).next());
        match variants.iter().find(|(variant, _)| name == Some(&variant.name)) {
            Some((_, forced)) => forced,
            None => {
                self.device.variant_policy.read().choose(variants, is_problem, rows, sharing_rows)
            }
        }
    }
}

//! What tuning has found on a GPU, and the variant that follows from it for each launch.

use serde::{Deserialize, Serialize};

use super::rows::{GRAPH_ROWS, covered};
use crate::{Heads, KernelVariant, KvDtype, Shapes, TiledOperation, Weight};

/// Steps of up to so many rows are replayed as graphs, whose kernels may depend on nothing but the rows.
/// Attention takes them all for decode, and longer steps for prefill.
pub const DECODE_ROWS: usize = GRAPH_ROWS[GRAPH_ROWS.len() - 1];

/// Attention is tuned for so many sequences in decode, and last for a chunk of a prompt.
pub const ATTENTION_BUCKETS: [usize; 5] = [1, 8, 64, DECODE_ROWS, 2 * DECODE_ROWS];

/// An operation at one shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Problem {
    Gemm(Weight),
    /// All grouped GEMMs that follow one routing, which is planned for a single variant.
    Experts {
        experts: usize,
        active: usize,
        weights: Vec<Weight>,
    },
    Attention(Heads, KvDtype),
}

impl Problem {
    /// Those of some models that share a GPU.
    pub fn all(models: &[Shapes], kv_dtype: KvDtype) -> Vec<Self> {
        // Inputs are reordered by a kernel of their own, before any variant runs.
        let in_order = |weight| Weight { has_act_order: false, ..weight };
        let mut problems = Vec::new();
        for model in models {
            problems.extend(model.weights.iter().map(|weight| Self::Gemm(in_order(*weight))));
            // Latent attention has one kernel.
            problems
                .extend(model.latent.is_none().then_some(Self::Attention(model.heads, kv_dtype)));
        }
        let shapes = || models.iter().flat_map(|model| &model.experts);
        for router in shapes().map(|shape| shape.router) {
            let (experts, active) = (router.experts, router.active);
            let alike =
                shapes().filter(|s| (s.router.experts, s.router.active) == (experts, active));
            let weights = distinct(alike.map(|shape| in_order(shape.weight)));
            problems.push(Self::Experts { experts, active, weights });
        }
        distinct(problems)
    }

    /// Whose variants solve it.
    pub fn operation(&self) -> TiledOperation {
        match self {
            Self::Gemm(weight) => TiledOperation::Gemm(weight.format),
            Self::Experts { .. } => TiledOperation::GroupedGemm,
            Self::Attention(..) => TiledOperation::Attention,
        }
    }

    /// The row counts at which it is tuned for steps of up to `most_rows`, in rising order.
    pub fn buckets(&self, most_rows: usize) -> Vec<usize> {
        let mut buckets = Vec::from_iter((1..=most_rows).map(|rows| self.bucket(rows)));
        buckets.dedup();
        buckets
    }

    /// The row count whose choice serves a step of `rows`.
    pub(super) fn bucket(&self, rows: usize) -> usize {
        match self {
            Self::Attention(..) => {
                let [decode @ .., prefill] = ATTENTION_BUCKETS;
                decode.into_iter().find(|bucket| rows <= *bucket).unwrap_or(prefill)
            }
            _ if rows <= DECODE_ROWS => covered(rows),
            _ => rows.next_power_of_two(),
        }
    }
}

fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

/// The fastest variant that gave the plain kernel's bits, for one bucket of rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Choice {
    pub problem: Problem,
    pub rows: usize,
    pub variant: String,
}

/// A variant that must not be launched at any shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Rejection {
    pub operation: TiledOperation,
    pub variant: String,
    pub cause: String,
}

impl std::fmt::Display for Rejection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { operation, variant, cause } = self;
        write!(f, "the variant {variant} of {operation} is rejected: {cause}")
    }
}

/// What tuning has found. No choice names a rejected variant.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Tuning {
    /// The first that fits a launch counts.
    pub choices: Vec<Choice>,
    pub rejections: Vec<Rejection>,
}

impl Tuning {
    /// Adds newer findings, whose choices take precedence.
    pub fn merge(&mut self, newer: Self) {
        for rejection in newer.rejections {
            if !self.rejects(rejection.operation, &rejection.variant) {
                self.rejections.push(rejection);
            }
        }
        let older = std::mem::take(&mut self.choices);
        for choice in newer.choices.into_iter().chain(older) {
            let is_rejected = self.rejects(choice.problem.operation(), &choice.variant);
            if !is_rejected && !self.has(&choice.problem, choice.rows) {
                self.choices.push(choice);
            }
        }
    }

    /// Whether it has a choice for this bucket.
    pub fn has(&self, problem: &Problem, rows: usize) -> bool {
        self.choices.iter().any(|choice| choice.rows == rows && choice.problem == *problem)
    }

    fn rejects(&self, operation: TiledOperation, variant: &str) -> bool {
        self.rejections.iter().any(|own| own.operation == operation && own.variant == variant)
    }
}

/// Which variants a GPU may launch, beside the plain kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Allowed {
    /// Each only where tuning chose it. A node serves so.
    Chosen,
    /// All that were not rejected, for checks and timings.
    #[default]
    All,
}

/// How one GPU picks its variants.
#[derive(Clone, Default)]
pub struct VariantPolicy {
    pub tuning: Tuning,
    pub allowed: Allowed,
}

impl VariantPolicy {
    pub fn allows(&self, operation: TiledOperation, variant: &KernelVariant) -> bool {
        let names_it = |choice: &Choice| {
            choice.problem.operation() == operation && choice.variant == variant.name
        };
        variant.is_plain
            || match self.allowed {
                Allowed::Chosen => self.tuning.choices.iter().any(names_it),
                Allowed::All => !self.tuning.rejects(operation, &variant.name),
            }
    }

    /// Picks among the allowed `variants` for a step of `rows`, of which `sharing_rows` share a weight.
    pub fn choose<'a, T>(
        &self,
        variants: &'a [(KernelVariant, T)],
        is_problem: impl Fn(&Problem) -> bool,
        rows: usize,
        sharing_rows: usize,
    ) -> &'a T {
        let fits = |choice: &&Choice| {
            choice.rows == choice.problem.bucket(rows) && is_problem(&choice.problem)
        };
        let all = || variants.iter();
        let chosen = match (self.tuning.choices.iter().find(fits), self.allowed) {
            (Some(choice), _) => all().find(|(variant, _)| variant.name == choice.variant),
            (None, Allowed::Chosen) => None,
            // Checks run at shapes that nobody tunes. They get the smallest block that holds their rows.
            (None, Allowed::All) => all().min_by_key(|(variant, _)| {
                (sharing_rows.saturating_sub(variant.block_rows), variant.block_rows)
            }),
        };
        let plain = || all().find(|(variant, _)| variant.is_plain);
        &chosen.or_else(plain).expect("every operation has a plain kernel").1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Format;

    fn gemm(outputs: usize) -> Problem {
        Problem::Gemm(Weight::new(Format::BF16, 64, outputs))
    }

    fn choice(outputs: usize, rows: usize, variant: &str) -> Choice {
        Choice { problem: gemm(outputs), rows, variant: variant.into() }
    }

    #[test]
    fn buckets_are_the_graphs_sizes_and_then_powers_of_two() {
        assert_eq!(gemm(1).buckets(24), [1, 4, 8, 16, 32]);
        assert_eq!(gemm(1).buckets(1500)[7..], [192, 256, 512, 1024, 2048]);
        let attention = Problem::Attention(Heads { query: 1, kv: 1, dim: 64 }, KvDtype::Bf16);
        assert_eq!(attention.buckets(24), [1, 8, 64]);
        assert_eq!(attention.buckets(4096), [1, 8, 64, 256, 512]);
    }

    #[test]
    fn a_node_uses_a_variant_only_at_the_shape_and_rows_where_it_was_chosen() {
        let variants = [("small", 8), ("plain", 64), ("large", 256)].map(|(name, block_rows)| {
            (KernelVariant { name: name.into(), block_rows, is_plain: name == "plain" }, name)
        });
        let choices = vec![choice(1, 8, "small"), choice(1, 512, "large")];
        let policy = VariantPolicy {
            tuning: Tuning { choices, rejections: vec![] },
            allowed: Allowed::Chosen,
        };
        let chosen = [(1, 4), (1, 5), (1, 9), (1, 257), (1, 513), (2, 8)].map(|(outputs, rows)| {
            *policy.choose(&variants, |problem| *problem == gemm(outputs), rows, rows)
        });
        assert_eq!(chosen, ["plain", "small", "plain", "large", "plain", "plain"]);
    }

    #[test]
    fn a_rejection_at_one_shape_drops_the_variants_choices_at_all() {
        let mut tuning =
            Tuning { choices: vec![choice(1, 8, "a"), choice(2, 8, "b")], rejections: vec![] };
        let rejection =
            Rejection { operation: gemm(3).operation(), variant: "a".into(), cause: "".into() };
        tuning.merge(Tuning { choices: vec![choice(2, 8, "c")], rejections: vec![rejection] });
        assert_eq!(tuning.choices, [choice(2, 8, "c")]);
    }
}

//! The ways in which checkpoints store experts, reduced to one tensor for each expert and projection.

use std::collections::BTreeSet;

use tandem_kernels::Activation;

use crate::ModelSpec;
use crate::config::Flaw;
use crate::files::{Entries, Entry, View};
use crate::spec::ExpertsSpec;

/// What a checkpoint calls the modules of a layer with experts.
#[derive(Clone, Copy)]
pub struct ExpertNames {
    pub router: &'static str,
    pub experts: &'static str,
    /// The gate, the up and the down projection of each.
    pub projections: [&'static str; 3],
    pub shared: &'static str,
}

impl ExpertNames {
    pub const USUAL: Self = Self {
        router: "mlp.gate",
        experts: "mlp.experts",
        projections: ["gate_proj", "up_proj", "down_proj"],
        shared: "mlp.shared_expert",
    };

    /// Errors then name a missing tensor as its checkpoint would.
    pub fn of(entries: &Entries) -> Self {
        let has = |module: &str| {
            let part = format!(".{module}.");
            entries.keys().any(|name| name.contains(&part))
        };
        let mut names = Self::USUAL;
        let routers = [
            "mlp.router",
            "block_sparse_moe.gate",
            "block_sparse_moe.router.layer",
            "block_sparse_moe.router",
        ];
        names.router = routers.into_iter().find(|router| has(router)).unwrap_or(names.router);
        if has("w1") {
            names.experts = "block_sparse_moe.experts";
            names.projections = ["w1", "w3", "w2"];
        }
        if has("mlp.shared_experts") {
            names.shared = "mlp.shared_experts";
        }
        names
    }
}

const GATE_UP: &[&str] = &["gate_proj", "up_proj"];

/// Modules whose tensors have a first dimension for the experts, with the projections that each holds.
const FUSED: [(&str, &[&str]); 8] = [
    ("block_sparse_moe.input_linear", GATE_UP),
    ("block_sparse_moe.output_linear", &["down_proj"]),
    ("block_sparse_moe.experts.gate_up_proj", GATE_UP),
    ("block_sparse_moe.experts.down_proj", &["down_proj"]),
    ("mlp.experts.gate_up_proj", GATE_UP),
    ("mlp.experts.gate_proj", &["gate_proj"]),
    ("mlp.experts.up_proj", &["up_proj"]),
    ("mlp.experts.down_proj", &["down_proj"]),
];

/// One tensor with something of every expert in a layer.
struct Fused<'a> {
    name: &'a str,
    layer: usize,
    projections: &'static [&'static str],
    /// What the same tensor of one module is called.
    leaf: &'a str,
    /// Whether gates and what they gate take turns, and are not two halves.
    is_interleaved: bool,
    /// Whether inputs come before outputs.
    is_transposed: bool,
}

/// The index in a name that begins with `model.layers.N.`, and the rest of the name.
pub fn split_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, rest) = name.strip_prefix("model.layers.")?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

impl<'a> Fused<'a> {
    fn named(name: &'a str, experts: &ExpertsSpec) -> Option<Self> {
        let (layer, rest) = split_layer(name)?;
        let (suffix, projections) = FUSED
            .iter()
            .find_map(|(module, projections)| Some((rest.strip_prefix(module)?, *projections)))?;
        let leaf = match suffix {
            "" => "weight",
            "_bias" => "bias",
            "_blocks" => "weight_packed",
            "_scale" | "_scales" => "weight_scale",
            "_scale_inv" => "weight_scale_inv",
            _ => suffix.strip_prefix('.')?,
        };
        // A GGUF file, whose names have dots, has undone gpt-oss's layout.
        let is_gpt_oss = experts.activation != Activation::SwiGlu && !suffix.starts_with('.');
        let is_transposed = is_gpt_oss && leaf == "weight";
        Some(Self { name, layer, projections, leaf, is_interleaved: is_gpt_oss, is_transposed })
    }

    /// The shape of one projection of one expert, and whether all projections share the same values.
    fn part_shape(
        &self,
        entry: &Entry,
        experts: &ExpertsSpec,
        hidden_size: usize,
    ) -> Result<(Vec<usize>, bool), Flaw> {
        let count = experts.router.experts;
        let parts = self.projections.len();
        let sizes = [experts.intermediate_size, hidden_size];
        let [outputs, inputs] =
            if self.projections == ["down_proj"] { [sizes[1], sizes[0]] } else { sizes };
        let stored = &entry.shape[..];
        let (wanted, part) = match (self.leaf, stored) {
            ("weight", _) if self.is_transposed => {
                if !["BF16", "F16", "F32"].contains(&&*entry.kind) {
                    return Err(Flaw::Unsupported(format!("{} for {}", entry.kind, self.name)));
                }
                (vec![count, inputs, parts * outputs], vec![outputs, inputs])
            }
            ("weight", _) if entry.kind != "U8" => {
                (vec![count, parts * outputs, inputs], vec![outputs, inputs])
            }
            ("bias", _) => (vec![count, parts * outputs], vec![outputs]),
            // Packed codes and their factors are checked in full as those of any module are.
            (_, [_] | [_, 1, ..]) => {
                return self
                    .check(entry, &[&[count], &stored[1..]].concat())
                    .map(|()| (stored[1..].into(), true));
            }
            (_, [_, rows, rest @ ..]) => {
                let rows = (rows / parts).max(1);
                let columns = rest.iter().product();
                self.check_scale_blocks(outputs, [rows, columns])?;
                ([&[count, parts * rows], rest].concat(), vec![rows, columns])
            }
            (_, []) => (vec![count], Vec::new()),
        };
        self.check(entry, &wanted).map(|()| (part, false))
    }

    /// Refuses a grid of scales, `shape` for each projection, in which one block has rows of two projections.
    fn check_scale_blocks(&self, outputs: usize, shape: [usize; 2]) -> Result<(), Flaw> {
        let has_blocks =
            self.leaf == "weight_scale_inv" || self.leaf == "weight_scale" && shape != [1, 1];
        let ends_with_a_block =
            outputs.is_multiple_of(shape[0]) && (outputs / shape[0]).is_power_of_two();
        if self.projections.len() > 1 && has_blocks && !ends_with_a_block {
            let what =
                format!("blocks of scales across the gate and the up projection in {}", self.name);
            return Err(Flaw::Unsupported(what));
        }
        Ok(())
    }

    fn check(&self, entry: &Entry, wanted: &[usize]) -> Result<(), Flaw> {
        if entry.shape == wanted && !entry.bytes.is_empty() {
            return Ok(());
        }
        let what =
            format!("{} is {:?}, but its config makes it {wanted:?}", self.name, entry.shape);
        Err(Flaw::Inconsistent(what))
    }

    /// Each expert's part for each projection, by name.
    fn split(
        &self,
        entry: &Entry,
        experts: &ExpertsSpec,
        hidden_size: usize,
    ) -> Result<Vec<(String, Entry)>, Flaw> {
        let (shape, is_shared) = self.part_shape(entry, experts, hidden_size)?;
        let Self { layer, leaf, is_transposed, .. } = *self;
        let step = self.projections.len();
        let expert_bytes = entry.bytes.len() / experts.router.experts;
        let mut all = Vec::new();
        for expert in 0..experts.router.experts {
            for (first, projection) in self.projections.iter().enumerate() {
                let start = entry.bytes.start + expert * expert_bytes;
                let mut part = Entry {
                    bytes: start..start + expert_bytes,
                    shape: shape.clone(),
                    ..entry.clone()
                };
                if self.is_interleaved && !is_shared {
                    part.view = Some(View { is_transposed, first, step });
                } else if !is_shared {
                    let bytes = expert_bytes / step;
                    part.bytes = start + first * bytes..start + (first + 1) * bytes;
                }
                all.push((
                    format!("model.layers.{layer}.mlp.experts.{expert}.{projection}.{leaf}"),
                    part,
                ));
            }
        }
        Ok(all)
    }
}

/// A fused tensor that one layer has, all layers with experts need. This names a missing one as it is stored.
fn check_fused_are_complete(
    entries: &[(String, Entry)],
    spec: &ModelSpec,
    experts: &ExpertsSpec,
) -> Result<(), Flaw> {
    let fused = entries.iter().filter(|(name, _)| Fused::named(name, experts).is_some());
    let present = BTreeSet::from_iter(fused.filter_map(|(name, _)| split_layer(name)));
    // Layers may differ in precision, and so in their scales.
    let is_weight = |rest: &&str| {
        FUSED.iter().any(|(module, _)| matches!(rest.strip_prefix(module), Some("" | ".weight")))
    };
    let wanted = BTreeSet::from_iter(present.iter().map(|(_, rest)| *rest).filter(is_weight));
    for layer in (0..spec.layers.len()).filter(|layer| spec.layers[*layer].ffn.experts().is_some())
    {
        let has = |rest: &str| {
            let module = rest.trim_end_matches(".weight");
            let own = present.range((layer, module)..(layer + 1, ""));
            own.take_while(|(_, name)| name.starts_with(module))
                .any(|(_, name)| !name.ends_with("bias"))
        };
        if let Some(rest) = wanted.iter().find(|rest| !has(rest)) {
            return Err(Flaw::Inconsistent(format!(
                "it has no tensor model.layers.{layer}.{rest}"
            )));
        }
    }
    Ok(())
}

/// Splits fused tensors.
pub fn separate(entries: Entries, spec: &ModelSpec) -> Result<Entries, Flaw> {
    let Some(experts) = spec.experts() else { return Ok(entries) };
    let mut entries = Vec::from_iter(entries);
    // The same fault is then named on every run.
    entries.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    check_fused_are_complete(&entries, spec, &experts)?;
    let mut separate = Entries::new();
    for (name, entry) in entries {
        let has_experts = |fused: &Fused| {
            spec.layers.get(fused.layer).is_some_and(|layer| layer.ffn.experts().is_some())
        };
        let parts = match Fused::named(&name, &experts).filter(has_experts) {
            Some(fused) => fused.split(&entry, &experts, spec.hidden_size)?,
            None => vec![(name, entry)],
        };
        for (name, entry) in parts {
            if separate.insert(name.clone(), entry).is_some() {
                return Err(Flaw::Inconsistent(format!(
                    "it has {name} both alone and in a fused tensor"
                )));
            }
        }
    }
    Ok(separate)
}

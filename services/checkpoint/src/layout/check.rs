//! Holds a checkpoint's tensors to its config, and finds the shapes that its kernels will run at.

use std::collections::{BTreeSet, HashSet};

use tandem_kernels::{ExpertsShape, LEAF_UNIT, LatentShape, Portion, Weight, leaf_unit_of};

use super::layer::{ExpertLinears, LayerGroups, MixerGroups};
use super::linear::Group;
use crate::config::Flaw;
use crate::tensors::{Tensors, Wanted};
use crate::{ModelError, ModelSpec, Rank};

/// A gate and what it gates are computed side by side, so they have to be stored alike.
fn check_gated(tensors: &Tensors, group: &Group) -> Result<(), ModelError> {
    let [gate, up] = &group[..] else { return Ok(()) };
    let way =
        |wanted| Ok::<_, ModelError>((tensors.format(wanted, false)?, tensors.order(wanted)?));
    if way(gate)? == way(up)? {
        return Ok(());
    }
    let what =
        format!("different precisions or orders of inputs for {} and {}", gate.name, up.name);
    Err(Flaw::Unsupported(what).of(&tensors.model))
}

/// The one shape that a projection of all of a layer's experts has. It `rotates` as a converter does.
pub(crate) fn experts_weight(
    tensors: &Tensors,
    linears: &ExpertLinears,
    rotates: bool,
) -> Result<Weight, ModelError> {
    let first = &linears.weights[0][0];
    let mut weight = Weight::new(tensors.format(first, rotates)?, first.inputs(), first.rows());
    weight.is_gated = linears.weights[0].len() == 2;
    for group in &linears.weights {
        check_gated(tensors, group)?;
        if tensors.format(&group[0], rotates)? != weight.format {
            let what = format!("different precisions for {} and {}", first.name, group[0].name);
            return Err(Flaw::Unsupported(what).of(&tensors.model));
        }
        weight.has_act_order |= tensors.order(&group[0])?.is_some();
    }
    Ok(weight)
}

/// Each different shape and format among the matrices of the `layers` and the `others`, in that order,
/// and among the experts.
pub(crate) fn weight_shapes<'a>(
    spec: &ModelSpec,
    tensors: &Tensors,
    layers: impl Iterator<Item = LayerGroups>,
    others: impl Iterator<Item = &'a Group>,
) -> Result<(Vec<Weight>, Vec<ExpertsShape>), ModelError> {
    let mut weights = Vec::new();
    let mut add = |group: &Group, is_gated: bool| {
        let mut stored = Vec::new();
        for wanted in group {
            stored.push((tensors.format(wanted, false)?, tensors.order(wanted)?, wanted));
        }
        for alike in stored.chunk_by(|a, b| a.0 == b.0 && a.1 == b.1 && !a.2.is_leaf()) {
            let (format, order, first) = &alike[0];
            let rows = alike.iter().map(|(_, _, wanted)| wanted.rows()).sum::<usize>();
            let whole_rows = alike.iter().map(|(_, _, wanted)| wanted.whole_rows()).sum::<usize>();
            let outputs = rows >> u8::from(is_gated);
            let whole_outputs = whole_rows >> u8::from(is_gated);
            let weight = Weight {
                format: *format,
                inputs: first.inputs(),
                outputs,
                is_gated,
                has_act_order: order.is_some(),
                portion: Portion::of_shape(first.is_leaf(), outputs, whole_outputs),
            };
            if !weights.contains(&weight) {
                weights.push(weight);
            }
        }
        Ok::<_, ModelError>(())
    };
    let mut expert_shapes = Vec::new();
    let router = spec.experts().map(|experts| experts.router);
    for LayerGroups { mixer, mixer_out, mlp, experts, .. } in layers {
        mixer.matrices().into_iter().try_for_each(|matrix| add(matrix, false))?;
        add(&mixer_out.weight, false)?;
        if let Some(mlp) = mlp {
            add(&mlp.gate_up.weight, mlp.gate_up.bias.is_none())?;
            add(&mlp.down.weight, false)?;
        }
        let (Some(experts), Some(router)) = (experts, router) else { continue };
        for linear in [&experts.router].into_iter().chain(&experts.shared_gate) {
            add(&linear.weight, false)?;
        }
        for linears in [&experts.gate_up, &experts.down] {
            let shape = ExpertsShape { router, weight: experts_weight(tensors, linears, false)? };
            if !expert_shapes.contains(&shape) {
                expert_shapes.push(shape);
            }
        }
    }
    for group in others {
        add(group, false)?;
    }
    Ok((weights, expert_shapes))
}

/// The shape of a rank's latent attention, if its `layers` have that.
pub(crate) fn latent_shape(
    tensors: &Tensors,
    rank: Rank,
    mut layers: impl Iterator<Item = LayerGroups>,
) -> Result<Option<LatentShape>, ModelError> {
    let Some(MixerGroups::LatentAttention(latent)) = layers.next().map(|layer| layer.mixer) else {
        return Ok(None);
    };
    let dtype = tensors.format(&latent.expansion[0], false)?.operands();
    Ok(Some(LatentShape { heads: rank.latent_heads(latent.heads), dtype }))
}

/// What the edges of leaves have to be multiples of, so that none cuts the inputs that share a scale. There
/// is no such number if a projection has its inputs in an order of its own.
pub(crate) fn leaf_unit(
    tensors: &Tensors,
    layers: impl Iterator<Item = LayerGroups>,
) -> Result<Option<usize>, ModelError> {
    let mut unit = LEAF_UNIT;
    for LayerGroups { mixer_out, mlp, .. } in layers {
        for linear in [mixer_out].into_iter().chain(mlp.map(|mlp| mlp.down)) {
            let wanted = &linear.weight[0];
            if tensors.order(wanted)?.is_some() {
                return Ok(None);
            }
            unit = unit.max(leaf_unit_of(tensors.stored_format(wanted)?));
        }
    }
    Ok(Some(unit))
}

/// Checks the tensors of `all` groups, among which are those of the `layers`. Returns their size in bytes
/// once loaded.
pub(crate) fn check(
    tensors: &Tensors,
    layers: impl Iterator<Item = LayerGroups>,
    all: impl Iterator<Item = Group>,
) -> Result<u64, ModelError> {
    let mut bytes = 0;
    let mut used = HashSet::new();
    for wanted in all.flatten() {
        let wanted @ Wanted { name, .. } = &wanted;
        bytes += tensors.loaded_bytes(wanted)?;
        if tensors.order(wanted)?.is_some() && name.contains("embed_tokens") {
            return Err(
                Flaw::Unsupported(format!("an order of inputs for {name}")).of(&tensors.model)
            );
        }
        used.extend(tensors.names(wanted)?);
    }
    for LayerGroups { mlp, experts, .. } in layers {
        mlp.iter().try_for_each(|mlp| check_gated(tensors, &mlp.gate_up.weight))?;
        for linears in experts.iter().flat_map(|experts| [&experts.gate_up, &experts.down]) {
            experts_weight(tensors, linears, false)?;
        }
    }
    refuse_strays(tensors, &used).map(|()| bytes)
}

/// A layer's tensor that went unused would mean wrong answers.
fn refuse_strays(tensors: &Tensors, used: &HashSet<String>) -> Result<(), ModelError> {
    // Old checkpoints store the rotary frequencies, which follow from the config, and quantized ones
    // scales for a KV cache that is not ours.
    let harmless = [".inv_freq", ".k_scale", ".v_scale", ".kv_scale", ".q_scale"];
    let is_stray = |name: &&String| {
        let is_inner = ["model.layers.", "input_norm.", "fc", "markov_head.", "confidence_head."]
            .iter()
            .any(|n| name.starts_with(n));
        is_inner && !used.contains(*name) && !harmless.iter().any(|leaf| name.ends_with(leaf))
    };
    for name in tensors.entries.keys().filter(is_stray).collect::<BTreeSet<_>>() {
        // Some quantizers give every module a bias, which is zero where the model has none.
        if !name.ends_with(".bias") || tensors.entries[name].map()?.iter().any(|byte| *byte != 0) {
            let what = format!("its config has no place for the tensor {name}");
            return Err(Flaw::Inconsistent(what).of(&tensors.model));
        }
    }
    Ok(())
}

//! The tensors of a gated delta-rule layer.

use tandem_kernels::DeltaHeads;

use super::linear::{Group, LinearGroups, named, tensor};
use crate::DeltaSpec;
use crate::tensors::{Purpose, Runs, Wanted};

pub struct DeltaGroups {
    pub(super) heads: DeltaHeads,
    /// Queries, keys, values, `z`, `b` and `a`.
    pub projections: LinearGroups,
    /// For the channels of the queries, of the keys and of the values.
    pub conv: Group,
    /// `A_log` and `dt_bias`.
    pub rates: Group,
    pub norm: Group,
}

/// The projections that a tensor holds in turn.
fn split<const N: usize>(whole: Wanted, lens: [usize; N]) -> Group {
    Runs::in_turn(lens).map(|runs| Wanted { runs: Some(runs), ..whole.clone() }).into()
}

impl DeltaGroups {
    pub(super) fn new(layer: &str, spec: DeltaSpec, inputs: usize) -> Self {
        let heads = spec.heads;
        let module = format!("{layer}.linear_attn");
        let matrix = |name: &str, outputs| tensor(&format!("{module}.{name}"), &[outputs, inputs]);
        // An error in a decay compounds from token to token.
        let gates =
            |name, outputs| Wanted { purpose: Purpose::Unquantized, ..matrix(name, outputs) };
        let channels = [heads.key_width(), heads.key_width(), heads.value_width()];
        let qkvz = if spec.has_fused_projections && !spec.has_split_qkvz {
            let values = heads.group() * heads.value_dim;
            let qkvz = matrix("in_proj_qkvz", heads.channels() + heads.value_width());
            split(qkvz, [heads.key_dim, heads.key_dim, values, values])
        } else {
            let qkv = split(matrix("in_proj_qkv", heads.channels()), channels);
            [qkv, vec![matrix("in_proj_z", heads.value_width())]].concat()
        };
        let ba = if spec.has_fused_projections {
            split(gates("in_proj_ba", 2 * heads.value), [heads.group(); 2])
        } else {
            vec![gates("in_proj_b", heads.value), gates("in_proj_a", heads.value)]
        };
        let conv = tensor(&format!("{module}.conv1d"), &[heads.channels(), 1, heads.conv_size]);
        let rate = |name| named(format!("{module}.{name}"), &[heads.value]);
        Self {
            heads,
            projections: LinearGroups { weight: [qkvz, ba].concat(), bias: None },
            conv: split(conv, channels),
            rates: ["A_log", "dt_bias"].map(rate).into(),
            norm: vec![tensor(&format!("{module}.norm"), &[heads.value_dim])],
        }
    }

    pub(super) fn into_all(self) -> impl Iterator<Item = Group> {
        self.projections.into_all().chain([self.conv, self.rates, self.norm])
    }
}

//! The kernels of the [`RecurrentOps`](crate::RecurrentOps) operations.

use super::program::Program;
use super::role::Role;
use crate::{DeltaHeads, MAX_CONV_SIZE, MAX_DELTA_DIM};

/// The channels that one thread of the convolution takes.
pub const THREAD_CHANNELS: usize = 4;

/// The columns of a matrix that one task of the delta rule takes.
pub const TILE_COLUMNS: usize = 32;

const STAGE_TOKENS: usize = 16;
const SHORT_KEY_DIM: usize = 32;
const PUBLISHED_KEY_DIM: usize = 128;

#[derive(Clone, Copy)]
pub enum RecurrentKernel {
    Conv,
    GatedNorm,
    SigmoidGate,
    /// The delta rule for the published size of keys, and for matrices of whole tiles.
    WholeTiles,
    /// The delta rule for any head with short keys.
    ShortKeys,
    /// The delta rule for any head.
    AnyHead,
}

impl RecurrentKernel {
    pub const ALL: [Self; 6] = [
        Self::Conv,
        Self::GatedNorm,
        Self::SigmoidGate,
        Self::WholeTiles,
        Self::ShortKeys,
        Self::AnyHead,
    ];

    /// It fixes the order of sums and the layout of snapshots, so it depends on the size of a head alone.
    pub fn delta_rule(heads: DeltaHeads) -> Self {
        match heads.key_dim {
            PUBLISHED_KEY_DIM if heads.value_dim.is_multiple_of(TILE_COLUMNS) => Self::WholeTiles,
            ..=SHORT_KEY_DIM => Self::ShortKeys,
            _ => Self::AnyHead,
        }
    }

    pub fn program(self) -> Program {
        let rowwise = |stem, threads, defines: &[_]| {
            Program::new(stem, "", [threads, 0], defines).with_role(Role::Rowwise)
        };
        match self {
            Self::Conv => {
                let threads = 128;
                let defines = [
                    ("THREADS", threads),
                    ("THREAD_CHANNELS", THREAD_CHANNELS),
                    ("MAX_CONV_SIZE", MAX_CONV_SIZE),
                ];
                rowwise("causal_conv", threads, &defines)
            }
            Self::GatedNorm => rowwise("gated_norm", 128, &[("MAX_DELTA_DIM", MAX_DELTA_DIM)]),
            Self::SigmoidGate => rowwise("sigmoid_gate", 256, &[]),
            Self::WholeTiles => delta_rule_program(PUBLISHED_KEY_DIM, true),
            Self::ShortKeys => delta_rule_program(SHORT_KEY_DIM, false),
            Self::AnyHead => delta_rule_program(MAX_DELTA_DIM, false),
        }
    }
}

/// `gated_delta_rule.cu` has the layout of a token in a stage.
fn delta_rule_program(dim: usize, is_whole: bool) -> Program {
    let stage_bytes = STAGE_TOKENS * (2 * dim + TILE_COLUMNS + 8) * size_of::<f32>();
    let defines = [
        ("DIM", dim),
        ("IS_WHOLE", is_whole.into()),
        ("COLUMNS", TILE_COLUMNS),
        ("MAX_CONV_SIZE", MAX_CONV_SIZE),
        // Some blocks compute while others wait for their tiles.
        ("RESIDENT_BLOCKS", if is_whole { 3 } else { 1 }),
    ];
    let variant = if is_whole { format!("_{dim}") } else { format!("_up_to_{dim}") };
    Program::new("gated_delta_rule", &variant, [dim, 2 * stage_bytes], &defines)
        .with_role(if is_whole { Role::DeltaRule } else { Role::Other })
        .with_stages(2, stage_bytes)
}

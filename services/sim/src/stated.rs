//! A profile for a device that is not at hand, from its data sheet.
//!
//! A pass takes as long as reading its weights or as doing its arithmetic, whichever is longer, at
//! the shares of the peaks that today's kernels are estimated to reach. None of them is measured.

use crate::{Costs, Profile};

const BANDWIDTH_SHARE: f64 = 0.8;
/// What a layer's kernels take to start.
const LAYER_SECONDS: f64 = 15e-6;
/// The part of the memory that weights and KV may have.
const MEMORY_SHARE: f64 = 0.9;
const CONTEXT: usize = 1 << 17;

/// A data sheet.
#[derive(Clone, Debug)]
pub struct Device {
    /// For people.
    pub name: String,
    /// Bytes.
    pub memory: f64,
    /// Bytes a second.
    pub bandwidth: f64,
    /// Dense bfloat16 operations a second.
    pub operations: f64,
    /// The part of those that Tandem's kernels reach.
    pub arithmetic_share: f64,
}

impl Device {
    /// The arithmetic share up to Ada, where `mma.sync` is the fastest instruction.
    pub const SHARE_BEFORE_HOPPER: f64 = 0.6;
    /// The arithmetic share from Hopper on, as far as `mma.sync` alone reaches.
    pub const SHARE_FROM_HOPPER: f64 = 0.35;
}

/// A model in bfloat16.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    /// How many weights it has.
    pub parameters: f64,
    /// Unless given, that of eight KV heads of 128 values in each layer.
    pub kv_bytes_per_token: Option<u64>,
}

impl Size {
    fn costs(self, device: &Device) -> Costs {
        // A usual model is 128 times as wide as it is deep, with 12 × width² weights in a layer.
        let layers = (self.parameters / (12.0 * 128.0 * 128.0)).cbrt().round().max(1.0);
        let kv_bytes_per_token = self.kv_bytes_per_token.unwrap_or(layers as u64 * 4096);
        let read = BANDWIDTH_SHARE * device.bandwidth;
        let compute = device.arithmetic_share * device.operations;
        let knee = (compute / read).max(2.0) as usize;
        let pass = |rows: usize| {
            (
                rows,
                layers * LAYER_SECONDS
                    + 2.0 * self.parameters * (1.0 / read).max(rows as f64 / compute),
            )
        };
        Costs {
            model: format!("a model of {} billion parameters", self.parameters / 1e9),
            layers: layers as usize,
            kv_bytes_per_token,
            passes: [1, knee, knee + 1, 2 * knee].map(pass).into(),
            draws: vec![(1, 0.0), (2, 0.0)],
            per_key: kv_bytes_per_token as f64 / read,
            per_pair: 4.0 * layers * (128.0 * layers) / compute,
            experts: None,
        }
    }
}

impl Profile {
    /// Unless the weights do not fit.
    pub fn stated(device: &Device, target: Size, draft: Option<Size>) -> Option<Self> {
        let alone = MEMORY_SHARE * device.memory - 2.0 * target.parameters;
        let together = alone - draft.map_or(0.0, |draft| 2.0 * draft.parameters);
        (together > 0.0).then(|| Self {
            device: device.name.clone(),
            is_measured: false,
            context: CONTEXT,
            kv_memory: [alone as u64, together as u64],
            target: target.costs(device),
            draft: draft.map(|draft| draft.costs(device)),
        })
    }
}

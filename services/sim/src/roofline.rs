//! A profile for devices that are not at hand, from their data sheet.
//!
//! Matrices take as long as reading them or as their arithmetic, whichever is longer. Attention and
//! collectives come on top, since a layer waits for each. No cost here is measured.

use std::collections::BTreeSet;

use crate::{Costs, Device, Exchanges, Matrices, Profile, Ranks, Recurrent, Shard};

/// What a layer's kernels take to start.
const LAYER_SECONDS: f64 = 15e-6;
/// What a collective takes to start, as NCCL's tuning model has it for a ring with small messages.
const COLLECTIVE_SECONDS: f64 = 6.6e-6;
/// What each hop over NVLink adds in that model.
const HOP_SECONDS: f64 = 0.6e-6;
/// A token takes so many operations for each value of a recurrent state. They are in fp32, which is so many times
/// as slow as the tensor cores on an H100.
const STATE_OPERATIONS: f64 = 7.0;
const FP32_SLOWDOWN: f64 = 15.0;
/// The part that KV takes of what weights and buffers leave, as on a node.
const KV_SHARE: f64 = 0.9;
/// Costs are tabulated up to two to this power of rows, and are linear from there on.
const MOST_DOUBLINGS: u32 = 16;

/// One rank's work on one device.
#[derive(Clone, Copy)]
pub struct Roofline<'a> {
    /// Where it runs.
    pub device: &'a Device,
    /// What it holds.
    pub shard: &'a Shard,
}

impl Roofline<'_> {
    fn read_rate(self) -> f64 {
        self.device.efficiency.bandwidth * self.device.bandwidth
    }

    fn compute_rate(self) -> f64 {
        self.device.efficiency.arithmetic * self.device.operations
    }

    fn receive_rate(self) -> f64 {
        self.device.efficiency.bandwidth * self.device.interconnect
    }

    /// The arithmetic of one row with `matrices`.
    fn row_seconds(self, matrices: Matrices) -> f64 {
        2.0 * matrices.values / (self.shard.gemm_speedup * self.compute_rate())
    }

    fn gemm_seconds(self, matrices: Matrices, rows: usize) -> f64 {
        (matrices.bytes / self.read_rate()).max(rows as f64 * self.row_seconds(matrices))
    }

    /// The routed experts that so many rows read, if each row chooses independently and evenly.
    fn woken(self, rows: usize) -> Matrices {
        let Shard { routed, experts, .. } = *self.shard;
        let all_routed = experts.map(|load| tandem_domain::ExpertLoad { share: 1.0, ..load });
        let factor = all_routed.map_or(1.0, |load| load.weights_read(rows));
        Matrices { bytes: factor * routed.bytes, ..routed }
    }

    /// The seconds of collectives in a pass of so many rows, one of which samples.
    pub fn collective_seconds(self, rows: usize) -> f64 {
        let Exchanges { small_rows, small, large, bytes_per_sample } = self.shard.exchanges;
        let exchange = if rows <= small_rows { small } else { large };
        let bytes = rows as f64 * exchange.bytes_per_row + bytes_per_sample;
        exchange.collectives as f64 * COLLECTIVE_SECONDS
            + exchange.hops as f64 * HOP_SECONDS
            + bytes / self.receive_rate()
    }

    /// The seconds of a pass of so many rows, one of which samples, without attention.
    pub fn pass_seconds(self, rows: usize) -> f64 {
        self.shard.layers as f64 * LAYER_SECONDS
            + self.gemm_seconds(self.shard.dense, rows)
            + self.gemm_seconds(self.woken(rows), rows)
            + self.gemm_seconds(self.shard.output, 1)
            + self.collective_seconds(rows)
            + rows as f64 * self.recurrent_row_seconds()
    }

    /// The rank's part of a snapshot.
    fn state_bytes(self) -> f64 {
        self.shard.recurrent.map_or(0.0, |all| all.snapshot_bytes as f64 / self.shard.ranks as f64)
    }

    fn recurrent_row_seconds(self) -> f64 {
        let values = self.state_bytes() / size_of::<f32>() as f64;
        values * STATE_OPERATIONS * FP32_SLOWDOWN / self.compute_rate()
    }

    /// What sampling so many rows adds to a pass that samples one.
    fn sampling_seconds(self, samples: usize) -> f64 {
        let gathered = (samples - 1) as f64 * self.shard.exchanges.bytes_per_sample;
        self.gemm_seconds(self.shard.output, samples) - self.gemm_seconds(self.shard.output, 1)
            + gathered / self.receive_rate()
    }

    /// The counts of rows between which costs are close to linear: the powers of two, and both sides of each bend.
    fn knots(self) -> BTreeSet<usize> {
        let most = 1 << MOST_DOUBLINGS;
        let knee = |matrices: Matrices| {
            (matrices.bytes / self.read_rate() / self.row_seconds(matrices)) as usize
        };
        let all_matrices = [self.shard.dense, self.woken(most), self.shard.output];
        let bends = all_matrices.map(knee).into_iter().chain([self.shard.exchanges.small_rows]);
        let sides = bends.filter(|rows| (1..most).contains(rows)).flat_map(|rows| [rows, rows + 1]);
        (0..=MOST_DOUBLINGS).map(|doublings| 1 << doublings).chain(sides).collect()
    }

    fn costs(self) -> Costs {
        let shard = self.shard;
        let knots = self.knots();
        Costs {
            model: shard.model.clone(),
            layers: shard.layers,
            kv_bytes_per_token: shard.kv_bytes_per_token,
            passes: knots.iter().map(|rows| (*rows, self.pass_seconds(*rows))).collect(),
            draws: knots.iter().map(|rows| (*rows, self.sampling_seconds(*rows))).collect(),
            per_key: shard.kv_share * shard.kv_bytes_per_token as f64 / self.read_rate(),
            per_pair: 4.0 * shard.layers as f64 * shard.query_size / self.compute_rate(),
            experts: shard.experts,
            windows: shard.windows,
            recurrent: shard.recurrent.map(|all| Recurrent {
                per_sequence: self.state_bytes() / self.read_rate(),
                ..all
            }),
        }
    }
}

/// The bytes of KV in a node for each byte that a rank has to spare, with each token counted once.
fn kv_per_spare_byte(shards: &[&Shard]) -> f64 {
    let token_bytes = |shard: &&Shard| shard.kv_bytes_per_token as f64;
    let recurrent = shards[0].recurrent.map_or(0.0, |all| all.bytes_per_token as f64);
    let in_node: f64 = shards.iter().map(token_bytes).sum();
    let in_rank: f64 = shards.iter().map(|shard| shard.kv_share * token_bytes(shard)).sum();
    KV_SHARE * (in_node + recurrent) / (in_rank + recurrent / shards[0].ranks as f64)
}

impl Profile {
    /// A node with a `device` for each rank, unless the target does not fit. A draft that does not fit leaves no KV.
    pub fn stated(device: &Device, target: &Shard, draft: Option<&Shard>) -> Option<Self> {
        let both = Vec::from_iter([target].into_iter().chain(draft));
        let models = [&both[..1], &both[..]];
        let kv_memory = models.map(|shards| {
            let taken: f64 = shards.iter().map(|shard| shard.model_bytes()).sum();
            let spare = device.memory - target.buffers.process_bytes - taken;
            (spare * kv_per_spare_byte(shards)) as u64
        });
        let kv_per_step_token = models.map(|shards| {
            let taken: f64 = shards.iter().map(|shard| shard.buffers.step_token_bytes).sum();
            (taken * kv_per_spare_byte(shards)) as u64
        });
        let kv_copies = (target.kv_share * target.ranks as f64).round() as usize;
        (kv_memory[0] > 0).then(|| Self {
            device: device.name.into(),
            is_measured: false,
            context: target.context,
            kv_memory,
            kv_per_step_token,
            ranks: Ranks { count: target.ranks, kv_copies: kv_copies.max(1) },
            target: Roofline { device, shard: target }.costs(),
            draft: draft.map(|shard| Roofline { device, shard }.costs()),
        })
    }
}

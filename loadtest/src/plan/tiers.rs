//! The flags for nodes' KV tiers, and what other sizes would do for the cluster of a plan.

use bytesize::ByteSize;
use clap::Args;
use serde::Serialize;
use tandem_domain::{PerTier, Tier};
use tandem_sim::{Profile, Tiers};

use super::trial::Trial;
use crate::units::positive;

/// Host tiers that are tried, as multiples of the present one or else of the pool. A disk is tried last.
const HOST_MULTIPLES: [u64; 2] = [2, 4];
const DISK_MULTIPLE: u64 = 16;
/// Tiers matter where they decide whether this part of all prompt tokens is computed.
const WORTHWHILE_SHARE: f64 = 0.01;

/// Each node's tiers, as flags.
#[derive(Args, Clone, Copy, Debug)]
#[command(next_help_heading = "KV tiers")]
pub struct TierOptions {
    /// Host memory for KV in each node; 0 for none [default: four times the pool, up to 128GiB for each GPU; 0 on a CPU]
    #[arg(long, value_name = "SIZE")]
    pub kv_host: Option<ByteSize>,
    /// Disk space for KV in each node [default: no disk]
    #[arg(long, value_name = "SIZE")]
    pub kv_disk_size: Option<ByteSize>,
    /// The GB/s that each GPU copies from host memory [default: 40% of its PCIe link]
    #[arg(long, value_name = "F", value_parser = positive)]
    pub host_bandwidth: Option<f64>,
    /// The GB/s that each node reads from its disk; it writes half as fast [default: 5]
    #[arg(long, value_name = "F", value_parser = positive)]
    pub disk_bandwidth: Option<f64>,
}

impl TierOptions {
    /// For GPUs that copy so many bytes a second from the host, unless a flag says otherwise.
    pub(super) fn tiers(&self, host_copy_rate: f64) -> Tiers {
        let rate = |gigabytes: Option<f64>, usual| gigabytes.map_or(usual, |rate| rate * 1e9);
        Tiers {
            host_bytes: self.kv_host.map(|size| size.0),
            disk_bytes: self.kv_disk_size.map_or(0, |size| size.0),
            host_bytes_per_second: rate(self.host_bandwidth, host_copy_rate),
            disk_bytes_per_second: rate(self.disk_bandwidth, Tiers::NONE.disk_bytes_per_second),
        }
    }
}

/// How a cluster did with tiers of one size.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TierTrial {
    /// In each decode node.
    pub host_bytes: u64,
    /// In each node.
    pub disk_bytes: u64,
    /// Whether these are the sizes of the plan.
    pub is_planned: bool,
    /// The part of the reusable prompt tokens that the decode nodes had cached.
    pub reusable_cached_share: f64,
    /// The part of all prompt tokens that some node computed.
    pub computed_share: f64,
    /// The 90th percentile of the time to the first token.
    pub ttft_p90: f64,
    /// Good requests over all.
    pub attainment: f64,
    /// Good requests a second.
    pub goodput: f64,
}

/// The part of a trial's answered prompt tokens that so many `tokens` are.
fn share_of_prompts(trial: &Trial, tokens: u64) -> f64 {
    tokens as f64 / (trial.prompt_tokens_per_second * trial.figures.seconds).max(1.0)
}

/// Whether a trial's hits owed much to its tiers.
pub(super) fn uses_tiers(trial: &Trial) -> bool {
    let loaded = trial.usage.host_loaded_tokens + trial.usage.disk_loaded_tokens;
    share_of_prompts(trial, loaded) >= WORTHWHILE_SHARE
}

/// Whether a trial computed much that a cache without bounds would have had.
fn recomputes(trial: &Trial) -> bool {
    let new_tokens = trial.records().iter().filter(|record| record.failure.is_none());
    let new_tokens = new_tokens.filter_map(|one| Some(one.prompt_tokens? - one.reusable_tokens?));
    let repeated = trial.usage.computed_tokens.saturating_sub(new_tokens.sum());
    share_of_prompts(trial, repeated) >= WORTHWHILE_SHARE
}

/// The `planned` trial among others of its cluster, from the smallest tiers up: one with none if it uses its own, and
/// those with larger ones that compute less. Empty if there is no other.
pub(super) fn compare_sizes(
    planned: &Trial,
    decode: &Profile,
    run: impl Fn(Tiers) -> Option<Trial>,
) -> Vec<TierTrial> {
    let tiers = planned.setup.tiers;
    let row = |trial: &Trial| {
        let PerTier([host_bytes, disk_bytes]) = trial.setup.tiers.sizes(decode);
        TierTrial {
            host_bytes,
            disk_bytes,
            is_planned: trial.setup.tiers == tiers,
            reusable_cached_share: trial.figures.reusable_cached_share.unwrap_or(0.0),
            computed_share: share_of_prompts(trial, trial.usage.computed_tokens),
            ttft_p90: trial.figures.ttft.as_ref().map_or(0.0, |ttft| ttft.p90),
            attainment: trial.figures.attainment,
            goodput: trial.figures.goodput,
        }
    };
    let mut rows = Vec::new();
    if uses_tiers(planned) {
        rows.extend(run(Tiers { host_bytes: Some(0), disk_bytes: 0, ..tiers }).as_ref().map(row));
    }
    rows.push(row(planned));

    let unit = tiers.sizes(decode)[Tier::Host].max(decode.kv_memory[0]);
    let with_host = |times| Tiers { host_bytes: Some(unit.saturating_mul(times)), ..tiers };
    let disk_bytes = unit.saturating_mul(DISK_MULTIPLE).max(tiers.disk_bytes.saturating_mul(2));
    let mut lacks_room = recomputes(planned);
    for larger in HOST_MULTIPLES.map(with_host).into_iter().chain([Tiers { disk_bytes, ..tiers }]) {
        let Some(trial) = lacks_room.then(|| run(larger)).flatten() else { break };
        lacks_room = recomputes(&trial);
        if row(planned).computed_share - row(&trial).computed_share >= WORTHWHILE_SHARE {
            rows.push(row(&trial));
        }
    }
    if rows.len() > 1 { rows } else { Vec::new() }
}

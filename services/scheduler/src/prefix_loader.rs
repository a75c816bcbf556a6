//! The loads that are under way, and how fast each tier has been. Times are seconds.

use std::collections::BTreeMap;

use tandem_domain::{PerTier, SeqId, Tier};
use tandem_kv_cache::tiers::CopyId;

/// What is left of earlier loads' weight after each new one.
const KEPT: f64 = 0.75;
/// A tier that seems too slow is tried again once computing in its place has taken so many times what a trial may waste.
const TRIAL_AFTER: f64 = 20.0;

/// When a prefix that a tier has is loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LoadPolicy {
    /// Where that is faster than computing it, by the node's measurements.
    #[default]
    WhereFaster,
    /// Always, so that no measured time bears on any plan.
    Always,
}

#[derive(Default)]
pub struct PrefixLoader {
    pub policy: LoadPolicy,
    pub speeds: LoadSpeeds,
    /// The loads under way, with their sequences and what they read.
    pub pending: BTreeMap<CopyId, (SeqId, PerTier<u64>)>,
    /// Whether a load waits for the step in flight to end.
    pub waits_for_step: bool,
}

#[derive(Clone, Copy, Default)]
struct Speed {
    /// Both decay, so that their ratio is a mean in which a large load counts for more.
    seconds: f64,
    bytes: f64,
    /// What the loads under way read.
    pending_bytes: u64,
    /// The computing that was done in its place since it was last tried.
    declined_seconds: f64,
}

/// A tier that has not been timed counts as taking no time, so that it is tried.
#[derive(Default)]
pub struct LoadSpeeds(PerTier<Speed>);

impl LoadSpeeds {
    pub fn seconds_per_byte(&self, tier: Tier) -> f64 {
        self.0[tier].seconds / self.0[tier].bytes.max(1.0)
    }

    /// Until a load of so many `bytes` would end, behind those under way.
    pub fn seconds(&self, bytes: PerTier<u64>) -> f64 {
        let used = Tier::ALL.into_iter().filter(|tier| bytes[*tier] > 0);
        used.map(|tier| {
            (self.0[tier].pending_bytes + bytes[tier]) as f64 * self.seconds_per_byte(tier)
        })
        .sum()
    }

    pub fn start(&mut self, bytes: PerTier<u64>) {
        for tier in Tier::ALL.into_iter().filter(|tier| bytes[*tier] > 0) {
            self.0[tier].pending_bytes += bytes[tier];
            self.0[tier].declined_seconds = 0.0;
        }
    }

    /// A load of so many `asked` bytes of a tier has ended. If it was `timed`, it brought so many in so many seconds.
    pub fn end(&mut self, tier: Tier, asked: u64, timed: Option<(u64, f64)>) {
        let speed = &mut self.0[tier];
        speed.pending_bytes -= asked;
        if let Some((arrived, seconds)) = timed.filter(|_| asked > 0) {
            speed.seconds = KEPT * speed.seconds + seconds;
            speed.bytes = KEPT * speed.bytes + arrived as f64;
        }
    }

    /// Whether a tier is due a trial that may waste so many seconds. If so, its past is forgotten.
    pub fn takes_trial(&mut self, tier: Tier, waste: f64) -> bool {
        let speed = &mut self.0[tier];
        let is_due = speed.pending_bytes == 0 && speed.declined_seconds > TRIAL_AFTER * waste;
        if is_due {
            *speed = Speed::default();
        }
        is_due
    }

    pub fn note_declined(&mut self, tier: Tier, computing: f64) {
        self.0[tier].declined_seconds += computing;
    }
}

//! A virtual token counter for each key, as in VTC (Sheng et al., 2024), with the clock of start-time fair queueing.

use std::collections::BTreeMap;

use tandem_domain::{KeyId, Weight};

struct Counter {
    /// The tokens computed for the key, over its weight.
    tokens: f64,
    weight: Weight,
}

/// Holds the keys that have sequences, and those that are ahead of the clock.
#[derive(Default)]
pub struct VirtualTokens {
    counters: BTreeMap<KeyId, Counter>,
    /// The lowest counter of the keys that waited at the latest step. No counter stays below it, so a key
    /// that asks for less than its share saves nothing up.
    clock: f64,
}

impl VirtualTokens {
    /// Whether there are several keys. With one, nothing is counted.
    pub fn is_contended(&self) -> bool {
        self.counters.len() > 1
    }

    /// A sequence of `key` arrives. Its `weight` replaces the key's earlier one.
    pub fn enter(&mut self, key: KeyId, weight: Weight) {
        self.counters.entry(key).or_insert(Counter { tokens: self.clock, weight }).weight = weight;
    }

    /// So many tokens have been computed for a key that has a sequence.
    pub fn charge(&mut self, key: KeyId, tokens: usize) {
        if self.is_contended() {
            let counter = self.counters.get_mut(&key).expect("it has a sequence");
            counter.tokens += tokens as f64 / counter.weight.get();
        }
    }

    /// The weight of a key that has a sequence.
    pub fn weight(&self, key: KeyId) -> f64 {
        self.counters[&key].weight.get()
    }

    /// The part of a node that is due to such a key, if all keys want more than theirs.
    pub fn share(&self, key: KeyId) -> f64 {
        self.weight(key) / self.counters.values().map(|counter| counter.weight.get()).sum::<f64>()
    }

    /// The counter of such a key, once `more` tokens have been computed for it.
    pub fn after(&self, key: KeyId, more: f64) -> f64 {
        self.counters[&key].tokens + more / self.weight(key)
    }

    /// Moves the clock on before a step, given the keys that are `waiting` for it, and forgets the keys that
    /// have no sequence and owe nothing. Tokens that nobody waited for are owed to nobody.
    pub fn advance(
        &mut self,
        waiting: impl Iterator<Item = KeyId>,
        has_sequences: impl Fn(KeyId) -> bool,
    ) {
        let lowest = waiting.map(|key| self.counters[&key].tokens).reduce(f64::min);
        let highest = self.counters.values().map(|counter| counter.tokens).fold(0.0, f64::max);
        self.clock = lowest.unwrap_or(highest);
        self.counters.retain(|key, counter| {
            counter.tokens = counter.tokens.max(self.clock);
            has_sequences(*key) || counter.tokens > self.clock
        });
    }
}

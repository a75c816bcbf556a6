//! The sender's side of a handoff: what was cached goes first, then each layer as it is computed.

use tandem_domain::{GroupId, PerGroup};
use tandem_kv_cache::{CacheGroup, Handoff, TransferProgress};

use crate::{Command, Effect, ExportAction};

pub struct Export {
    /// The leading tokens that the decode node needs: all but the prompt's last.
    goal: usize,
    /// For each cache group, those that the decode node had already.
    held: PerGroup<usize>,
    /// Those that this node did not have to compute.
    cached: usize,
    /// From the allocation of its blocks until the last of them is on its way.
    sending: Option<(Handoff, TransferProgress)>,
}

impl Export {
    pub fn new(prompt_tokens: usize) -> Self {
        Self { goal: prompt_tokens - 1, held: PerGroup::default(), cached: 0, sending: None }
    }

    pub fn connect<P>(&self) -> Effect<P> {
        Effect::Export(ExportAction::Connect { tokens: self.goal })
    }

    /// The tokens that the decode node lacked.
    pub fn tokens_to_send(&self) -> usize {
        self.held.get(GroupId::PRIMARY).map_or(0, |held| self.goal.saturating_sub(*held))
    }

    /// The decode node has reserved blocks, and wants the groups for which it says what it has `held`.
    pub fn granted<P>(
        &mut self,
        held: &PerGroup<Option<usize>>,
        groups: &PerGroup<CacheGroup>,
        effects: &mut Vec<Effect<P>>,
    ) {
        self.held = held.map(|_, held| held.unwrap_or(0));
        // A decode node that has all the required groups computes the others sooner than this node would.
        if self.held.iter().all(|(group, held)| !groups[group].is_required() || *held >= self.goal)
        {
            return effects.push(Effect::Export(ExportAction::Finish { cached: 0 }));
        }
        let wanted = held.ids().filter(|group| held[*group].is_some());
        effects.push(Effect::Engine(Command::Grant(wanted.collect())));
    }

    /// A peer has reserved blocks for a prefix that is all cached here, and wants the groups that it has `held`.
    pub fn send_cached<P>(
        &mut self,
        handoff: Handoff,
        held: &PerGroup<Option<usize>>,
        layers: &PerGroup<usize>,
        effects: &mut Vec<Effect<P>>,
    ) {
        self.held = held.map(|_, held| held.unwrap_or(0));
        let goal = handoff.goal.map(|group, goal| held[group].map_or(0, |_| *goal));
        self.start(Handoff { goal, ..handoff }, layers, effects);
    }

    /// The scheduler has allocated the blocks, of which some may come from the prefix cache.
    pub fn start<P>(
        &mut self,
        handoff: Handoff,
        layers: &PerGroup<usize>,
        effects: &mut Vec<Effect<P>>,
    ) {
        let progress = TransferProgress::new(layers, &self.held, &handoff.goal);
        let cached = handoff.computed.clone();
        self.cached = cached[GroupId::PRIMARY];
        self.sending = Some((handoff, progress));
        for (group, tokens) in cached.iter() {
            for layer in 0..layers[group] {
                self.stored(group, layer, *tokens, effects);
            }
        }
    }

    /// A layer now holds so many leading `tokens`.
    pub fn stored<P>(
        &mut self,
        group: GroupId,
        layer: usize,
        tokens: usize,
        effects: &mut Vec<Effect<P>>,
    ) {
        let Some((handoff, progress)) = &mut self.sending else { return };
        let places = progress.take_ready(group, layer, tokens);
        if !places.is_empty() {
            let first = places.start;
            let blocks = handoff.blocks[group][places].to_vec();
            effects.push(Effect::Export(ExportAction::Send { group, layer, first, blocks }));
        }
        if handoff.goal.ids().all(|group| progress.is_complete(group)) {
            self.finish(effects);
        }
    }

    /// Nothing more will be computed.
    pub fn finish<P>(&mut self, effects: &mut Vec<Effect<P>>) {
        if self.sending.take().is_some() {
            effects.push(Effect::Export(ExportAction::Finish { cached: self.cached }));
        }
    }
}

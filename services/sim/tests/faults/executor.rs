//! Runs the small model as target and as proposer. A wrong draft cannot change an answer, so the proposers
//! check all that they read.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use fastrand::Rng;
use tandem_core::{Executor, LayerHook};
use tandem_domain::*;
use tandem_scheduler::ProposerSpec;

use crate::model::{LAYERS, Pool, State};

const POISON: u64 = 0xbad;

/// A rank has failed, so the others' results are invalid.
#[derive(Debug)]
pub struct RankFailed;

impl std::fmt::Display for RankFailed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a rank has failed")
    }
}

pub struct SmallModel {
    /// The step that is running, or else the next, then fails when it is collected.
    pub has_lost_rank: bool,
    pub pools: PerGroup<Pool>,
    revision: u8,
    proposer: Option<ProposerSpec>,
    tokens: BTreeMap<SeqId, Vec<TokenId>>,
    outputs: Vec<TargetOutput>,
    time: Duration,
    rng: Rng,
    /// How often EAGLE-3 found the target's hidden state, and how often a handoff had left it out.
    pub states_read: usize,
    pub states_missing: usize,
}

impl SmallModel {
    pub fn new(
        pools: PerGroup<Pool>,
        revision: u8,
        proposer: Option<ProposerSpec>,
        rng: Rng,
    ) -> Self {
        Self {
            has_lost_rank: false,
            pools,
            revision,
            proposer,
            tokens: BTreeMap::new(),
            outputs: Vec::new(),
            time: Duration::ZERO,
            rng,
            states_read: 0,
            states_missing: 0,
        }
    }

    fn draft(&mut self, work: &DraftWork<'_>) -> DraftTree {
        let DraftWork { chunk, draft_tokens, propose, sampler, states } = *work;
        let ProposerSpec { group, input_group, .. } = self.proposer.unwrap();
        let shift = usize::from(input_group.is_some());
        let known = [&self.tokens[&chunk.seq], draft_tokens].concat();
        let mut tokens = [&known[..chunk.start], chunk.tokens].concat();
        let mut state = State(self.revision.into());
        let mut tree = DraftTree::default();
        let mut position = 0;
        while let Some(&token) = tokens.get(position) {
            match position.checked_sub(chunk.start).and_then(|row| states.blocks.get(row)) {
                Some(Some(block)) => {
                    let page = self.pools[input_group.unwrap()].0[block.index()][0];
                    assert_eq!(
                        page[(position - 1) % BLOCK_TOKENS],
                        state.0,
                        "a wrong hidden state"
                    );
                    self.states_read += 1;
                }
                Some(None) => self.states_missing += 1,
                None => {}
            }
            for (layer, kv) in
                state.read(token).into_iter().enumerate().filter(|_| position >= shift)
            {
                let slot = self.pools[group].slot(chunk.blocks, position - shift, layer);
                assert!(position >= chunk.start || *slot == kv, "wrong KV in the draft");
                *slot = kv;
            }
            position += 1;
            if position == tokens.len() && tree.len() < propose {
                let token =
                    if self.rng.u8(..4) == 0 { TokenId(1) } else { state.sample(sampler.key) };
                tree.push(tree.last(), token, 0.75);
                tokens.extend((tree.len() < propose).then_some(token));
            }
        }
        tree
    }

    /// Computes from the KV in the pool, and never from the tokens before the chunk.
    fn verify(
        &mut self,
        TargetWork { chunk, verify, sampler, .. }: &TargetWork<'_>,
    ) -> Vec<Sampled> {
        let mut state = State(self.revision.into());
        for position in 0..chunk.start {
            for layer in 0..LAYERS {
                state.take(*self.pools[GroupId::PRIMARY].slot(chunk.blocks, position, layer));
            }
        }
        let mut sampled = Vec::new();
        for (token, position) in chunk.tokens.iter().chain(*verify).zip(chunk.start..) {
            for (layer, kv) in state.read(*token).into_iter().enumerate() {
                *self.pools[GroupId::PRIMARY].slot(chunk.blocks, position, layer) = kv;
            }
            if let Some(group) = self.states_group() {
                *self.pools[group].slot(chunk.blocks, position, 0) = state.0;
            }
            if let Some(sampler) = sampler.filter(|_| position + 1 >= chunk.end()) {
                sampled.push(Sampled { token: state.sample(sampler.key), ..Sampled::default() });
            }
        }
        sampled
    }

    fn states_group(&self) -> Option<GroupId> {
        self.proposer?.input_group
    }
}

impl Executor for SmallModel {
    type Error = RankFailed;
    type LogitsProcessor = Infallible;

    fn propose(
        &mut self,
        work: &[DraftWork<'_>],
        on_layer: LayerHook<'_>,
    ) -> Result<Vec<Proposal>, RankFailed> {
        let proposals = work.iter().map(|work| Ok(self.draft(work))).collect();
        if self.states_group().is_none() {
            (0..LAYERS).for_each(|layer| on_layer(self.proposer.unwrap().group, layer));
        }
        self.time += Duration::from_millis(2);
        Ok(proposals)
    }

    /// Reports the first layer at once and the others at the end, as a device with a queue does.
    fn submit(
        &mut self,
        work: &[TargetWork<'_>],
        on_layer: LayerHook<'_>,
    ) -> Result<(), RankFailed> {
        self.outputs = work.iter().map(|work| Ok(self.verify(work))).collect();
        let rows: usize = work.iter().map(|work| work.chunk.tokens.len() + work.verify.len()).sum();
        self.time += Duration::from_millis(30 + rows as u64 + self.rng.u64(..10));
        on_layer(GroupId::PRIMARY, 0);
        Ok(())
    }

    fn collect(&mut self, on_layer: LayerHook<'_>) -> Result<Vec<TargetOutput>, RankFailed> {
        if self.has_lost_rank {
            return Err(RankFailed);
        }
        (1..LAYERS).for_each(|layer| on_layer(GroupId::PRIMARY, layer));
        self.states_group().into_iter().for_each(|group| on_layer(group, 0));
        Ok(std::mem::take(&mut self.outputs))
    }

    fn device_time(&self) -> Duration {
        self.time
    }

    fn clear_block(&mut self, group: GroupId, block: BlockId) -> Result<(), RankFailed> {
        self.pools[group].0[block.index()].fill([0; BLOCK_TOKENS]);
        Ok(())
    }

    fn poison(&mut self, group: GroupId, block: BlockId, slot: usize) -> Result<(), RankFailed> {
        self.pools[group].0[block.index()].iter_mut().for_each(|page| page[slot..].fill(POISON));
        Ok(())
    }

    fn update_tokens(&mut self, seq: SeqId, tokens: &[TokenId]) {
        self.tokens.insert(seq, tokens.into());
    }
}

//! A decode node that is stepped by hand, and a prefill node that serves many of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, bail};
use tandem_domain::{Blocks, DEFAULT_DRAFT_SHARE, MAX_BRANCHES, Request, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::Cpu;
use tandem_kv_cache::Handoff;
use tandem_model::Model;
use tandem_node::{DraftLength, Engine, Settings};
use tandem_scheduler::{Imported, Output};

/// A node's defaults, but with no history of requests, since benchmarks repeat theirs.
pub const SETTINGS: Settings = Settings {
    draft_length: DraftLength::Auto,
    draft_branches: MAX_BRANCHES,
    draft_share: DEFAULT_DRAFT_SHARE,
    ..Settings::untimed(Blocks(2048), 512, 1)
};

/// Holds the KV of some prompts, for target and draft.
pub struct Donor {
    engine: Engine<Cpu>,
    handoffs: BTreeMap<Vec<TokenId>, Handoff>,
}

impl Donor {
    pub fn new(loaded: &LoadedModels<Cpu>, requests: &[Request]) -> anyhow::Result<Self> {
        let mut engine = Settings { draft_share: 1.0, ..SETTINGS }.engine(loaded)?;
        let mut handoffs = BTreeMap::new();
        for (request, seq) in requests.iter().zip(0..) {
            engine.scheduler.export(SeqId(seq), request.prompt.clone(), request.handling, seq);
        }
        loop {
            let plan = engine.scheduler.schedule();
            let mut is_idle = plan.is_none();
            plan.map(|plan| engine.run(plan)).transpose()?;
            while let Some((seq, output)) = engine.scheduler.poll() {
                is_idle = false;
                match output {
                    Output::NeedsReservation => {
                        let groups = engine
                            .scheduler
                            .groups()
                            .iter()
                            .filter(|(_, group)| group.is_transferable())
                            .map(|(id, _)| id)
                            .collect();
                        engine.scheduler.grant(seq, groups);
                    }
                    Output::Exporting(handoff) => {
                        _ = handoffs.insert(requests[seq.0 as usize].prompt.clone(), handoff)
                    }
                    _ => {}
                }
            }
            if is_idle {
                return Ok(Self { engine, handoffs });
            }
        }
    }

    /// Fills a reservation.
    fn give(&self, prompt: &[TokenId], to: &Engine<Cpu>, reserved: &Handoff) -> anyhow::Result<()> {
        for group in reserved.goal.ids().filter(|group| reserved.goal[*group] > 0) {
            let pools =
                self.engine.executor.pools(group).first().zip(to.executor.pools(group).first());
            let (from, into) = pools.context("both nodes have the group")?;
            let [from, into] = [&from.store, &into.store];
            let places = Blocks::filled_by(reserved.computed[group]).0
                ..Blocks::covering(reserved.goal[group]).0;
            let mut pages = vec![0; places.len() * from.page_bytes()];
            for layer in 0..from.shape().layers {
                from.read(layer, &self.handoffs[prompt].blocks[group][places.clone()], &mut pages)?;
                into.write(layer, &reserved.blocks[group][places.clone()], &pages)?;
            }
        }
        Ok(())
    }
}

pub struct Contender {
    pub name: String,
    pub engine: Engine<Cpu>,
    /// The tokens of all its sequences so far, prompts included.
    pub texts: Vec<Vec<TokenId>>,
    pub running: Vec<SeqId>,
    /// Of the steps in which every sequence decoded, with their planning.
    pub tokens: usize,
    pub seconds: f64,
}

impl Contender {
    pub fn new(
        name: impl ToString,
        cpu: &Cpu,
        target: &Arc<Model<Cpu>>,
        draft: Draft<Arc<Model<Cpu>>>,
        draft_length: DraftLength,
    ) -> anyhow::Result<Self> {
        let settings =
            Settings { draft_length, draft_branches: draft_length.usual_branches(), ..SETTINGS };
        Self::with(name, cpu, target, draft, settings)
    }

    pub fn with(
        name: impl ToString,
        cpu: &Cpu,
        target: &Arc<Model<Cpu>>,
        draft: Draft<Arc<Model<Cpu>>>,
        settings: Settings,
    ) -> anyhow::Result<Self> {
        let engine =
            settings.engine(&LoadedModels::new(vec![cpu.clone()], Arc::clone(target), draft))?;
        let (texts, running, tokens, seconds) = Default::default();
        Ok(Self { name: name.to_string(), engine, texts, running, tokens, seconds })
    }

    pub fn submit(&mut self, request: &Request, expects_kv: bool) {
        let seq = SeqId(self.texts.len() as u64);
        self.texts.push(request.prompt.clone());
        self.running.push(seq);
        self.engine.scheduler.generate(seq, request.clone(), expects_kv);
        self.engine.scheduler.reserve(seq);
    }

    /// Runs a step, if there is one, and then any imports.
    pub fn step(&mut self, donor: Option<&Donor>) -> anyhow::Result<()> {
        let began = Instant::now();
        let before = self.engine.scheduler.totals();
        if let Some(plan) = self.engine.scheduler.schedule() {
            let decodes = plan.pass().rows == plan.pass().samples;
            self.engine.run(plan)?;
            if decodes {
                self.tokens += (self.engine.scheduler.totals().generated_tokens
                    - before.generated_tokens) as usize;
                self.seconds += began.elapsed().as_secs_f64();
            }
        }
        while let Some((seq, output)) = self.engine.scheduler.poll() {
            let text = &mut self.texts[seq.0 as usize];
            match (output, donor) {
                (Output::Tokens { tokens, finish, .. }, _) => {
                    text.extend(tokens.iter().map(|sampled| sampled.token));
                    self.running.retain(|other| *other != seq || finish.is_none());
                }
                (Output::Reserved(reserved), Some(donor)) => {
                    donor.give(text, &self.engine, &reserved)?;
                    self.engine.scheduler.end_import(
                        seq,
                        &Imported { tokens: reserved.goal, ..Imported::default() },
                    );
                }
                (other, _) => bail!("{} gave {other:?}", self.name),
            }
        }
        Ok(())
    }

    /// The tokens and the steps of all answers so far, without each one's first token, which comes from its prompt.
    pub fn decoded(&self) -> [f64; 2] {
        let totals = self.engine.scheduler.totals();
        [totals.generated_tokens, totals.yields].map(|count| (count - totals.requests) as f64)
    }

    pub fn accept_length(&self) -> f64 {
        let [tokens, steps] = self.decoded();
        tokens / steps
    }

    /// Cancels what runs, and returns the tokens a second since the last call.
    pub fn take_rate(&mut self) -> f64 {
        self.running.drain(..).for_each(|seq| self.engine.scheduler.remove(seq));
        std::mem::take(&mut self.tokens) as f64 / std::mem::take(&mut self.seconds)
    }
}

//! Times one stream with each of several drafts. They take turns on the same text, so that a change
//! in the machine's speed falls on all alike.

use std::time::Instant;

use tandem_domain::{Blocks, DEFAULT_DRAFT_SHARE, MAX_BRANCHES, SeqId};
use tandem_engine::LoadedModels;
use tandem_kernels::Ops;
use tandem_node::{DraftLength, Engine, Output, Settings};

use crate::prompts::Prompts;

/// The most rows in a step.
const ROWS: usize = 128;

/// Sums over the steps that followed an answer's first token.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    /// The tokens that they gave.
    pub tokens: usize,
    /// Their number.
    pub steps: usize,
    /// Their time.
    pub seconds: f64,
}

struct Candidate<B: Ops> {
    engine: Engine<B>,
    figures: Figures,
    /// The tokens of the answer that it is at, until that ends.
    answered: Option<usize>,
}

impl<B: Ops> Candidate<B> {
    fn step(&mut self) -> anyhow::Result<()> {
        let Self { engine, figures, answered } = self;
        let start = Instant::now();
        let before = answered.take().unwrap_or(0);
        let plan = engine.scheduler.schedule();
        let Some(plan) = plan else { return Ok(()) };
        engine.run(plan)?;
        *answered = Some(before);
        while let Some((_, output)) = engine.scheduler.poll() {
            let Output::Tokens { tokens, finish, .. } = output else { continue };
            *answered = finish.is_none().then_some(before + tokens.len());
            if before > 0 {
                figures.tokens += tokens.len();
                figures.steps += 1;
            }
        }
        figures.seconds += if before > 0 { start.elapsed().as_secs_f64() } else { 0.0 };
        Ok(())
    }
}

/// Answers the held-out prompts with each draft as a node would, until they are done or it `is_late`.
pub fn run<B: Ops>(
    loaded_models: &[LoadedModels<B>],
    prompts: &Prompts,
    is_late: impl Fn() -> bool,
) -> anyhow::Result<Vec<Figures>> {
    let usual = Settings::untimed(Blocks::covering(prompts.longest), ROWS, 1);
    let settings = Settings {
        draft_length: DraftLength::Auto,
        draft_branches: MAX_BRANCHES,
        draft_share: DEFAULT_DRAFT_SHARE,
        ..usual
    };
    let mut candidates = Vec::new();
    for loaded in loaded_models {
        let engine = settings.engine(loaded)?;
        candidates.push(Candidate { engine, figures: Figures::default(), answered: None });
    }
    for (request, seq) in prompts.held_out.iter().zip(0..).take_while(|_| !is_late()) {
        for candidate in &mut candidates {
            candidate.engine.generate(SeqId(seq), request.clone(), None, false);
            candidate.answered = Some(0);
        }
        while let Some(last) =
            candidates.iter_mut().filter(|r| r.answered.is_some()).min_by_key(|r| r.answered)
            && !is_late()
        {
            last.step()?;
        }
    }
    Ok(candidates.into_iter().map(|candidate| candidate.figures).collect())
}

//! Times one stream with each of several drafts. They take turns on the same text, so that a change
//! in the machine's speed falls on all alike.

use std::time::Instant;

use tandem_domain::{Blocks, DEFAULT_DRAFT_SHARE, SeqId};
use tandem_engine::LoadedModels;
use tandem_kernels::Ops;
use tandem_node::{DraftLength, Engine, Output, Settings};

use super::prompts::Prompts;

/// The most rows in a step.
const ROWS: usize = 128;

/// Sums over the steps that followed an answer's first token.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub tokens: usize,
    pub steps: usize,
    pub seconds: f64,
}

struct Candidate<B: Ops> {
    engine: Engine<B>,
    figures: Figures,
    /// The tokens of the answer that it is at, until that ends.
    said: Option<usize>,
}

impl<B: Ops> Candidate<B> {
    fn step(&mut self) -> anyhow::Result<()> {
        let Self { engine, figures, said } = self;
        let start = Instant::now();
        let before = said.take().unwrap_or(0);
        let plan = engine.scheduler.schedule();
        let Some(plan) = plan else { return Ok(()) };
        engine.run(plan)?;
        *said = Some(before);
        while let Some((_, output)) = engine.scheduler.poll() {
            let Output::Tokens { tokens, finish, .. } = output else { continue };
            *said = finish.is_none().then_some(before + tokens.len());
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
    let settings =
        Settings { draft_length: DraftLength::Auto, draft_share: DEFAULT_DRAFT_SHARE, ..usual };
    let mut runners = Vec::new();
    for loaded in loaded_models {
        let engine = settings.engine(loaded)?;
        runners.push(Candidate { engine, figures: Figures::default(), said: None });
    }
    for (request, seq) in prompts.held_out.iter().zip(0..).take_while(|_| !is_late()) {
        for runner in &mut runners {
            runner.engine.generate(SeqId(seq), request.clone(), None, false);
            runner.said = Some(0);
        }
        while let Some(last) =
            runners.iter_mut().filter(|r| r.said.is_some()).min_by_key(|r| r.said)
            && !is_late()
        {
            last.step()?;
        }
    }
    Ok(runners.into_iter().map(|runner| runner.figures).collect())
}

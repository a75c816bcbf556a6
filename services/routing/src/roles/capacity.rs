//! How much of a mix of traffic a split of the nodes would serve within the targets.

use tandem_domain::{Forecast, LatencyModel, Pace, Pass, Role, Work};

use super::census::Census;
use super::mix::Mix;
use crate::choice::{MOST_GAP_USED, NEARLY_FULL};
use crate::{Disaggregate, RoutingPolicy};

/// Each batch that is considered is so many times the one before.
const BATCH_GROWTH: f64 = 1.04;
/// The part of a decode node's time that prompts may take, where no gap target sizes their chunks.
const UNTARGETED_PROMPT_TIME: f64 = 0.1;
/// Even prompts that are too long for the TTFT target are served if they seldom wait.
const LEAST_PROMPT_TIME: f64 = 0.1;

/// The nodes in each role, where one that is twice as fast counts twice.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub prefill: f64,
    pub decode: f64,
}

impl Split {
    pub fn of(census: &Census) -> Self {
        let speed = |role| census.having(role).map(|node| node.speed).sum();
        Self { prefill: speed(Role::Prefill), decode: speed(Role::Decode) }
    }

    /// After a node of this `speed` has taken the `role`.
    pub fn after_move(self, role: Role, speed: f64) -> Self {
        let gained = if role == Role::Prefill { speed } else { -speed };
        Self { prefill: self.prefill + gained, decode: self.decode - gained }
    }
}

/// What a decode node does in a second with some batch of answers.
#[derive(Clone, Copy)]
struct Throughput {
    answer_tokens: f64,
    prompts: f64,
    /// Whether routers let it compute those prompts while there are prefill nodes.
    suits_handoffs: bool,
}

/// What nodes with the common costs can do with one mix.
pub struct Capacity {
    mix: Mix,
    /// A prefill node's prompts in a second.
    prefill_rate: f64,
    decode: Vec<Throughput>,
}

impl Capacity {
    pub fn new(census: &Census, mix: Mix, policy: RoutingPolicy) -> Option<Self> {
        let targets = policy.targets;
        // Within one node's model, errors in the costs of rows and of context cancel at the batches that it runs.
        // In the mean of several they do not, so decoding goes by the node that has the largest batch.
        let timed = census.having(Role::Decode).filter(|node| node.forecast.latency.is_some());
        let typical =
            timed.max_by(|a, b| a.forecast.work.context.total_cmp(&b.forecast.work.context))?;
        let own = typical.forecast.latency.as_ref()?;
        let latency = &LatencyModel(own.0.map(|term| term * typical.speed));
        let Forecast { step_tokens, most_answers, overrun, .. } = typical.forecast;
        let pace_with = |answers: f64, latency| {
            let context = answers * mix.context;
            let work = Work { answers, context, ..Work::default() };
            let free_tokens = typical.pool_tokens.saturating_sub(context as usize);
            Forecast { work, free_tokens, ..typical.forecast.clone() }.pace(latency, targets)
        };
        // The nearer a prompt's own time is to the TTFT target, the less of a queue there may be.
        let prompt_time = |pace: &Pace| {
            let slack = targets.ttft.map_or(1.0, |ttft| 1.0 - pace.reading(&mix.prompt) / ttft);
            slack.max(LEAST_PROMPT_TIME)
        };
        let prompt_seconds = |pace: &Pace| pace.reading(&mix.prompt) - pace.step(&Work::default());

        let most = (typical.pool_tokens as f64 / mix.context.max(1.0))
            .min(most_answers.unwrap_or(usize::MAX).min(step_tokens) as f64);
        let mut decode = Vec::new();
        let mut answers: f64 = 1.0;
        loop {
            let pass = Pass::decoding(answers, answers * mix.context);
            let step = latency.of(pass);
            if answers > 1.0 && (answers > most || !targets.allow_step(step)) {
                break;
            }
            let pace = pace_with(answers, latency);
            let rows = (pass.rows + mix.prompt.rows as usize).min(step_tokens);
            let mut step_with_chunk = latency.of(Pass { rows, ..pass });
            let mut share = UNTARGETED_PROMPT_TIME;
            if let Some(gap) = targets.gap {
                step_with_chunk = step_with_chunk.min(latency.step_limit(gap, overrun, pass));
                share = prompt_time(&pace);
            }
            decode.push(Throughput {
                answer_tokens: answers * (share / step_with_chunk + (1.0 - share) / step),
                prompts: share / prompt_seconds(&pace),
                suits_handoffs: policy.disaggregate == Disaggregate::Auto
                    && pace.gap_used <= MOST_GAP_USED
                    && pace.pool_used <= NEARLY_FULL,
            });
            let answer_tokens = answers / step;
            decode.push(Throughput { answer_tokens, prompts: 0.0, suits_handoffs: true });
            answers = (answers * BATCH_GROWTH).ceil();
        }
        let idle = pace_with(0.0, &census.latency);
        let prefill_rate = match policy.disaggregate {
            Disaggregate::Never => 0.0,
            _ => prompt_time(&idle) / prompt_seconds(&idle),
        };
        Some(Self { mix, prefill_rate, decode })
    }

    /// How many times the mix a split would serve.
    pub fn of(&self, split: Split) -> f64 {
        let has_handoffs = split.prefill * self.prefill_rate > 1e-9;
        let served = |node: &Throughput| {
            let prompts = split.prefill * self.prefill_rate + split.decode * node.prompts;
            let answer_tokens = split.decode * node.answer_tokens;
            (prompts / self.mix.requests).min(answer_tokens / self.mix.answer_tokens)
        };
        let possible = self.decode.iter().filter(|node| node.suits_handoffs || !has_handoffs);
        possible.map(served).fold(0.0, f64::max)
    }
}

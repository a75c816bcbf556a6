//! Coding agents: conversations that grow by a tool's output and a short answer in each turn.

use fastrand::Rng;

use super::options::Options;
use super::session::{Input, Segment, Session, Sessions, Turn, hash};
use crate::units::{Length, Pause};
use crate::{Error, Result};

// With these lengths the median turn has about 195,000 tokens in and 320 out, and 96% of turns
// repeat nine tenths of their prompt, as published for a coding agent.
const CONTEXT: u32 = 380_000;
const SYSTEM_PROMPT: f64 = 16_000.0;
const TASK: Length = Length::Skewed(2000.0, 2000.0);
const TOOL_OUTPUT: Length = Length::Skewed(2500.0, 5000.0);
const ANSWER: Length = Length::Skewed(450.0, 450.0);
const SUMMARY: Length = Length::Skewed(6000.0, 2000.0);

/// Most tools return within a second or two, and builds and tests take minutes.
pub const TOOL_TIME: Pause = Pause::Skewed(5.0, 15.0);
/// About the turns that fill a context.
pub const USUAL_TURNS: u64 = 125;

/// The room that each turn leaves for a chat template.
const TEMPLATE_TOKENS: f64 = 16.0;
/// The part of a model's context that is used. An answer may have more tokens when it comes back as text.
const USABLE_CONTEXT: f64 = 0.95;

/// The lengths of a conversation's parts, before `--length-scale`.
#[derive(Clone, Copy)]
pub struct Agent {
    context: u64,
    template: u64,
    system_prompt: u32,
    task: Length,
    tool_output: Length,
    answer: Length,
    summary: Length,
}

impl Agent {
    /// The lengths that `options` do not give shrink with a context that is smaller than usual.
    pub fn new(options: &Options, model_context: Option<u32>) -> Result<Self> {
        let most = model_context.map_or(f64::INFINITY, f64::from) / options.length_scale;
        let context = match options.context_tokens.map(f64::from) {
            Some(given) if given > most => {
                return Err(Error(format!(
                    "--context-tokens is more than the {} that the model takes; lower or remove it",
                    most.floor()
                )));
            }
            Some(given) => given,
            None => (USABLE_CONTEXT * most).min(CONTEXT.into()),
        };
        let scale = (context / f64::from(CONTEXT)).min(1.0);
        let length = |given: Option<Length>, usual: Length| given.unwrap_or(usual.scaled(scale));
        let agent = Self {
            context: context as u64,
            template: (TEMPLATE_TOKENS / options.length_scale).ceil() as u64,
            system_prompt: options.prefix_tokens.unwrap_or((scale * SYSTEM_PROMPT) as u32),
            task: length(options.prompt_tokens, TASK),
            tool_output: length(options.tool_tokens, TOOL_OUTPUT),
            answer: length(options.output_tokens, ANSWER),
            summary: length(options.summary_tokens, SUMMARY),
        };
        let [task, answer] = [agent.task, agent.answer].map(|length| u64::from(length.mean()));
        if task + answer > agent.room() {
            return Err(Error(format!(
                "an agent's first turn does not fit in a context of {} tokens; lower --prefix-tokens, --prompt-tokens or --output-tokens, or raise --context-tokens",
                agent.context
            )));
        }
        Ok(agent)
    }

    /// What the system prompt leaves for a first turn.
    fn room(&self) -> u64 {
        self.context.saturating_sub(u64::from(self.system_prompt) + self.template)
    }

    /// Conversations without end.
    pub fn sessions(self, options: &Options) -> Sessions<'static> {
        let Options { seed, prefixes, turns, .. } = *options;
        Box::new((0u64..).map(move |number| {
            let mut rng = Rng::with_seed(hash((seed, "agent", number)));
            let system_prompt = Segment { id: rng.u64(..prefixes), len: self.system_prompt };
            let turns = self.conversation(system_prompt, turns, &mut rng);
            Ok(Session { at: None, turns, lap: 0 })
        }))
    }

    /// Ends when its context is full, unless it has to have so many `turns`. It is then compacted.
    fn conversation(&self, system_prompt: Segment, turns: Option<u16>, rng: &mut Rng) -> Vec<Turn> {
        let mut all = vec![self.first_turn(system_prompt, self.task, rng)];
        let mut used = self.tokens(&all[0]);
        while all.len() < turns.unwrap_or(u16::MAX).into() {
            let tool_output = Segment { id: rng.u64(..), len: self.tool_output.draw(rng) };
            let mut turn = Turn::new(Input::Made(vec![tool_output]), self.answer.draw(rng), true);
            used += self.tokens(&turn);
            if used > self.context {
                if turns.is_none() {
                    break;
                }
                turn = self.first_turn(system_prompt, self.summary, rng);
                turn.drops_history = true;
                used = self.tokens(&turn);
            }
            all.push(turn);
        }
        all
    }

    /// The system prompt and a message of this `length`, cut to fit the context.
    fn first_turn(&self, system_prompt: Segment, length: Length, rng: &mut Rng) -> Turn {
        let room = self.room() as u32;
        let output = self.answer.draw(rng).min(room - 1);
        let message = Segment { id: rng.u64(..), len: length.draw(rng).min(room - output) };
        let segments = [system_prompt, message].into_iter().filter(|segment| segment.len > 0);
        Turn::new(Input::Made(segments.collect()), output, true)
    }

    /// What a turn adds to its context.
    fn tokens(&self, turn: &Turn) -> u64 {
        turn.input.tokens() + u64::from(turn.output) + self.template
    }
}

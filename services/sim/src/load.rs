//! What clients ask of a cluster.

use std::collections::HashSet;

use fastrand::Rng;
use tandem_domain::TokenId;

use crate::executor::OUTPUT_TOKEN;

/// A run of a prompt's tokens. Runs with one id begin with the same tokens, and others share none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Names the tokens.
    pub id: u64,
    /// How many there are.
    pub len: u32,
}

impl Segment {
    fn tokens(self) -> impl Iterator<Item = TokenId> {
        let mut rng = Rng::with_seed(self.id);
        (0..self.len).map(move |_| TokenId(rng.u32(..)))
    }
}

/// One request of a conversation. Its prompt is all the earlier turns and answers, then `input`.
#[derive(Clone, Debug)]
pub struct Turn {
    /// What is new in the prompt.
    pub input: Vec<Segment>,
    /// Tokens in the answer.
    pub output: u32,
    /// From the answer before it until it is due, on top of [`Load::think`].
    pub pause: f64,
    /// Whether its prompt is `input` alone, as when an agent has compacted its context.
    pub drops_history: bool,
}

impl Turn {
    /// One that continues its conversation, with no pause of its own.
    pub fn new(input: Vec<Segment>, output: u32) -> Self {
        Self { input, output, pause: 0.0, drops_history: false }
    }
}

/// Requests that follow each other.
#[derive(Clone, Debug)]
pub struct Session {
    /// When the first is due.
    pub at: f64,
    /// At least one.
    pub turns: Vec<Turn>,
}

impl Session {
    pub(crate) fn prompt(&self, turn: usize) -> Vec<TokenId> {
        let first = self.turns[..=turn].iter().rposition(|turn| turn.drops_history).unwrap_or(0);
        let mut prompt = Vec::new();
        for (number, Turn { input, output, .. }) in (first..=turn).zip(&self.turns[first..]) {
            input.iter().for_each(|segment| prompt.extend(segment.tokens()));
            if number < turn {
                prompt.extend(std::iter::repeat_n(OUTPUT_TOKEN, *output as usize));
            }
        }
        prompt
    }
}

/// What is asked of the cluster.
#[derive(Clone, Copy, Debug)]
pub struct Load<'a> {
    /// In the order of their times.
    pub sessions: &'a [Session],
    /// Divides those times.
    pub speed: f64,
    /// If set, the times do not count, and this many sessions run at once.
    pub concurrency: Option<usize>,
    /// From an answer to the next turn.
    pub think: f64,
}

impl Load<'_> {
    /// Whether any prompt begins as an earlier one does.
    pub(crate) fn repeats_prompts(&self) -> bool {
        let mut starts = HashSet::new();
        self.sessions.iter().any(|Session { turns, .. }| {
            turns.len() > 1 || !starts.insert(turns[0].input.first().map(|segment| segment.id))
        })
    }
}

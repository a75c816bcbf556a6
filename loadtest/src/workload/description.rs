//! What a workload adds up to.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::session::{Input, Session, Turn};
use crate::units::time;

/// A workload in figures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// `synthetic`, `agent`, `jsonl`, `sharegpt`, `openai-batch`, `azure` or `mooncake`.
    pub format: String,
    /// How requests arrive, in words.
    pub arrival: String,
    /// Zero, like the other counts, where only the server's speed decides.
    pub requests: u64,
    /// A single request counts as one.
    pub conversations: u64,
    /// In all prompts, with the earlier turns that they repeat.
    pub input_tokens: u64,
    /// Asked for in all answers.
    pub output_tokens: u64,
    /// The tokens of the largest request, prompt and answer together.
    pub longest_request: u64,
    /// From the first arrival to the last. Unknown if requests wait for each other.
    pub duration_seconds: Option<f64>,
    /// Whether the tokens of real text were estimated from its length.
    pub tokens_are_estimated: bool,
    /// The conversations in a file of real text. A run that has more repeats them.
    pub distinct_texts: Option<u64>,
    /// Whether some prompts are random words.
    pub has_random_text: bool,
    /// Further fields that the file puts in requests.
    pub fields: BTreeSet<String>,
}

impl Description {
    pub(super) fn add(&mut self, session: &Session) {
        let mut history = 0;
        for Turn { input, output, fields, drops_history, .. } in &session.turns {
            history = input.tokens() + if *drops_history { 0 } else { history };
            self.input_tokens += history;
            self.output_tokens += u64::from(*output);
            history += u64::from(*output);
            self.longest_request = self.longest_request.max(history);
            *(if matches!(input, Input::Made(_)) {
                &mut self.has_random_text
            } else {
                &mut self.tokens_are_estimated
            }) = true;
            self.fields.extend(fields.keys().cloned());
        }
        self.requests += session.turns.len() as u64;
        self.conversations += 1;
        self.duration_seconds = session.at.map(|at| (at * 1e6).round() / 1e6);
    }
}

impl std::fmt::Display for Description {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            format,
            arrival,
            requests,
            conversations,
            input_tokens,
            output_tokens,
            longest_request,
            ..
        } = self;
        if *requests == 0 {
            return write!(f, "{format}: as many requests as there is time for; {arrival}");
        }
        write!(f, "{format}: {requests} requests")?;
        if conversations < requests {
            write!(f, " in {conversations} chats")?;
        }
        let about = if self.tokens_are_estimated { "about " } else { "" };
        write!(
            f,
            ", {about}{input_tokens} tokens in and {output_tokens} out, {longest_request} in the largest; {arrival}"
        )?;
        self.duration_seconds.map_or(Ok(()), |seconds| write!(f, ", over {}", time(seconds)))
    }
}

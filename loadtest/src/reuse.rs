//! The tokens of each prompt that one prefix cache without bounds would have had.

use std::collections::HashMap;

use tandem_domain::Blocks;

use crate::workload::{Segment, hash};

/// What a prompt has in common with the requests that were due before it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Repeated {
    /// This part of it, if it has no history. A server may count its tokens differently.
    Part(f64),
    /// The tokens of the prompt and the answer before it in its conversation.
    History(u64),
}

impl Repeated {
    /// In whole blocks. A prompt's last token is always computed, and an answer's last has no KV.
    pub fn reusable_tokens(self, prompt_tokens: u64) -> u64 {
        let tokens = match self {
            Self::Part(part) => (part * prompt_tokens as f64).round() as u64,
            Self::History(tokens) => tokens.saturating_sub(1),
        };
        Blocks::filled_by(tokens.min(prompt_tokens.saturating_sub(1)) as usize).tokens() as u64
    }
}

/// The longest run of each segment, by a hash of its id and all that came before it.
#[derive(Default)]
pub(crate) struct SeenPrompts(HashMap<u64, u32>);

impl SeenPrompts {
    /// Adds a prompt that has no history. Prompts with different salts share nothing.
    pub fn add(&mut self, salt: u64, prompt: &[Segment]) -> Repeated {
        let mut before = salt;
        let mut repeated = 0;
        let mut all = 0;
        for &Segment { id, len } in prompt {
            let longest = self.0.entry(hash((before, id))).or_default();
            repeated += u64::from(len.min(*longest));
            all += u64::from(len);
            *longest = len.max(*longest);
            before = hash((before, id, len));
        }
        Repeated::Part(repeated as f64 / all.max(1) as f64)
    }
}

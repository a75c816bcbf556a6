//! What a request's penalties, biases, minimum length and grammar do to each row of its logits.
//!
//! Every row is edited for exactly the tokens before it, the draft tokens on its own path included. So a path
//! that is accepted was sampled as it would have been one token at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tandem_domain::{Constraint, Penalties, Request, TokenId};
use tandem_kernels::{Batch, Edit, LogitsEdits, Words};

/// What is known of one token of the vocabulary.
#[derive(Clone, Copy, Default)]
struct Tally {
    bias: f32,
    is_in_prompt: bool,
    in_answer: u32,
}

/// One sequence's state.
pub struct LogitsProcessor {
    penalties: Penalties,
    tallies: BTreeMap<TokenId, Tally>,
    /// How many of the sequence's tokens have been followed.
    len: usize,
    min_len: usize,
    /// Sorted.
    ends: Vec<TokenId>,
    vocab: usize,
    grammar: Option<GrammarState>,
    /// Why the grammar cannot go on.
    failure: Option<String>,
}

impl LogitsProcessor {
    /// The state at the end of the prompt, unless the request changes no logit. `ends` are the
    /// sorted tokens that end its answer.
    pub fn new(
        request: &Request,
        ends: Vec<TokenId>,
        vocab: usize,
        constraint: Option<Box<dyn Constraint>>,
    ) -> Option<Self> {
        let Request { penalties, min_tokens, ref prompt, ref logit_bias, .. } = *request;
        if !request.shapes_logits() {
            return None;
        }
        let mut tallies = BTreeMap::<_, Tally>::new();
        for (token, bias) in logit_bias {
            tallies.entry(*token).or_default().bias = *bias;
        }
        if penalties.repetition != 1.0 {
            for token in prompt.iter() {
                tallies.entry(*token).or_default().is_in_prompt = true;
            }
        }
        let grammar = constraint.map(|constraint| GrammarState {
            constraint,
            path: Vec::new(),
            masks: HashMap::new(),
            has_failed: false,
        });
        let len = prompt.len();
        let min_len = prompt.len() + min_tokens;
        Some(Self { penalties, tallies, len, min_len, ends, vocab, grammar, failure: None })
    }

    /// Catches up with the sequence's tokens.
    pub(crate) fn update_tokens(&mut self, tokens: &[TokenId]) {
        let new = &tokens[self.len..];
        self.len = tokens.len();
        if self.penalties != Penalties::NONE {
            for token in new.iter() {
                self.tallies.entry(*token).or_default().in_answer += 1;
            }
        }
        if let Some(grammar) = &mut self.grammar {
            self.failure = self.failure.take().or_else(|| grammar.commit(new).err());
        }
    }

    /// Whether the draft should know each of its draft tokens before it makes the next.
    pub(crate) fn has_grammar(&self) -> bool {
        self.grammar.is_some()
    }

    pub(crate) fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Whether the last token of a `path` of draft tokens could be accepted, if the others are.
    pub(crate) fn is_viable(&mut self, path: &[TokenId]) -> bool {
        let (Some(grammar), Some((last, before))) = (&mut self.grammar, path.split_last()) else {
            return true;
        };
        let is_allowed = grammar.mask(before).is_some_and(|mask| has(mask, *last));
        // A draft token whose row has no mask is left for the target to find by itself.
        is_allowed && (self.ends.binary_search(last).is_ok() || grammar.mask(path).is_some())
    }

    /// Adds the edits that all of the sequence's rows in `batch` start from.
    pub(crate) fn shared_edits(&self, batch: &mut Batch) -> Words {
        batch.add_edits(self.tallies.iter().map(|(token, tally)| self.edit(*token, *tally)))
    }

    /// For the row that follows `ahead` drafted tokens, of which the first are `draft_tokens`, by a model
    /// that samples only among the ids below `reach`.
    pub(crate) fn edits_for_row(
        &mut self,
        batch: &mut Batch,
        shared: Words,
        draft_tokens: &[TokenId],
        ahead: usize,
        reach: usize,
    ) -> LogitsEdits {
        let has_ended =
            draft_tokens.iter().any(|draft_token| self.ends.binary_search(draft_token).is_ok());
        let grammar = self.grammar.as_mut().filter(|_| !has_ended && self.failure.is_none());
        let options =
            |mask: &[u32]| mask.iter().map(|word| word.count_ones() as usize).sum::<usize>();
        // A mask must leave it a token. Without one, its draft token is dropped later.
        let is_in_reach = |mask: &&[u32]| {
            reach >= self.vocab || options(&mask[..mask.len().min(reach / 32)]) > self.ends.len()
        };
        let mask = grammar.and_then(|grammar| grammar.mask(draft_tokens)).filter(is_in_reach);
        // The least length gives way where nothing but an end may come.
        let endings = self.ends.iter().filter(|end| mask.is_none_or(|mask| has(mask, **end)));
        let is_early =
            self.len + ahead < self.min_len && endings.count() < mask.map_or(self.vocab, options);
        let mask = batch.add_words(mask.unwrap_or_default().iter().copied());

        let banned = if is_early { &self.ends[..] } else { &[] };
        let edits =
            BTreeSet::from_iter(draft_tokens.iter().chain(banned)).into_iter().map(|token| {
                let mut tally = self.tallies.get(token).copied().unwrap_or_default();
                tally.in_answer +=
                    draft_tokens.iter().filter(|draft_token| *draft_token == token).count() as u32;
                if banned.binary_search(token).is_ok() {
                    tally.bias = f32::NEG_INFINITY;
                }
                self.edit(*token, tally)
            });
        LogitsEdits {
            repetition: self.penalties.repetition,
            edits: [shared, batch.add_edits(edits)],
            mask,
        }
    }

    fn edit(&self, token: TokenId, Tally { bias, is_in_prompt, in_answer }: Tally) -> Edit {
        let Penalties { presence, frequency, .. } = self.penalties;
        let penalty = if in_answer > 0 { presence + frequency * in_answer as f32 } else { 0.0 };
        Edit { token, is_repeated: is_in_prompt || in_answer > 0, bias: bias - penalty }
    }
}

fn has(mask: &[u32], token: TokenId) -> bool {
    mask.get(token.0 as usize / 32).is_some_and(|word| word >> (token.0 % 32) & 1 == 1)
}

/// A grammar, run ahead along the draft tokens. Draft and target share its masks.
struct GrammarState {
    constraint: Box<dyn Constraint>,
    /// The draft tokens that the constraint has taken.
    path: Vec<TokenId>,
    /// What is allowed after each path that has been asked for in this step.
    masks: HashMap<Vec<TokenId>, Vec<u32>>,
    /// Whether the constraint has failed. Mending it is slow, so it takes no more draft tokens.
    has_failed: bool,
}

impl GrammarState {
    /// Moves past tokens that are final.
    fn commit(&mut self, tokens: &[TokenId]) -> Result<(), String> {
        self.go_to(tokens)?;
        self.path.clear();
        let known = self.masks.remove(tokens);
        self.masks.clear();
        let mask = known.map_or_else(|| self.constraint.allowed(), Ok);
        // Earlier draft tokens may have used up its limits, and they must not fail the answer.
        self.has_failed |= mask.is_err();
        self.masks.insert(Vec::new(), mask.or_else(|_| self.constraint.allowed())?);
        Ok(())
    }

    /// Takes back the draft tokens that do not begin `tokens`, and returns how many are left.
    fn rewind(&mut self, tokens: &[TokenId]) -> usize {
        let shared = self.path.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        self.constraint.pop(self.path.len() - shared);
        self.path.truncate(shared);
        shared
    }

    /// What is allowed after a `path` of draft tokens, unless it leads nowhere.
    fn mask(&mut self, path: &[TokenId]) -> Option<&[u32]> {
        if !self.masks.contains_key(path) {
            let (last, before) = path.split_last()?;
            if !has(self.mask(before)?, *last) || self.has_failed {
                return None;
            }
            let mask = self.go_to(path).and_then(|()| self.constraint.allowed());
            self.has_failed = mask.is_err();
            self.masks.insert(path.into(), mask.ok()?);
        }
        self.masks.get(path).map(Vec::as_slice)
    }

    /// Brings the constraint to the end of a path whose tokens are allowed.
    fn go_to(&mut self, path: &[TokenId]) -> Result<(), String> {
        for token in &path[self.rewind(path)..] {
            self.constraint.push(*token)?;
            self.path.push(*token);
        }
        Ok(())
    }
}

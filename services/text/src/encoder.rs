//! Text to token ids, in parts, since the tokenizers library takes a hundred bytes for each that it reads.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use tokenizers::{AddedToken, AddedVocabulary, Model, OffsetReferential, OffsetType, PreTokenizer};

use crate::TextError;
use crate::error::MAX_RUN_BYTES;
use crate::markers::Markers;

/// A text is cut after about this many bytes.
const PART_BYTES: usize = 64 << 10;
/// How much text on each side of a cut is read to see that no token crosses it.
const CONTEXT_BYTES: usize = 256;

pub(crate) fn failed(error: tokenizers::Error) -> TextError {
    TextError::Tokenizer(error.to_string())
}

/// Whether every pre-tokenizer treats what follows alike, however far back the text is read.
fn is_boundary(before: char, after: char) -> bool {
    let kind = |c: char| (c.is_alphabetic(), c.is_numeric(), c.is_whitespace());
    !before.is_whitespace() && kind(before) != kind(after)
}

/// A place at which a text can be cut without changing its tokens.
#[derive(Clone, Copy, Default)]
struct Cut {
    at: usize,
    /// The next part is encoded from here, so that it does not count as the start of a text.
    context_start: usize,
    /// The tokens between the two.
    context_tokens: usize,
}

/// The first cut from `from` on, unless the text ends first.
fn next_cut(
    text: &str,
    from: usize,
    encode: &impl Fn(&str) -> Result<Vec<u32>, TextError>,
) -> Result<Option<Cut>, TextError> {
    let start = text.floor_char_boundary(from);
    let end = text.floor_char_boundary(from + MAX_RUN_BYTES);
    let stretch = &text[start..end];
    let mut untried = 0;
    let mut tries = 0;
    for (before, (offset, after)) in stretch.chars().zip(stretch.char_indices().skip(1)) {
        let at = start + offset;
        if at < untried || !is_boundary(before, after) {
            continue;
        }
        let context_start = text.floor_char_boundary(at - CONTEXT_BYTES);
        let left = encode(&text[context_start..at])?;
        let both = encode(&text[context_start..text.floor_char_boundary(at + CONTEXT_BYTES)])?;
        if both.starts_with(&left) {
            return Ok(Some(Cut { at, context_start, context_tokens: left.len() }));
        }
        // With a fixed stride, every try in a repetitive text could fall inside the same token.
        tries += 1;
        untried = at + CONTEXT_BYTES + tries % CONTEXT_BYTES;
    }
    if end < text.len() { Err(TextError::LongRun) } else { Ok(None) }
}

/// Gives the ids that `encode` would give for the whole text. It stops once they pass `context`.
pub(crate) fn encode_in_parts(
    text: &str,
    context: usize,
    encode: impl Fn(&str) -> Result<Vec<u32>, TextError>,
) -> Result<Vec<u32>, TextError> {
    static LONG_PART: Mutex<()> = Mutex::new(());
    let mut ids = Vec::new();
    let mut cut = Cut::default();
    loop {
        let next = next_cut(text, cut.at + PART_BYTES, &encode)?;
        let part = &text[cut.context_start..next.map_or(text.len(), |next| next.at)];
        let _one_at_a_time = (part.len() > 2 * PART_BYTES).then(|| LONG_PART.lock());
        ids.extend(encode(part)?.into_iter().skip(cut.context_tokens));
        match next {
            None => return Ok(ids),
            Some(_) if ids.len() > context => return Err(TextError::TooLong { context }),
            Some(next) => cut = next,
        }
    }
}

/// Encodes a rendered chat, in which only [marked](Markers) special tokens count as such.
pub(crate) struct ChatEncoder {
    /// The tokenizer's added tokens, each special one with the marker before it.
    added: AddedVocabulary,
    /// From the ids in `added` to the real ones.
    real_ids: HashMap<u32, u32>,
    special_ids: HashSet<u32>,
    marker: String,
}

impl ChatEncoder {
    pub fn new(tokenizer: &tokenizers::Tokenizer, markers: &Markers) -> Result<Self, TextError> {
        let marker = markers.token_marker();
        let specials = markers.specials().iter().filter_map(|token| tokenizer.token_to_id(token));
        let special_ids = HashSet::from_iter(specials);
        let rename = |(id, token): (u32, AddedToken)| match special_ids.contains(&id) {
            true => (id, AddedToken { content: format!("{marker}{}", token.content), ..token }),
            false => (id, token),
        };
        let renamed = Vec::from_iter(tokenizer.get_added_tokens_decoder().into_iter().map(rename));
        let mut added = AddedVocabulary::new();
        let tokens = renamed.iter().map(|(_, token)| token.clone());
        added
            .add_tokens(tokens, tokenizer.get_model(), tokenizer.get_normalizer())
            .map_err(failed)?;
        let real_ids = renamed.iter().map(|(id, token)| (added.get_vocab()[&token.content], *id));
        Ok(Self { real_ids: real_ids.collect(), added, special_ids, marker: marker.into() })
    }

    /// The library's own steps, with the renamed tokens.
    pub fn encode(
        &self,
        tokenizer: &tokenizers::Tokenizer,
        text: &str,
    ) -> tokenizers::Result<Vec<u32>> {
        let mut splits = self.added.extract_and_normalize(tokenizer.get_normalizer(), text);
        // A token that has to stand alone, for example, is text where it does not.
        splits.normalize(|text| match text.get().contains(&self.marker) {
            true => text.replace(&self.marker, ""),
            false => Ok(()),
        })?;
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut splits)?;
        }
        let mut ids = Vec::new();
        for (word, _, added) in splits.get_splits(OffsetReferential::Original, OffsetType::None) {
            match added {
                Some(tokens) => ids.extend(tokens.iter().map(|token| self.real_ids[&token.id])),
                None => self.encode_word(tokenizer.get_model(), word, &mut ids)?,
            }
        }
        Ok(ids)
    }

    /// A vocabulary may have special tokens too, and merges that lead to them.
    fn encode_word(
        &self,
        model: &impl Model,
        word: &str,
        ids: &mut Vec<u32>,
    ) -> tokenizers::Result<()> {
        for token in model.tokenize(word)? {
            // The token for an unknown character is special as well, but is not spelled out.
            let is_spelled_out = self.special_ids.contains(&token.id)
                && word.get(token.offsets.0..token.offsets.1) == Some(&token.value);
            if !is_spelled_out {
                ids.push(token.id);
                continue;
            }
            for character in token.value.split_inclusive(|_| true) {
                ids.extend(model.tokenize(character)?.iter().map(|token| token.id));
            }
        }
        Ok(())
    }
}

//! The bytes that each token stands for.

use std::collections::HashMap;

use tandem_domain::TokenId;
use tokenizers::DecoderWrapper;

use crate::{ThinkTags, section_syntax};

/// Special tokens with which models mark their tool calls.
const MARKS: [&str; 11] = [
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "<|tool_call|>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    #[default]
    Ordinary,
    /// One of [`MARKS`], a tag around reasoning, or a token of a section of calls.
    Mark,
    /// Any other special token.
    Special,
}

#[derive(Clone, Default)]
pub struct Piece {
    pub bytes: Box<[u8]>,
    pub kind: Kind,
}

pub struct Pieces {
    /// By id. An id that has no token has no bytes.
    pub all: Vec<Piece>,
    /// Whether a text's first space is the tokenizer's own, as in SentencePiece.
    pub drops_first_space: bool,
}

impl Pieces {
    pub fn new(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        let entries = tokenizer.get_vocab(true);
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let has = |wanted| tokenizer.get_decoder().is_some_and(|decoder| contains(decoder, wanted));
        let alphabet = has(|d| matches!(d, DecoderWrapper::ByteLevel(_))).then(byte_alphabet);
        let has_bytes = has(|d| matches!(d, DecoderWrapper::ByteFallback(_)));
        // A decoder treats the start of its input specially, so a token is decoded behind another.
        let anchor = Vec::from_iter(entries.get("a").copied());
        let before = tokenizer.decode(&anchor, false)?;
        let decoded = |id: u32| -> tokenizers::Result<Vec<u8>> {
            let text = tokenizer.decode(&[&anchor[..], &[id]].concat(), false)?;
            Ok(text.strip_prefix(&before).unwrap_or(&text).into())
        };

        let mut all =
            vec![Piece::default(); entries.values().max().map_or(0, |id| *id as usize + 1)];
        for (token, id) in &entries {
            let kind = match added.get(id).is_some_and(|token| token.special) {
                false => Kind::Ordinary,
                true if is_mark(token) => Kind::Mark,
                true => Kind::Special,
            };
            let known = match (fallback_byte(token).filter(|_| has_bytes), &alphabet) {
                (Some(byte), _) => Some(vec![byte]),
                _ if kind != Kind::Ordinary => Some(token.clone().into_bytes()),
                (_, Some(alphabet)) => token.chars().map(|c| alphabet.get(&c).copied()).collect(),
                (None, None) => None,
            };
            all[*id as usize] =
                Piece { bytes: known.map_or_else(|| decoded(*id), Ok)?.into(), kind };
        }
        let spaced = all.iter().position(|piece| piece.bytes.starts_with(b" "));
        let alone = spaced.map(|id| tokenizer.decode(&[id as u32], false).map(|text| (id, text)));
        let drops_first_space =
            alone.transpose()?.is_some_and(|(id, text)| text.len() < all[id].bytes.len());
        Ok(Self { all, drops_first_space })
    }

    pub fn get(&self, token: TokenId) -> Option<&Piece> {
        self.all.get(token.0 as usize)
    }
}

fn is_mark(token: &str) -> bool {
    MARKS.contains(&token) || ThinkTags::is_tag(token) || section_syntax::is_delimiter(token)
}

fn contains(decoder: &DecoderWrapper, wanted: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        DecoderWrapper::Sequence(all) => all.get_decoders().iter().any(|one| contains(one, wanted)),
        single => wanted(single),
    }
}

/// The byte of a token such as `<0x0A>`.
fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Byte-level vocabularies write a printable byte as itself, and the others as U+0100 onwards.
pub fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=255).partition(|byte| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..));
    printable.into_iter().map(|byte| (byte.into(), byte)).chain(('\u{100}'..).zip(others)).collect()
}

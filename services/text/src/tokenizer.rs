//! Prompts to token ids.

use std::str::FromStr;

use tandem_domain::{Digest, TokenId};

use crate::template::ChatTemplate;
use crate::{Message, TextAssets, TextError};

fn failed(error: tokenizers::Error) -> TextError {
    TextError::Tokenizer(error.to_string())
}

/// A model's tokenizer with its chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
    vocab: usize,
    longest_token: usize,
}

impl Tokenizer {
    /// Builds the tokenizer. A faulty template fails chat requests only.
    pub fn new(assets: &TextAssets) -> Result<Self, TextError> {
        let mut inner = tokenizers::Tokenizer::from_str(&assets.tokenizer).map_err(failed)?;
        // Settings left over from training would silently cut or pad prompts.
        inner.with_truncation(None).map_err(failed)?.with_padding(None);
        let entries = inner.get_vocab(true);
        let vocab = entries.values().max().map_or(0, |id| *id as usize + 1);
        let longest_token = entries.keys().map(String::len).max().unwrap_or(0);
        let template = assets.chat_template.as_deref();
        let template = template.map(|source| ChatTemplate::new(source, &assets.special_tokens));
        Ok(Self { inner, template, vocab, longest_token })
    }

    /// One more than the highest token id.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// Names the map from ids to ordinary tokens. Added tokens are left out, since models of one
    /// family often name their reserved ids differently.
    pub fn vocabulary_digest(&self) -> Digest {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let ordinary =
            self.inner.get_vocab(false).into_iter().filter(|e| !added.contains_key(&e.1));
        let mut entries: Vec<_> = ordinary.map(|(token, id)| format!("{id} {token}")).collect();
        entries.sort_unstable();
        Digest::of("vocabulary", entries)
    }

    /// The id of the token with exactly this text.
    pub fn id_of(&self, token: &str) -> Option<TokenId> {
        self.inner.token_to_id(token).map(TokenId)
    }

    /// Tokenizes a plain prompt, with the start token that the tokenizer adds, if any. Text that
    /// cannot fit in `context` tokens is refused without that work.
    pub fn encode_text(&self, text: &str, context: usize) -> Result<Vec<TokenId>, TextError> {
        self.encode(text, true, context)
    }

    /// Tokenizes a conversation, ready for the assistant's turn. The template alone writes
    /// special tokens, so a start token is never doubled.
    pub fn encode_chat(&self, chat: &[Message], context: usize) -> Result<Vec<TokenId>, TextError> {
        let text = self.template.as_ref().ok_or(TextError::NoTemplate)?.render(chat)?;
        self.encode(&text, false, context)
    }

    fn encode(
        &self,
        text: &str,
        specials: bool,
        context: usize,
    ) -> Result<Vec<TokenId>, TextError> {
        if text.len() > context.saturating_mul(self.longest_token) {
            return Err(TextError::TooLong { context, bytes: text.len() });
        }
        let encoding = self.inner.encode_fast(text, specials).map_err(failed)?;
        Ok(encoding.get_ids().iter().copied().map(TokenId).collect())
    }

    /// The text of one token alone, special or not. Part of a character shows as U+FFFD.
    pub fn token_text(&self, token: TokenId) -> Result<String, TextError> {
        self.decode(&[token.0])
    }

    pub(crate) fn decode(&self, ids: &[u32]) -> Result<String, TextError> {
        self.inner.decode(ids, false).map_err(failed)
    }

    pub(crate) fn is_special(&self, token: TokenId) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.get(&token.0).is_some_and(|token| token.special)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A SentencePiece-style tokenizer: `<s>`, a space mark, `a`, and a token for each byte.
    pub fn tokenizer(template: &str) -> Tokenizer {
        let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
        let tokens = ["<s>", "▁", "a"].map(String::from).into_iter().chain(bytes);
        let vocab: serde_json::Map<_, _> = tokens.zip(0..).map(|(t, id)| (t, json!(id))).collect();
        let start = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        let file = json!({
            "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
            "added_tokens": [{"id": 0, "content": "<s>", "special": true, "single_word": false,
                "lstrip": false, "rstrip": false, "normalized": false}],
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            "post_processor": {"type": "TemplateProcessing", "single": [start, text], "pair": [text],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"}, {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
            "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
        });
        let config = json!({"chat_template": template, "bos_token": "<s>"});
        Tokenizer::new(&TextAssets::new(file.to_string(), None, &config, &Value::Null)).unwrap()
    }

    #[test]
    fn the_start_token_comes_once_and_a_stored_truncation_is_ignored() {
        let tokenizer = tokenizer("{{ bos_token }}{{ messages[0].content }}");
        let want = [0, 2, 2, 2, 1, 2, 2].map(TokenId);
        assert_eq!(tokenizer.encode_text("aaa aa", 99).unwrap(), want);
        let chat = [Message { role: "user".into(), content: "aaa aa".into() }];
        assert_eq!(tokenizer.encode_chat(&chat, 99).unwrap(), want);
    }

    #[test]
    fn text_that_cannot_fit_is_refused_before_it_is_tokenized() {
        let refused = tokenizer("").encode_text(&"a".repeat(1000), 10);
        assert!(matches!(refused, Err(TextError::TooLong { bytes: 1000, .. })));
    }
}

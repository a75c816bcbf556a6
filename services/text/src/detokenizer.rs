//! Tokens to text as they arrive, never splitting a character.

use tandem_domain::TokenId;

use crate::{TextError, Tokenizer};

/// Tokens that may be held back before their bytes count as broken. It bounds the work per token.
const MAX_HELD: usize = 64;

/// Turns one answer's tokens into text. Special tokens give none.
#[derive(Debug, Default)]
pub struct Detokenizer {
    /// The tokens released last, then those held back. A decoder treats the start of its input
    /// specially, so new tokens are always decoded behind old ones.
    window: Vec<u32>,
    released: usize,
}

impl Detokenizer {
    /// For an answer that continues `prompt`, so that a leading space is kept.
    pub fn continuing(tokenizer: &Tokenizer, prompt: &[TokenId]) -> Result<Self, TextError> {
        let ordinary = prompt.iter().rev().filter(|token| !tokenizer.is_special(**token));
        let mut window = Vec::new();
        // A character has at most four bytes, so at most four tokens.
        for token in ordinary.take(4) {
            window.insert(0, token.0);
            if !tokenizer.decode(&window)?.contains(char::REPLACEMENT_CHARACTER) {
                return Ok(Self { released: window.len(), window });
            }
        }
        Ok(Self::default())
    }

    /// Takes a token, and returns the text that is complete with it.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: TokenId) -> Result<String, TextError> {
        if tokenizer.is_special(token) {
            return Ok(String::new());
        }
        self.window.push(token.0);
        let text = tokenizer.decode(&self.window)?;
        let may_continue = self.window.len() - self.released < MAX_HELD;
        if text.ends_with(char::REPLACEMENT_CHARACTER) && may_continue {
            return Ok(String::new());
        }
        self.release(tokenizer, &text)
    }

    /// Returns what is still held back at the end of the answer.
    pub fn finish(&mut self, tokenizer: &Tokenizer) -> Result<String, TextError> {
        let text = tokenizer.decode(&self.window)?;
        self.release(tokenizer, &text)
    }

    fn release(&mut self, tokenizer: &Tokenizer, text: &str) -> Result<String, TextError> {
        let before = tokenizer.decode(&self.window[..self.released])?;
        self.window.drain(..self.released);
        self.released = self.window.len();
        match text.strip_prefix(&before) {
            Some(new) => Ok(new.to_owned()),
            None => tokenizer.decode(&self.window),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokenizer::tests::tokenizer;

    fn stream(prompt: &str, tokens: &[TokenId]) -> Vec<String> {
        let tokenizer = tokenizer("");
        let prompt = tokenizer.encode_text(prompt, 99).unwrap();
        let mut stream = Detokenizer::continuing(&tokenizer, &prompt).unwrap();
        let mut pieces: Vec<_> =
            tokens.iter().map(|t| stream.push(&tokenizer, *t).unwrap()).collect();
        pieces.push(stream.finish(&tokenizer).unwrap());
        pieces
    }

    #[test]
    fn a_character_of_several_tokens_comes_whole_and_spaces_survive() {
        let tokens = tokenizer("").encode_text(" é€ a<s> 🦀", 99).unwrap();
        for prompt in ["a", "€"] {
            let pieces = stream(prompt, &tokens);
            assert_eq!(pieces.concat(), " é€ a 🦀");
            assert_eq!(pieces[..7], ["", " ", "", "é", "", "", "€"]);
        }
    }

    #[test]
    fn broken_bytes_are_neither_lost_nor_held_for_ever() {
        let pieces = stream("a", &[TokenId(3 + 0xff); 150]);
        assert_eq!(pieces.concat(), "\u{fffd}".repeat(150));
        assert!(!pieces[MAX_HELD - 1].is_empty());
    }
}

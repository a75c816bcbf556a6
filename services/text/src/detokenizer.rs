//! Tokens to text as they arrive, never splitting a character.

use tandem_domain::TokenId;

use crate::Tokenizer;
use crate::pieces::Kind;

/// Which special tokens give text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Specials {
    /// None.
    Hidden,
    /// Those that mark reasoning and tool calls.
    Marks,
    /// All.
    Shown,
}

/// Turns one text's tokens into characters. Bytes that are no UTF-8 give U+FFFD.
#[derive(Clone, Debug)]
pub struct Detokenizer {
    /// The start of a character.
    held: Vec<u8>,
    most_special: Kind,
    drops_space: bool,
}

impl Detokenizer {
    /// For tokens that continue a text, so that every byte counts.
    pub fn continuing(specials: Specials) -> Self {
        let most_special = match specials {
            Specials::Hidden => Kind::Ordinary,
            Specials::Marks => Kind::Mark,
            Specials::Shown => Kind::Special,
        };
        Self { held: Vec::new(), most_special, drops_space: false }
    }

    /// For tokens that begin one, before which some tokenizers put a space of their own.
    pub fn beginning(tokenizer: &Tokenizer, specials: Specials) -> Self {
        Self { drops_space: tokenizer.pieces.drops_first_space, ..Self::continuing(specials) }
    }

    /// Whether the token is a special one that gives no text here.
    pub fn hides(&self, tokenizer: &Tokenizer, token: TokenId) -> bool {
        tokenizer.pieces.get(token).is_some_and(|piece| piece.kind > self.most_special)
    }

    /// Takes a token, and adds to `text` what is complete with it.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: TokenId, text: &mut String) {
        let piece = tokenizer.pieces.get(token).filter(|piece| piece.kind <= self.most_special);
        let Some(piece) = piece else { return };
        let is_dropped = std::mem::take(&mut self.drops_space) && piece.bytes.starts_with(b" ");
        self.held.extend(&piece.bytes[usize::from(is_dropped)..]);
        let mut chunks = self.held.utf8_chunks().peekable();
        let mut kept = 0;
        while let Some(chunk) = chunks.next() {
            text.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(cut) if cut.error_len().is_none() && chunks.peek().is_none() => {
                    kept = chunk.invalid().len()
                }
                Err(_) => text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.held.drain(..self.held.len() - kept);
    }

    /// Adds what is still held back at the end.
    pub fn finish(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.held)));
    }
}

impl Tokenizer {
    /// The text of tokens, special ones included.
    pub fn decode(&self, tokens: &[TokenId]) -> String {
        let mut detokenizer = Detokenizer::beginning(self, Specials::Shown);
        let mut text = String::new();
        tokens.iter().for_each(|token| detokenizer.push(self, *token, &mut text));
        detokenizer.finish(&mut text);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokenizer::tests::tokenizer;

    fn stream(mut detokenizer: Detokenizer, tokens: &[TokenId]) -> Vec<String> {
        let tokenizer = tokenizer("");
        let mut texts = vec![String::new(); tokens.len() + 1];
        tokens
            .iter()
            .zip(&mut texts)
            .for_each(|(token, text)| detokenizer.push(&tokenizer, *token, text));
        detokenizer.finish(&mut texts[tokens.len()]);
        texts
    }

    #[test]
    fn a_character_of_several_tokens_comes_whole_and_spaces_survive() {
        let tokenizer = tokenizer("");
        let tokens = tokenizer.encode(" é€ a<s> 🦀", true, 99).unwrap();
        let texts = stream(Detokenizer::continuing(Specials::Hidden), &tokens);
        assert_eq!(texts.concat(), " é€ a 🦀");
        assert_eq!(texts[..7], ["", " ", "", "é", "", "", "€"]);
        assert_eq!(
            stream(Detokenizer::beginning(&tokenizer, Specials::Hidden), &tokens).concat(),
            "é€ a 🦀"
        );
        assert_eq!(
            stream(Detokenizer::continuing(Specials::Shown), &tokens).concat(),
            "<s> é€ a<s> 🦀"
        );
    }

    #[test]
    fn any_bytes_read_as_they_would_all_at_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes = Vec::from_iter(
            (0..5000).map(|_| [b'x', 0x80, 0xa9, 0xc3, 0xe2, 0xf0, 0x9f, 0xff][rng.usize(..8)]),
        );
        let tokens = Vec::from_iter(bytes.iter().map(|byte| TokenId(3 + u32::from(*byte))));
        let texts = stream(Detokenizer::continuing(Specials::Hidden), &tokens);
        assert_eq!(texts.concat(), String::from_utf8_lossy(&bytes));
    }
}

//! A custom tool's input, read from the arguments `{"input": "…"}` as they stream.

/// The quotes up to the value: two around the key, and its own.
const OPENING_QUOTES: u8 = 3;
/// `\ud83e\udd80`
const LONGEST_ESCAPE: usize = 12;

/// The grammar holds the arguments to that one form.
#[derive(Default)]
pub struct CustomInput {
    quotes: u8,
    /// An escape that is not yet complete.
    escape: String,
}

impl CustomInput {
    /// Takes more of the arguments, and returns more of the input.
    pub fn push(&mut self, arguments: &str) -> String {
        let mut input = String::new();
        for c in arguments.chars() {
            match c {
                '"' if self.escape.is_empty() => self.quotes = self.quotes.saturating_add(1),
                _ if self.quotes != OPENING_QUOTES => {}
                c if c != '\\' && self.escape.is_empty() => input.push(c),
                c => self.push_escaped(c, &mut input),
            }
        }
        input
    }

    fn push_escaped(&mut self, c: char, input: &mut String) {
        self.escape.push(c);
        match serde_json::from_str::<String>(&format!("\"{}\"", self.escape)) {
            Ok(text) => *input += &text,
            Err(_) if self.escape.len() >= LONGEST_ESCAPE => *input += &self.escape,
            Err(_) => return,
        }
        self.escape.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_input_is_the_same_wherever_the_arguments_are_cut() {
        let arguments = r#"{"input": "a\n\"é\\\u00e9\ud83e\udd80\\"}"#;
        for (at, _) in arguments.char_indices() {
            let mut reader = CustomInput::default();
            let input = reader.push(&arguments[..at]) + &reader.push(&arguments[at..]);
            assert_eq!(input, "a\n\"é\\é🦀\\");
        }
    }
}

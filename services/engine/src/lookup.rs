//! Drafting without a model: what followed the same tokens earlier is likely to follow again.

use tandem_domain::{Proposal, TokenId};

/// A single matching token says too little to be worth a row.
const SHORTEST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 8;

/// Up to `count` tokens that followed the longest, then latest, earlier copy of the text's end.
pub fn propose(tokens: &[TokenId], count: usize) -> Vec<Proposal> {
    let (mut length, mut from) = (SHORTEST_MATCH - 1, None);
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        let matched = pairs.take_while(|(a, b)| a == b).count();
        if matched > length {
            (length, from) = (matched, Some(end));
        }
        if length == LONGEST_MATCH {
            break;
        }
    }
    let confidence = length as f32 / (length + SHORTEST_MATCH) as f32;
    // A copy that runs into the end of the text means that the text is repeating itself.
    let following = from.map_or(&[][..], |from| &tokens[from..]).iter().cycle();
    following.take(count).map(|token| Proposal { token: *token, confidence }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_then_latest_match_is_continued() {
        for (text, want) in [
            ("abcXYZ bcQ abc", "XYZ"),
            ("abX abYZ ab", "YZ "),
            ("ababab", "aba"),
            ("aX ba", ""),
            ("a", ""),
        ] {
            let tokens: Vec<_> = text.chars().map(|c| TokenId(c.into())).collect();
            let got: String = propose(&tokens, 3).iter().map(|p| p.token.0 as u8 as char).collect();
            assert_eq!(got, want, "{text}");
        }
    }
}

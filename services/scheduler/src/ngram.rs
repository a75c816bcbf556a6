//! N-gram drafting (prompt lookup): what followed the same tokens earlier is likely to follow again.

use hashbrown::HashMap;
use tandem_domain::TokenId;

/// A single matching token says too little to be worth a row.
const SHORTEST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 12;
/// How many earlier places are compared, so that a search takes the same time in any text.
const PLACES: usize = 16;

/// Where each pair of tokens ends in one sequence. No pair ends at 0, which stands for nowhere.
#[derive(Default)]
pub struct NgramProposer {
    latest: HashMap<[TokenId; SHORTEST_MATCH], u32>,
    /// For each pair in turn, where its copy before ends.
    earlier: Vec<u32>,
}

impl NgramProposer {
    /// Takes in what `tokens` has gained.
    pub fn follow(&mut self, tokens: &[TokenId]) {
        for end in self.earlier.len() + SHORTEST_MATCH..=tokens.len() {
            let pair = [tokens[end - 2], tokens[end - 1]];
            self.earlier.push(self.latest.insert(pair, end as u32).unwrap_or(0));
        }
    }

    /// What followed the longest, then latest, earlier copy of the end of `tokens` and `draft_tokens`, and
    /// the length of that copy.
    pub fn next(&self, tokens: &[TokenId], draft_tokens: &[TokenId]) -> Option<(TokenId, usize)> {
        let len = tokens.len() + draft_tokens.len();
        let at = |index: usize| {
            *tokens.get(index).unwrap_or_else(|| &draft_tokens[index - tokens.len()])
        };
        let latest = *self.latest.get(&[at(len.checked_sub(SHORTEST_MATCH)?), at(len - 1)])?;
        let ends = std::iter::successors(Some(latest as usize), |end| {
            Some(self.earlier[end - SHORTEST_MATCH] as usize).filter(|end| *end > 0)
        });
        let mut best = None;
        for end in ends.filter(|end| *end < len).take(PLACES) {
            let length = (1..=end.min(LONGEST_MATCH))
                .take_while(|back| at(end - back) == at(len - back))
                .count();
            best = best.filter(|(_, longest)| *longest >= length).or(Some((at(end), length)));
            if length == LONGEST_MATCH {
                break;
            }
        }
        best
    }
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
            let tokens = Vec::from_iter(text.chars().map(|c| TokenId(c.into())));
            let mut index = NgramProposer::default();
            let mut draft_tokens = Vec::new();
            index.follow(&tokens[..1]);
            index.follow(&tokens);
            for _ in 0..3 {
                draft_tokens.extend(index.next(&tokens, &draft_tokens).map(|found| found.0));
            }
            assert_eq!(
                String::from_iter(draft_tokens.iter().map(|id| id.0 as u8 as char)),
                want,
                "{text}"
            );
        }
    }
}

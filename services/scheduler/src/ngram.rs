//! N-gram drafting (prompt lookup): what followed the same tokens earlier is likely to follow again.

use hashbrown::HashMap;
use tandem_domain::{MAX_BRANCHES, TokenId};

/// A single matching token says too little to be worth a row.
const SHORTEST_MATCH: usize = 2;
/// A longer match says no more.
pub const LONGEST_MATCH: usize = 32;
/// How many earlier places are compared, so that a search takes the same time in any text.
const PLACES: usize = 16;

/// A token that followed an earlier copy of the text's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub token: TokenId,
    /// The length of that copy, up to [`LONGEST_MATCH`].
    pub length: usize,
    /// Whether it was found in the [index that requests share](crate::suffix_index).
    pub is_shared: bool,
}

/// The longest match of each token, longest first. Among equals the one that was found first leads.
pub fn best_matches(mut matches: Vec<Match>) -> Vec<Match> {
    matches.sort_by_key(|found| std::cmp::Reverse(found.length));
    let mut best = Vec::<Match>::new();
    for found in matches {
        if best.len() < MAX_BRANCHES && best.iter().all(|other| other.token != found.token) {
            best.push(found);
        }
    }
    best
}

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

    /// What followed the latest earlier copies of the end of `tokens` and `draft_tokens`, latest first.
    pub fn matches(&self, tokens: &[TokenId], draft_tokens: &[TokenId]) -> Vec<Match> {
        let len = tokens.len() + draft_tokens.len();
        let at = |index: usize| {
            *tokens.get(index).unwrap_or_else(|| &draft_tokens[index - tokens.len()])
        };
        let first = len.checked_sub(SHORTEST_MATCH);
        let latest = first.and_then(|first| self.latest.get(&[at(first), at(first + 1)]));
        let ends = std::iter::successors(latest.map(|end| *end as usize), |end| {
            Some(self.earlier[end - SHORTEST_MATCH] as usize).filter(|end| *end > 0)
        });
        let found = |end: usize| {
            let back = 1..=end.min(LONGEST_MATCH);
            let length = back.take_while(|back| at(end - back) == at(len - back)).count();
            Match { token: at(end), length, is_shared: false }
        };
        ends.filter(|end| *end < len).take(PLACES).map(found).collect()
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
                let matches = best_matches(index.matches(&tokens, &draft_tokens));
                draft_tokens.extend(matches.first().map(|found| found.token));
            }
            assert_eq!(
                String::from_iter(draft_tokens.iter().map(|id| id.0 as u8 as char)),
                want,
                "{text}"
            );
        }
    }
}

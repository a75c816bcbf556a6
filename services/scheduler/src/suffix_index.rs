//! Lookup across requests: an index of earlier prompts and answers by their suffixes, in a fixed amount of memory.
//!
//! Texts lie end to end in a ring, where new ones overwrite the oldest. A hash table gives the latest place that
//! followed each suffix of a few lengths. It is only a hint: the salt and the tokens there are always compared.

use std::collections::VecDeque;

use tandem_domain::{Digest, TokenId};

use crate::ngram::{LONGEST_MATCH, Match};

/// The lengths of the suffixes that are indexed.
const SUFFIXES: [usize; 4] = [3, 6, 12, 24];
/// The table's entries for each token, which leaves it half empty.
const ENTRIES: usize = 2 * SUFFIXES.len();
/// The ring has at least so many tokens for each text that it keeps.
const TOKENS_PER_TEXT: usize = 16;
const BYTES_PER_TOKEN: usize =
    size_of::<TokenId>() + ENTRIES * size_of::<u32>() + size_of::<Text>().div_ceil(TOKENS_PER_TEXT);
/// Only so many of a text's last tokens are added, which bounds the pause between two steps.
const LONGEST_TEXT: usize = 32 << 10;

struct Text {
    /// How many tokens had been written before it.
    start: usize,
    salt: Digest,
}

pub struct SuffixIndex {
    capacity: usize,
    ring: Vec<TokenId>,
    /// How many tokens have ever been written to the ring.
    written: usize,
    /// Oldest first.
    texts: VecDeque<Text>,
    /// Places in the ring.
    table: Vec<u32>,
}

impl SuffixIndex {
    /// An index that takes at most so many `bytes`.
    pub fn new(bytes: usize) -> Self {
        let capacity = (bytes / BYTES_PER_TOKEN).min(u32::MAX as usize);
        let capacity = if capacity < 2 * LONGEST_MATCH { 0 } else { capacity };
        Self {
            capacity,
            ring: Vec::with_capacity(capacity),
            written: 0,
            texts: VecDeque::with_capacity(capacity / TOKENS_PER_TEXT),
            table: vec![0; capacity * ENTRIES],
        }
    }

    /// Makes the `tokens` from index `first` on known to later requests with this `salt`.
    pub fn add(&mut self, salt: Digest, tokens: &[TokenId], first: usize) {
        let most = LONGEST_TEXT.min(self.capacity / 2);
        let first = first.max(tokens.len().saturating_sub(most));
        if first >= tokens.len() {
            return;
        }
        if self.texts.len() == self.capacity / TOKENS_PER_TEXT {
            self.texts.pop_front();
        }
        self.texts.push_back(Text { start: self.written, salt });
        let start = first.saturating_sub(LONGEST_MATCH);
        for index in start..tokens.len() {
            let place = self.written % self.capacity;
            match self.ring.get_mut(place) {
                Some(token) => *token = tokens[index],
                None => self.ring.push(tokens[index]),
            }
            self.written += 1;
            if index >= first {
                entries(salt, &tokens[..index], self.table.len())
                    .for_each(|entry| self.table[entry] = place as u32);
            }
        }
    }

    /// What followed the suffixes of `tail` in texts with this `salt`.
    pub fn matches(&self, salt: Digest, tail: &[TokenId]) -> impl Iterator<Item = Match> {
        let tail = if self.texts.is_empty() { &[] } else { tail };
        entries(salt, tail, self.table.len())
            .filter_map(move |entry| self.compare(salt, tail, self.table[entry] as usize))
    }

    /// Whether a text with this `salt` has the last of these `tokens`, as far back as a match goes.
    pub fn has_end_of(&self, salt: Digest, tokens: &[TokenId]) -> bool {
        let Some((last, before)) = tokens.split_last() else { return false };
        let length = before.len().min(LONGEST_MATCH);
        self.matches(salt, before).any(|found| found.token == *last && found.length == length)
    }

    /// The match that ends before a place in the ring, if it is one.
    fn compare(&self, salt: Digest, tail: &[TokenId], place: usize) -> Option<Match> {
        let token = *self.ring.get(place)?;
        let end = self.written - 1 - (self.written - 1 - place) % self.capacity;
        let text = self.texts.partition_point(|text| text.start <= end).checked_sub(1)?;
        let text = Some(&self.texts[text]).filter(|text| text.salt == salt)?;
        let start = text.start.max(self.written.saturating_sub(self.capacity));
        let before = (start..end).rev().map(|at| self.ring[at % self.capacity]);
        let pairs = before.zip(tail.iter().rev()).take(LONGEST_MATCH);
        let length = pairs.take_while(|(earlier, own)| earlier == *own).count();
        (length >= SUFFIXES[0]).then_some(Match { token, length, is_shared: true })
    }
}

/// The entry of each indexed suffix of `tokens`, in a table of this `size`.
fn entries(salt: Digest, tokens: &[TokenId], size: usize) -> impl Iterator<Item = usize> {
    let mut hash = u64::from_le_bytes(*salt.0.first_chunk().expect("a digest is longer"));
    let suffixes = tokens.iter().rev().zip(1..=SUFFIXES[SUFFIXES.len() - 1]);
    suffixes.filter_map(move |(token, length)| {
        hash = (hash.rotate_left(26) ^ u64::from(token.0)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        SUFFIXES.contains(&length).then(|| ((u128::from(hash) * size as u128) >> 64) as usize)
    })
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::ngram::best_matches;

    fn text(rng: &mut Rng, len: usize, vocab: u32) -> Vec<TokenId> {
        (0..len).map(|_| TokenId(rng.u32(..vocab))).collect()
    }

    #[test]
    fn a_recent_text_is_continued_from_almost_everywhere() {
        let rng = &mut Rng::with_seed(1);
        let mut index = SuffixIndex::new(4000 * BYTES_PER_TOKEN);
        let salt = Digest::of("salt", [b"a"]);
        let texts = Vec::from_iter((0..30).map(|_| text(rng, 500, 4)));
        texts.iter().for_each(|text| index.add(salt, text, 0));
        let continued = |text: &[TokenId]| {
            let is_right = |end: &usize| {
                let best = best_matches(index.matches(salt, &text[..*end]).collect());
                best.first().is_some_and(|found| found.token == text[*end] && found.length == 32)
            };
            (100..500).filter(is_right).count()
        };
        assert!(continued(&texts[29]) >= 395 && continued(&texts[24]) >= 360);
        assert_eq!(continued(&texts[20]), 0, "it has been overwritten");
        assert!(index.has_end_of(salt, &texts[29]) && !index.has_end_of(salt, &texts[20]));
    }

    #[test]
    fn every_match_is_in_a_text_of_the_same_salt_and_memory_stays_within_its_bound() {
        let mut found = 0;
        for seed in 0..40 {
            let rng = &mut Rng::with_seed(seed);
            let bytes = rng.usize(..400 * BYTES_PER_TOKEN);
            let mut index = SuffixIndex::new(bytes);
            // They hash alike, so only the comparison of salts keeps them apart.
            let salts =
                [0, 1].map(|last| Digest(std::array::from_fn(|at| if at < 8 { 7 } else { last })));
            let mut added = Vec::new();
            for _ in 0..200 {
                let salt = salts[rng.usize(..2)];
                let longest = [8, 60, 900][rng.usize(..3)];
                let len = rng.usize(1..longest);
                let tokens = text(rng, len, 3);
                for Match { token, length, .. } in index.matches(salt, &tokens) {
                    let copy = [&tokens[len - length..], &[token]].concat();
                    let has_it = |(other, text): &(Digest, Vec<TokenId>)| {
                        *other == salt && text.windows(copy.len()).any(|window| window == copy)
                    };
                    assert!(added.iter().rev().any(has_it), "seed {seed}");
                    found += usize::from(length > 6);
                }
                index.add(salt, &tokens, rng.usize(..=len));
                added.push((salt, tokens));
            }
            let texts = index.texts.capacity() * size_of::<Text>();
            assert!(4 * (index.ring.capacity() + index.table.capacity()) + texts <= bytes);
        }
        assert!(found > 100, "{found}");
    }
}

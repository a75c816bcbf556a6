//! Stop strings over streamed text.

use std::ops::Range;
use std::sync::Arc;

use crate::TextError;
use crate::error::{MAX_STOP_BYTES, MAX_STOPS};

/// Passes text on up to the first stop string, holding back whatever may be the start of one.
#[derive(Clone, Debug)]
pub struct StopMatcher {
    stops: Arc<[String]>,
    held: String,
    /// The parts of `held` that are the names of hidden special tokens.
    hidden: Vec<Range<usize>>,
}

impl StopMatcher {
    /// Checks the number and the lengths of `stops`.
    pub fn new(stops: Vec<String>) -> Result<Self, TextError> {
        let fits = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
        if stops.len() > MAX_STOPS || !stops.iter().all(fits) {
            return Err(TextError::Stops);
        }
        Ok(Self { stops: stops.into(), held: String::new(), hidden: Vec::new() })
    }

    /// Takes more text. Returns what is safe to show, and the stop string if one is now complete.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        self.held.push_str(text);
        let short_enough = self.stops.iter().filter(|stop| stop.len() <= self.held.len());
        let found = short_enough.filter_map(|stop| Some((self.held.find(stop)?, stop))).min();
        if let Some((at, stop)) = found {
            let stop = stop.clone();
            let shown = self.release(at);
            self.finish();
            return (shown, Some(stop));
        }
        let may_start = |at: &usize| self.stops.iter().any(|s| s.starts_with(&self.held[*at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_start);
        (self.release(safe.unwrap_or(self.held.len())), None)
    }

    /// Takes a special token that gives no text. It counts for the stop strings that name it.
    pub fn push_hidden(&mut self, name: &str) -> (String, Option<String>) {
        if !self.stops.iter().any(|stop| stop.contains(name)) {
            return (String::new(), None);
        }
        self.hidden.push(self.held.len()..self.held.len() + name.len());
        self.push(name)
    }

    /// Returns what is held back, when the answer ends with no stop string.
    pub fn finish(&mut self) -> String {
        self.release(self.held.len())
    }

    /// Takes the first `len` bytes that are held, and returns those that are not hidden.
    fn release(&mut self, len: usize) -> String {
        let mut shown: String = self.held.drain(..len).collect();
        for range in self.hidden.iter_mut().rev() {
            shown.drain(range.start.min(len)..range.end.min(len));
            *range = range.start.saturating_sub(len)..range.end.saturating_sub(len);
        }
        self.hidden.retain(|range| !range.is_empty());
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_output_is_the_text_before_the_first_stop_however_the_text_is_cut() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut text = |max: usize| -> String {
            (0..rng.usize(1..=max)).map(|_| ['a', 'b', 'é'][rng.usize(..3)]).collect()
        };
        let mut stopped = 0;
        for _ in 0..2000 {
            let stops = vec![text(6), text(6)];
            let mut matcher = StopMatcher::new(stops.clone()).unwrap();
            let mut seen = String::new();
            let mut shown = String::new();
            let hit = (0..5).any(|_| {
                let piece = text(3);
                seen += &piece;
                let (safe, stop) = matcher.push(&piece);
                shown += &safe;
                stop.is_some()
            });
            let first = stops.iter().filter_map(|stop| seen.find(stop)).min();
            assert_eq!(hit, first.is_some());
            assert_eq!(shown + &matcher.finish(), seen[..first.unwrap_or(seen.len())]);
            stopped += usize::from(hit);
        }
        assert!((500..1900).contains(&stopped), "{stopped}");
    }

    #[test]
    fn text_is_held_only_while_it_could_become_a_stop() {
        let mut matcher = StopMatcher::new(vec!["END".into()]).unwrap();
        assert_eq!(matcher.push("the EN"), ("the ".into(), None));
        assert_eq!(matcher.push("V"), ("ENV".into(), None));
    }

    #[test]
    fn a_hidden_special_token_counts_in_a_stop_string_and_is_never_shown() {
        let mut matcher = StopMatcher::new(vec!["\n<s>user".into()]).unwrap();
        assert_eq!(matcher.push("a\n"), ("a".into(), None));
        assert_eq!(matcher.push_hidden("<s>"), (String::new(), None));
        assert_eq!(matcher.push("usual\n"), ("\nusual".into(), None));
        assert_eq!(matcher.push_hidden("<pad>"), (String::new(), None));
        assert_eq!(matcher.push_hidden("<s>"), (String::new(), None));
        assert_eq!(matcher.push("user"), (String::new(), Some("\n<s>user".into())));
    }

    #[test]
    fn empty_long_and_too_many_stops_are_refused() {
        for stops in [vec![String::new()], vec!["a".repeat(1025)], vec!["a".into(); 65]] {
            assert!(StopMatcher::new(stops).is_err());
        }
    }
}

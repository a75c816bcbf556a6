//! Estimates each draft token's acceptance rate from those that were verified.

use tandem_domain::TokenId;

/// The upper ends of the classes of a draft's confidence.
const CONFIDENCES: [f64; 8] = [0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 0.98, 1.0];

/// The shortest match in each class of n-gram tokens, and a prior for its acceptance rate.
const MATCHES: [(usize, f64); 6] = [(2, 0.3), (3, 0.45), (4, 0.55), (5, 0.65), (7, 0.8), (12, 0.9)];

/// How many trials a class remembers, and how many a rate that has to follow the traffic does.
const LONG: f64 = 512.0;
const SHORT: f64 = 64.0;

/// What is assumed of a draft model before its first draft token.
const USUAL: f64 = 0.7;

/// Recent trials, of which older ones count for less.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    accepted: f64,
    tried: f64,
}

impl Tally {
    fn add(&mut self, is_accepted: bool, memory: f64) {
        let kept = 1.0 - 1.0 / memory;
        *self = Self {
            accepted: self.accepted * kept + f64::from(is_accepted),
            tried: self.tried * kept + 1.0,
        };
    }

    /// With `prior` counting as `weight` trials.
    fn rate(self, prior: f64, weight: f64) -> f64 {
        (self.accepted + weight * prior) / (self.tried + weight)
    }
}

/// What the two sources say of one position.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hints {
    /// The proposer's token, with its probability under the draft.
    pub model: Option<(TokenId, f64)>,
    /// The n-gram token, with the length of its match.
    pub ngram: Option<(TokenId, usize)>,
}

impl Hints {
    /// A model's draft token is classed by its confidence, and by whether the n-gram proposer is
    /// silent, agrees or differs.
    fn model_class(&self, (token, confidence): (TokenId, f64)) -> (usize, usize) {
        let class = CONFIDENCES.partition_point(|end| *end < confidence).min(CONFIDENCES.len() - 1);
        (class, self.ngram.map_or(0, |(other, _)| if other == token { 1 } else { 2 }))
    }

    /// An n-gram token by its match, and by whether a model differs.
    fn ngram_class(&self, (token, length): (TokenId, usize)) -> (usize, usize) {
        let class = MATCHES.partition_point(|(shortest, _)| *shortest <= length) - 1;
        (class, self.model.is_some_and(|proposal| proposal.0 != token).into())
    }
}

/// For one kind of sampling.
#[derive(Default)]
pub struct AcceptanceEstimator {
    by_confidence: [[Tally; 3]; CONFIDENCES.len()],
    by_match: [[Tally; 2]; MATCHES.len()],
    /// All of the model's draft tokens.
    model: Tally,
}

impl AcceptanceEstimator {
    /// For a draft token that the model has yet to make, in a sequence with this record.
    pub fn of_next(&self, own: Tally) -> f64 {
        own.rate(self.model.rate(USUAL, 4.0), 16.0)
    }

    /// The likelier of the hinted tokens, with its chance.
    pub fn best(&self, hints: &Hints) -> Option<(TokenId, f64)> {
        let of_model = hints.model.map(|proposal| {
            let (class, ngram) = hints.model_class(proposal);
            let prior = (1.0 + 3.0 * proposal.1) / 4.0;
            (proposal.0, self.by_confidence[class][ngram].rate(prior, 4.0))
        });
        let of_ngram = hints.ngram.map(|found| {
            let (class, differs) = hints.ngram_class(found);
            let prior = MATCHES[class].1 / [1.0, 4.0][differs];
            (found.0, self.by_match[class][differs].rate(prior, 4.0))
        });
        match (of_model, of_ngram) {
            (Some(model), Some(ngram)) if model.0 != ngram.0 && ngram.1 > model.1 => of_ngram,
            _ => of_model.or(of_ngram),
        }
    }

    /// Learns which token came where there were these hints.
    pub fn learn(&mut self, hints: &Hints, token: TokenId, own: &mut Tally) {
        if let Some(proposal) = hints.model {
            let (class, ngram) = hints.model_class(proposal);
            let is_accepted = proposal.0 == token;
            self.by_confidence[class][ngram].add(is_accepted, LONG);
            self.model.add(is_accepted, SHORT);
            own.add(is_accepted, SHORT);
        }
        if let Some(found) = hints.ngram {
            let (class, differs) = hints.ngram_class(found);
            self.by_match[class][differs].add(found.0 == token, LONG);
            // The first of the two stands for all, since it is used when no model was asked.
            if differs == 1 {
                self.by_match[class][0].add(found.0 == token, LONG);
            }
        }
    }

    /// How much the model's rate rests on.
    pub fn trials(&self) -> f64 {
        self.model.tried
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_source_that_has_been_right_is_believed_whatever_the_other_claims() {
        let model = Some((TokenId(1), 0.99));
        let hints = Hints { model, ngram: Some((TokenId(2), 3)) };
        let mut acceptance = AcceptanceEstimator::default();
        assert_eq!(acceptance.best(&hints).unwrap().0, TokenId(1));
        let mut own = Tally::default();
        (0..100).for_each(|_| acceptance.learn(&hints, TokenId(2), &mut own));
        assert!(matches!(acceptance.best(&hints), Some((TokenId(2), 0.9..))));
        assert!(acceptance.of_next(own) < acceptance.of_next(Tally::default()));
        assert!(acceptance.of_next(Tally::default()) < 0.06);
    }
}

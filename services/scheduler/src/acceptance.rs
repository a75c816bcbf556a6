//! Estimates each draft token's acceptance rate from those that were verified.

use tandem_domain::{MAX_BRANCHES, TokenId};

use crate::ngram::Match;

/// The upper ends of the classes of a draft's confidence.
const CONFIDENCES: [f64; 11] = [0.02, 0.05, 0.1, 0.18, 0.3, 0.45, 0.6, 0.75, 0.9, 0.98, 1.0];

/// The shortest match in each class of n-gram tokens, and a prior for its acceptance rate.
const MATCHES: [(usize, f64); 8] =
    [(2, 0.3), (3, 0.45), (4, 0.55), (5, 0.65), (7, 0.8), (12, 0.9), (20, 0.94), (32, 0.97)];

/// From this length on, a match outweighs much of what a model says.
const LONG_MATCH: usize = 5;

/// How many trials a class's prior counts as.
const PRIOR_TRIALS: f64 = 8.0;

/// How many trials a class remembers, and how many a rate that has to follow the traffic does.
const LONG: f64 = 512.0;
const SHORT: f64 = 64.0;

/// What is assumed of a draft model before its first draft token.
const USUAL: f64 = 0.7;
/// The same for how often its token of each later rank comes when its first does not.
const USUAL_LATER: [f64; MAX_BRANCHES - 1] = [0.48, 0.19, 0.1];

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
#[derive(Clone, Debug, Default)]
pub struct Hints {
    /// The proposer's tokens with their probabilities under the draft, best first.
    pub model: Vec<(TokenId, f64)>,
    /// The n-gram tokens, best first.
    pub matches: Vec<Match>,
}

/// What the best n-gram token says of one of the model's.
#[derive(Clone, Copy)]
enum Agreement {
    Silent,
    Agrees,
    AgreesAtLength,
    Differs,
    DiffersAtLength,
}

/// What an n-gram token has against it.
#[derive(Clone, Copy)]
enum Rival {
    None,
    BetterMatch,
    /// A model has proposed other tokens.
    Model,
}

/// A class of draft tokens, and a prior for its acceptance rate.
type Class = (usize, f64);

/// Those of a model's tokens come first.
const MODEL_CLASSES: usize = CONFIDENCES.len() * 2 * (Agreement::DiffersAtLength as usize + 1);
const CLASSES: usize = MODEL_CLASSES + MATCHES.len() * 2 * (Rival::Model as usize + 1);

impl Hints {
    /// A model's token is classed by its confidence, by whether it is the first, and by what n-grams say.
    fn model_class(&self, rank: usize) -> Class {
        let (token, confidence) = self.model[rank];
        let class = CONFIDENCES.partition_point(|end| *end < confidence).min(CONFIDENCES.len() - 1);
        let alone = if rank == 0 { (1.0 + 3.0 * confidence) / 4.0 } else { confidence };
        let best =
            self.matches.first().map(|best| (best.token == token, best.length >= LONG_MATCH));
        let (agreement, prior) = match best {
            None => (Agreement::Silent, alone),
            Some((true, false)) => (Agreement::Agrees, 0.2 + 0.8 * alone),
            Some((true, true)) => (Agreement::AgreesAtLength, 0.5 + 0.5 * alone),
            Some((false, false)) => (Agreement::Differs, 0.9 * alone),
            Some((false, true)) => (Agreement::DiffersAtLength, 0.7 * alone),
        };
        ((agreement as usize * 2 + rank.min(1)) * CONFIDENCES.len() + class, prior)
    }

    /// An n-gram token is classed by its match, by where that was found, and by its rival.
    fn match_class(&self, rank: usize, rival: Rival) -> Class {
        let Match { length, is_shared, .. } = self.matches[rank];
        let class = MATCHES.partition_point(|(shortest, _)| *shortest <= length) - 1;
        let kind = rival as usize * 2 + usize::from(is_shared);
        let share = match rival {
            Rival::None => 1.0,
            Rival::BetterMatch => 0.25,
            Rival::Model => MATCHES[class].1.powi(4) / 2.0 + 0.05,
        };
        (MODEL_CLASSES + kind * MATCHES.len() + class, MATCHES[class].1 * share)
    }

    /// The class of an n-gram token where no model is asked.
    fn class_without_model(&self, rank: usize) -> Class {
        self.match_class(rank, if rank == 0 { Rival::None } else { Rival::BetterMatch })
    }

    /// Each hinted token once, with its class.
    fn classes(&self) -> impl Iterator<Item = (TokenId, Class)> {
        let of_model =
            (0..self.model.len()).map(|rank| (self.model[rank].0, self.model_class(rank)));
        let of_ngrams = self.matches.iter().enumerate().filter_map(|(rank, found)| {
            let class = match &self.model[..] {
                [] => self.class_without_model(rank),
                model if model.iter().any(|(token, _)| *token == found.token) => return None,
                _ => self.match_class(rank, Rival::Model),
            };
            Some((found.token, class))
        });
        of_model.chain(of_ngrams)
    }
}

/// For one kind of sampling.
pub struct AcceptanceEstimator {
    by_class: Vec<Tally>,
    /// All of the model's first tokens.
    model: Tally,
    /// Its tokens of each later rank, where the first was rejected.
    later: [Tally; MAX_BRANCHES - 1],
}

impl Default for AcceptanceEstimator {
    fn default() -> Self {
        let by_class = vec![Tally::default(); CLASSES];
        Self { by_class, model: Tally::default(), later: Default::default() }
    }
}

impl AcceptanceEstimator {
    /// For a first token that the model has yet to make, in a sequence with this record.
    pub fn of_next(&self, own: Tally) -> f64 {
        own.rate(self.model.rate(USUAL, 4.0), 16.0)
    }

    /// The same for each rank. No rate is above the one before.
    pub fn of_next_ranks(&self, own: Tally) -> [f64; MAX_BRANCHES] {
        let mut rates = [self.of_next(own); MAX_BRANCHES];
        for rank in 1..MAX_BRANCHES {
            let share = self.later[rank - 1].rate(USUAL_LATER[rank - 1], PRIOR_TRIALS);
            rates[rank] = rates[rank - 1].min((1.0 - rates[0]) * share);
        }
        rates
    }

    /// The hinted tokens with their chances, likeliest first.
    pub fn estimate(&self, hints: &Hints) -> Vec<(TokenId, f64)> {
        let rate = |(token, (class, prior)): (TokenId, Class)| {
            (token, self.by_class[class].rate(prior, PRIOR_TRIALS))
        };
        let mut chances = Vec::from_iter(hints.classes().map(rate));
        chances.sort_by(|a, b| b.1.total_cmp(&a.1));
        // At most one of them is accepted.
        let mut left = 1.0f64;
        for (_, chance) in &mut chances {
            *chance = chance.min(left);
            left -= *chance;
        }
        chances
    }

    /// Learns which token came where there were these hints.
    pub fn learn(&mut self, hints: &Hints, came: TokenId, own: &mut Tally) {
        for (token, (class, _)) in hints.classes() {
            self.by_class[class].add(token == came, LONG);
        }
        let Some(((first, _), later)) = hints.model.split_first() else { return };
        self.model.add(*first == came, SHORT);
        own.add(*first == came, SHORT);
        if *first != came {
            let ranks = self.later.iter_mut().zip(later);
            ranks.for_each(|(tally, (token, _))| tally.add(*token == came, LONG));
        }
        // An n-gram token would have fared the same if no model had been asked.
        for (rank, found) in hints.matches.iter().enumerate() {
            self.by_class[hints.class_without_model(rank).0].add(found.token == came, LONG);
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
        let matches = vec![Match { token: TokenId(2), length: 3, is_shared: false }];
        let hints = Hints { model: vec![(TokenId(1), 0.99)], matches };
        let mut acceptance = AcceptanceEstimator::default();
        assert_eq!(acceptance.estimate(&hints)[0].0, TokenId(1));
        let mut own = Tally::default();
        (0..100).for_each(|_| acceptance.learn(&hints, TokenId(2), &mut own));
        assert!(matches!(
            acceptance.estimate(&hints)[..],
            [(TokenId(2), 0.9..), (TokenId(1), ..0.1)]
        ));
        assert!(acceptance.of_next(own) < acceptance.of_next(Tally::default()));
        assert!(acceptance.of_next(Tally::default()) < 0.06);
    }
}

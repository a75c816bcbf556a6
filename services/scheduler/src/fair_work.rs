//! How much of another key's work stands in a request's way. A key that has more than its share yields
//! the rest, so it counts only as far as it matches the request's own key.

use tandem_domain::Work;

/// What the request's key has on the node, and what the request adds.
#[derive(Clone, Copy)]
pub struct Claim {
    pub held: Work,
    pub asked: Work,
    pub weight: f64,
}

impl Claim {
    /// The part of the `work` of another key of this `weight` that does not yield.
    pub fn competing(&self, work: Work, weight: f64) -> Work {
        let Self { held, asked, .. } = *self;
        let ratio = weight / self.weight;
        // Each key keeps one request whatever its weight, and so each is let in with its first.
        let answers = work.answers.min((held.answers * ratio).max(1.0));
        let waiting = work.waiting.min((held.waiting * ratio).max(1.0));
        let own_rows = if held.rows > 0.0 { held.rows + asked.rows } else { 0.0 };
        let rows = work.rows.min(own_rows * ratio);
        Work {
            answers,
            context: work.context * answers / work.answers.max(1.0),
            waiting,
            unplaced: work.unplaced.min(held.unplaced * ratio),
            rows,
            pairs: work.pairs * rows / work.rows.max(1.0),
        }
    }

    /// The tokens of such a key whose blocks the request may take.
    pub fn reclaimable(&self, work: Work, weight: f64) -> f64 {
        let kept = (self.held.context + self.asked.context) * weight / self.weight;
        (work.context - work.unplaced - kept).max(0.0)
    }
}

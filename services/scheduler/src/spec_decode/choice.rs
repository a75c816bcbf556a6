//! Which draft tokens are worth their time.

use tandem_domain::{LatencyModel, Pass};

/// A draft token that was made, or could be.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// Its sequence's place in the plan.
    pub entry: usize,
    pub position: usize,
    /// The chance that it is accepted, along with those before it.
    pub chance: f64,
    /// Its node, or if it has yet to be made, the number of the expansion that would make it.
    pub id: usize,
    /// If it has yet to be made: the pass from now that would make it, and what it adds to that pass. Only the
    /// first token of an expansion adds anything.
    pub drafting: Option<(usize, Pass)>,
}

/// What draft tokens bring and cost.
pub struct DraftPrices<'a> {
    pub target: &'a LatencyModel,
    pub draft: &'a LatencyModel,
    /// Whether the target has experts. Further rows wake fewer new ones, so a long draft may gain where a
    /// shorter one loses.
    pub has_experts: bool,
    /// The target's pass without any.
    pub base: Pass,
    /// The seconds that a token is worth.
    pub token_value: f64,
    /// The most draft tokens, and the most seconds for those yet to be made.
    pub rows: usize,
    pub allowance: f64,
    /// The most draft tokens for each sequence.
    pub rooms: Vec<usize>,
}

impl DraftPrices<'_> {
    /// The likeliest of `candidates`, as many as gain the most time. Each comes after its
    /// parent, and is no likelier, so the choice is a tree for each sequence.
    pub fn choose(&self, mut candidates: Vec<Candidate>) -> Vec<Candidate> {
        candidates.sort_by(|a, b| b.chance.total_cmp(&a.chance));
        // A pass costs much the same for one sequence as for many, so each number of passes is tried.
        let mut best = self.choose_within(&candidates, 0);
        for passes in
            1..=candidates.iter().filter_map(|c| Some(c.drafting?.0 + 1)).fold(0, usize::max)
        {
            match self.choose_within(&candidates, passes) {
                choice if choice.1 > best.1 => best = choice,
                _ if passes > 1 && !self.has_experts => break,
                _ => {}
            }
        }
        best.0
    }

    /// The best choice with at most so many passes of the draft, and its gain in seconds.
    fn choose_within(&self, candidates: &[Candidate], most_passes: usize) -> (Vec<Candidate>, f64) {
        let mut target = self.base;
        let mut passes = Vec::<Pass>::new();
        let mut chosen = Vec::new();
        let mut worth = self.target.of(target);
        let mut draft_seconds = 0.0;
        let mut best = (0, 0.0);
        let mut is_spent = false;
        let mut rooms = self.rooms.clone();
        for &candidate in
            candidates.iter().filter(|c| c.drafting.is_none_or(|(pass, _)| pass < most_passes))
        {
            if chosen.len() == self.rows {
                break;
            }
            if rooms[candidate.entry] == 0 {
                continue;
            }
            if let Some((number, added)) = candidate.drafting {
                passes.resize(passes.len().max(number + 1), Pass::default());
                let mut pass = passes[number];
                pass += added;
                let mut with_it = draft_seconds;
                if added.rows > 0 {
                    with_it += self.draft.of(pass) - self.draft.of(passes[number]);
                }
                is_spent |= with_it > self.allowance;
                if is_spent {
                    continue;
                }
                passes[number] = pass;
                draft_seconds = with_it;
            }
            rooms[candidate.entry] -= 1;
            target.extend(candidate.position);
            worth += candidate.chance * self.token_value;
            chosen.push(candidate);
            let gain = worth - self.target.of(target) - draft_seconds;
            if gain > best.1 {
                best = (chosen.len(), gain);
            }
        }
        chosen.truncate(best.0);
        (chosen, best.1)
    }
}

//! Sampling in time linear in the vocabulary: cuts are selected, never sorted, and a token's
//! noise is worked out only if it could win.

use tandem_domain::{Sampled, Sampling, TokenId};

use super::rowwise::{lane_sum, largest};
use crate::SampleRequest;
use crate::math::{exp, ln, mass, mass_to_keep};
use crate::noise::{Noise, gumbel, gumbel_bound};

/// Logits that are skipped together when none of them can lead.
const RUN: usize = 128;

/// Orders tokens from likeliest to least likely, ties by id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank(u64);

impl Rank {
    #[inline(always)]
    fn new(id: usize, logit: f32) -> Self {
        let bits = (logit + 0.0).to_bits();
        let descending = if bits >> 31 == 1 { bits } else { bits ^ 0x7fff_ffff };
        Self(u64::from(descending) << 32 | id as u64)
    }

    #[inline(always)]
    fn id(self) -> usize {
        self.0 as u32 as usize
    }
}

/// Where top-k, top-p and min-p cut one row.
#[derive(Clone, Copy)]
struct Filters {
    /// The last token that top-k and top-p keep.
    last: Rank,
    /// The lowest tempered logit that min-p keeps.
    floor: f32,
}

impl Filters {
    const NONE: Self = Self { last: Rank(u64::MAX), floor: f32::NEG_INFINITY };

    /// `best` is the largest logit, and the temperature is above zero.
    #[inline(always)]
    fn new(logits: &[f32], best: f32, sampling: Sampling) -> Self {
        let tempered = |id: usize| (logits[id] - best) / sampling.temperature;
        Self {
            last: last_kept(logits, sampling, tempered).unwrap_or(Self::NONE.last),
            floor: if sampling.min_p > 0.0 { ln(sampling.min_p) } else { Self::NONE.floor },
        }
    }

    #[inline(always)]
    fn drops(self, rank: Rank, tempered: f32) -> bool {
        tempered < self.floor || rank > self.last
    }
}

#[inline(always)]
pub fn sample(all_logits: &[f32], vocab: usize, request: &SampleRequest, words: &[u32]) -> Sampled {
    let peak = largest(all_logits);
    let log_total = log_total(all_logits, peak);
    if log_total.is_nan() {
        return Sampled { logprob: f32::NAN, ..Sampled::default() };
    }
    let logits = &all_logits[..vocab];
    let shaped = request.logits_edits.apply(words, logits);
    let is_whole = shaped.is_none() && vocab == all_logits.len();
    let shaped = shaped.as_deref().unwrap_or(logits);
    let best = if is_whole { peak } else { largest(shaped) };
    let likeliest = shaped.iter().position(|logit| *logit == best).expect("some logit is no NaN");
    if request.reports_processed() {
        return sample_processed(shaped, likeliest, request);
    }
    let sampling = request.sampler.sampling;
    let mut candidates = match request.candidates {
        0 if request.given.is_some() => vec![Rank::new(likeliest, best)],
        _ if sampling.temperature > 0.0 => {
            race(shaped, likeliest, Filters::new(shaped, best, sampling), request)
        }
        0 | 1 => vec![Rank::new(likeliest, best)],
        count => leading(shaped, count),
    };
    candidates.sort_unstable();
    let winner = request.given.map_or(candidates[0].id(), |token| token.0 as usize);
    candidates.retain(|rank| shaped[rank.id()] > f32::NEG_INFINITY);

    let report = |id: usize| (TokenId(id as u32), logits[id] - peak - log_total);
    let mut top = if request.candidates > 0 {
        candidates
    } else {
        leading(logits, request.sampler.top_logprobs)
    };
    top.sort_unstable();
    let (token, logprob) = report(winner);
    let top = top.iter().map(|rank| report(rank.id())).collect();
    let rank = if request.given.is_some() { 1 + count_likelier(logits, winner) } else { 0 };
    Sampled { token, logprob, top, rank }
}

/// Samples a token, and reports it under the softmax of the tempered logits that the filters keep.
#[inline(always)]
fn sample_processed(logits: &[f32], likeliest: usize, request: &SampleRequest) -> Sampled {
    let sampling = request.sampler.sampling;
    let best = logits[likeliest];
    let (winner, filters, temperature) = if sampling.temperature > 0.0 {
        let filters = Filters::new(logits, best, sampling);
        (race(logits, likeliest, filters, request)[0].id(), filters, sampling.temperature)
    } else {
        (likeliest, Filters::NONE, 1.0)
    };
    let mut processed = logits.to_vec();
    for (id, logit) in processed.iter_mut().enumerate() {
        let tempered = (*logit - best) / temperature;
        let is_dropped = filters.drops(Rank::new(id, *logit), tempered);
        *logit = if is_dropped { f32::NEG_INFINITY } else { tempered };
    }
    let log_total = log_total(&processed, 0.0);
    let report = |id: usize| (TokenId(id as u32), processed[id] - log_total);
    let mut top = leading(logits, request.sampler.top_logprobs);
    top.sort_unstable();
    let (token, logprob) = report(winner);
    Sampled { token, logprob, top: top.iter().map(|rank| report(rank.id())).collect(), rank: 0 }
}

/// The logarithm of the softmax's denominator, for logits less their `peak`.
#[inline(always)]
fn log_total(logits: &[f32], peak: f32) -> f32 {
    ln(lane_sum(
        logits,
        #[inline(always)]
        |logit| exp(logit - peak),
    ))
}

/// How many tokens come before token `id`.
#[inline(always)]
fn count_likelier(logits: &[f32], id: usize) -> u32 {
    let own = logits[id];
    let mut count = 0;
    for logit in &logits[..id] {
        count += u32::from(*logit >= own);
    }
    for logit in &logits[id..] {
        count += u32::from(*logit > own);
    }
    count
}

/// The `count` likeliest tokens, in no order.
#[inline(always)]
fn leading(logits: &[f32], count: usize) -> Vec<Rank> {
    if count == 0 {
        return Vec::new();
    }
    // Each of `count` stretches has a logit that reaches the least of their peaks.
    let stretch = logits.len() / count;
    let mut floor = f32::NEG_INFINITY;
    if stretch >= 64 {
        floor = f32::INFINITY;
        for stretch in logits.chunks_exact(stretch) {
            floor = floor.min(largest(stretch));
        }
    }
    let mut ranks = Vec::new();
    for (run, first) in logits.chunks(RUN).zip((0..).step_by(RUN)) {
        if largest(run) >= floor {
            let contenders = run.iter().zip(first..).filter(|(logit, _)| **logit >= floor);
            ranks.extend(contenders.map(|(logit, id)| Rank::new(id, *logit)));
        }
    }
    if count < ranks.len() {
        ranks.select_nth_unstable(count);
        ranks.truncate(count);
    }
    ranks
}

/// The last token that top-k and top-p keep, if they cut anything.
#[inline(always)]
fn last_kept(logits: &[f32], sampling: Sampling, tempered: impl Fn(usize) -> f32) -> Option<Rank> {
    let top_k = sampling.top_k as usize;
    if sampling.top_p == 1.0 {
        return leading(logits, top_k).into_iter().max();
    }
    let mut ranks = leading(logits, if top_k == 0 { logits.len() } else { top_k });
    let mut total = 0;
    for rank in &ranks {
        total += mass(tempered(rank.id()));
    }
    // Halves the candidates until the one that completes the wanted mass is left.
    let mut wanted = mass_to_keep(sampling.top_p, total);
    let mut candidates = &mut ranks[..];
    while candidates.len() > 1 {
        let half = candidates.len() / 2;
        candidates.select_nth_unstable(half);
        let (front, back) = candidates.split_at_mut(half);
        let mut front_mass = 0;
        for rank in &*front {
            front_mass += mass(tempered(rank.id()));
        }
        if front_mass >= wanted {
            candidates = front;
        } else {
            wanted -= front_mass;
            candidates = back;
        }
    }
    Some(candidates[0])
}

/// The winner or the request's candidates, ranked by their tempered logits plus noise.
#[inline(always)]
fn race(logits: &[f32], likeliest: usize, filters: Filters, request: &SampleRequest) -> Vec<Rank> {
    let sampling = request.sampler.sampling;
    let tempered = |id: usize| (logits[id] - logits[likeliest]) / sampling.temperature;
    let noise = Noise::new(request.sampler.key, request.position);
    let count = request.candidates.max(1);
    let score = gumbel(noise.bits(likeliest));
    let mut leaders = vec![(Rank::new(likeliest, score), score)];
    for (id, logit) in logits.iter().enumerate() {
        let tempered = tempered(id);
        let bits = noise.bits(id);
        let lead = leaders.get(count - 1).map_or(f32::NEG_INFINITY, |(_, score)| *score);
        if tempered + gumbel_bound(bits) < lead || filters.drops(Rank::new(id, *logit), tempered) {
            continue;
        }
        let score = tempered + gumbel(bits);
        let rank = Rank::new(id, score);
        if id != likeliest {
            leaders.insert(leaders.partition_point(|(other, _)| *other < rank), (rank, score));
            leaders.truncate(count);
        }
    }
    leaders.into_iter().map(|(rank, _)| rank).collect()
}

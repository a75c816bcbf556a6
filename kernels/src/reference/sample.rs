//! Plain sampling: sort, cut, add noise, take the largest.

use tandem_domain::{Sampled, TokenId};

use super::sums::{lane_sum, largest};
use crate::SampleRequest;
use crate::math::{exp, ln, mass, mass_to_keep};
use crate::noise::{Noise, gumbel};

pub(super) fn sample(
    logits: &[f32],
    vocab: usize,
    request: &SampleRequest,
    words: &[u32],
) -> Sampled {
    let peak = largest(logits);
    let log_total = ln(lane_sum(logits.iter().map(|logit| exp(logit - peak))));
    if log_total.is_nan() {
        return Sampled { logprob: f32::NAN, ..Sampled::default() };
    }
    let report = |id: usize| (TokenId(id as u32), logits[id] - peak - log_total);

    let logits = &logits[..vocab];
    let shaped = request.logits_edits.apply(words, logits);
    let shaped = shaped.as_deref().unwrap_or(logits);
    let mut candidates = ranked(shaped);
    if request.sampler.sampling.temperature > 0.0 {
        candidates = race(shaped, candidates, request);
    }
    if request.reports_processed() {
        return report_processed(shaped, &candidates, request);
    }
    let (token, logprob) = report(request.given.map_or(candidates[0], |token| token.0 as usize));
    candidates.truncate(request.candidates);
    candidates.retain(|id| shaped[*id] > f32::NEG_INFINITY);
    let (listed, count) = match request.candidates {
        0 => (ranked(logits), request.sampler.top_logprobs),
        count => (candidates, count),
    };
    let top = listed.into_iter().take(count).map(report).collect();
    Sampled { token, logprob, top, rank: request.given.map_or(0, |given| rank_of(given, logits)) }
}

/// The first of the `kept` tokens, under the softmax of their tempered logits.
fn report_processed(logits: &[f32], kept: &[usize], request: &SampleRequest) -> Sampled {
    let temperature = request.sampler.sampling.temperature;
    let temperature = if temperature > 0.0 { temperature } else { 1.0 };
    let likeliest = ranked(logits);
    let mut processed = vec![f32::NEG_INFINITY; logits.len()];
    for id in kept {
        processed[*id] = (logits[*id] - logits[likeliest[0]]) / temperature;
    }
    let log_total = ln(lane_sum(processed.iter().copied().map(exp)));
    let report = |id: usize| (TokenId(id as u32), processed[id] - log_total);
    let (token, logprob) = report(kept[0]);
    let top = likeliest.into_iter().take(request.sampler.top_logprobs).map(report).collect();
    Sampled { token, logprob, top, rank: 0 }
}

fn rank_of(token: TokenId, logits: &[f32]) -> u32 {
    let likelier = ranked(logits).into_iter().take_while(|id| *id != token.0 as usize);
    1 + likelier.count() as u32
}

/// The sort is stable, so ties go to the lower id.
fn ranked(logits: &[f32]) -> Vec<usize> {
    let mut ranked: Vec<usize> = (0..logits.len()).collect();
    ranked.sort_by(|a, b| (logits[*b] + 0.0).total_cmp(&(logits[*a] + 0.0)));
    ranked
}

/// The tokens that the cuts keep, by their tempered logits plus noise.
fn race(logits: &[f32], mut kept: Vec<usize>, request: &SampleRequest) -> Vec<usize> {
    let sampling = request.sampler.sampling;
    let best = logits[kept[0]];
    let tempered = |id: usize| (logits[id] - best) / sampling.temperature;
    if sampling.top_k > 0 {
        kept.truncate(sampling.top_k as usize);
    }
    if sampling.top_p < 1.0 {
        let wanted = mass_to_keep(sampling.top_p, kept.iter().map(|id| mass(tempered(*id))).sum());
        let mut before = 0;
        kept.retain(|id| {
            let is_needed = before < wanted;
            before += mass(tempered(*id));
            is_needed
        });
    }
    if sampling.min_p > 0.0 {
        kept.retain(|id| tempered(*id) >= ln(sampling.min_p));
    }
    let noise = Noise::new(request.sampler.key, request.position);
    let score = |id: usize| tempered(id) + gumbel(noise.bits(id));
    kept.sort_unstable();
    kept.sort_by(|a, b| (score(*b) + 0.0).total_cmp(&(score(*a) + 0.0)));
    kept
}

//! Asks a draft's rows for candidates, and gives those their probabilities.

use tandem_domain::{DraftWork, NonFiniteLogits, Sampled, Sampler, TokenId};
use tandem_kernels::noise::{Noise, gumbel};
use tandem_kernels::{Batch, SampleRequest};

/// Where only the listed tokens' scores are known, the others count as at most so many times the last.
const UNLISTED: f64 = 2.0;

/// The runner-up is always asked for, since it tells how safe the first choice is.
fn count(work: &DraftWork<'_>) -> usize {
    work.branches.max(2)
}

/// Samples a row's candidates for the token at `position`, with the noise that the target will use there.
pub fn request<'a>(
    batch: &'a mut Batch,
    work: &DraftWork<'_>,
    row: usize,
    slot: usize,
    position: usize,
) -> &'a mut SampleRequest {
    let request = batch.sample_row(row, Sampler { top_logprobs: 0, ..work.sampler }, slot);
    request.position = position;
    request.candidates = count(work);
    request
}

/// The candidates for `position`, best first. Under sampling the noise is known, so a token's probability is that
/// of its logit plus its noise. If the logits were edited, what the draft gave to other tokens says little.
pub fn probabilities(
    sampled: &Sampled,
    work: &DraftWork<'_>,
    position: usize,
    is_edited: bool,
) -> Result<Vec<(TokenId, f64)>, NonFiniteLogits> {
    if sampled.logprob.is_nan() {
        return Err(NonFiniteLogits);
    }
    // A request can rule out every token that the draft has.
    if sampled.top.is_empty() {
        return Ok(vec![(sampled.token, 0.0)]);
    }
    let temperature = f64::from(work.sampler.sampling.temperature);
    let noise = Noise::new(work.sampler.key, position);
    // Above a temperature of one, noise and logits shrink together.
    let score = |(token, logprob): &(TokenId, f32)| {
        let noise = temperature * f64::from(gumbel(noise.bits(token.0 as usize)));
        (f64::from(*logprob).max(-100.0) + noise) / temperature.max(1.0)
    };
    let weights = Vec::from_iter(sampled.top.iter().map(|candidate| score(candidate).exp()));
    let listed: f64 = sampled.top.iter().map(|(_, logprob)| f64::from(*logprob).exp()).sum();
    let mut unlisted = (1.0 - listed).max(0.0);
    if is_edited && weights.len() < count(work) {
        unlisted = 0.0;
    } else if is_edited || temperature > 0.0 {
        unlisted = unlisted.min(UNLISTED * weights[weights.len() - 1]);
    }
    let total = weights.iter().sum::<f64>() + unlisted;
    let tokens = sampled.top.iter().take(work.branches).map(|(token, _)| *token);
    Ok(tokens.zip(weights).map(|(token, weight)| (token, weight / total)).collect())
}

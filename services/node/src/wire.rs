//! Between a node's own types and the messages that it exchanges with routers.

use std::time::Duration;

use tandem_domain::{
    BLOCK_TOKENS, FinishReason, Request, RequestStats, Sampled, Sampling, TokenId,
};
use tandem_proto::{internal, v1};
use tandem_scheduler::PoolUse;

use crate::worker::Snapshot;

pub fn request(message: internal::DecodeRequest) -> Request {
    let internal::DecodeRequest { temperature, top_k, top_p, min_p, seed, ignore_eos, .. } =
        message;
    Request {
        prompt: message.prompt.into_iter().map(TokenId).collect(),
        max_tokens: message.max_tokens as usize,
        sampling: Sampling { temperature, top_k, top_p, min_p },
        seed,
        top_logprobs: message.top_logprobs as usize,
        ignore_eos,
    }
}

fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

fn share(draft: Duration, target: Duration) -> f64 {
    ratio(draft.as_secs_f64(), (draft + target).as_secs_f64())
}

pub fn tokens(
    tokens: Vec<Sampled>,
    stats: RequestStats,
    finish: Option<FinishReason>,
) -> internal::Tokens {
    let bare =
        |(id, logprob): (TokenId, f32)| v1::Token { id: id.0, logprob, ..Default::default() };
    let token = |sampled: Sampled| v1::Token {
        top: sampled.top.into_iter().map(bare).collect(),
        ..bare((sampled.token, sampled.logprob))
    };
    let figures = v1::Figures {
        cached_tokens: stats.cached_tokens as u32,
        kv_bytes: stats.kv_bytes,
        drafted_tokens: stats.drafted as u32,
        accepted_tokens: stats.accepted as u32,
        accept_length: ratio(stats.generated as f64, stats.steps as f64),
        draft_time_share: share(stats.draft_time, stats.target_time),
    };
    let finish = match finish {
        None => v1::FinishReason::Unspecified,
        Some(FinishReason::End) => v1::FinishReason::End,
        Some(FinishReason::Length) => v1::FinishReason::Length,
    };
    let tokens = tokens.into_iter().map(token).collect();
    internal::Tokens { tokens, figures: Some(figures), finish: finish.into() }
}

/// Fills in the parts of `identity` that change.
pub fn status(
    identity: &v1::NodeStatus,
    (load, totals): Snapshot,
    kv_bytes: u64,
) -> v1::NodeStatus {
    let pool = |PoolUse { used, cached, free }| {
        let [used, cached, free] = [used, cached, free].map(|blocks| blocks.0 as u64);
        Some(v1::KvPool { tokens_per_block: BLOCK_TOKENS as u32, used, cached, free })
    };
    v1::NodeStatus {
        running: load.running as u32,
        waiting: load.waiting as u32,
        target_kv: pool(load.pools.target),
        draft_kv: pool(load.pools.draft),
        totals: Some(v1::NodeTotals {
            requests: totals.requests,
            computed_tokens: totals.computed_tokens,
            cached_tokens: totals.cached_tokens,
            generated_tokens: totals.generated_tokens,
            drafted_tokens: totals.drafted_tokens,
            accepted_tokens: totals.accepted_tokens,
            preemptions: totals.preemptions,
            kv_bytes,
            busy_seconds: (totals.times.draft + totals.times.target).as_secs_f64(),
            accept_length: ratio(totals.generated_tokens as f64, totals.yields as f64),
            draft_time_share: share(totals.times.draft, totals.times.target),
        }),
        ..identity.clone()
    }
}

//! Tests of real routers and nodes within one process.

mod api;
mod bounds;
mod browsers;
mod candle;
mod checkpoints;
mod drafts;
mod eagle;
mod failover;
mod families;
mod gguf;
mod grpc;
mod handoff;
mod http;
mod http_errors;
mod invariance_check;
mod logits_edits;
mod ordinary;
mod quantized;
mod replies;
mod routing;
mod special_tokens;
mod structured;
mod templates;
mod tokenizers;
mod transformers;

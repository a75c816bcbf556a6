//! Tests of real routers and nodes within one process.

mod api;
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
mod promise;
mod quantized;
mod replies;
mod routing;
mod shaping;
mod structured;
mod templates;
mod transformers;

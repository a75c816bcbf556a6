//! Tests of real routers and nodes within one process.

mod api;
mod candle;
mod checkpoints;
mod handoff;
mod promise;
mod transformers;

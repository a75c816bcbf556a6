//! Decides what each step computes: block pools, the prefix cache, step plans, speculation
//! and its budget, and both ends of a KV handoff. One scheduler serves every role.
//!
//! Internal to Tandem. It knows no I/O, clock, runtime or model; a driver feeds it inputs, runs
//! its plans and polls its outputs.

mod admit;
mod commit;
mod desk;
mod draft;
mod handoff;
mod idle;
mod plan;
mod pool;
mod priority;
mod scheduler;
mod sequence;
#[cfg(test)]
mod tests;

pub use desk::{Busy, Census, Desk};
pub use draft::{DraftLength, DraftModel, DraftUse, Drafter};
pub use handoff::{Handoff, Ledger, Misplaced};
pub use plan::Plan;
pub use pool::PoolUse;
pub use scheduler::{Config, Load, Output, Scheduler, Totals};

//! Decides what each step computes: block pools, the prefix cache, step plans, speculation
//! and its budget, and both ends of a KV handoff. One scheduler serves every role.
//!
//! Internal to Tandem. It knows no I/O, clock, runtime or model; a driver feeds it inputs, runs
//! its plans and polls its outputs.

mod admission;
mod admit;
mod block_pool;
mod commit;
mod draft;
mod free_block_queue;
mod handoff;
mod plan;
mod priority;
mod scheduler;
mod sequence;
#[cfg(test)]
mod tests;

pub use admission::{AdmissionController, Busy, SchedulerStats};
pub use block_pool::PoolUse;
pub use draft::{DraftLength, DraftModel, DraftUse, Drafter};
pub use handoff::{Handoff, Misplaced, TransferProgress};
pub use plan::Plan;
pub use scheduler::{Config, Load, Output, Scheduler, Totals};

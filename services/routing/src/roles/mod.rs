//! Moves nodes with `--role auto` between prefill and decode as the mix of traffic changes.
//!
//! A [`Census`] says what the nodes of a revision were asked to do. From those the [`RoleController`] keeps a
//! mix of traffic, finds the split that would serve the most of that mix, and proposes one move towards it.

mod capacity;
mod census;
mod controller;
mod mix;
#[cfg(test)]
mod tests;

pub use census::Census;
pub use controller::{RoleChange, RoleController};

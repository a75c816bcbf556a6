//! Trains a draft on its target's answers, on the CPU, and keeps a run's files.
//!
//! Internal to Tandem. It is given the answers, and knows no engine, prompt or command line.

mod attention;
mod blank;
mod block;
mod eagle;
mod error;
mod files;
mod folder;
mod layer;
mod loss;
mod matrix;
mod ops;
mod parts;
mod preconditioner;
mod recipe;
mod sample;
mod small;
mod student;
mod teacher;
mod train;

pub use blank::DraftKind;
pub use error::Error;
use error::Result;
pub use folder::{Folder, Opening, Set};
pub use recipe::Recipe;
pub use sample::Sample;
pub use student::DEPTH;
pub use train::{Outcome, Status, train};

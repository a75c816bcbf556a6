//! One run of `tandem distill`: the target answers some prompts, a draft learns from that, and both are timed.
//!
//! Internal to Tandem. It prints nothing, and leaves training itself to `tandem-distill`.

mod answers;
mod flags;
mod job;
mod observer;
mod prompts;
mod trial;

pub use flags::Distill;
pub use job::run;
pub use observer::{Observer, Report};
pub use trial::Figures;

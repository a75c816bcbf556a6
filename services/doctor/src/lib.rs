//! `tandem doctor` and the GPU kit, which check and time a machine's devices and links.
//!
//! Internal to Tandem. It knows nothing of routers or of placement.

mod baseline;
mod check;
mod correctness;
mod delta_rule;
mod examine;
mod experts;
mod flags;
mod inputs;
mod kernels;
mod kit;
mod link;
mod machine;
mod model;
mod profile;
mod random_model;
mod section;
mod steps;
mod subject;
mod timings;
mod transports;

pub use examine::run;
pub use flags::Doctor;
pub use kit::Kit;
pub use kit::run as run_kit;

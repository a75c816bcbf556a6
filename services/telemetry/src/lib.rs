//! What a process tells its operators: spans over OTLP, metrics for Prometheus, and whether it lives.
//!
//! Internal to Tandem. It knows nothing of what is measured, and no request waits for it.

mod export;
mod span;
mod vitals;

pub use export::{ExportError, Exporting};
pub use span::{Kind, Origin, REQUEST_ID, Span};
pub use vitals::{METRICS_TYPE, Sheet, Vitals};

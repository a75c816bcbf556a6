//! The ways in which the host can plan a step while the device runs the step before.

/// How a step overlaps with the steps around it. No mode bears on any token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepMode {
    /// The step is planned from the results of all earlier ones, while the device waits.
    Serial,
    /// Every answer takes part. A token in flight is a placeholder, which the device feeds itself. Nothing is
    /// drafted, since the position that follows a draft is not known until it has been verified.
    Placeholders,
    /// The answers take turns in two micro-batches. One is verified while the other is committed and drafted for.
    MicroBatches,
}

//! What a run tells its caller, as it goes and at its end.

use tandem_distill::{Folder, Outcome, Status};

use crate::Figures;

/// Follows a run.
pub trait Observer: Send {
    /// The target has taken a step through the prompts.
    fn answering(&mut self, folder: &Folder);
    /// All the answers are stored.
    fn answered(&mut self, folder: &Folder);
    /// Training has taken a step.
    fn training(&mut self, status: &Status);
    /// The drafts are about to be timed.
    fn timing(&mut self);
    /// Something is amiss, and the run goes on.
    fn warn(&mut self, warning: &str);
}

/// What a finished run has done.
pub struct Report {
    /// The target's name.
    pub target: String,
    /// The answers that were trained on.
    pub training: u64,
    /// The answers that were held out.
    pub held_out: u64,
    /// The tokens in all answers.
    pub tokens: u64,
    /// What training achieved.
    pub outcome: Outcome,
    /// The speed without a draft, before training and after it.
    pub figures: Vec<Figures>,
}

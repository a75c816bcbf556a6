//! The bound on the work that a request's schemas may take.

/// Stands among the skipped keywords when the budget ran out.
pub(crate) const TOO_LARGE: &str = "size";

/// Stands among them when a part that no value satisfies was left free.
pub(crate) const CONTRADICTION: &str = "contradiction";

/// Steps of about a microsecond each, llguidance's part included. They are counted and not timed, so
/// that a request gets the same grammar on every router.
pub(crate) struct Budget(pub usize);

impl Budget {
    /// Takes the steps if that many are left.
    pub fn spend(&mut self, steps: usize) -> bool {
        self.0.checked_sub(steps).map(|left| self.0 = left).is_some()
    }
}

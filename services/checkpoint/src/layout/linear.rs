//! The tensors of a linear module.

use crate::tensors::{Purpose, Runs, Wanted};

/// Tensors that become one weight.
pub type Group = Vec<Wanted>;

pub(super) fn named(name: String, shape: &[usize]) -> Wanted {
    Wanted {
        name,
        shape: shape.into(),
        purpose: Purpose::Other,
        runs: None,
        kept: None,
        outputs: None,
        columns: None,
        is_copy: false,
    }
}

/// The weight of a module.
pub(super) fn tensor(module: &str, shape: &[usize]) -> Wanted {
    named(format!("{module}.weight"), shape)
}

/// Matrices that take the same input, or the leaves of one matrix, with their biases if they have some.
pub struct LinearGroups {
    pub weight: Group,
    pub bias: Option<Group>,
}

impl LinearGroups {
    /// `parts` are modules under `parent`, each with its outputs.
    pub(super) fn new(
        parent: &str,
        parts: &[(&str, usize)],
        inputs: usize,
        has_bias: bool,
    ) -> Self {
        let weight = |&(name, outputs): &(&str, usize)| {
            tensor(&format!("{parent}.{name}"), &[outputs, inputs])
        };
        let bias =
            |&(name, outputs): &(&str, usize)| named(format!("{parent}.{name}.bias"), &[outputs]);
        let bias = has_bias.then(|| parts.iter().map(bias).collect());
        Self { weight: parts.iter().map(weight).collect(), bias }
    }

    pub(super) fn with_purpose(mut self, purpose: Purpose) -> Self {
        self.weight.iter_mut().for_each(|wanted| wanted.purpose = purpose);
        self
    }

    /// Keeps one of the projections that its first module holds.
    pub(super) fn with_runs(mut self, runs: Runs) -> Self {
        self.groups().for_each(|group| group[0].runs = Some(runs));
        self
    }

    pub(super) fn groups(&mut self) -> impl Iterator<Item = &mut Group> {
        [&mut self.weight].into_iter().chain(&mut self.bias)
    }

    pub(super) fn into_all(self) -> impl Iterator<Item = Group> {
        [self.weight].into_iter().chain(self.bias)
    }
}

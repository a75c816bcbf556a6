//! A division of columns or heads among ranks.

use std::ops::Range;

/// Consecutive ranges from zero, one for each rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    edges: Vec<usize>,
}

impl Partition {
    /// Divides `total` into `parts` that are as even as edges at multiples of `unit` allow.
    pub fn new(total: usize, unit: usize, parts: usize) -> Self {
        let units = total.div_ceil(unit);
        Self::from_ends((1..=parts).map(|part| total.min(part * units / parts * unit)))
    }

    /// From the end of each part.
    pub fn from_ends(ends: impl IntoIterator<Item = usize>) -> Self {
        let edges = Vec::from_iter([0].into_iter().chain(ends));
        assert!(edges.len() > 1 && edges.is_sorted());
        Self { edges }
    }

    /// The range of one part.
    pub fn part(&self, index: usize) -> Range<usize> {
        self.edges[index]..self.edges[index + 1]
    }

    /// The range of each part.
    pub fn parts(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.edges.windows(2).map(|edges| edges[0]..edges[1])
    }

    /// The end of the last part.
    pub fn total(&self) -> usize {
        self.edges[self.edges.len() - 1]
    }

    /// The length of the longest part.
    pub fn widest(&self) -> usize {
        self.parts().map(|part| part.len()).fold(0, usize::max)
    }

    /// Whether every part has something.
    pub fn fills_all_parts(&self) -> bool {
        self.parts().all(|part| !part.is_empty())
    }

    /// Whether every part has something, and none is over a tenth longer than the mean.
    pub fn is_balanced(&self) -> bool {
        self.fills_all_parts() && 10 * self.widest() * self.parts().len() <= 11 * self.total()
    }

    /// The same division of items that have `size` values each.
    pub fn scaled(&self, size: usize) -> Self {
        Self::from_ends(self.parts().map(|part| part.end * size))
    }

    /// Joins each run of `count` parts into one.
    pub fn joined(&self, count: usize) -> Self {
        Self { edges: self.edges.iter().copied().step_by(count).collect() }
    }
}

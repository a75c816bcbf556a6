//! How packed weights lie in memory.

use crate::math::LANES;
use crate::{Dtype, HostMatrix};

/// Outputs in a panel.
pub const PANEL: usize = 2 * LANES;

/// Streams that a GEMM reads side by side.
pub const PLANES: usize = 4;

/// What some panels are packed from.
pub(super) struct Source<'a> {
    /// One for each lane of each panel. Those that no output uses are empty or absent.
    rows: Vec<&'a [u8]>,
}

impl<'a> Source<'a> {
    /// The outputs of each part in turn.
    pub fn stacked(parts: &[HostMatrix<'a>]) -> Self {
        Self { rows: parts.iter().flat_map(HostMatrix::rows).collect() }
    }

    /// Each panel gets 16 outputs of the gate, then the 16 outputs that they gate.
    pub fn gated(gate: HostMatrix<'a>, up: HostMatrix<'a>) -> Self {
        let outputs = gate.rows().len();
        assert!(gate.is_like(&up) && outputs == up.rows().len());
        let row = |column: usize| {
            let part = if column % PANEL < LANES { gate } else { up };
            part.rows().nth(column / PANEL * LANES + column % LANES).unwrap_or_default()
        };
        Self { rows: (0..outputs.div_ceil(LANES) * PANEL).map(row).collect() }
    }

    pub fn panels(&self) -> usize {
        self.rows.len().div_ceil(PANEL)
    }

    pub fn panel(&self, panel: usize) -> [&'a [u8]; PANEL] {
        std::array::from_fn(|lane| self.rows.get(panel * PANEL + lane).copied().unwrap_or_default())
    }
}

/// The results that one panel gives for a row.
pub const fn panel_outputs(is_gated: bool) -> usize {
    if is_gated { LANES } else { PANEL }
}

/// Inputs are padded with zeros to a multiple of this.
pub const GROUP: usize = 32;

/// Bytes that a panel has for one pair of inputs.
pub const fn pair_bytes(dtype: Dtype) -> usize {
    2 * PANEL * dtype.bytes()
}

/// Bytes that a panel has for one group of inputs in one plane.
pub const fn group_bytes(dtype: Dtype) -> usize {
    GROUP / 2 / PLANES * pair_bytes(dtype)
}

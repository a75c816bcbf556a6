//! A digest of a model's weights that does not depend on how ranks divide them.
//!
//! A tensor's hash is the sum of its rows' hashes, each seeded with its place, so the ranks' sums add up.

use tandem_checkpoint::Wanted;
use tandem_domain::Digest;
use tandem_kernels::HostMatrix;
use twox_hash::XxHash3_128;

/// One rank's part in the hash of a tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TensorHash {
    /// Its format and its order of inputs, which all ranks have alike.
    storage: Digest,
    sum: u128,
}

impl TensorHash {
    /// Of the parts of one tensor that a rank has loaded.
    pub fn of(parts: &[(&Wanted, HostMatrix<'_>)]) -> Self {
        let HostMatrix { format, order, .. } = parts[0].1;
        let order = order.into_iter().flatten().map(|input| input.to_le_bytes());
        let owned = parts.iter().filter(|(wanted, _)| !wanted.is_copy);
        let sum = owned.map(|(wanted, part)| hash_part(wanted, part)).fold(0, u128::wrapping_add);
        Self { storage: Digest::of(&format!("{format:?}"), order), sum }
    }

    /// Adds another rank's part.
    pub fn add(&mut self, other: &Self) {
        self.sum = self.sum.wrapping_add(other.sum);
    }

    pub fn digest(&self) -> Digest {
        Digest::of("tensor", [&self.storage.0[..], &self.sum.to_le_bytes()])
    }
}

fn hash_part(wanted: &Wanted, part: &HostMatrix<'_>) -> u128 {
    let hash = |row: usize, column: usize, bytes: &[u8]| {
        XxHash3_128::oneshot_with_seed((column as u64) << 32 | row as u64, bytes)
    };
    let first_column = wanted.column_range().start;
    if wanted.shape.len() == 1 {
        // Ranks divide a vector by its values.
        let values = part.bytes.chunks(part.bytes.len() / part.inputs);
        let hashes = (first_column..).zip(values).map(|(column, value)| hash(0, column, value));
        return hashes.fold(0, u128::wrapping_add);
    }
    let rows = wanted.row_range().zip(part.rows());
    rows.map(|(row, bytes)| hash(row, first_column, bytes)).fold(0, u128::wrapping_add)
}

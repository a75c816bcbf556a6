//! The output layer and the loss in one, so that only a few rows of logits exist at a time.

use candle_core::{Result, Tensor};

use crate::ops::{derived, dot, rows, softmax, transposed, values};

const ROWS_AT_A_TIME: usize = 256;

/// The target's likeliest tokens at one place: each one's column, and its probability.
pub type Wanted = Vec<(u32, f32)>;

/// From their logits, or their log-probabilities.
pub fn wanted(top: impl Iterator<Item = (u32, f32)>) -> Wanted {
    let (columns, mut shares): (Vec<_>, Vec<_>) = top.unzip();
    softmax(&mut shares);
    columns.into_iter().zip(shares).collect()
}

/// An output layer, which stays as it is.
pub struct Head {
    /// One for each logit.
    rows: Tensor,
    columns: Tensor,
}

impl Head {
    pub fn new(rows: Tensor) -> Result<Self> {
        Ok(Self { columns: transposed(&rows)?, rows })
    }

    /// Whether they are the same, but for rounding and quantization.
    pub fn is_like(&self, other: &Self) -> Result<bool> {
        let a = values(&self.rows)?;
        let b = values(&other.rows)?;
        Ok(a.len() == b.len() && dot(&a, &b) > 0.99 * (dot(&a, &a) * dot(&b, &b)).sqrt())
    }

    /// Its logits, and the values that they are made from.
    pub fn shape(&self) -> Result<(usize, usize)> {
        self.rows.dims2()
    }
}

pub struct Verdict {
    /// The sum of the rows' cross-entropies.
    pub loss: Tensor,
    /// The column of each row's highest logit.
    pub sampled: Vec<u32>,
}

/// Calls `each` with the number and the logits of some rows at a time.
pub fn in_parts(
    normed: &Tensor,
    head: &Head,
    mut each: impl FnMut(usize, Vec<f32>) -> Result<()>,
) -> Result<()> {
    let count = normed.dim(0)?;
    (0..count).step_by(ROWS_AT_A_TIME).try_for_each(|first| {
        let part = normed.detach().narrow(0, first, ROWS_AT_A_TIME.min(count - first))?;
        each(first, values(&part.matmul(&head.columns)?)?)
    })
}

/// Compares the logits of `normed` with what is `wanted`. The loss has a derivative if it `learns`.
pub fn judge(normed: &Tensor, head: &Head, wanted: &[&Wanted], learns: bool) -> Result<Verdict> {
    let mut loss = 0.0;
    let mut sampled = Vec::new();
    let mut back = Vec::new();
    let columns = head.shape()?.0;
    in_parts(normed, head, |first, mut logits| {
        for (row, wanted) in logits.chunks_mut(columns).zip(&wanted[first..]) {
            let best = (0..columns).fold(0, |best, at| if row[at] > row[best] { at } else { best });
            sampled.push(best as u32);
            let mean: f32 =
                wanted.iter().map(|(column, share)| share * row[*column as usize]).sum();
            loss += softmax(row) - mean;
            wanted.iter().for_each(|(column, share)| row[*column as usize] -= share);
        }
        if learns {
            back.extend(values(&rows(logits, columns)?.matmul(&head.rows)?)?);
        }
        Ok(())
    })?;
    let loss = derived(normed, vec![loss], 1, move |_, slope| {
        let slope = values(slope)?[0];
        Ok(back.iter().map(|x| x * slope).collect())
    })?;
    Ok(Verdict { loss, sampled })
}

/// The squared distance of `rows` from the `wanted` ones, times `weight`.
pub fn distance(rows: &Tensor, wanted: &Tensor, weight: f32) -> Result<Tensor> {
    let apart = values(&(rows.detach() - wanted)?)?;
    derived(rows, vec![weight * dot(&apart, &apart)], 1, move |_, slope| {
        let slope = 2.0 * weight * values(slope)?[0];
        Ok(apart.iter().map(|x| x * slope).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::tests::{check_slopes, random};

    #[test]
    fn derivatives_agree_with_differences() {
        let wanted =
            [[(4, -0.1), (0, -2.0)], [(1, -1.0), (2, -1.0)]].map(|top| wanted(top.into_iter()));
        let loss = |normed: &Tensor| {
            Ok(judge(normed, &Head::new(random(1, 6, 5))?, &wanted.each_ref(), true)?.loss)
        };
        check_slopes(&random(2, 2, 5), loss);
        check_slopes(&random(3, 2, 5), |rows| distance(rows, &random(4, 2, 5), 0.7));
    }
}

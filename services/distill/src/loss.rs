//! The output layer and the loss in one, so that only a few rows of logits exist at a time.

use candle_core::{Result, Tensor};

use crate::ops::{derived, dot, rows, softmax, transposed, values};

const ROWS_AT_A_TIME: usize = 256;

/// Against the cross-entropy, the weight of a row's distance from the target's. A whole row teaches more
/// than the few likely tokens do, which counts when samples are few.
pub const LIKENESS: f32 = 10.0;

/// The target's likeliest tokens at one place: each one's column, and its probability.
pub type Wanted = Vec<(u32, f32)>;

/// From their logits, or their log-probabilities.
pub fn wanted(top: impl Iterator<Item = (u32, f32)>) -> Wanted {
    let (columns, mut shares): (Vec<_>, Vec<_>) = top.unzip();
    softmax(&mut shares);
    columns.into_iter().zip(shares).collect()
}

/// An output layer, which stays as it is.
#[derive(Clone)]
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

/// Compares the logits of `normed`, plus any `bias` for each, with what is `wanted`. The loss has a derivative if
/// it `learns`.
pub fn judge(
    normed: &Tensor,
    bias: Option<&Tensor>,
    head: &Head,
    wanted: &[&Wanted],
    learns: bool,
) -> Result<Verdict> {
    let mut loss = 0.0;
    let mut sampled = Vec::new();
    let mut back = Vec::new();
    let columns = head.shape()?.0;
    let mut biases = bias.map(values).transpose()?.unwrap_or_default();
    in_parts(normed, head, |first, mut logits| {
        // Each bias is then replaced by its slope.
        let biases = biases.get_mut(first * columns..).unwrap_or_default();
        logits.iter_mut().zip(&*biases).for_each(|(logit, bias)| *logit += bias);
        for (row, wanted) in logits.chunks_mut(columns).zip(&wanted[first..]) {
            let best = (0..columns).fold(0, |best, at| if row[at] > row[best] { at } else { best });
            sampled.push(best as u32);
            let mean: f32 =
                wanted.iter().map(|(column, share)| share * row[*column as usize]).sum();
            loss += softmax(row) - mean;
            wanted.iter().for_each(|(column, share)| row[*column as usize] -= share);
        }
        if learns {
            biases.iter_mut().zip(&logits).for_each(|(bias, slope)| *bias = *slope);
            back.extend(values(&rows(logits, columns)?.matmul(&head.rows)?)?);
        }
        Ok(())
    })?;
    let mut loss = with_slopes(normed, loss, back)?;
    if let Some(bias) = bias {
        loss = (loss + with_slopes(bias, 0.0, biases)?)?;
    }
    Ok(Verdict { loss, sampled })
}

/// Records a `loss` that has these `slopes` in the values of `input`.
fn with_slopes(input: &Tensor, loss: f32, slopes: Vec<f32>) -> Result<Tensor> {
    derived(input, vec![loss], 1, move |_, slope| {
        let slope = values(slope)?[0];
        Ok(slopes.iter().map(|x| x * slope).collect())
    })
}

/// The cross-entropy of estimates, given as `logits`, of whether each row `is_right`.
pub fn misjudgement(logits: &Tensor, is_right: &[bool]) -> Result<Tensor> {
    let chances = Vec::from_iter(values(logits)?.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())));
    let misses =
        Vec::from_iter(chances.iter().zip(is_right).map(|(chance, is)| chance - f32::from(*is)));
    with_slopes(logits, misses.iter().map(|miss| -(1.0 - miss.abs()).max(1e-9).ln()).sum(), misses)
}

/// The squared distance of `rows` from the `wanted` ones, times `weight`.
pub fn distance(rows: &Tensor, wanted: &Tensor, weight: f32) -> Result<Tensor> {
    let apart = values(&(rows.detach() - wanted)?)?;
    with_slopes(
        rows,
        weight * dot(&apart, &apart),
        apart.iter().map(|x| 2.0 * weight * x).collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::tests::{check_slopes, random};

    #[test]
    fn derivatives_agree_with_differences() {
        let wanted =
            [[(4, -0.1), (0, -2.0)], [(1, -1.0), (2, -1.0)]].map(|top| wanted(top.into_iter()));
        let loss = |normed: &Tensor, bias: Option<&Tensor>| {
            Ok(judge(normed, bias, &Head::new(random(1, 6, 5))?, &wanted.each_ref(), true)?.loss)
        };
        check_slopes(&random(2, 2, 5), |normed| loss(normed, None));
        check_slopes(&random(5, 2, 6), |bias| loss(&random(2, 2, 5), Some(bias)));
        check_slopes(&random(6, 2, 1), |logits| misjudgement(logits, &[true, false]));
        check_slopes(&random(3, 2, 5), |rows| distance(rows, &random(4, 2, 5), 0.7));
    }
}

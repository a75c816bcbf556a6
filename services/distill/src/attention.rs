//! Attention in which each query says which rows it sees.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use tandem_kernels::Heads;

use crate::ops::{derived, dot, rows, softmax, values};

/// The rows that a query attends to.
#[derive(Clone, Debug)]
pub struct Seen {
    /// Of the known text.
    pub text: Range<usize>,
    /// Of the draft tokens that follow it.
    pub draft_tokens: Vec<usize>,
}

impl Seen {
    /// What the next draft token sees, which is in row `key`.
    pub fn and_draft_token(&self, key: usize) -> Self {
        Self { text: self.text.clone(), draft_tokens: [&self.draft_tokens, &[key][..]].concat() }
    }

    /// No more than the latest `window` of them.
    pub fn within(&self, window: Option<usize>) -> Self {
        let Self { text, draft_tokens } = self;
        let window = window.unwrap_or(usize::MAX);
        let first = text.end.saturating_sub(window.saturating_sub(draft_tokens.len()));
        let draft_tokens = draft_tokens[draft_tokens.len().saturating_sub(window)..].into();
        Self { text: first.max(text.start)..text.end, draft_tokens }
    }

    fn rows(&self) -> impl Iterator<Item = usize> {
        self.text.clone().chain(self.draft_tokens.iter().copied())
    }
}

/// One head's parts of the rows.
struct Head {
    /// Where its queries, keys and values begin in a row.
    columns: [usize; 3],
    parts: [Tensor; 3],
    scale: f32,
}

impl Head {
    fn new(qkv: &Tensor, heads: Heads, index: usize, queries: usize) -> Result<Self> {
        let key = heads.query + index / (heads.query / heads.kv);
        let columns = [index, key, key + heads.kv].map(|head| head * heads.dim);
        let [q, k, v] = columns.map(|column| qkv.narrow(1, column, heads.dim));
        let parts = [q?.narrow(0, qkv.dim(0)? - queries, queries)?, k?, v?];
        Ok(Self { columns, parts, scale: (heads.dim as f32).sqrt().recip() })
    }

    fn weights(&self, seen: &[Seen]) -> Result<Tensor> {
        let [q, k, _] = &self.parts;
        let mut kept = Vec::new();
        let mut all = values(&q.matmul(&k.t()?)?)?;
        for (row, seen) in all.chunks_mut(k.dim(0)?).zip(seen) {
            kept.extend(seen.rows().map(|key| row[key] * self.scale));
            softmax(&mut kept);
            row.fill(0.0);
            seen.rows().zip(kept.drain(..)).for_each(|(key, weight)| row[key] = weight);
        }
        rows(all, k.dim(0)?)
    }

    /// The slopes in its three parts. The weights are made again, which spares their memory.
    fn back(&self, seen: &[Seen], slope: &Tensor) -> Result<[Tensor; 3]> {
        let [q, k, v] = &self.parts;
        let weights = self.weights(seen)?;
        let keys = self.parts[1].dim(0)?;
        let mut scores = values(&slope.matmul(&v.t()?)?)?;
        for (row, weights) in scores.chunks_mut(keys).zip(values(&weights)?.chunks(keys)) {
            let mean = dot(row, weights);
            row.iter_mut()
                .zip(weights)
                .for_each(|(d, weight)| *d = weight * (*d - mean) * self.scale);
        }
        let scores = rows(scores, keys)?;
        Ok([scores.matmul(k)?, scores.t()?.matmul(q)?, weights.t()?.matmul(slope)?])
    }
}

/// Adds `part` to the last rows of `all`, from `column` on.
fn add_at(all: &mut [f32], width: usize, column: usize, part: &Tensor) -> Result<()> {
    for (row, part) in all.rchunks_mut(width).zip(values(part)?.rchunks(part.dim(1)?)) {
        row[column..].iter_mut().zip(part).for_each(|(sum, x)| *sum += x);
    }
    Ok(())
}

/// For the last rows of `qkv`, one for each of `seen`.
pub fn attend(qkv: &Tensor, heads: Heads, seen: Arc<[Seen]>) -> Result<Tensor> {
    let width = heads.query * heads.dim;
    let mut value = vec![0.0; seen.len() * width];
    for index in 0..heads.query {
        let head = Head::new(&qkv.detach(), heads, index, seen.len())?;
        add_at(&mut value, width, head.columns[0], &head.weights(&seen)?.matmul(&head.parts[2])?)?;
    }
    derived(qkv, value, width, move |qkv, slope| {
        let mut back = vec![0.0; qkv.elem_count()];
        for index in 0..heads.query {
            let head = Head::new(qkv, heads, index, seen.len())?;
            let slopes = head.back(&seen, &slope.narrow(1, head.columns[0], heads.dim)?)?;
            for (column, slope) in head.columns.into_iter().zip(slopes) {
                add_at(&mut back, heads.qkv_width(), column, &slope)?;
            }
        }
        Ok(back)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::tests::{check_slopes, random};

    #[test]
    fn its_derivative_agrees_with_differences() {
        let seen = [
            Seen { text: 0..2, draft_tokens: vec![4] },
            Seen { text: 1..3, draft_tokens: vec![3, 5] },
        ];
        let heads = Heads { query: 4, kv: 2, dim: 2 };
        check_slopes(&random(1, 6, 16), |qkv| attend(qkv, heads, seen.clone().into()));
    }

    #[test]
    fn a_window_counts_draft_tokens_too() {
        let seen = Seen { text: 0..3, draft_tokens: vec![7, 9] };
        let within = |window| Vec::from_iter(seen.within(window).rows());
        assert_eq!([None, Some(3), Some(1)].map(within), [&[0, 1, 2, 7, 9][..], &[2, 7, 9], &[9]]);
    }
}

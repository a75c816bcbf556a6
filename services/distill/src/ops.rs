//! Operations on rows, each with its derivative in one pass. Composed of candle's own, they would take
//! longer than the GEMMs between them.

use std::sync::{Arc, Mutex};

use candle_core::{CpuStorage, CustomOp1, Device, InplaceOp2, Layout, Result, Shape, Tensor};
use tandem_kernels::Heads;

pub fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.detach().flatten_all()?.to_vec1()
}

pub fn rows(values: Vec<f32>, width: usize) -> Result<Tensor> {
    let shape = (values.len() / width, width);
    Tensor::from_vec(values, shape, &Device::Cpu)
}

struct Edit<F>(F);

impl<F: Fn(&mut [f32], &[f32])> InplaceOp2 for Edit<F> {
    fn name(&self) -> &'static str {
        "edit"
    }

    fn cpu_fwd(
        &self,
        own: &mut CpuStorage,
        layout: &Layout,
        other: &CpuStorage,
        its: &Layout,
    ) -> Result<()> {
        let (CpuStorage::F32(own), Some(ours), Some(theirs)) =
            (own, layout.contiguous_offsets(), its.contiguous_offsets())
        else {
            candle_core::bail!("only contiguous rows of f32 can be edited");
        };
        self.0(&mut own[ours.0..ours.1], &other.as_slice()?[theirs.0..theirs.1]);
        Ok(())
    }
}

/// Changes a tensor in place, given the values of an `other`.
pub fn edit(tensor: &Tensor, other: &Tensor, change: impl Fn(&mut [f32], &[f32])) -> Result<()> {
    tensor.inplace_op2(other, &Edit(change))
}

/// A copy, made in strips so that it stays in the cache.
pub fn transposed(tensor: &Tensor) -> Result<Tensor> {
    const STRIP: usize = 16;
    let (count, width) = tensor.dims2()?;
    let result = rows(vec![0.0; count * width], count)?;
    edit(&result, tensor, |to, from| {
        for (strip, first) in from.chunks(STRIP * width).zip((0..).step_by(STRIP)) {
            for (column, row) in to.chunks_mut(count).enumerate() {
                row[first..]
                    .iter_mut()
                    .zip(strip.chunks(width))
                    .for_each(|(x, from)| *x = from[column]);
            }
        }
    })?;
    Ok(result)
}

/// Zero where it makes no difference, since products with denormal numbers are very slow.
pub fn exp(x: f32) -> f32 {
    if x < -30.0 { 0.0 } else { x.exp() }
}

/// In lanes, which lets it vectorise.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 8];
    let (a, a_rest) = a.as_chunks::<8>();
    let (b, b_rest) = b.as_chunks::<8>();
    a.iter().zip(b).for_each(|(a, b)| (0..8).for_each(|lane| lanes[lane] += a[lane] * b[lane]));
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

/// Turns logits into probabilities, and returns the logarithm of the sum that they were divided by.
pub fn softmax(row: &mut [f32]) -> f32 {
    let most = row.iter().copied().fold(f32::MIN, f32::max);
    row.iter_mut().for_each(|x| *x = exp(*x - most));
    let sum: f32 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= sum);
    most + sum.ln()
}

struct Derived<F> {
    value: Mutex<Vec<f32>>,
    width: usize,
    back: F,
}

impl<F: Fn(&Tensor, &Tensor) -> Result<Vec<f32>>> CustomOp1 for Derived<F> {
    fn name(&self) -> &'static str {
        "derived"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let value = std::mem::take(&mut *self.value.lock().expect("nothing panics with it"));
        let shape = (value.len() / self.width, self.width).into();
        Ok((CpuStorage::F32(value), shape))
    }

    fn bwd(&self, input: &Tensor, _: &Tensor, slope: &Tensor) -> Result<Option<Tensor>> {
        let back = (self.back)(&input.detach(), slope)?;
        Tensor::from_vec(back, input.shape(), &Device::Cpu).map(Some)
    }
}

/// Records rows of `width` as a function of `input`. From the input and the slope of the loss in those
/// rows, `back` makes its slope in the input.
pub fn derived(
    input: &Tensor,
    value: Vec<f32>,
    width: usize,
    back: impl Fn(&Tensor, &Tensor) -> Result<Vec<f32>> + Send + Sync + 'static,
) -> Result<Tensor> {
    input.apply_op1(Derived { value: value.into(), width, back })
}

/// A norm whose weights stay as they are.
#[derive(Clone)]
pub struct Norm {
    pub weights: Arc<[f32]>,
    pub eps: f32,
}

impl Norm {
    fn scale(&self, row: &[f32]) -> f32 {
        (dot(row, row) / row.len() as f32 + self.eps).sqrt().recip()
    }

    /// Of each run of as many values as it has weights.
    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        let mut value = values(input)?;
        let norm = self.clone();
        let len = self.weights.len();
        for row in value.chunks_mut(len) {
            let scale = self.scale(row);
            row.iter_mut().zip(&*self.weights).for_each(|(x, weight)| *x *= scale * weight);
        }
        derived(input, value, input.dim(1)?, move |input, slope| {
            let mut back = values(slope)?;
            for (back, row) in back.chunks_mut(len).zip(values(input)?.chunks(len)) {
                let scale = norm.scale(row);
                back.iter_mut().zip(&*norm.weights).for_each(|(d, weight)| *d *= scale * weight);
                let along = dot(back, row) * scale * scale / len as f32;
                back.iter_mut().zip(row).for_each(|(d, x)| *d -= x * along);
            }
            Ok(back)
        })
    }
}

/// `silu(gate) * up`, of rows that hold the gates and then the rest.
pub fn gate(input: &Tensor) -> Result<Tensor> {
    let both = values(input)?;
    let width = input.dim(1)? / 2;
    let gates = both.chunks(width).step_by(2).flatten();
    let open = Vec::from_iter(gates.map(|gate| exp(gate.min(0.0)) / (1.0 + exp(-gate.abs()))));
    let mut value = open.clone();
    for (value, row) in value.chunks_mut(width).zip(both.chunks(2 * width)) {
        let (gates, ups) = row.split_at(width);
        value.iter_mut().zip(gates).zip(ups).for_each(|((x, gate), up)| *x *= gate * up);
    }
    derived(input, value, width, move |input, slope| {
        let mut back = values(input)?;
        let slope = values(slope)?;
        let known = open.chunks(width).zip(slope.chunks(width));
        for (row, (open, slope)) in back.chunks_mut(2 * width).zip(known) {
            let (gates, ups) = row.split_at_mut(width);
            for ((gate, up), (open, d)) in gates.iter_mut().zip(ups).zip(open.iter().zip(slope)) {
                (*gate, *up) = (d * *up * open * (1.0 + *gate * (1.0 - open)), d * *gate * open);
            }
        }
        Ok(back)
    })
}

/// Turns the queries and keys in `qkv` by their rows' `angles`: the cosines, then the sines.
pub fn rope(qkv: &Tensor, heads: Heads, angles: Arc<[f32]>) -> Result<Tensor> {
    let turn = move |tensor: &Tensor, way: f32| {
        let mut all = values(tensor)?;
        for (row, angles) in all.chunks_mut(heads.qkv_width()).zip(angles.chunks(heads.dim)) {
            let (cos, sin) = angles.split_at(heads.dim / 2);
            for head in row.chunks_mut(heads.dim).take(heads.query + heads.kv) {
                let (low, high) = head.split_at_mut(heads.dim / 2);
                for ((a, b), (cos, sin)) in low.iter_mut().zip(high).zip(cos.iter().zip(sin)) {
                    (*a, *b) = (*a * cos - *b * sin * way, *b * cos + *a * sin * way);
                }
            }
        }
        Ok(all)
    };
    derived(qkv, turn(qkv, 1.0)?, heads.qkv_width(), move |_, slope| turn(slope, -1.0))
}

#[cfg(test)]
pub(crate) mod tests {
    use candle_core::Var;

    use super::*;

    pub fn random(seed: u64, count: usize, width: usize) -> Tensor {
        let mut rng = fastrand::Rng::with_seed(seed);
        rows((0..count * width).map(|_| 2.0 * rng.f32() - 1.0).collect(), width).unwrap()
    }

    /// Holds the slope in each value of `input` to what a small step to either side gives.
    pub fn check_slopes(input: &Tensor, operation: impl Fn(&Tensor) -> Result<Tensor>) {
        let total = |input: &Tensor| {
            let output = operation(input).unwrap();
            let (count, width) = output.dims2().unwrap();
            (output * random(99, count, width)).unwrap().sum_all().unwrap()
        };
        let variable = Var::from_tensor(input).unwrap();
        let slopes = values(total(&variable).backward().unwrap().get(&variable).unwrap()).unwrap();
        assert!(slopes.iter().any(|slope| slope.abs() > 0.05));
        for (index, slope) in slopes.into_iter().enumerate() {
            let moved = |step: f32| {
                let mut all = values(input).unwrap();
                all[index] += step;
                total(&rows(all, input.dim(1).unwrap()).unwrap()).to_scalar::<f32>().unwrap()
            };
            let measured = (moved(0.01) - moved(-0.01)) / 0.02;
            assert!((slope - measured).abs() < 2e-3, "value {index}: {slope}, not {measured}");
        }
    }

    #[test]
    fn derivatives_agree_with_differences() {
        let norm = Norm { weights: values(&random(1, 1, 10)).unwrap().into(), eps: 1e-3 };
        check_slopes(&random(2, 3, 20), |input| norm.apply(input));
        check_slopes(&(random(3, 3, 10) * 3.0).unwrap(), gate);
        let angles: Arc<[f32]> = values(&random(4, 3, 4)).unwrap().into();
        let heads = Heads { query: 2, kv: 1, dim: 4 };
        check_slopes(&random(5, 3, 16), |input| rope(input, heads, angles.clone()));
    }
}

//! A matrix that learns, by AdamW on evened inputs.

use std::sync::{Arc, Mutex, MutexGuard};

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp2, Layout, Result, Shape, Tensor, Var};

use crate::ops::{dot, edit, transposed, values};
use crate::preconditioner::Preconditioner;

/// The share of Adam's two running means that a step keeps.
const MEMORY: [f32; 2] = [0.9, 0.98];

/// How a step changes the weights.
#[derive(Clone, Copy)]
pub struct Step {
    /// Counted from 1.
    pub number: i32,
    /// About how far a weight moves, in its matrix's [unit](Matrix::new).
    pub rate: f32,
    /// The share of itself that it loses.
    pub decay: f32,
}

struct State {
    /// The weights with a row for each output. GEMMs with a transposed view take half as long again.
    rows: Tensor,
    /// Inputs, each with the slope of the loss in its outputs.
    lessons: Vec<(Tensor, Tensor)>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the run")
}

pub struct Matrix {
    /// A row for each input.
    weights: Var,
    unit: f32,
    state: Arc<Mutex<State>>,
    /// For each weight, running means of its slope and of the square.
    moments: Mutex<Vec<[f32; 2]>>,
    preconditioner: Mutex<Preconditioner>,
}

impl Matrix {
    /// From a row for each output. If they were trained before, steps are measured by their size.
    pub fn new(rows: Tensor, is_trained: bool) -> Result<Self> {
        let all = values(&rows)?;
        let inputs = rows.dim(1)?;
        let square =
            if is_trained { dot(&all, &all) / all.len() as f32 } else { (inputs as f32).recip() };
        Ok(Self {
            weights: Var::from_tensor(&transposed(&rows)?)?,
            unit: square.sqrt(),
            state: Arc::new(State { rows, lessons: Vec::new() }.into()),
            moments: Mutex::default(),
            preconditioner: Preconditioner::new(inputs)?.into(),
        })
    }

    /// A row for each output.
    pub fn rows(&self) -> Tensor {
        lock(&self.state).rows.clone()
    }

    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        input.apply_op2(&self.weights, Gemm(Arc::clone(&self.state)))
    }

    /// Learns from all backward passes since the last time. Their slopes in the weights are one
    /// product, so none is ever stored or added up.
    pub fn learn(&self, step: Step) -> Result<()> {
        let (inputs, slopes): (Vec<_>, Vec<_>) = lock(&self.state).lessons.drain(..).unzip();
        let inputs = transposed(&Tensor::cat(&inputs, 0)?)?;
        let mut preconditioner = lock(&self.preconditioner);
        preconditioner.follow(&inputs)?;
        let moves = preconditioner.apply(&inputs)?.matmul(&Tensor::cat(&slopes, 0)?)?;
        edit(&moves, &inputs, |slopes, _| self.adam(slopes, step))?;
        let moves = preconditioner.apply(&moves)?;
        let rate = step.rate * self.unit;
        let kept = 1.0 - step.decay;
        edit(&self.weights, &moves, |weights, moves| {
            weights
                .iter_mut()
                .zip(moves)
                .for_each(|(weight, x)| *weight = *weight * kept - rate * x);
        })?;
        lock(&self.state).rows = transposed(&self.weights)?;
        Ok(())
    }

    /// Replaces each slope with its running mean, in units of its running size.
    fn adam(&self, slopes: &mut [f32], Step { number, .. }: Step) {
        let mut moments = lock(&self.moments);
        moments.resize(slopes.len(), [0.0; 2]);
        let [mean_share, square_share] = MEMORY.map(|memory| 1.0 - memory.powi(number));
        let scale = square_share.sqrt() / mean_share;
        for (slope, [mean, square]) in slopes.iter_mut().zip(&mut *moments) {
            *mean += (1.0 - MEMORY[0]) * (*slope - *mean);
            *square += (1.0 - MEMORY[1]) * (*slope * *slope + 1e-16 - *square);
            *slope = scale * *mean / square.sqrt();
        }
    }
}

struct Gemm(Arc<Mutex<State>>);

impl CustomOp2 for Gemm {
    fn name(&self) -> &'static str {
        "product"
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        input_layout: &Layout,
        weights: &CpuStorage,
        layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let (rows, inputs) = input_layout.shape().dims2()?;
        let outputs = layout.dim(1)?;
        let product = input.matmul(weights, (1, rows, outputs, inputs), input_layout, layout)?;
        Ok((product, (rows, outputs).into()))
    }

    fn bwd(
        &self,
        input: &Tensor,
        _: &Tensor,
        _: &Tensor,
        slope: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        lock(&self.0).lessons.push((input.detach(), slope.clone()));
        let rows = lock(&self.0).rows.clone();
        Ok((input.track_op().then(|| slope.matmul(&rows)).transpose()?, None))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::tests::{check_slopes, random};

    #[test]
    fn it_learns_a_linear_map() {
        let matrix = Matrix::new(random(1, 3, 5), true).unwrap();
        check_slopes(&random(2, 4, 5), |input| matrix.apply(input));
        let wanted = random(3, 3, 5);
        for number in 1..=400 {
            for part in 0..2 {
                let input = random(2 * number as u64 + part, 8, 5);
                let miss = matrix.apply(&input).unwrap() - input.matmul(&wanted.t().unwrap());
                miss.unwrap().sqr().unwrap().sum_all().unwrap().backward().unwrap();
            }
            let rate = 0.1 * (1.0 - number as f32 / 400.0);
            matrix.learn(Step { number, rate, decay: 0.0 }).unwrap();
        }
        let misses = values(&(matrix.rows() - wanted).unwrap()).unwrap();
        assert!(misses.iter().all(|miss| miss.abs() < 0.01), "{misses:?}");
    }
}

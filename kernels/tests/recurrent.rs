//! The reference's gated delta-rule layer against its formulas, written anew in f64.

use tandem_domain::{BlockId, Blocks, TokenId};
use tandem_kernels::{
    Batch, DeltaHeads, Device, Feed, Recurrence, RecurrentOps, RecurrentState, Reference,
};

const HEADS: DeltaHeads = DeltaHeads { key: 2, value: 6, key_dim: 20, value_dim: 12, conv_size: 4 };
const TOKENS: usize = 40;
const EPS: f32 = 1e-6;

struct Layer {
    projected: Vec<f32>,
    conv_weight: Vec<f32>,
    rates: Vec<f32>,
    norm_weight: Vec<f32>,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn scaled(x: &[f64], factor: f64) -> Vec<f64> {
    x.iter().map(|x| x * factor).collect()
}

fn l2_norm(x: &[f64]) -> Vec<f64> {
    scaled(x, 1.0 / (dot(x, x) + 1e-6).sqrt())
}

impl Layer {
    /// The convolution's weights are multiplied by `gain`.
    fn new(gain: f32) -> Self {
        let rng = &mut fastrand::Rng::with_seed(3);
        let mut random =
            |count, scale: f32| Vec::from_iter((0..count).map(|_| (2.0 * rng.f32() - 1.0) * scale));
        let rates = random(HEADS.value, 3.0).into_iter().map(|log| (log - 1.0).exp());
        Self {
            rates: rates.chain(random(HEADS.value, 3.0)).collect(),
            projected: random(TOKENS * HEADS.projected_width(), 3.0),
            conv_weight: random(HEADS.conv_size * HEADS.channels(), gain),
            norm_weight: random(HEADS.value_dim, 2.0),
        }
    }

    fn projection(&self, token: usize, column: usize) -> f64 {
        self.projected[token * HEADS.projected_width() + column].into()
    }

    fn convolved(&self, token: usize, channel: usize) -> f64 {
        let term = |back: usize| {
            let weight =
                self.conv_weight[(HEADS.conv_size - 1 - back) * HEADS.channels() + channel];
            f64::from(weight) * self.projection(token - back, channel)
        };
        let sum: f64 = (0..HEADS.conv_size.min(token + 1)).map(term).sum();
        sum * sigmoid(sum)
    }

    fn by_the_formulas(&self) -> Vec<f64> {
        let DeltaHeads { key_dim, value_dim, .. } = HEADS;
        let mut states = vec![vec![vec![0.0; key_dim]; value_dim]; HEADS.value];
        let mut out = Vec::new();
        for token in 0..TOKENS {
            let qkv =
                Vec::from_iter((0..HEADS.channels()).map(|channel| self.convolved(token, channel)));
            let (queries, rest) = qkv.split_at(HEADS.key_width());
            let (keys, values) = rest.split_at(HEADS.key_width());
            for (head, columns) in states.iter_mut().enumerate() {
                let at = head / HEADS.group() * key_dim;
                let query =
                    scaled(&l2_norm(&queries[at..][..key_dim]), (key_dim as f64).powf(-0.5));
                let key = l2_norm(&keys[at..][..key_dim]);
                let b_at = HEADS.channels() + HEADS.value_width() + head;
                let beta = sigmoid(self.projection(token, b_at));
                let a = self.projection(token, b_at + HEADS.value)
                    + f64::from(self.rates[HEADS.value + head]);
                let decay = (-f64::from(self.rates[head]) * a.exp().ln_1p()).exp();
                let mut read = Vec::new();
                for (column, value) in columns.iter_mut().zip(&values[head * value_dim..]) {
                    *column = scaled(column, decay);
                    let delta = (value - dot(column, &key)) * beta;
                    column.iter_mut().zip(&key).for_each(|(state, key)| *state += key * delta);
                    read.push(dot(column, &query));
                }
                let mean_square = dot(&read, &read) / value_dim as f64;
                let normed = scaled(&read, 1.0 / (mean_square + f64::from(EPS)).sqrt());
                for (index, (x, weight)) in normed.iter().zip(&self.norm_weight).enumerate() {
                    let z = self.projection(token, HEADS.channels() + head * value_dim + index);
                    out.push(x * f64::from(*weight) * z * sigmoid(z));
                }
            }
        }
        out
    }

    fn by_the_reference(&self) -> Vec<f32> {
        let backend = Reference::default();
        let upload = |values, width| backend.upload(values, width).unwrap();
        let rows = |width| backend.rows(TOKENS, width).unwrap();
        let mut batch = Batch::default();
        batch.push(0, [Feed::Token(TokenId(0)); TOKENS], &[BlockId(0); 3]);
        batch.push_recurrence(Recurrence { rows: 0..TOKENS, ..Recurrence::default() });
        let snapshots = &backend.states(HEADS.snapshot_pool(1, Blocks(1))).unwrap();
        let log = &mut rows(HEADS.log_width());
        let state = &mut RecurrentState { heads: HEADS, snapshots, layer: 0, log };
        let projected = upload(&self.projected, HEADS.projected_width());
        let conv_weight = upload(&self.conv_weight, HEADS.channels());
        let rates = upload(&self.rates, HEADS.value);
        let norm_weight = upload(&self.norm_weight, HEADS.value_dim);
        let mut qkv = rows(HEADS.channels());
        let mut read = rows(HEADS.value_width());
        let mut out = rows(HEADS.value_width());
        backend.causal_conv(&projected, &conv_weight, &batch, state, &mut qkv);
        backend.gated_delta_rule(&mut qkv, &projected, &rates, &batch, state, &mut read);
        backend.gated_norm(&read, &projected, HEADS, &norm_weight, EPS, &mut out);
        backend.download(&out).unwrap()
    }
}

fn assert_close(got: &[f32], wanted: &[f64]) {
    assert_eq!(got.len(), wanted.len());
    let typical = (dot(wanted, wanted) / wanted.len() as f64).sqrt();
    for (index, (got, want)) in got.iter().zip(wanted).enumerate() {
        let error = (f64::from(*got) - want).abs() / (typical + want.abs());
        assert!(error < 5e-5, "value {index} is {got}, but the formulas give {want}");
    }
}

#[test]
fn a_layer_follows_the_formulas() {
    // With the smaller gain, queries and keys are so short that the eps of their norm matters.
    for layer in [1.0, 2e-4].map(Layer::new) {
        assert_close(&layer.by_the_reference(), &layer.by_the_formulas());
    }
}

#[test]
fn the_sigmoid_gate_follows_its_formula() {
    let backend = Reference::default();
    let x = [1.5, -2.0, 0.25, 3.0, -1.0, 7.0];
    let gates = [0.0, 1.0, -4.0, 100.0, -100.0, 0.3];
    let mut out = backend.rows(2, 3).unwrap();
    backend.sigmoid_gate(
        &backend.upload(&x, 3).unwrap(),
        &backend.upload(&gates, 3).unwrap(),
        &mut out,
    );
    let wanted = x.into_iter().zip(gates).map(|(x, gate)| f64::from(x) * sigmoid(gate.into()));
    assert_close(&backend.download(&out).unwrap(), &Vec::from_iter(wanted));
}

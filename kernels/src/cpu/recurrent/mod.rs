//! The [`RecurrentOps`] operations.

mod conv;
mod delta_rule;
mod layer;
mod snapshots;
mod strip;

use self::conv::Conv;
use self::delta_rule::{DeltaRule, Inputs};
use self::layer::Layer;
use super::pool::Disjoint;
use super::simd::vectorised;
use super::step::Step;
use super::{Cpu, rowwise};
use crate::host::Rows;
use crate::{DeltaHeads, RecurrentOps, RecurrentState, math};

impl RecurrentOps for Cpu {
    fn causal_conv(
        &self,
        projected: &Rows,
        weight: &Rows,
        step: &Step,
        state: &mut RecurrentState<'_, Self>,
        out: &mut Rows,
    ) {
        let heads = state.heads;
        assert_eq!(projected.width, heads.projected_width());
        assert_eq!([weight.width, out.width], [heads.channels(); 2]);
        assert_eq!(weight.len, heads.conv_size);
        Layer::with(step, state, |layer| {
            let conv = Conv::new(layer, projected.values());
            conv.convolve(self, weight, out.resize(projected.len));
            conv.store_windows(self);
        });
    }

    fn gated_delta_rule(
        &self,
        qkv: &mut Rows,
        projected: &Rows,
        rates: &Rows,
        step: &Step,
        state: &mut RecurrentState<'_, Self>,
        out: &mut Rows,
    ) {
        let heads = state.heads;
        assert_eq!((qkv.width, projected.width), (heads.channels(), heads.projected_width()));
        assert_eq!((rates.width, out.width), (heads.value, heads.value_width()));
        let out = Disjoint::new(out.resize(qkv.len));
        Layer::with(step, state, |layer| {
            let inputs = Inputs::prepare(self, layer, qkv, projected, rates);
            DeltaRule { layer, inputs, out }.run(self);
        });
    }

    fn store_snapshots(&self, step: &Step, state: &mut RecurrentState<'_, Self>) {
        Layer::with(step, state, |layer| {
            Conv::new(layer, &[]).store_windows(self);
            DeltaRule { layer, inputs: Inputs::default(), out: Disjoint::new(&mut []) }.run(self);
        });
    }

    fn gated_norm(
        &self,
        x: &Rows,
        projected: &Rows,
        heads: DeltaHeads,
        weight: &Rows,
        eps: f32,
        out: &mut Rows,
    ) {
        assert_eq!([x.width, out.width], [heads.value_width(); 2]);
        assert_eq!((projected.width, weight.width), (heads.projected_width(), heads.value_dim));
        self.for_rows(out, x.len, |row, out| {
            out.copy_from_slice(x.row(row));
            let gates = &projected.row(row)[heads.channels()..];
            vectorised!(self.vectors, |simd| {
                rowwise::norm_each(out, weight.row(0), eps);
                for (out, gate) in out.iter_mut().zip(gates) {
                    *out = math::gated(*gate, *out);
                }
            });
        });
    }

    fn sigmoid_gate(&self, x: &Rows, gate: &Rows, out: &mut Rows) {
        assert_eq!([gate.width, out.width], [x.width; 2]);
        self.for_rows(out, x.len, |row, out| {
            vectorised!(self.vectors, |simd| {
                for (out, (x, gate)) in out.iter_mut().zip(x.row(row).iter().zip(gate.row(row))) {
                    *out = x * math::sigmoid(*gate);
                }
            });
        });
    }
}

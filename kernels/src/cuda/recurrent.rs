//! The [`RecurrentOps`] operations.
use super::Cuda as B;
use crate::{DeltaHeads, Device, RecurrentOps, RecurrentState};
type Rows = <B as Device>::Rows;
type Step = <B as Device>::Step;
#[rustfmt::skip]
impl RecurrentOps for B {
    fn causal_conv(&self, _: &Rows, _: &Rows, _: &Step, _: &mut RecurrentState<'_, B>, _: &mut Rows) { unimplemented!() }
    fn gated_delta_rule(&self, _: &mut Rows, _: &Rows, _: &Rows, _: &Step, _: &mut RecurrentState<'_, B>, _: &mut Rows) { unimplemented!() }
    fn store_snapshots(&self, _: &Step, _: &mut RecurrentState<'_, B>) { unimplemented!() }
    fn gated_norm(&self, _: &Rows, _: &Rows, _: DeltaHeads, _: &Rows, _: f32, _: &mut Rows) { unimplemented!() }
    fn sigmoid_gate(&self, _: &Rows, _: &Rows, _: &mut Rows) { unimplemented!() }
}

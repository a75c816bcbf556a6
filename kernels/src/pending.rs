//! Stands in until each backend has the operations.
use crate::{DeltaHeads, Device, RecurrentOps, RecurrentState};
#[rustfmt::skip]
impl<B: Device> RecurrentOps for B {
    fn causal_conv(&self, _: &B::Rows, _: &B::Rows, _: &B::Step, _: &mut RecurrentState<'_, B>, _: &mut B::Rows) { unimplemented!() }
    fn gated_delta_rule(&self, _: &mut B::Rows, _: &B::Rows, _: &B::Rows, _: &B::Step, _: &mut RecurrentState<'_, B>, _: &mut B::Rows) { unimplemented!() }
    fn store_snapshots(&self, _: &B::Step, _: &mut RecurrentState<'_, B>) { unimplemented!() }
    fn gated_norm(&self, _: &B::Rows, _: &B::Rows, _: DeltaHeads, _: &B::Rows, _: f32, _: &mut B::Rows) { unimplemented!() }
    fn sigmoid_gate(&self, _: &B::Rows, _: &B::Rows, _: &mut B::Rows) { unimplemented!() }
}

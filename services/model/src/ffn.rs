//! The feed-forward network: an MLP, a mixture of experts, or both where there is a shared expert.

use tandem_checkpoint::{DenseSpec, ExpertsSpec, ModelSpec};
use tandem_kernels::{Activation, DeviceError, Dtype, Epilogue, Ops, Router, RowSet};

use crate::layers::{Linear, Projection, Residual};
use crate::parallel::{Allocator, ProjectionInputs};

/// The rows that a feed-forward network runs on.
pub struct FfnPass<'a, B: Ops> {
    pub backend: &'a B,
    pub step: &'a B::Step,
    pub rows: RowSet,
}

pub struct Ffn<B: Ops> {
    pub experts: Option<Experts<B>>,
    /// The only MLP, or the shared expert.
    pub mlp: Option<Mlp<B>>,
    /// Gives the logit whose sigmoid weighs the shared expert.
    pub shared_gate: Option<Linear<B>>,
}

impl<B: Ops> Ffn<B> {
    pub fn forward_add(
        &self,
        pass: &FfnPass<'_, B>,
        buffers: &mut FfnBuffers<B>,
        Residual { columns, add }: &mut Residual<B>,
        x: &B::Rows,
        hidden: &mut B::Rows,
    ) {
        let backend = pass.backend;
        let FfnBuffers { mlps, experts, shared_gate } = buffers;
        columns.update(backend, hidden, |own| {
            if let (Some(weights), Some(buffers)) = (&self.experts, experts) {
                weights.forward_add(pass, buffers, x, own);
            }
            let Some(mlp) = &self.mlp else { return };
            let activated = mlp.activate(backend, mlps, x);
            match (&self.shared_gate, shared_gate, &mlp.down) {
                (Some(gate), Some(routed), Projection::Outputs(down)) => {
                    routed.route(pass, gate, None, x);
                    down.forward(backend, activated, &mut routed.outputs);
                    backend.combine(&routed.outputs, &routed.routing, own);
                }
                _ => add.apply(backend, &mlp.down, activated, own),
            }
        });
    }
}

pub struct Mlp<B: Ops> {
    pub spec: DenseSpec,
    /// Its GEMM also gates, unless it has biases, which have to come first.
    pub gate_up: Linear<B>,
    pub down: Projection<B>,
}

impl<B: Ops> Mlp<B> {
    /// Returns the input of its down projection.
    fn activate<'a>(
        &self,
        backend: &B,
        buffers: &'a mut [MlpBuffers<B>],
        x: &B::Rows,
    ) -> &'a B::Rows {
        let own = buffers.iter_mut().find(|buffers| buffers.spec == self.spec);
        let MlpBuffers { ungated, activated, .. } = own.expect("each size of MLP has buffers");
        activated.compute(backend, |out| match ungated {
            Some(ungated) => {
                self.gate_up.forward(backend, x, ungated);
                backend.gate(ungated, out);
            }
            None => self.gate_up.forward(backend, x, out),
        })
    }
}

/// The same projection of all experts.
pub struct GroupedLinear<B: Ops> {
    pub weights: B::Experts,
    pub bias: Option<B::Rows>,
    pub activation: Activation,
}

impl<B: Ops> GroupedLinear<B> {
    fn forward(&self, backend: &B, x: &B::Rows, routing: &B::Routing, out: &mut B::Rows) {
        let epilogue = Epilogue { bias: self.bias.as_ref(), activation: self.activation };
        backend.grouped_gemm(x, &self.weights, &epilogue, routing, out);
    }
}

pub struct Experts<B: Ops> {
    pub router: Linear<B>,
    pub selection_bias: Option<B::Rows>,
    pub gate_up: GroupedLinear<B>,
    pub down: GroupedLinear<B>,
}

impl<B: Ops> Experts<B> {
    fn forward_add(
        &self,
        pass: &FfnPass<'_, B>,
        ExpertBuffers { routed, activated }: &mut ExpertBuffers<B>,
        x: &B::Rows,
        residual: &mut B::Rows,
    ) {
        let backend = pass.backend;
        routed.route(pass, &self.router, self.selection_bias.as_ref(), x);
        let gate_up = |out: &mut _| self.gate_up.forward(backend, x, &routed.routing, out);
        let activated = activated.compute(backend, gate_up);
        self.down.forward(backend, activated, &routed.routing, &mut routed.outputs);
        backend.combine(&routed.outputs, &routed.routing, residual);
    }
}

/// The activations of all layers' feed-forward networks.
pub struct FfnBuffers<B: Ops> {
    /// For each size of MLP.
    mlps: Vec<MlpBuffers<B>>,
    experts: Option<ExpertBuffers<B>>,
    shared_gate: Option<RoutedBuffers<B>>,
}

struct MlpBuffers<B: Ops> {
    spec: DenseSpec,
    /// Only where the MLP has biases.
    ungated: Option<B::Rows>,
    activated: ProjectionInputs<B>,
}

struct ExpertBuffers<B: Ops> {
    routed: RoutedBuffers<B>,
    activated: ProjectionInputs<B>,
}

/// A router's logits and choices, and the outputs that those weigh.
struct RoutedBuffers<B: Ops> {
    logits: B::Rows,
    routing: B::Routing,
    outputs: B::Rows,
}

impl<B: Ops> RoutedBuffers<B> {
    fn new(
        allocator: &Allocator<'_, B>,
        spec: &ModelSpec,
        router: Router,
    ) -> Result<Self, DeviceError> {
        let Allocator { backend, rank, rows, .. } = *allocator;
        // The weights of the experts carry the residual multiplier.
        let scale = router.scale * spec.multipliers.map_or(1.0, |multipliers| multipliers.residual);
        Ok(Self {
            logits: backend.rows(rows, router.experts)?,
            routing: backend.routing(rows, Router { scale, ..router })?,
            outputs: backend.rows(rows * router.active, rank.columns(spec.hidden_size).len())?,
        })
    }

    fn route(
        &mut self,
        pass: &FfnPass<'_, B>,
        router: &Linear<B>,
        selection_bias: Option<&B::Rows>,
        x: &B::Rows,
    ) {
        router.forward(pass.backend, x, &mut self.logits);
        pass.backend.route(&self.logits, selection_bias, pass.step, pass.rows, &mut self.routing);
    }
}

/// Each different MLP among a model's layers.
fn mlp_specs(spec: &ModelSpec) -> Vec<DenseSpec> {
    let mut all = Vec::from_iter(spec.layers.iter().filter_map(|layer| layer.ffn.dense()));
    all.sort_by_key(|mlp| (mlp.intermediate_size, mlp.bias));
    all.dedup();
    all
}

impl<B: Ops> FfnBuffers<B> {
    /// The inputs of GEMMs are kept in the precision `operands`.
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: &ModelSpec,
        operands: Dtype,
    ) -> Result<Self, DeviceError> {
        let rank = allocator.rank;
        let of_mlp = |spec: DenseSpec| {
            let columns = rank.sharding.intermediate(spec.intermediate_size);
            let own = columns.part(rank.index).len();
            let ungated = spec.bias.then(|| allocator.rows(2 * own)).transpose()?;
            let activated = allocator.projection_inputs(columns, 1, operands)?;
            Ok::<_, DeviceError>(MlpBuffers { spec, ungated, activated })
        };
        let of_experts = |ExpertsSpec { router, intermediate_size, .. }| {
            let columns = rank.sharding.columns(intermediate_size);
            let activated = allocator.projection_inputs(columns, router.active, operands)?;
            let routed = RoutedBuffers::new(allocator, spec, router)?;
            Ok::<_, DeviceError>(ExpertBuffers { routed, activated })
        };
        let gates_shared = spec.experts().is_some_and(|experts| experts.gates_shared);
        let shared_gate = gates_shared.then(|| RoutedBuffers::new(allocator, spec, Router::GATE));
        Ok(Self {
            mlps: mlp_specs(spec).into_iter().map(of_mlp).collect::<Result<_, _>>()?,
            experts: spec.experts().map(of_experts).transpose()?,
            shared_gate: shared_gate.transpose()?,
        })
    }

    /// Values in all the buffers for one row.
    pub fn row_values(spec: &ModelSpec) -> usize {
        let of_mlp = |mlp: DenseSpec| mlp.intermediate_size * if mlp.bias { 3 } else { 1 };
        let of_experts = |ExpertsSpec { router, intermediate_size, .. }| {
            // A backend copies each assignment's inputs as well.
            let assignments = 2 * router.active * (intermediate_size + spec.hidden_size);
            assignments + router.experts + 2 * spec.hidden_size
        };
        mlp_specs(spec).into_iter().map(of_mlp).sum::<usize>()
            + spec.experts().map_or(0, of_experts)
    }
}

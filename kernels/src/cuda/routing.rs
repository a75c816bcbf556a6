//! Routing on the device, in the records that `routing.cuh` declares. The host never learns its result.

use std::sync::Arc;

use super::Cuda;
use super::driver::Memory;
use super::launch::{Kernel, arguments};
use super::program::Program;
use super::rows::{Rows, covered};
use super::step::Step;
use super::tiling::{GROUPED, Mma, PLAIN_MMA};
use super::tiling_choice::Problem;
use super::variants::{self, Variants};
use crate::TiledOperation;
use crate::{DeviceError, ExpertGroups, MAX_ACTIVE_EXPERTS, MAX_EXPERTS, Router, RowSet, Scoring};

const ASSIGNMENT_BYTES: usize = 8;
const PLAN_BYTES: usize = 8;
const ROW_TILE_BYTES: usize = 12;

/// A step's assignments, and the tiles in which they are multiplied.
pub struct Routing {
    pub(super) router: Router,
    pub(super) assignments: Arc<Memory>,
    pub(super) plan: Arc<Memory>,
    pub(super) sorted: Arc<Memory>,
    /// Those that were routed last.
    pub(super) rows: usize,
    /// That which the plan was made for.
    pub(super) tiling: Mma,
    /// The allowed ones.
    tilings: Variants<Mma>,
    capacity: usize,
    route: Arc<Kernel>,
    sort: Arc<Kernel>,
    combine: Arc<Kernel>,
}

/// The most tiles that so many rows can need, however they choose.
pub(super) fn most_tiles(router: &Router, rows: usize, tile_rows: usize) -> usize {
    let assignments = rows * router.active;
    let woken = assignments.min(router.experts);
    woken + (assignments - woken) / tile_rows
}

impl Cuda {
    pub(super) fn new_routing(
        &self,
        capacity: usize,
        router: Router,
    ) -> Result<Routing, DeviceError> {
        let kernels = self.device.kernels(&Program::routing())?;
        let [route, sort, combine] = std::array::from_fn(|index| Arc::clone(&kernels[index]));
        let assignments = capacity * router.active;
        let tiles = most_tiles(&router, capacity, GROUPED[0].rows);
        let stream_context = &mut *self.stream_context.lock();
        Ok(Routing {
            router,
            assignments: stream_context.zeroed(assignments * ASSIGNMENT_BYTES)?,
            plan: stream_context.zeroed(PLAN_BYTES + tiles * ROW_TILE_BYTES)?,
            sorted: stream_context.zeroed(assignments * size_of::<u32>())?,
            rows: 0,
            tiling: PLAIN_MMA,
            tilings: self.device.allowed(TiledOperation::GroupedGemm, variants::grouped_gemm()),
            capacity,
            route,
            sort,
            combine,
        })
    }

    /// Readies `routing` for a step of `len` rows.
    pub(super) fn choose_grouped_tiling(&self, len: usize, routing: &mut Routing) {
        assert!(len <= routing.capacity);
        let Router { experts, active, .. } = routing.router;
        let rows = covered(len);
        let is_own = |tuned: &Problem| match *tuned {
            Problem::Experts { experts: all, active: used, .. } => (all, used) == (experts, active),
            _ => false,
        };
        let expert_rows = (rows * active).div_ceil(experts);
        routing.rows = len;
        routing.tiling = *self.choose_variant(&routing.tilings, is_own, rows, expert_rows);
    }

    pub(super) fn launch_routing(
        &self,
        logits: &Rows,
        selection_bias: Option<&Rows>,
        step: &Step,
        row_set: RowSet,
        routing: &mut Routing,
    ) {
        let Router { experts, active, scoring, renormalizes, groups, scale } = routing.router;
        let takes_sampled = row_set == RowSet::Sampled;
        assert_eq!(logits.len, if takes_sampled { step.requests } else { step.len() });
        assert!(logits.width == experts && experts <= MAX_EXPERTS && active <= MAX_ACTIVE_EXPERTS);
        assert!(selection_bias.is_none_or(|bias| bias.width == experts && bias.len > 0));
        let rows = covered(logits.len);
        self.choose_grouped_tiling(logits.len, routing);

        let groups = groups.unwrap_or(ExpertGroups { count: 1, kept: 1 });
        let arguments = arguments![
            &step.records,
            usize::from(takes_sampled),
            logits.fp32(),
            logits.stride(),
            selection_bias.map(Rows::fp32),
            experts,
            active,
            usize::from(scoring == Scoring::Softmax),
            usize::from(renormalizes),
            groups.count,
            groups.kept,
            scale,
            &routing.assignments,
        ];
        self.launch(&routing.route, rows.div_ceil(routing.route.threads as usize / 32), arguments);
        let arguments = arguments![
            &step.records,
            usize::from(takes_sampled),
            &routing.assignments,
            experts,
            active,
            routing.tiling.rows,
            &routing.plan,
            &routing.sorted,
        ];
        // A thread for each expert, and at least four warps for the assignments.
        let threads = experts.next_multiple_of(32).max(128);
        self.stream_context.lock().record(&routing.sort, [rows.min(1), threads], arguments);
    }

    pub(super) fn launch_combine(&self, x: &Rows, routing: &Routing, out: &Rows) {
        let Routing { router, plan, assignments, rows, combine, .. } = routing;
        assert!(x.len == rows * router.active && out.len == *rows && x.width == out.width);
        let blocks = covered(*rows) * out.width.div_ceil(combine.threads as usize);
        let arguments = arguments![
            plan,
            assignments,
            router.active,
            x.fp32(),
            out.fp32(),
            out.width,
            out.stride()
        ];
        self.launch(combine, blocks, arguments);
    }
}

//! The [`Ops`] operations, each as one parallel loop or a few.

use parking_lot::Mutex;
use tandem_domain::Sampled;

use super::gemm::Gemm;
use super::grouped_gemm::{Experts, GroupedGemm};
use super::kv::{self, Kv};
use super::matrix::Matrix;
use super::pool::Disjoint;
use super::routing::{Routing, route_row};
use super::simd::vectorised;
use super::step::Step;
use super::{Cpu, LIGHT_ROWS, attention, rowwise, sample};
use crate::host::Rows;
use crate::{Batch, Epilogue, Heads, KvDtype, KvStore, Ops, RowSet, SlotList, Softmax};

impl Ops for Cpu {
    fn stage(&self, batch: &Batch, step: &mut Step) {
        step.plan(batch);
    }

    fn embed(&self, table: &Matrix, step: &Step, sampled: &Vec<Sampled>, out: &mut Rows) {
        let feeds = step.batch.feeds();
        self.for_rows(out, feeds.len(), |row, out| {
            table.unpack_row(feeds[row].token(sampled), out)
        });
    }

    fn rms_norm(&self, x: &Rows, weight: &Rows, eps: f32, out: &mut Rows) {
        assert_eq!([weight.width, out.width], [x.width; 2]);
        self.for_rows(out, x.len, |row, out| {
            vectorised!(self.vectors, |simd| rowwise::rms_norm(
                x.row(row),
                weight.row(0),
                eps,
                out
            ));
        });
    }

    fn gemm(&self, x: &Rows, weight: &Matrix, out: &mut Rows) {
        self.multiply(Gemm { x, weight, accumulate: false }, out);
    }

    fn add_gemm(&self, x: &Rows, weight: &Matrix, out: &mut Rows) {
        assert_eq!(x.len, out.len);
        self.multiply(Gemm { x, weight, accumulate: true }, out);
    }

    fn add_bias(&self, bias: &Rows, x: &mut Rows) {
        assert_eq!(bias.width, x.width);
        self.for_rows(x, x.len, |_, row| {
            row.iter_mut().zip(bias.row(0)).for_each(|(x, bias)| *x += bias);
        });
    }

    fn scale(&self, factor: f32, x: &mut Rows) {
        self.for_rows(x, x.len, |_, row| row.iter_mut().for_each(|x| *x *= factor));
    }

    fn add_scaled(&self, x: &Rows, factor: f32, out: &mut Rows) {
        assert_eq!((x.len, x.width), (out.len, out.width));
        self.for_rows(out, x.len, |row, out| {
            out.iter_mut().zip(x.row(row)).for_each(|(out, x)| *out += x * factor);
        });
    }

    fn gate(&self, x: &Rows, out: &mut Rows) {
        assert_eq!(x.width, 2 * out.width);
        self.for_rows(out, x.len, |row, out| {
            vectorised!(self.vectors, |simd| rowwise::gate(x.row(row), out));
        });
    }

    fn norm_heads(&self, qkv: &mut Rows, heads: Heads, weights: &Rows, eps: f32) {
        assert_eq!((qkv.width, weights.width), (heads.qkv_width(), heads.dim));
        self.for_rows(qkv, qkv.len, |_, row| {
            let (queries, keys) = row[..heads.value_at(0)].split_at_mut(heads.key_at(0));
            vectorised!(self.vectors, |simd| {
                rowwise::norm_each(queries, weights.row(0), eps);
                rowwise::norm_each(keys, weights.row(1), eps);
            });
        });
    }

    fn rope_and_store(
        &self,
        qkv: &mut Rows,
        angles: Option<&Rows>,
        step: &Step,
        kv: &Kv,
        layer: usize,
    ) {
        let width = step.heads.qkv_width();
        assert!(qkv.width == width && angles.is_none_or(|all| all.width <= step.heads.dim));
        let qkv = Disjoint::new(qkv.resize(qkv.len));
        self.pool.for_each(step.writes.len(), |index| {
            let write = &step.writes[index];
            // SAFETY: each row belongs to one write.
            let rows = unsafe { qkv.get(write.rows.start * width..write.rows.end * width) };
            let (block, slot) = write.slot.place();
            let page = &mut *kv.page_mut(layer, block);
            let positions = write.rows.clone().map(|row| step.batch.path(row).position());
            vectorised!(self.vectors, |simd| {
                kv::rope_and_store(rows, positions, slot, angles, step.heads, kv.dtype, page);
            });
        });
    }

    fn attend(
        &self,
        qkv: &Rows,
        step: &Step,
        kv: &Kv,
        layer: usize,
        softmax: &Softmax<'_, Rows>,
        out: &mut Rows,
    ) {
        let Step { heads, batch, reads, .. } = step;
        assert_eq!((qkv.width, out.width), (heads.qkv_width(), heads.query * heads.dim));
        let guards: Vec<_> = batch.blocks().iter().map(|block| kv.page(layer, *block)).collect();
        let pages: Vec<_> = guards.iter().map(|page| &**page).collect();
        let out = &Disjoint::new(out.resize(qkv.len));
        self.pool.for_each(reads.len(), |index| {
            let read = &reads[index];
            let span = &batch.spans()[read.span];
            let kv_head = read.kv_head;
            let queries = read.queries.clone();
            let next = reads.get(index + 1).unwrap_or(read);
            let next = (&pages[batch.spans()[next.span].table.clone()], next.kv_head);
            let pages = &pages[span.table.clone()];
            let task = attention::Task {
                heads: *heads,
                kv_head,
                queries,
                batch,
                span,
                softmax,
                pages,
                next,
                qkv,
                out,
            };
            match kv.dtype {
                KvDtype::Bf16 => vectorised!(self.vectors, |simd| task.run::<_, u16>(simd)),
                KvDtype::Int8 => vectorised!(self.vectors, |simd| task.run::<_, i8>(simd)),
            }
        });
    }

    fn move_slots(&self, step: &Step, kv: &Kv) {
        self.pool.for_each(kv.shape().layers, |layer| {
            step.batch.moves().for_each(|(from, to)| kv.move_slot(layer, from, to));
        });
    }

    fn route(
        &self,
        logits: &Rows,
        selection_bias: Option<&Rows>,
        _step: &Step,
        _rows: RowSet,
        routing: &mut Routing,
    ) {
        let router = routing.router;
        assert_eq!(logits.width, router.experts);
        let bias = selection_bias.map_or(&[][..], |bias| bias.row(0));
        routing.assignments.resize(logits.len * router.active, Default::default());
        self.pool.for_chunks(
            &mut routing.assignments,
            LIGHT_ROWS * router.active,
            |chunk, rows| {
                for (row, to) in (chunk * LIGHT_ROWS..).zip(rows.chunks_mut(router.active)) {
                    vectorised!(self.vectors, |simd| route_row(&router, logits.row(row), bias, to));
                }
            },
        );
        routing.sort_by_expert();
    }

    fn grouped_gemm(
        &self,
        x: &Rows,
        experts: &Experts,
        epilogue: &Epilogue<'_, Rows>,
        routing: &Routing,
        out: &mut Rows,
    ) {
        let gemm =
            GroupedGemm { x, experts, epilogue, routing, pool: &self.pool, isas: self.isas() };
        gemm.run(&mut self.packed.lock(), out);
    }

    fn combine(&self, x: &Rows, routing: &Routing, out: &mut Rows) {
        assert_eq!((x.len, x.width), (routing.assignments.len(), out.width));
        assert_eq!(out.len, routing.rows());
        self.for_rows(out, out.len, |row, out| {
            vectorised!(self.vectors, |simd| routing.combine_row(x, row, out));
        });
    }

    fn gather(&self, x: &Rows, step: &Step, out: &mut Rows) {
        out.gather(x, &step.batch);
    }

    fn scatter_states(&self, x: &Rows, step: &Step, states: &Kv, layer: usize) {
        for (row, state_slot) in step.batch.state_slots(SlotList::Kept).iter().enumerate() {
            state_slot.inspect(|state_slot| states.scatter_states(layer, *state_slot, x.row(row)));
        }
    }

    fn gather_states(
        &self,
        states: &Kv,
        layer: usize,
        step: &Step,
        list: SlotList,
        out: &mut Rows,
    ) {
        for (row, out) in out.resize_rows(step.batch.feeds().len()).enumerate() {
            match step.batch.state_slots(list).get(row) {
                Some(Some(state_slot)) => states.gather_states(layer, *state_slot, out),
                _ => out.fill(0.0),
            }
        }
    }

    fn copy_columns(&self, x: &Rows, column: usize, out: &mut Rows) {
        out.copy_columns(x, column);
    }

    fn expand_vocab(&self, x: &Rows, columns: &Rows, out: &mut Rows) {
        self.for_rows(out, x.len, |row, out| x.expand_vocab(row, columns, out));
    }

    fn sample(&self, logits: &Rows, vocab: usize, step: &Step, sampled: &mut Vec<Sampled>) {
        let requests = step.batch.sample_requests();
        let words = step.batch.words();
        let sampled = Mutex::new(sampled);
        self.pool.for_each(requests.len(), |row| {
            let logits = logits.row(row);
            let request = &requests[row];
            let pick =
                vectorised!(self.vectors, |simd| sample::sample(logits, vocab, request, words));
            sampled.lock()[request.slot] = pick;
        });
    }
}

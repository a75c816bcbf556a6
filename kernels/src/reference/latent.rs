//! Plain latent attention. Its sums are those of ordinary attention with one KV head.

use super::attention::{Kv, Stored, attend_one};
use super::matrix::Matrix;
use super::{Reference, normalise};
use crate::host::Rows;
use crate::math::{from_bf16, to_bf16};
use crate::quant::quantize_head;
use crate::{Batch, DeviceError, KvDtype, LatentCache, LatentHeads, LatentOps};

/// One part of a latent, as it is stored.
fn encode(part: &[f32], dtype: KvDtype) -> Stored {
    if dtype == KvDtype::Bf16 {
        return (part.into(), 1.0);
    }
    let (codes, scale) = quantize_head(part);
    (codes.map(f32::from).collect(), from_bf16(scale))
}

/// The key and the value that a pool's two halves of a latent stand for.
fn decode(halves: &[Stored], heads: &LatentHeads) -> [Stored; 2] {
    let stored = [&halves[0].0[..], &halves[1].0].concat();
    let scaled = |codes: &[f32], scale: f32| {
        Vec::from_iter(codes.iter().map(|code| from_bf16(to_bf16(code * scale))))
    };
    let compressed = scaled(&stored[..heads.kv_lora_rank], halves[0].1);
    let rotated = scaled(&stored[heads.rope_at()..][..heads.rope_dim], halves[1].1);
    [([&compressed[..], &rotated].concat(), 1.0), (compressed, 1.0)]
}

impl LatentOps for Reference {
    type LatentPlan = LatentHeads;

    fn latent_plan(&self, _rows: usize, heads: LatentHeads) -> Result<LatentHeads, DeviceError> {
        Ok(heads)
    }

    fn store_latents(
        &self,
        projected: &Rows,
        norm: &Rows,
        eps: f32,
        angles: &Rows,
        &LatentCache { step, kv, layer }: &LatentCache<'_, Batch, Kv>,
        heads: &LatentHeads,
    ) {
        let half = heads.pool_heads().dim;
        for span in step.spans() {
            for row in span.rows.clone() {
                let (compressed, key) = projected.row(row).split_at(heads.kv_lora_rank);
                let mut compressed = compressed.to_vec();
                normalise(&mut compressed, norm.row(0), eps);
                let mut rotated = vec![0.0; heads.rope_dim];
                heads.rotate(key, angles.row(step.path(row).position()), &mut rotated);

                let (mut stored, compressed_scale) = encode(&compressed, kv.dtype);
                let (rotated, rotated_scale) = encode(&rotated, kv.dtype);
                stored.resize(heads.rope_at(), 0.0);
                stored.extend(rotated);
                stored.resize(2 * half, 0.0);
                let second = stored.split_off(half);
                let halves = [(stored, compressed_scale), (second, rotated_scale)];
                kv.set_token(layer, step.slot(span, span.place(row)), &halves);
            }
        }
    }

    fn split_queries(
        &self,
        queries: &Rows,
        angles: &Rows,
        step: &Batch,
        heads: &mut LatentHeads,
        unrotated: &mut Rows,
        rotated: &mut Rows,
    ) {
        let head_rows = queries.len * heads.query;
        let outs = unrotated.resize_rows(head_rows).zip(rotated.resize_rows(head_rows));
        let queries = queries.values().chunks(heads.query_dim());
        for (index, (query, (unrotated, rotated))) in queries.zip(outs).enumerate() {
            let position = step.path(index / heads.query).position();
            unrotated.copy_from_slice(&query[..heads.nope_dim]);
            heads.rotate(&query[heads.nope_dim..], angles.row(position), rotated);
        }
    }

    fn head_gemm(&self, x: &Rows, weights: &Vec<Matrix>, heads: &LatentHeads, out: &mut Rows) {
        for (index, out) in out.resize_rows(x.len).enumerate() {
            let weight = &weights[index % heads.query];
            out.iter_mut().enumerate().for_each(|(i, out)| *out = weight.output(i, x.row(index)));
        }
    }

    fn attend_latents(
        &self,
        absorbed: &Rows,
        rotated: &Rows,
        scale: f32,
        &LatentCache { step, kv, layer }: &LatentCache<'_, Batch, Kv>,
        heads: &LatentHeads,
        out: &mut Rows,
    ) {
        let mut outs = out.resize_rows(absorbed.len);
        for span in step.spans() {
            let token = |place| decode(&kv.token(layer, step.slot(span, place).place()), heads);
            let tokens = Vec::from_iter((0..span.end()).map(token));
            for row in span.rows.clone() {
                let path = step.path(row);
                let on_path = (0..=path.position()).map(|position| &tokens[path.place(position)]);
                let visible = Vec::from_iter(on_path.map(|[key, value]| (key, value)));
                for (index, out) in (row * heads.query..(row + 1) * heads.query).zip(&mut outs) {
                    let query = [absorbed.row(index), rotated.row(index)].concat();
                    attend_one(&query, &visible, 0, scale, None, out);
                }
            }
        }
    }

    fn concat_heads(&self, x: &Rows, heads: &LatentHeads, out: &mut Rows) {
        out.resize(x.len / heads.query).copy_from_slice(x.values());
    }
}

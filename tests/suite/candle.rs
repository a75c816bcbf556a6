//! Tandem's forward pass against an independent one, written with candle's operations in fp32.

use candle_core::{D, DType, Device, Result, Tensor};
use tandem_domain::Role;
use tandem_engine::Draft;
use tandem_proto::v1::GenerateRequest;
use tandem_tests::client::{ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models};
use tandem_tests::tiny::{Tiny, VOCAB};

fn log_softmax(x: &Tensor) -> Result<Tensor> {
    let x = x.broadcast_sub(&x.max_keepdim(D::Minus1)?)?;
    x.broadcast_sub(&x.exp()?.sum_keepdim(D::Minus1)?.log()?)
}

/// The log-probabilities after each of `tokens`.
fn forward(model: &Tiny, tokens: &[u32]) -> Result<Vec<Vec<f32>>> {
    let tensors = model.tensors();
    let device = &Device::Cpu;
    let len = tokens.len();
    let dim = model.head_dim;
    let weight = |name: &str| tensors[&format!("{name}.weight")].to_dtype(DType::F32);
    let linear = |x: &Tensor, name: &str| x.matmul(&weight(name)?.t()?);
    let norm = |x: &Tensor, name: &str| {
        x.broadcast_div(&(x.sqr()?.mean_keepdim(1)? + 1e-5)?.sqrt()?)?.broadcast_mul(&weight(name)?)
    };
    let angle =
        |i: usize| (i / dim) as f32 * 5000f32.powf(-2.0 * (i % (dim / 2)) as f32 / dim as f32);
    let angles = Tensor::from_iter((0..len * dim).map(angle), device)?.reshape((len, dim))?;
    let rotate = |x: Tensor| {
        let turned =
            Tensor::cat(&[x.narrow(2, dim / 2, dim / 2)?.neg()?, x.narrow(2, 0, dim / 2)?], 2)?;
        x.broadcast_mul(&angles.cos()?)? + turned.broadcast_mul(&angles.sin()?)?
    };
    let mask = ((Tensor::tril2(len, DType::F32, device)? - 1.0)? * 1e30)?;

    let mut x = weight("model.embed_tokens")?.index_select(&Tensor::new(tokens, device)?, 0)?;
    for layer in 0..model.layers {
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let h = norm(&x, &name("input_layernorm"))?;
        // One copy of a head for each query head that uses it.
        let heads = |part: &str, count: usize| {
            let owners = Tensor::from_iter(
                (0..model.heads).map(|h| (h * count / model.heads) as u32),
                device,
            )?;
            let split = linear(&h, &name(part))?.reshape((len, count, dim))?;
            split.transpose(0, 1)?.contiguous()?.index_select(&owners, 0)
        };
        let q = rotate(heads("self_attn.q_proj", model.heads)?)?;
        let k = rotate(heads("self_attn.k_proj", model.kv_heads)?)?;
        let scores = (q.matmul(&k.t()?)? / (dim as f64).sqrt())?.broadcast_add(&mask)?;
        let mixed =
            log_softmax(&scores)?.exp()?.matmul(&heads("self_attn.v_proj", model.kv_heads)?)?;
        x = (&x + linear(&mixed.transpose(0, 1)?.flatten_from(1)?, &name("self_attn.o_proj"))?)?;
        let h = norm(&x, &name("post_attention_layernorm"))?;
        let inner =
            (linear(&h, &name("mlp.gate_proj"))?.silu()? * linear(&h, &name("mlp.up_proj"))?)?;
        x = (&x + linear(&inner, &name("mlp.down_proj"))?)?;
    }
    let output = if model.is_tied { "model.embed_tokens" } else { "lm_head" };
    log_softmax(&linear(&norm(&x, "model.norm")?, output)?)?.to_vec2()
}

#[tokio::test]
async fn log_probabilities_match_in_every_precision_and_layout() {
    let base = Tiny::default();
    // The KV cache is bf16 whatever the weights are, and bf16 weights round activations too.
    for (model, tolerance) in [
        (base, 0.04),
        (Tiny { is_tied: true, kv_heads: 4, shards: 3, ..base }, 0.04),
        (Tiny { dtype: DType::F16, kv_heads: 1, head_dim: 24, ..base }, 0.015),
        (
            Tiny { dtype: DType::F32, hidden_size: 37, intermediate_size: 51, shards: 2, ..base },
            0.015,
        ),
    ] {
        let folder = model.write();
        let loaded = load_models(cpu(), folder.path(), Draft::None).await;
        let cluster = Cluster::of(&loaded, SETTINGS, &[Role::Prefill, Role::Decode]).await;
        let mut tokens: Vec<u32> = (0..120).map(|i| i * i % 97).collect();
        let request = GenerateRequest { top_logprobs: 10, ..sampled(ids(tokens.clone()), 30, 1) };
        let answer = cluster.client.generate(request).await.tokens;
        tokens.extend(answer.iter().map(|token| token.id));

        let mean_error = |reference: Vec<Vec<f32>>| {
            let rows = answer.iter().zip(&reference[119..]);
            let errors = rows
                .flat_map(|(t, row)| t.top.iter().map(|r| (r.logprob - row[r.id as usize]).abs()));
            errors.sum::<f32>() / 300.0
        };
        let error = mean_error(forward(&model, &tokens).unwrap());
        assert!(error > 0.0 && error < tolerance, "{error} for {model:?}");
        tokens.swap(100, 101);
        let wrong = mean_error(forward(&model, &tokens).unwrap());
        assert!(wrong > tolerance, "swapping two distant tokens moves it by only {wrong}");
        let reported = answer.iter().flat_map(|token| token.top.iter().chain([token]));
        assert!(
            reported.into_iter().all(|token| (token.id as usize) < VOCAB),
            "padding was sampled"
        );
    }
}

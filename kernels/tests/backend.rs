//! The CPU backend against the reference, and sampling against the softmax.

use tandem_domain::{BlockId, Blocks, Digest, NoiseKey, Sampled, Sampler, Sampling, TokenId};
use tandem_kernels::cpu::{Cpu, Isa, own_scheme};
use tandem_kernels::quant::Code;
use tandem_kernels::{ARITHMETIC_VERSION, Batch, Device, Dtype, Feed, Format, Heads, HostMatrix};
use tandem_kernels::{KvShape, Ops, conformance};

#[test]
fn every_instruction_set_and_thread_count_equals_the_reference_bit_for_bit() {
    for isa in Isa::available() {
        for threads in [1, 3] {
            let cpu = Cpu::new(threads, isa).unwrap();
            let checked =
                conformance::check(&cpu, 0.0).and(conformance::check_quantized(&cpu, 0.0));
            checked.unwrap_or_else(|e| panic!("{}: {e}", cpu.describe()));
        }
    }
}

/// If this fails, results have changed: raise `ARITHMETIC_VERSION` along with the digest.
#[test]
fn the_arithmetic_version_pins_these_bits() {
    let cpu = Cpu::new(2, Isa::best()).unwrap();
    let digests = [
        conformance::outputs,
        conformance::quantized_outputs,
        conformance::expert_outputs,
        conformance::five_bit_outputs,
        conformance::logprobs_outputs,
        conformance::recurrent_outputs,
    ]
    .map(|outputs| outputs(&cpu))
    .map(|outputs| {
        Digest::of("golden", outputs.unwrap().iter().map(|x| x.to_le_bytes())).to_string()
    });
    assert_eq!(
        (ARITHMETIC_VERSION, &*digests.join(" ")),
        (
            2,
            "1d4309456fa70c55efe13e55197c61b9 17496ffe562b2eb0950a4e4546417aa1 \
             0f33cb5cd1a94d733291cb6af4aaae6b e8a7b92d9316eb8ff2c76aa63dc8afd9 \
             827a25a778d41dcf70bffc7fe5fddde4 329a8a4c79c41ad44dcb433dd09ab6aa"
        )
    );
}

#[test]
fn it_pins_those_of_latent_attention_too() {
    let outputs = conformance::latent_outputs(&Cpu::new(2, Isa::best()).unwrap()).unwrap();
    let digest = Digest::of("golden", outputs.iter().map(|x| x.to_le_bytes()));
    assert_eq!((ARITHMETIC_VERSION, &*digest.to_string()), (2, "02e281258f20ea449e4e7ba6eb9dda06"));
}

/// The same holds for this digest, since the quantizer's bytes are part of a revision.
#[test]
fn quantizing_gives_the_same_bytes_everywhere_and_beats_plain_rounding() {
    let inputs = 200;
    let rng = &mut fastrand::Rng::with_seed(1);
    // About normal, with a row of zeros.
    let normal = |at| {
        if at < inputs { 0.0 } else { (0..12).map(|_| rng.i32(-500..=500) as f32 / 5e4).sum() }
    };
    let weights = Vec::<f32>::from_iter((0..70 * inputs).map(normal));
    let host = HostMatrix::new(Format::Plain(Dtype::F32), inputs, bytemuck::cast_slice(&weights));
    let mut all = Vec::new();
    let first = [(Code::U4, false), (Code::U6, false), (Code::U8, false), (Code::U8, true)];
    for (code, is_rotated) in first.into_iter().chain([(Code::U5, false), (Code::U5, true)]) {
        let scheme = own_scheme(code, is_rotated);
        let each = Isa::available()
            .into_iter()
            .zip(1..)
            .map(|(isa, threads)| Cpu::new(threads, isa).unwrap().quantize(host, scheme));
        let each = Vec::from_iter(each);
        assert!(each.iter().all(|rows| *rows == each[0]));
        let decoded =
            each[0].chunks(scheme.row_bytes(inputs)).flat_map(|row| scheme.decode(row, inputs));
        let error: f32 = decoded.zip(&weights).map(|(got, want)| (got - want).powi(2)).sum();
        // Rounding to even steps errs by a twelfth of a step's square.
        let step = |block: &[f32]| {
            block.iter().fold(0.0, |most, x| x.abs().max(most)) / f32::from(code.middle())
        };
        let plain: f32 = weights.chunks(32).map(|block| 32.0 * step(block).powi(2) / 12.0).sum();
        println!("{scheme:?}: {}", error / plain);
        assert!(error < 0.95 * plain, "{scheme:?}: {error} against {plain}");
        all.extend(each.into_iter().take(1));
    }
    let five_bits = all.split_off(first.len());
    assert_eq!(
        [all, five_bits].map(|bytes| Digest::of("golden", bytes).to_string()),
        ["bb799364689c9bec492e21f3a4fcb834", "8b4c5d6df20a41f2316b35c2c08a301b"]
    );
}

#[test]
fn what_is_not_finite_stays_so_when_it_is_quantized() {
    let cpu = Cpu::new(1, Isa::best()).unwrap();
    let schemes = [own_scheme(Code::U4, false), own_scheme(Code::U8, true)];
    for (scheme, bad) in
        schemes.into_iter().flat_map(|scheme| [(scheme, f32::NAN), (scheme, f32::INFINITY)])
    {
        let mut values = [1.0; 80];
        values[45] = bad;
        let host = HostMatrix::new(Format::Plain(Dtype::F32), 40, bytemuck::cast_slice(&values));
        let rows = cpu.quantize(host, scheme);
        let weight = cpu.matrix(&[HostMatrix::new(Format::Quantized(scheme), 40, &rows)]).unwrap();
        let mut out = cpu.rows(2, 2).unwrap();
        cpu.gemm(&cpu.upload(&values, 40).unwrap(), &weight, &mut out);
        let finite = cpu.download(&out).unwrap().into_iter().map(f32::is_finite);
        assert!(finite.eq([true, false, false, false]));
    }
}

/// Draws `count` tokens from `logits`, a thousand positions at most to each key.
fn sample_many(logits: &[f32], sampling: Sampling, count: usize) -> Vec<Sampled> {
    let cpu = Cpu::new(2, Isa::best()).unwrap();
    let rows = count.min((4_000_000 / logits.len()).min(1000));
    let table: Vec<_> = (0..64).map(BlockId).collect();
    let shape = KvShape { layers: 1, heads: Heads { query: 1, kv: 1, dim: 2 }, blocks: Blocks(64) };
    let mut step = cpu.step(rows, rows, shape).unwrap();
    let mut sampled = cpu.sampled_tokens(rows).unwrap();
    let repeated = cpu.upload(&logits.repeat(rows), logits.len()).unwrap();
    let keys = (0..).map(|seed| NoiseKey::new(seed, 0, &[]));
    let sampled = keys.flat_map(|key| {
        let mut batch = Batch::default();
        batch.push(0, vec![Feed::Token(TokenId(0)); rows], &table);
        batch.sample(Sampler { sampling, key, ..Sampler::GREEDY }, 0..rows);
        cpu.stage(&batch, &mut step);
        cpu.sample(&repeated, logits.len(), &step, &mut sampled);
        cpu.read_sampled(&sampled, rows).unwrap()
    });
    sampled.take(count).collect()
}

/// Whether the counts pass Pearson's test against `weights` at a significance of 0.001.
fn fits(sampled: &[Sampled], weights: &[f64]) -> bool {
    let total: f64 = weights.iter().sum();
    let mut counts = vec![0.0; weights.len()];
    sampled.iter().for_each(|pick| counts[pick.token.0 as usize] += 1.0);
    let state_slots = counts.iter().zip(weights).filter(|(count, weight)| **count + **weight > 0.0);
    let expected =
        state_slots.map(|(count, weight)| (count, weight / total * sampled.len() as f64));
    let terms: Vec<f64> = expected.map(|(count, want)| (count - want).powi(2) / want).collect();
    // The Wilson-Hilferty approximation of the chi-square quantile.
    let freedom = (terms.len() - 1) as f64;
    let spread = 2.0 / (9.0 * freedom);
    terms.iter().sum::<f64>() < freedom * (1.0 - spread + 3.09 * spread.sqrt()).powi(3)
}

#[test]
fn sampled_tokens_pass_a_chi_square_test_against_the_softmax() {
    let logits: Vec<f32> = (0..40).map(|i| 2.0 - 0.1 * i as f32).collect();
    let softmax = |temperature: f64, kept: usize| -> Vec<f64> {
        let weight = |i: usize| (f64::from(logits[i]) / temperature).exp();
        (0..40).map(|i| if i < kept { weight(i) } else { 0.0 }).collect()
    };
    let plain = Sampling { temperature: 1.0, ..Sampling::GREEDY };
    // Each token is e^-0.1 times as likely as the one before, which gives these cuts.
    for (sampling, kept) in [
        (plain, 40),
        (Sampling { temperature: 0.7, ..plain }, 40),
        (Sampling { top_k: 9, ..plain }, 9),
        (Sampling { top_p: 0.8, ..plain }, 16),
        (Sampling { min_p: 0.25, ..plain }, 14),
        (Sampling { temperature: 2.0, top_k: 20, top_p: 0.5, min_p: 0.1 }, 8),
    ] {
        let sampled = sample_many(&logits, sampling, 200_000);
        let temperature = f64::from(sampling.temperature);
        assert!(fits(&sampled, &softmax(temperature, kept)), "{sampling:?}");
        assert!(!fits(&sampled, &softmax(temperature * 1.5, kept)), "the test has no power");
    }
}

#[test]
fn a_large_vocabulary_gives_its_tail_the_right_share_and_never_an_impossible_token() {
    // Token 0 has probability 0.9, the odd ones share 0.1, and the rest have next to none.
    let rare = (0.1f32 / 0.9 / 24_576.0).ln();
    let logit = |id: usize| if id == 0 { 0.0 } else { [-60.0, rare][id % 2] };
    let logits: Vec<f32> = (0..49_152).map(logit).collect();
    let mut sampled =
        sample_many(&logits, Sampling { temperature: 1.0, ..Sampling::GREEDY }, 10_000);
    for pick in &mut sampled {
        pick.token.0 = if pick.token.0 == 0 { 0 } else { 2 - pick.token.0 % 2 };
    }
    assert!(fits(&sampled, &[0.9, 0.1, 0.0]));
}

#[test]
fn logits_that_are_not_finite_are_reported_instead_of_sampled() {
    for bad in [f32::NAN, f32::INFINITY] {
        assert!(sample_many(&[1.0, bad, 0.0], Sampling::GREEDY, 1)[0].logprob.is_nan());
    }
}

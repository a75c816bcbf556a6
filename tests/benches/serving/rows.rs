//! Steps of a few rows, against the larger of the time to read the weights and the time for their arithmetic.

use std::path::Path;
use std::time::Instant;

use tandem_checkpoint::Quantize;
use tandem_domain::TokenId;
use tandem_kernels::cpu::Cpu;
use tandem_kernels::cpu::probe::BandwidthProbe;
use tandem_tests::REAL_MODEL as DRAFT;

use crate::TARGET;
use crate::bare::Bare;
use crate::report::{Report, Target};

const CONTEXT: usize = 128;
const ROWS: [usize; 9] = [1, 2, 3, 4, 5, 6, 8, 12, 16];
/// A step of so many rows is bound by its arithmetic, and gives that of one row.
const MANY_ROWS: usize = 48;
/// A step may take so many times its bound.
const NEAR: f64 = 1.3;

/// The seconds of a pass of so many rows, each of which samples.
pub fn time_pass(model: &mut Bare, rows: usize) -> anyhow::Result<f64> {
    let began = Instant::now();
    model.step(&[TokenId(100); 2 * CONTEXT], CONTEXT..CONTEXT + rows, [1, rows])?;
    Ok(began.elapsed().as_secs_f64())
}

pub async fn run(
    cpu: &Cpu,
    probe: &BandwidthProbe,
    rounds: u32,
    report: &mut Report,
) -> anyhow::Result<()> {
    for (name, quantize, rows) in [
        (TARGET, None, &ROWS[..]),
        (TARGET, Some(Quantize::Int8), &ROWS),
        (TARGET, Some(Quantize::Int4), &ROWS),
        (DRAFT, Some(Quantize::Int8), &ROWS[..2]),
        (DRAFT, Some(Quantize::Int5), &ROWS[..2]),
    ] {
        let mut model = Bare::load(cpu, Path::new(name), quantize, 2 * CONTEXT).await?;
        let mut reading = Vec::new();
        let mut arithmetic = Vec::new();
        let mut seconds = vec![Vec::new(); rows.len()];
        for _ in 0..rounds {
            arithmetic.push(time_pass(&mut model, MANY_ROWS)? / MANY_ROWS as f64);
            reading.push(model.checkpoint.weight_bytes as f64 / probe.measure(cpu));
            for (rows, seconds) in rows.iter().zip(&mut seconds) {
                seconds.push(time_pass(&mut model, *rows)?);
            }
        }
        let precision = quantize.map_or("bf16".into(), |bits| format!("{bits:?}").to_lowercase());
        println!("{name} in {precision}, {rounds} rounds");
        report.line("reading the weights, ms", reading.iter().map(|time| time * 1e3), Target::None);
        report.line(
            "a row's arithmetic, ms",
            arithmetic.iter().map(|time| time * 1e3),
            Target::None,
        );
        for (rows, seconds) in rows.iter().zip(&seconds) {
            let bounds = reading
                .iter()
                .zip(&arithmetic)
                .map(|(reading, row)| reading.max(row * *rows as f64));
            report.line(
                &format!("{rows} rows, ms"),
                seconds.iter().map(|time| time * 1e3),
                Target::None,
            );
            let ratios = seconds.iter().zip(bounds).map(|(time, bound)| time / bound);
            report.line("  over the larger of the two", ratios, Target::AtMost(NEAR));
        }
    }
    Ok(())
}

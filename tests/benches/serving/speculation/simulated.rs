//! The adaptive draft's margins in the simulator, at every load.

use std::path::Path;

use tandem_sim::{Device, Matrices, Profile, Shard};
use tandem_tests::margins::{LENGTHS, Margins, profiles};

use super::AXES;
use crate::plot;
use crate::report::{Report, Target};

pub fn run(plots: Option<&Path>, report: &mut Report) -> anyhow::Result<()> {
    println!("Simulated, one stream of an 8B model on an H100: auto / no draft");
    let in_int8 = |shard: Shard| Shard {
        dense: Matrices { bytes: shard.dense.values * 8.5 / 8.0, ..shard.dense },
        ..shard
    };
    // EAGLE-3's draft for Llama 3.1 8B: one of its layers, the fusion of states, and logits for 32,000 tokens.
    let eagle =
        Shard { layers: 1, query_size: 4096.0, kv_bytes_per_token: 4096, ..Shard::dense(0.43e9) };
    for (name, draft, target) in [
        ("a draft of EAGLE-3's shape in int8", eagle, Target::AtLeast(3.0)),
        ("a 1B draft in int8", Shard::dense(1e9), Target::None),
    ] {
        let profile = Profile::stated(&Device::H100, &Shard::dense(8e9), Some(&in_int8(draft)));
        let margins = Margins::of(&profile.expect("both fit"), 1);
        report.line(name, [margins.adaptive], target);
        report.line(
            "  the best chain of a fixed length",
            [margins.adaptive / margins.over_fixed()],
            Target::None,
        );
    }
    for profile in profiles() {
        let streams = (1..=64).chain((80..=512).step_by(16));
        let all =
            Vec::from_iter(streams.map(|streams| (streams as f64, Margins::of(&profile, streams))));
        println!("Simulated, {}: the worst from 1 to 512 streams", profile.device);
        let worst =
            |of: fn(&Margins) -> f64| all.iter().map(|(_, margins)| of(margins)).reduce(f64::min);
        report.line("auto / no draft", worst(|margins| margins.adaptive), Target::AtLeast(0.97));
        report.line(
            "auto, never right / no draft",
            worst(|margins| margins.useless),
            Target::AtLeast(0.97),
        );
        report.line(
            "auto / the best fixed length",
            worst(Margins::over_fixed),
            Target::AtLeast(0.95),
        );
        if profile.device.starts_with("H100") {
            let curve = |of: &dyn Fn(&Margins) -> f64| {
                all.iter().map(|(streams, margins)| (*streams, of(margins))).collect()
            };
            let mut curves = vec![
                ("auto".into(), curve(&|m| m.adaptive)),
                ("auto, never right".into(), curve(&|m| m.useless)),
            ];
            curves.extend(
                [0, 2, 4].map(|index| {
                    (format!("fixed at {}", LENGTHS[index]), curve(&|m| m.fixed[index]))
                }),
            );
            plot::write(
                plots,
                "speed-up-h100.svg",
                "Simulated: 8B with a 1B draft on an H100",
                AXES,
                &curves,
            )?;
        }
    }
    Ok(())
}

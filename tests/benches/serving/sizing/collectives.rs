//! The share of a 70B's step that collectives take, by the planner's cost model.

use tandem_loadtest::plan::Combining;
use tandem_sim::{Device, Roofline};

use super::{Options, models};

const RANKS: usize = 8;
const ROWS: [usize; 3] = [1, 64, 2048];

pub fn run(options: &Options) {
    let device = &options.device(Device::H100);
    let mut model = models::llama_70b();
    println!(
        "Simulated, {} on {RANKS} × {}: collectives in a pass without attention",
        model.name(),
        device.name
    );
    for combining in [Combining::Gather, Combining::Tandem, Combining::AllReduce] {
        model.combining = combining;
        let roofline = Roofline { device, shard: &model.shard(RANKS) };
        for rows in ROWS {
            let collectives = roofline.collective_seconds(rows);
            let pass = roofline.pass_seconds(rows);
            println!(
                "  {combining:?}, {rows} rows: {:.2} of {:.2} ms, {:.0}%",
                1e3 * collectives,
                1e3 * pass,
                100.0 * collectives / pass
            );
        }
    }
}

//! Large models on simulated GPUs: collectives, published measurements, and goodput.

pub mod collectives;
pub mod goodput;
mod highest_rate;
mod models;
mod panels;
pub mod published;
pub mod roles;
mod sources;
pub mod tier_hits;

#[derive(clap::Args)]
#[group(id = "sizing")]
pub struct Options {
    /// One share of every data-sheet peak [default: 0.5 in `published`; the planner's estimates elsewhere]
    #[arg(long, value_parser = tandem_loadtest::units::share)]
    pub efficiency: Option<f64>,
    /// The models of `goodput`, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', value_parser = goodput::SUBJECTS.map(|subject| subject.name))]
    pub sizes: Vec<String>,
}

impl Options {
    fn device(&self, sheet: tandem_sim::Device) -> tandem_sim::Device {
        let efficiency = self.efficiency.map_or(sheet.efficiency, tandem_sim::Efficiency::uniform);
        tandem_sim::Device { efficiency, ..sheet }
    }
}

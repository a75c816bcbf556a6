//! Opens the devices for `--tensor-parallel`, or refuses it before any weights are fetched.

use anyhow::bail;
use tandem_checkpoint::{ModelSpec, Outline, Sharding, alternatives, quiet};

use crate::devices::{self, Devices, TooFewGpus};
use crate::flags::Models;
use crate::load::DEFAULT_MODEL;

/// The model's architecture, if its config alone can be had. Otherwise opening the checkpoint says what is
/// wrong, with the width too.
async fn outline(args: &Models) -> Option<ModelSpec> {
    if args.hub_revision.is_some() {
        return None;
    }
    let name = args.model.as_deref().unwrap_or(DEFAULT_MODEL);
    Outline::open(name, &quiet()).await.ok().map(|outline| outline.spec)
}

/// Opens the devices of at most `nodes` nodes. For `auto` it also says which it chose and why.
pub async fn open_devices(
    args: &Models,
    nodes: usize,
) -> anyhow::Result<(Devices, Option<String>)> {
    let width = args.tensor_parallel;
    let opened = devices::open_groups(&args.hardware, nodes, width);
    if width == 1 {
        return opened;
    }
    let Some(spec) = outline(args).await else { return opened };
    match &opened {
        Err(error) => {
            let Some(too_few) = error.downcast_ref::<TooFewGpus>() else { return opened };
            let mut widths = Sharding::on_gpus(&spec, width).widths(&spec);
            widths.retain(|width| *width <= too_few.alike);
            bail!(
                "{too_few}; with these, the model takes --tensor-parallel {}",
                alternatives(&widths)
            );
        }
        Ok((devices, _)) => {
            let sharding = match devices {
                Devices::Cpu(_) => Sharding::gathered(width),
                Devices::Gpus(_) => Sharding::on_gpus(&spec, width),
            };
            sharding.check_target(args.model.as_deref().unwrap_or(DEFAULT_MODEL), &spec)?;
        }
    }
    opened
}

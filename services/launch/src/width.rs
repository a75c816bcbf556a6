//! Opens the devices for `--tensor-parallel`, or refuses it by the model's config, before any weights are loaded.

use anyhow::bail;
use tandem_checkpoint::{ModelSpec, Outline, Sharding, alternatives, quiet};
use tandem_kernels::cuda::nccl;

use crate::devices::{self, Devices, TooFewGpus};
use crate::flags::Models;
use crate::models::DEFAULT_MODEL;

/// The model's architecture, if its config alone can be had. Otherwise opening the checkpoint says what is
/// wrong, with the width too.
async fn outline(name: &str, hub_revision: Option<&str>) -> Option<ModelSpec> {
    let outline = Outline::open_at(name, hub_revision, &quiet()).await;
    outline.ok().map(|outline| outline.spec)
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
    if let Ok((Devices::Gpus(_), _)) = opened {
        nccl::for_ranks()?;
    }
    let name = args.model.as_deref().unwrap_or(DEFAULT_MODEL);
    let Some(spec) = outline(name, args.hub_revision.as_deref()).await else { return opened };
    match &opened {
        Err(error) => {
            let Some(too_few) = error.downcast_ref::<TooFewGpus>() else { return opened };
            let mut widths = Sharding::on_gpus(&spec, width).widths(&spec);
            widths.retain(|width| *width <= too_few.alike);
            let widths = alternatives(&widths);
            let is_listed = args.hardware.device.len() > 1;
            let how = if is_listed { ", if --device lists as many alike" } else { "" };
            bail!("{too_few}; with these, the model takes --tensor-parallel {widths}{how}");
        }
        Ok((devices, _)) => {
            let sharding = match devices {
                Devices::Cpu(_) => Sharding::gathered(width),
                Devices::Gpus(_) => Sharding::on_gpus(&spec, width),
            };
            sharding.check_target(name, &spec)?;
        }
    }
    opened
}

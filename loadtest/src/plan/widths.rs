//! The nodes that a plan may be made of: for each role, a profile for each width.

use clap::{Args, value_parser};
use serde::Serialize;
use tandem_domain::{BLOCK_TOKENS, Blocks, DEFAULT_STEP_TOKENS};
use tandem_kernels::MAX_RANKS;
use tandem_sim::{Device, Profile, Profiles, Setup};

use super::Model;
use crate::units::number;
use crate::{Error, Result};

const SEARCHED: [usize; 4] = [1, 2, 4, 8];

/// The ranks in a node of each role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Widths {
    pub prefill: usize,
    pub decode: usize,
}

impl Widths {
    /// The GPUs in all the nodes of a `setup`.
    pub fn gpus(self, setup: &Setup) -> usize {
        self.prefill * setup.prefill_nodes + self.decode * setup.decode_nodes
    }
}

/// The widths that are not to be searched, as flags.
#[derive(Args, Clone, Copy, Debug, Default)]
#[command(next_help_heading = "Cluster")]
pub struct FixedWidths {
    /// GPUs in each node [default: the best of 1, 2, 4 and 8 for each role; with --decode, the fewest that hold a full context]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_RANKS as i64))]
    pub tensor_parallel: Option<u8>,
    /// GPUs in each prefill node [default: --tensor-parallel]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_RANKS as i64))]
    pub prefill_tensor_parallel: Option<u8>,
    /// GPUs in each decode node [default: --tensor-parallel]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_RANKS as i64))]
    pub decode_tensor_parallel: Option<u8>,
}

impl FixedWidths {
    fn prefill(self) -> Option<usize> {
        self.prefill_tensor_parallel.or(self.tensor_parallel).map(usize::from)
    }

    fn decode(self) -> Option<usize> {
        self.decode_tensor_parallel.or(self.tensor_parallel).map(usize::from)
    }
}

/// Models on a kind of device that is not at hand.
#[derive(Clone, Copy)]
pub struct Stated<'a> {
    /// Each rank has one.
    pub device: &'a Device,
    /// The model whose tokens are served.
    pub target: &'a Model,
    /// The one that drafts them.
    pub draft: Option<&'a Model>,
}

fn listed(widths: impl Iterator<Item = usize>) -> String {
    Vec::from_iter(widths.map(|width| width.to_string())).join(", ")
}

impl Stated<'_> {
    /// The model that so many ranks cannot split, if there is one.
    fn undivided(&self, ranks: usize) -> Option<&Model> {
        let target = Some(self.target).filter(|target| !target.allows(ranks));
        target.or(self.draft.filter(|draft| !draft.allows_as_draft(ranks)))
    }

    /// A node of so many ranks, if they can split the models and have room for the target and some KV.
    pub fn profile(self, ranks: usize) -> Option<Profile> {
        let target = self.undivided(ranks).is_none().then(|| self.target.shard(ranks))?;
        let draft = self.draft.map(|draft| draft.shard(ranks));
        let profile = Profile::stated(self.device, &target, draft.as_ref())?;
        Some(profile)
            .filter(|profile| profile.pool_tokens(false, DEFAULT_STEP_TOKENS) >= BLOCK_TOKENS)
    }

    /// Says why there is no node of so many ranks, and what would work.
    fn refusal(self, ranks: usize) -> Error {
        let Self { device, target, .. } = self;
        let cause = if let Some(model) = self.undivided(ranks) {
            format!("a width of {ranks} does not divide the heads of {}", model.name())
        } else {
            let shard = target.shard(ranks);
            format!(
                "{} and its KV do not fit on {ranks} × {}: weights take {} GB and buffers {} GB of the {} GB in each",
                target.name(),
                device.name,
                number(shard.weight_bytes / 1e9),
                number(
                    (shard.model_bytes() - shard.weight_bytes + shard.buffers.process_bytes) / 1e9
                ),
                number(device.memory / 1e9),
            )
        };
        let working = listed((1..=MAX_RANKS).filter(|ranks| self.profile(*ranks).is_some()));
        Error(if working.is_empty() {
            format!(
                "{cause}, and no width up to {MAX_RANKS} works; use --quantize, a larger device or a smaller model"
            )
        } else {
            format!("{cause}; give --tensor-parallel one of the widths that work: {working}")
        })
    }

    fn profiles(self, fixed: Option<usize>) -> Result<Vec<Profile>> {
        let widths = fixed.map_or(SEARCHED.into(), |ranks| vec![ranks]);
        let profiles = Vec::from_iter(widths.iter().filter_map(|ranks| self.profile(*ranks)));
        if profiles.is_empty() {
            let widest = widths.iter().rfind(|ranks| self.undivided(**ranks).is_none());
            return Err(self.refusal(*widest.unwrap_or(&widths[0])));
        }
        let unusable =
            |cause| Error(format!("the stated figures are not usable: {cause}; correct them"));
        profiles.iter().try_for_each(Profile::check).map_err(unusable)?;
        Ok(profiles)
    }
}

/// Whether a node's KV pool has room for a request of so many `tokens`, or else for a full context.
pub fn holds(profile: &Profile, tokens: usize, setup: &Setup) -> bool {
    let pool = profile.pool_tokens(setup.draft_tokens > 0, setup.max_step_tokens);
    Blocks::filled_by(pool).tokens() >= tokens.min(profile.context)
}

/// For each role, at least one profile, from the narrowest up.
#[derive(Clone, Debug)]
pub struct NodeChoices {
    pub(super) prefill: Vec<Profile>,
    pub(super) decode: Vec<Profile>,
    /// What each GPU copies from the host's memory in a second.
    pub(super) host_copy_rate: f64,
}

impl NodeChoices {
    /// Only nodes like the one that was measured.
    pub fn measured(profile: Profile, fixed: FixedWidths) -> Result<Self> {
        let ranks = profile.ranks.count;
        if [fixed.prefill(), fixed.decode()].into_iter().flatten().any(|width| width != ranks) {
            return Err(Error(format!(
                "the profile has the costs of width {ranks} only; remove --tensor-parallel, or give --gpu and --model instead"
            )));
        }
        // A profile does not time its device's link, so the slower kind stands in.
        let host_copy_rate = Device::A100.host_copy_rate();
        Ok(Self { prefill: vec![profile.clone()], decode: vec![profile], host_copy_rate })
    }

    /// Nodes of each width that works, unless the width is `fixed`.
    pub fn stated(stated: Stated<'_>, fixed: FixedWidths) -> Result<Self> {
        let prefill = stated.profiles(fixed.prefill())?;
        let decode = stated.profiles(fixed.decode())?;
        Ok(Self { prefill, decode, host_copy_rate: stated.device.host_copy_rate() })
    }

    /// Only the nodes whose KV pools hold so many `tokens` with this `setup`, if each role has any.
    pub(super) fn holding(&self, tokens: usize, setup: &Setup) -> Option<Self> {
        let keep = |profiles: &[Profile]| {
            let kept = profiles.iter().filter(|profile| holds(profile, tokens, setup));
            Some(Vec::from_iter(kept.cloned())).filter(|kept| !kept.is_empty())
        };
        Some(Self { prefill: keep(&self.prefill)?, decode: keep(&self.decode)?, ..*self })
    }

    /// The most tokens in a request that the model and the largest nodes take.
    pub fn context(&self) -> usize {
        let most = |profiles: &[Profile]| {
            let pool = |profile: &Profile| profile.pool_tokens(false, DEFAULT_STEP_TOKENS);
            profiles.iter().map(|profile| profile.context.min(pool(profile))).fold(0, usize::max)
        };
        most(&self.prefill).min(most(&self.decode))
    }

    /// Every pair of widths.
    pub fn pairs(&self) -> impl Iterator<Item = Widths> {
        self.prefill.iter().flat_map(|prefill| {
            let prefill = prefill.ranks.count;
            self.decode.iter().map(move |decode| Widths { prefill, decode: decode.ranks.count })
        })
    }

    /// The profiles of one of the [pairs](Self::pairs).
    pub fn profiles(&self, widths: Widths) -> Profiles<'_> {
        fn of(profiles: &[Profile], ranks: usize) -> &Profile {
            let found = profiles.iter().find(|profile| profile.ranks.count == ranks);
            found.expect("the width is a choice")
        }
        Profiles {
            prefill: of(&self.prefill, widths.prefill),
            decode: of(&self.decode, widths.decode),
        }
    }

    fn choose(&self, choose: impl Fn(&[Profile]) -> Option<&Profile>) -> Widths {
        let width = |profiles| choose(profiles).expect("there is a choice").ranks.count;
        Widths { prefill: width(&self.prefill), decode: width(&self.decode) }
    }

    /// The narrowest nodes that hold a full context, or else the widest.
    pub fn narrowest_for_context(&self) -> Widths {
        let holds_context =
            |profile: &&Profile| profile.pool_tokens(true, DEFAULT_STEP_TOKENS) >= profile.context;
        self.choose(|profiles| profiles.iter().find(holds_context).or(profiles.last()))
    }

    /// The nodes with the shortest steps. Collectives can make a small model slower on more ranks.
    pub(super) fn fastest(&self) -> Widths {
        let step = |profile: &Profile| profile.target.loaded_step();
        self.choose(|profiles| profiles.iter().min_by(|a, b| step(a).total_cmp(&step(b))))
    }
}

//! The flags that bound the search, and the node settings that they leave to try.

use clap::{Args, value_parser};
use tandem_domain::{DEFAULT_DRAFT_SHARE, DEFAULT_STEP_TOKENS};
use tandem_sim::Setup;

use super::search::Candidate;
use super::tiers::TierOptions;
use super::{FixedWidths, NodeChoices};
use crate::record::Targets;
use crate::units::positive;
use crate::{Error, Result};

const DRAFTS: [usize; 4] = [0, 1, 3, 5];
const STEP_SIZES: [usize; 3] = [DEFAULT_STEP_TOKENS, 128, LARGEST_STEP];
const LARGEST_STEP: usize = 2048;
/// What `--accept-length` is measured with, which is the default of a node.
const USUAL_DRAFT: i32 = 5;

/// The clusters to consider, as flags.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Cluster")]
#[group(id = "cluster")]
pub struct Options {
    /// Split exactly this many nodes [default: those with the fewest GPUs that meet the targets]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024), conflicts_with_all = ["prefill", "decode"])]
    pub nodes: Option<u16>,
    /// The most nodes to consider
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u16).range(1..=1024))]
    pub max_nodes: u16,
    /// With --decode, predict this one cluster
    #[arg(long, value_name = "N", requires = "decode", value_parser = value_parser!(u16).range(..=1024))]
    pub prefill: Option<u16>,
    /// See --prefill
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub decode: Option<u16>,
    #[command(flatten)]
    #[allow(missing_docs, reason = "a comment here would become help text")]
    pub widths: FixedWidths,
    /// Tokens to draft in a step; 0 for no draft [default: the best of 0, 1, 3 and 5; 5 with --decode]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=64))]
    pub draft_tokens: Option<u16>,
    /// The most tokens in a step [default: the best of 128, 512, 2048 and fitting --gap-target; 512 with --decode]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=65_536))]
    pub max_step_tokens: Option<u32>,
    /// Try only a router that has --gap-target, to which nodes fit their prefill chunks
    #[arg(long, requires = "gap")]
    pub fit_chunks: bool,
    /// The accept length on this traffic with --draft-tokens 5, as `tandem loadtest` reports it
    #[arg(long, value_name = "F", default_value_t = 3.0, value_parser = positive)]
    pub accept_length: f64,
    /// What each GPU can send or receive in a handoff, in Gbit/s
    #[arg(long, value_name = "F", default_value_t = 100.0, value_parser = positive)]
    pub link_gbits: f64,
    #[command(flatten)]
    #[allow(missing_docs, reason = "a comment here would become help text")]
    pub tiers: TierOptions,
}

/// The chance for each drafted token that gives this accept length.
fn acceptance(accept_length: f64) -> f64 {
    let length = |chance: f64| (0..=USUAL_DRAFT).map(|drafted| chance.powi(drafted)).sum::<f64>();
    (0..=1000)
        .map(|step| f64::from(step) / 1000.0)
        .find(|chance| length(*chance) >= accept_length)
        .unwrap_or(1.0)
}

/// The most tokens in a step, each with any gap target that chunks are fitted to.
fn step_sizes(options: &Options, targets: Targets) -> Vec<(usize, Option<f64>)> {
    let given = options.max_step_tokens.map(|tokens| tokens as usize);
    if options.fit_chunks {
        return vec![(given.unwrap_or(LARGEST_STEP), targets.gap)];
    }
    if given.is_some() || options.decode.is_some() {
        return vec![(given.unwrap_or(DEFAULT_STEP_TOKENS), None)];
    }
    let fitted = targets.gap.map(|gap| (LARGEST_STEP, Some(gap)));
    STEP_SIZES.into_iter().map(|step| (step, None)).chain(fitted).collect()
}

/// Each draft length with each way to size steps. The numbers and widths of nodes are still to be chosen.
pub fn variants(
    options: &Options,
    choices: &NodeChoices,
    targets: Targets,
) -> Result<Vec<Candidate>> {
    let widths = choices.fastest();
    let profile = choices.profiles(widths).decode;
    let drafts = match (options.draft_tokens, &profile.draft) {
        (Some(1..), None) => {
            return Err(Error(
                "there is no draft model; give --draft, --draft-size or a profile with one, or remove --draft-tokens".into(),
            ));
        }
        (Some(tokens), _) => vec![tokens.into()],
        (None, None) => vec![0],
        (None, Some(_)) if options.decode.is_some() => vec![USUAL_DRAFT as usize],
        (None, Some(_)) => DRAFTS.into(),
    };
    if !(1.0..=f64::from(USUAL_DRAFT + 1)).contains(&options.accept_length) {
        return Err(Error(
            "--accept-length has to be from 1 to 6, as it is with five drafted tokens".into(),
        ));
    }
    let acceptance = acceptance(options.accept_length);
    let link_bytes_per_second = options.link_gbits * 1e9 / 8.0;
    let variant = |draft_tokens, max_step_tokens| Setup {
        prefill_nodes: 0,
        decode_nodes: 1,
        draft_tokens,
        is_adaptive: false,
        draft_time_share: DEFAULT_DRAFT_SHARE,
        max_step_tokens,
        acceptance,
        link_bytes_per_second,
        tiers: options.tiers.tiers(choices.host_copy_rate),
    };
    let mut variants = Vec::new();
    for (step, gap_target) in step_sizes(options, targets) {
        let candidate =
            |draft: &usize| Candidate { setup: variant(*draft, step), widths, gap_target };
        variants.extend(drafts.iter().map(candidate));
    }
    Ok(variants)
}

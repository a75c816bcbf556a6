//! Rotary position embeddings: their settings, and the table of angles.
//!
//! The functions are libm's pure-Rust ones, which agree on every platform.

use std::f64::consts::TAU;

use serde::Serialize;
use serde_json::Value;

use crate::config::{Flaw, positive};

/// How far each pair of a head's values turns with each position.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Rope {
    /// The base of the frequencies.
    theta: f64,
    /// What the slow frequencies are divided by, to stretch the context.
    factor: f64,
    /// The context before that.
    original: f64,
    stretch: Stretch,
    /// What each frequency is divided by besides, where a checkpoint lists that.
    pub(crate) divisors: Vec<f32>,
    /// The leading values of a head that turn, if not all do.
    pub(crate) partial_dim: Option<usize>,
}

/// Which frequencies count as slow. Bounds are in turns over the original context.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
enum Stretch {
    All,
    /// A blend that is linear in the turns.
    Llama3 {
        slow: f64,
        fast: f64,
    },
    /// A blend that is linear in the pair's index, with queries and keys scaled by `gain`.
    Yarn {
        slow: f64,
        fast: f64,
        truncates: bool,
        gain: f64,
    },
}

impl Rope {
    /// With no stretching.
    pub const fn plain(theta: f64) -> Self {
        Self {
            theta,
            factor: 1.0,
            original: 0.0,
            stretch: Stretch::All,
            divisors: Vec::new(),
            partial_dim: None,
        }
    }

    /// Reads a config whose `max_position_embeddings` is `context`, and whose heads have size `dim`.
    pub(crate) fn read(json: &Value, context: usize, dim: usize) -> Result<Self, Flaw> {
        let name = "partial_rotary_factor";
        let factor = positive(place_of(json, name), name, Some(1.0))?;
        let rotated = (dim as f64 * factor) as usize;
        if !(2..=dim).contains(&rotated) || !rotated.is_multiple_of(2) {
            let what = format!(
                "{name} = {factor} turns {rotated} of a head's {dim} values, not whole pairs"
            );
            return Err(Flaw::Inconsistent(what));
        }
        Ok(Self {
            partial_dim: (rotated < dim).then_some(rotated),
            ..Self::frequencies(json, context)?
        })
    }

    fn frequencies(json: &Value, context: usize) -> Result<Self, Flaw> {
        let places = [&json["rope_scaling"], &json["rope_parameters"]];
        let theta = positive(place_of(json, "rope_theta"), "rope_theta", Some(10_000.0))?;
        let is_set =
            |place: &&&Value| !place.is_null() && place.as_object().is_none_or(|o| !o.is_empty());
        let Some(rope) = places.iter().find(is_set) else { return Ok(Self::plain(theta)) };
        let kind = rope.get("rope_type").or(rope.get("type")).filter(|kind| !kind.is_null());
        let number = |name, default| positive(rope, name, default);
        let name = "original_max_position_embeddings";
        let original = positive(json, name, Some(number(name, Some(context as f64))?))?;
        let only_theta = rope.as_object().is_some_and(|o| {
            o.keys().all(|key| key == "rope_theta" || key == "partial_rotary_factor")
        });
        let (factor, stretch) = match kind.and_then(Value::as_str) {
            Some("default") => return Ok(Self::plain(theta)),
            None if only_theta => return Ok(Self::plain(theta)),
            Some("linear") => (number("factor", None)?, Stretch::All),
            Some("llama3") => {
                let slow = number("low_freq_factor", None)?;
                let fast = number("high_freq_factor", None)?;
                (number("factor", None)?, Stretch::Llama3 { slow, fast })
            }
            Some("yarn") => {
                let factor = number("factor", Some(context as f64 / original))?;
                (factor, yarn(rope, factor)?)
            }
            _ => {
                return Err(Flaw::Unsupported(format!(
                    "the RoPE scaling {}",
                    kind.unwrap_or(rope)
                )));
            }
        };
        Ok(Self { theta, factor, original, stretch, divisors: Vec::new(), partial_dim: None })
    }

    /// What latent attention multiplies its scores by besides, in the model whose config this was read from.
    pub(crate) fn softmax_gain(&self, json: &Value) -> f64 {
        let places = [&json["rope_scaling"], &json["rope_parameters"]];
        let weight = places.iter().find_map(|place| place["mscale_all_dim"].as_f64());
        let gain = yarn_gain(self.factor, weight.unwrap_or(0.0));
        gain * gain
    }

    /// The context that YaRN gives. Its users add it to a config and leave the old length there.
    pub(crate) fn stretched_context(&self) -> Option<usize> {
        matches!(self.stretch, Stretch::Yarn { .. })
            .then_some((self.original * self.factor) as usize)
    }

    /// Each position's cosines, then its sines. Frequencies and angles are rounded to fp32 as they
    /// were in training.
    pub fn angles(&self, dim: usize, positions: usize) -> Vec<f32> {
        let frequencies: Vec<f32> = (0..dim / 2).map(|pair| self.frequency(pair, dim)).collect();
        let gain = if let Stretch::Yarn { gain, .. } = self.stretch { gain as f32 } else { 1.0 };
        let mut table = Vec::with_capacity(positions * dim);
        for position in 0..positions {
            table.extend(frequencies.iter().map(|f| libm::cosf(position as f32 * f) * gain));
            table.extend(frequencies.iter().map(|f| libm::sinf(position as f32 * f) * gain));
        }
        table
    }

    fn frequency(&self, pair: usize, dim: usize) -> f32 {
        let plain = f64::from(1.0 / libm::pow(self.theta, (2 * pair) as f64 / dim as f64) as f32);
        let ramp =
            |x: f64, from: f64, to: f64| ((x - from) / (to - from).max(1e-3)).clamp(0.0, 1.0);
        let slowness = match self.stretch {
            Stretch::All => 1.0,
            Stretch::Llama3 { slow, fast } => 1.0 - ramp(self.original * plain / TAU, slow, fast),
            Stretch::Yarn { slow, fast, truncates, .. } => {
                let pair_with = |turns: f64| {
                    dim as f64 / 2.0 * libm::log(self.original / (turns * TAU))
                        / libm::log(self.theta)
                };
                let from = pair_with(fast);
                let to = pair_with(slow);
                let (from, to) = if truncates { (from.floor(), to.ceil()) } else { (from, to) };
                ramp(pair as f64, from.max(0.0), to.min(dim as f64 - 1.0))
            }
        };
        (plain * (1.0 - slowness) + plain / self.factor * slowness) as f32
            / self.divisors.get(pair).unwrap_or(&1.0)
    }
}

/// The object that has a setting: one of those for RoPE, or else the config itself.
pub(crate) fn place_of<'a>(json: &'a Value, name: &str) -> &'a Value {
    let places = [&json["rope_scaling"], &json["rope_parameters"]];
    places.into_iter().find(|place| !place[name].is_null()).unwrap_or(json)
}

/// YaRN's `mscale` for a context that is stretched by `factor`.
fn yarn_gain(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * libm::log(factor.max(1.0))
}

fn yarn(rope: &Value, factor: f64) -> Result<Stretch, Flaw> {
    let gain_at = |weight| yarn_gain(factor, weight);
    let weights =
        ["mscale", "mscale_all_dim"].map(|name| rope[name].as_f64().filter(|w| *w != 0.0));
    let gain = match weights {
        [Some(own), Some(all)] => gain_at(own) / gain_at(all),
        _ => gain_at(1.0),
    };
    Ok(Stretch::Yarn {
        slow: positive(rope, "beta_slow", Some(1.0))?,
        fast: positive(rope, "beta_fast", Some(32.0))?,
        truncates: rope["truncate"] != false,
        gain: positive(rope, "attention_factor", Some(gain))?,
    })
}

//! Quantities as flags give them, and as people read them.

use fastrand::Rng;

/// A finite number above zero.
pub fn positive(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().ok().filter(|x| (1e-9..1e18).contains(x)).ok_or("give a number above 0")
}

/// A share from 0 to 1, or a percentage.
pub fn share(text: &str) -> Result<f64, &'static str> {
    let share = text
        .strip_suffix('%')
        .map_or_else(|| positive(text), |percent| Ok(positive(percent)? / 100.0));
    share.ok().filter(|share| *share <= 1.0).ok_or("give a share such as 0.99 or 99%")
}

/// A time in seconds. It needs its unit, since people mean seconds and milliseconds alike.
pub fn seconds(text: &str) -> Result<f64, &'static str> {
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let unit = match unit {
        "ms" => Some(1e-3),
        "s" => Some(1.0),
        "m" | "min" => Some(60.0),
        "h" => Some(3600.0),
        _ => None,
    };
    let seconds = number.trim().parse::<f64>().ok().zip(unit).map(|(number, unit)| number * unit);
    seconds
        .filter(|seconds| (0.0..1e8).contains(seconds))
        .ok_or("give a time with its unit, such as 250ms, 2s, 5m or 1h")
}

/// A count that may end in K, M or B.
pub fn count(text: &str) -> Result<f64, &'static str> {
    let suffixes = [('K', 1e3), ('M', 1e6), ('B', 1e9)].into_iter();
    let upper = text.to_uppercase();
    let mut scaled =
        suffixes.filter_map(|(suffix, unit)| Some((upper.strip_suffix(suffix)?, unit)));
    let (number, unit) = scaled.next().unwrap_or((text, 1.0));
    positive(number).map(|number| number * unit).map_err(|_| "give a count such as 8B or 135M")
}

/// To three digits.
pub fn number(x: f64) -> String {
    let decimals = if x == 0.0 { 0.0 } else { (2.0 - x.abs().log10().floor()).clamp(0.0, 6.0) };
    format!("{x:.0$}", decimals as usize)
}

/// In the unit that suits it.
pub fn time(seconds: f64) -> String {
    if seconds < 0.9995 {
        format!("{} ms", number((seconds * 1e5).round() / 100.0))
    } else {
        format!("{} s", number(seconds))
    }
}

/// A share as a percentage, which is 100 only if nothing is missing.
pub fn percent(share: f64) -> String {
    format!("{}%", (share * 1000.0 + 1e-6).floor() / 10.0)
}

/// The most tokens in a prompt or an answer.
pub const MAX_TOKENS: u32 = 1 << 24;

/// How long prompts or answers are.
#[derive(Clone, Copy, Debug)]
pub enum Length {
    /// Any from the first to the second.
    Even(u32, u32),
    /// Log-normal, with this mean and standard deviation.
    Skewed(f64, f64),
}

impl std::str::FromStr for Length {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let tokens =
            |text: &str| text.trim().parse().ok().filter(|count| (1..=MAX_TOKENS).contains(count));
        let length = match (text.split_once('~'), text.split_once('-').unwrap_or((text, text))) {
            (Some((mean, spread)), _) => {
                tokens(mean).zip(tokens(spread)).map(|(m, s)| Self::Skewed(m.into(), s.into()))
            }
            (None, (least, most)) => tokens(least)
                .zip(tokens(most))
                .filter(|(a, b)| a <= b)
                .map(|(a, b)| Self::Even(a, b)),
        };
        length
            .ok_or("give tokens as 200, as a range 100-300, or as a mean and its deviation 200~80")
    }
}

impl Length {
    pub(crate) fn draw(self, rng: &mut Rng) -> u32 {
        match self {
            Self::Even(least, most) => rng.u32(least..=most),
            Self::Skewed(mean, spread) => whole_tokens(log_normal(mean, spread, rng)),
        }
    }

    pub(crate) fn mean(self) -> u32 {
        match self {
            Self::Even(least, most) => least.midpoint(most),
            Self::Skewed(mean, _) => whole_tokens(mean),
        }
    }

    pub(crate) fn scaled(self, scale: f64) -> Self {
        let scaled = |tokens: u32| whole_tokens(scale * f64::from(tokens));
        match self {
            Self::Even(least, most) => Self::Even(scaled(least), scaled(most)),
            Self::Skewed(mean, spread) => Self::Skewed(scale * mean, scale * spread),
        }
    }
}

/// The nearest length that a prompt or an answer can have.
pub(crate) fn whole_tokens(tokens: f64) -> u32 {
    (tokens.round() as u32).clamp(1, MAX_TOKENS)
}

fn log_normal(mean: f64, spread: f64, rng: &mut Rng) -> f64 {
    let variance = (spread / mean).powi(2).ln_1p();
    let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
    mean * (variance.sqrt() * normal - variance / 2.0).exp()
}

/// How many seconds a conversation waits between two turns.
#[derive(Clone, Copy, Debug)]
pub enum Pause {
    /// Any from the first to the second.
    Even(f64, f64),
    /// Log-normal, with this mean and standard deviation.
    Skewed(f64, f64),
}

impl std::str::FromStr for Pause {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let both = |(first, second)| seconds(first).ok().zip(seconds(second).ok());
        let pause = match text.split_once('~') {
            Some(parts) => both(parts)
                .filter(|(mean, _)| *mean >= 1e-6)
                .map(|(mean, spread)| Self::Skewed(mean, spread)),
            None => both(text.split_once('-').unwrap_or((text, text)))
                .filter(|(least, most)| least <= most)
                .map(|(least, most)| Self::Even(least, most)),
        };
        pause.ok_or(
            "give a time with its unit, such as 250ms, a range 1s-3s, or a mean and its deviation 5s~15s",
        )
    }
}

impl Pause {
    pub(crate) fn draw(self, rng: &mut Rng) -> f64 {
        match self {
            Self::Even(least, most) => least + (most - least) * rng.f64(),
            Self::Skewed(mean, spread) => log_normal(mean, spread, rng),
        }
    }
}

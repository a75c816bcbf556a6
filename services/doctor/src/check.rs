//! A named piece of work that passes or fails by itself, and the figures that it measures.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

/// Takes each figure as soon as it is measured.
pub type Record<'a> = &'a mut dyn FnMut(Figure);

/// It returns what it found, in a few words.
type Run<'a> = Box<dyn FnOnce(Record<'_>) -> anyhow::Result<String> + 'a>;

pub struct Check<'a> {
    pub name: String,
    pub run: Run<'a>,
    /// Whether it takes a GPU well under a second.
    pub is_brief: bool,
}

impl<'a> Check<'a> {
    pub fn new(
        name: impl Display,
        run: impl FnOnce(Record<'_>) -> anyhow::Result<String> + 'a,
    ) -> Self {
        Self { name: name.to_string(), run: Box::new(run), is_brief: false }
    }
}

/// The error of a check that cannot run on this machine, with the reason. It is no failure.
#[derive(Debug)]
pub struct Skipped(pub String);

impl Display for Skipped {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skipped {}

/// One measurement.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Figure {
    pub name: String,
    pub value: f64,
    /// Empty for a ratio.
    pub unit: String,
    /// The bytes that the work has to read, over its time and the device's read bandwidth.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_of_bandwidth: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tflops: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_second: Option<f64>,
    /// The same work by a library, or at the arithmetic peak.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Alternative>,
    /// The same work by each variant of the kernel, the fastest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub variants: Vec<Alternative>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<Target>,
    /// Those that were timed, where they are few.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kernels: Vec<String>,
}

/// Another way to do the work of a figure.
#[derive(Clone, Debug, Serialize)]
pub struct Alternative {
    pub name: String,
    pub microseconds: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl Figure {
    pub fn new(name: impl Into<String>, value: f64, unit: &str) -> Self {
        Self { name: name.into(), value, unit: unit.into(), ..Self::default() }
    }

    pub fn time(name: impl Into<String>, seconds: f64) -> Self {
        Self::new(name, seconds * 1e6, "us")
    }

    pub fn ratio(name: impl Into<String>, value: f64, target: Option<Target>) -> Self {
        Self { target, ..Self::new(name, value, "") }
    }

    /// Its lines in a report, each as a label and a text.
    pub fn lines(&self) -> Vec<(&str, String)> {
        let mut lines = vec![(&*self.name, self.to_string())];
        if !self.variants.is_empty() {
            let timed =
                |variant: &Alternative| format!("{}: {:.1}", variant.name, variant.microseconds);
            let times = Vec::from_iter(self.variants.iter().map(timed));
            lines.push(("  each variant, in us", times.join("; ")));
        }
        lines
    }
}

/// All but its name and its variants.
impl Display for Figure {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { value, unit, .. } = self;
        let decimals = if *value < 10.0 { 3 } else { 1 };
        f.write_str(format!("{value:9.decimals$} {unit}").trim_end())?;
        if let Some(share) = self.share_of_bandwidth {
            write!(f, "  {:3.0}% of bandwidth", 100.0 * share)?;
        }
        if let Some(tflops) = self.tflops {
            write!(f, "  {tflops:.2} TFLOP/s")?;
        }
        if let Some(rate) = self.tokens_per_second {
            write!(f, "  {rate:.1} tokens/s")?;
        }
        if let Some(Alternative { name, microseconds }) = &self.baseline {
            write!(f, ", {:.0}% of {name}", 100.0 * microseconds / value)?;
        }
        let (words, bound, is_met) = match self.target {
            Some(Target::AtLeast(bound)) => ("at least", bound, *value >= bound),
            Some(Target::AtMost(bound)) => ("at most", bound, *value <= bound),
            None => return Ok(()),
        };
        write!(f, "     target {words} {bound}: {}", if is_met { "met" } else { "missed" })
    }
}

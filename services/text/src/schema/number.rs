//! Numbers. llguidance writes the expressions for their ranges.

use std::ops::RangeInclusive;

use serde_json::{Value, json};

use super::branch::{Branch, Reader};
use crate::matcher;

/// llguidance reckons in 64-bit integers, and this is the roundest number that it takes.
const LARGEST: f64 = 9e18;
/// A limit that is nearer to zero than this is tightened.
const SMALLEST: f64 = 1e-12;
/// Floats hold every integer up to about this.
const LARGEST_EXACT: f64 = 9e15;
/// It also needs a divisor's significant digits to be few, and the divisor to be in this range.
const MAX_DIVISOR_DIGITS: usize = 4;
const DIVISORS: RangeInclusive<f64> = 1e-9..=1e6;
/// The budget's steps for a range, and for a trial of an unusual one.
const RANGE_STEPS: usize = 300;
const TRIAL_STEPS: usize = 3000;

/// A limit that values stay below. A lower limit is one on the negated values.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Limit {
    value: f64,
    is_inclusive: bool,
}

impl Limit {
    fn allows(self, value: f64) -> bool {
        value < self.value || (self.is_inclusive && value == self.value)
    }

    /// One that llguidance can write, and that allows no more.
    fn tightened(self) -> Self {
        let inclusive = |value| Self { value, is_inclusive: true };
        match self.value {
            0.0 => self,
            value if value.abs() < SMALLEST => inclusive(if value > 0.0 { 0.0 } else { -SMALLEST }),
            // The float may be above the integer that it was read from.
            value if value.abs() > LARGEST_EXACT => inclusive(value.next_down().min(LARGEST)),
            _ => self,
        }
    }
}

pub struct Numbers {
    is_integer: bool,
    negated_lower: Option<Limit>,
    upper: Option<Limit>,
    divisor: Option<f64>,
}

/// The tightest limit of one side. In draft 4, the `exclusive` keyword is a flag on the other.
fn limit<'a>(
    branch: &Branch<'a>,
    [inclusive, exclusive]: [&'static str; 2],
    sign: f64,
    reader: &mut Reader<'a>,
) -> Option<Limit> {
    reader.skip_unless(branch, inclusive, Value::is_number);
    reader.skip_unless(branch, exclusive, |value| value.is_number() || value.is_boolean());
    let limits = branch
        .parts
        .iter()
        .flat_map(|part| [(&part[inclusive], part[exclusive] != true), (&part[exclusive], false)]);
    let limits = limits.filter_map(|(value, is_inclusive)| {
        Some(Limit { value: sign * value.as_f64()?, is_inclusive })
    });
    // The largest float rules nothing out.
    let tightest =
        limits.reduce(|a, b| if b < a { b } else { a }).filter(|limit| limit.value < 1.79e308)?;
    if tightest.value < -LARGEST / 10.0 {
        reader.skip(inclusive);
        return None;
    }
    Some(tightest)
}

/// Whether `value` is a whole number of times `divisor`, as their decimal digits have it.
fn is_multiple(value: f64, divisor: f64) -> bool {
    let times = value / divisor;
    (times - times.round()).abs() <= 4.0 * f64::EPSILON * times.abs()
}

impl Numbers {
    pub fn read<'a>(branch: &Branch<'a>, is_integer: bool, reader: &mut Reader<'a>) -> Self {
        let has_few_digits =
            |x: &f64| x.to_string().replace('.', "").trim_matches('0').len() <= MAX_DIVISOR_DIGITS;
        let divisors = reader.read(branch, "multipleOf", |value| {
            value.as_f64().filter(|x| DIVISORS.contains(x) && has_few_digits(x))
        });
        let divisor = divisors.iter().copied().reduce(f64::max);
        if divisor.is_some_and(|largest| divisors.iter().any(|other| !is_multiple(largest, *other)))
        {
            reader.skip("multipleOf");
        }
        Self {
            is_integer,
            negated_lower: limit(branch, ["minimum", "exclusiveMinimum"], -1.0, reader),
            upper: limit(branch, ["maximum", "exclusiveMaximum"], 1.0, reader),
            divisor: divisor.filter(|divisor| !is_integer || !is_multiple(1.0, *divisor)),
        }
    }

    pub fn contains(&self, value: f64) -> bool {
        self.negated_lower.is_none_or(|limit| limit.allows(-value))
            && self.upper.is_none_or(|limit| limit.allows(value))
            && self.divisor.is_none_or(|divisor| is_multiple(value, divisor))
            && (!self.is_integer || value.fract() == 0.0)
    }

    /// Whether [`Self::contains`] holds for every number that reads as this float.
    pub fn is_sure_of(&self, value: f64) -> bool {
        let is_at = |limit: Option<Limit>, value| limit.is_some_and(|limit| limit.value == value);
        let is_near_limit = is_at(self.upper, value) || is_at(self.negated_lower, -value);
        value.abs() <= LARGEST_EXACT || (!is_near_limit && self.divisor.is_none())
    }

    fn is_empty(&self) -> bool {
        let (Some(negated_lower), Some(upper)) = (self.negated_lower, self.upper) else {
            return false;
        };
        let lower = -negated_lower.value;
        let Some(step) = self.divisor.or(self.is_integer.then_some(1.0)) else {
            return !self.contains(lower.midpoint(upper.value));
        };
        // Rounded, so that three times 0.1 is 0.3.
        let multiple = |times: f64| format!("{:.9}", times * step).parse().unwrap_or(f64::NAN);
        let first = (lower / step).floor();
        let is_wide = upper.value - lower > 1000.0 * step;
        !is_wide && !(0..=1001).any(|index| self.contains(multiple(first + f64::from(index))))
    }

    /// In Lark, unless there is no such number. What llguidance cannot write is skipped.
    pub fn terminal(mut self, reader: &mut Reader<'_>) -> Option<String> {
        let is_free =
            self.negated_lower.is_none() && self.upper.is_none() && self.divisor.is_none();
        if is_free || !reader.spend(RANGE_STEPS) {
            let fraction = if self.is_integer { "" } else { r"(\.[0-9]+)?([eE][+-]?[0-9]+)?" };
            return Some(format!("/-?(0|[1-9][0-9]*){fraction}/"));
        }
        if self.is_empty() {
            return None;
        }
        let lark = format!("%json {}", self.schema());
        let mut limits = self.negated_lower.iter().chain(&self.upper);
        let is_usual = self.divisor.is_none()
            && limits.all(|limit| limit.value.abs() < 1e12 && is_multiple(limit.value, 1e-6));
        if is_usual
            || (reader.spend(TRIAL_STEPS) && matcher::check(&format!("start: {lark}")).is_ok())
        {
            return Some(lark);
        }
        if self.divisor.take().is_some() {
            reader.skip("multipleOf");
        } else if self.upper.take().is_some() {
            reader.skip("maximum");
        } else {
            self.negated_lower = None;
            reader.skip("minimum");
        }
        self.terminal(reader)
    }

    fn schema(&self) -> Value {
        let mut schema = json!({
            "type": if self.is_integer { "integer" } else { "number" },
            "x-guidance": {"whitespace_flexible": false},
        });
        let sides = [
            (self.negated_lower, -1.0, ["minimum", "exclusiveMinimum"]),
            (self.upper, 1.0, ["maximum", "exclusiveMaximum"]),
        ];
        for (limit, sign, [inclusive, exclusive]) in sides {
            let Some(limit) = limit else { continue };
            let Limit { value, is_inclusive } = limit.tightened();
            schema[if is_inclusive { inclusive } else { exclusive }] = (sign * value + 0.0).into();
        }
        if let Some(divisor) = self.divisor {
            schema["multipleOf"] = divisor.into();
        }
        schema
    }
}

//! Parsers for the values of flags.

use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use tandem_placement::check_share;

pub fn count(range: std::ops::RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

pub fn time(text: &str) -> Result<Duration, &'static str> {
    tandem_loadtest::units::seconds(text).map(Duration::from_secs_f64)
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().and_then(|share| check_share(share).ok()).ok_or("give a number from 0 to 1")
}

pub fn size(text: &str) -> Result<ByteSize, &'static str> {
    text.parse().map_err(|_| "give a size such as 512MiB or 8GiB")
}

pub fn positive_seconds(text: &str) -> Result<f64, &'static str> {
    Some(time(text)?.as_secs_f64()).filter(|seconds| *seconds > 0.0).ok_or("give a time above zero")
}

//! Counts and times, however a spreadsheet spells them. What could mean two things is refused,
//! unless the rest of the file shows which.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};

use super::Options;
use super::options::{DateOrder, TimeUnit};
use crate::units::MAX_TOKENS;

/// What a column or a key holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    Time,
    Input,
    Output,
}

/// A name without its case, spaces and punctuation.
pub fn plain(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

impl Meaning {
    /// Of a [`plain`] name.
    pub fn of(name: &str) -> Option<Self> {
        let counted = ["tokenscount", "tokens", "length", "len"]
            .iter()
            .find_map(|unit| name.strip_suffix(unit));
        match counted.map(|what| what.trim_start_matches("num")) {
            Some("context" | "input" | "prompt" | "request" | "prefill") => Some(Self::Input),
            Some("generated" | "output" | "completion" | "response" | "decode") => {
                Some(Self::Output)
            }
            _ => time_unit(name).map(|_| Self::Time),
        }
    }
}

/// If a [`plain`] name is that of a time, the unit that it gives, if any.
pub fn time_unit(name: &str) -> Option<Option<TimeUnit>> {
    let stems = ["timestamp", "time", "arrivaltime", "arrival", "arrivedat", "datetime"];
    match stems.iter().find_map(|stem| name.strip_prefix(stem))? {
        "" | "utc" => Some(None),
        "ms" | "millis" | "milliseconds" => Some(Some(TimeUnit::Ms)),
        "s" | "sec" | "seconds" => Some(Some(TimeUnit::S)),
        _ => None,
    }
}

/// What is known of how one file writes its values.
#[derive(Clone, Default)]
pub struct Spelling {
    unit: Option<TimeUnit>,
    /// Whether that is only the format's usual one.
    is_unit_assumed: bool,
    /// Whether some time has a comma that can only be a decimal mark.
    has_decimal_comma: bool,
    order: Option<DateOrder>,
    /// The character between thousands, once some count has shown it.
    pub grouping: Option<char>,
    /// The first time. Others are taken from it, which keeps their precision.
    origin: Option<NaiveDateTime>,
    /// The first date that could be read either way. While it is the only one, the way is of no account.
    only_date: Option<String>,
    /// Whether the first time was a plain number, once there was one.
    is_numeric: Option<bool>,
}

const GROUPERS: [char; 7] = [',', '.', ' ', '\'', '’', '\u{a0}', '\u{202f}'];

/// The separator of a number such as 1,234,567.
fn grouper(text: &str) -> Option<char> {
    let mark = text.chars().find(|c| GROUPERS.contains(c))?;
    let mut groups = text.split(mark);
    let is_first = |first: &str| (1..=3).contains(&first.len()) && !first.starts_with('0');
    (groups.next().is_some_and(is_first) && groups.all(|group| group.len() == 3)).then_some(mark)
}

fn shown(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}

fn either_mark(text: &str) -> String {
    format!(
        "{} could have a decimal mark or a thousands mark; write it with digits alone, or with a point before a fraction",
        shown(text)
    )
}

/// The first two numbers of a date whose year comes last.
fn day_and_month(text: &str) -> Option<[u32; 2]> {
    let mut parts =
        text.split(['/', '.', '-']).map(|part| part.parse().ok().filter(|_| part.len() <= 2));
    let numbers = [parts.next()??, parts.next()??];
    parts.next().map(|_| numbers)
}

/// As 23-11-16 may.
fn may_begin_with_year(text: &str) -> bool {
    text.split([' ', 'T']).next().is_some_and(|date| date.split('-').map(str::len).eq([2; 3]))
}

/// A time such as 20231116181559, which as milliseconds would be centuries away.
fn compact(text: &str) -> Option<NaiveDateTime> {
    NaiveDateTime::parse_from_str(text, "%Y%m%d%H%M%S").ok().filter(|_| text.len() == 14)
}

impl Spelling {
    pub fn new(options: &Options) -> Self {
        Self { unit: options.time_unit, order: options.date_order, ..Self::default() }
    }

    /// Takes the unit that a name or a format gives, unless a flag has given one.
    pub fn learn_unit(&mut self, unit: Option<TimeUnit>) {
        self.unit = self.unit.or(unit);
    }

    /// Learns what one cell shows of the others.
    pub fn learn(&mut self, meaning: Meaning, text: &str) {
        match (meaning, day_and_month(text).filter(|_| !may_begin_with_year(text))) {
            (Meaning::Time, Some([13..=31, _])) => _ = self.order.get_or_insert(DateOrder::Dmy),
            (Meaning::Time, Some([_, 13..=31])) => _ = self.order.get_or_insert(DateOrder::Mdy),
            (Meaning::Time, _) => {
                self.has_decimal_comma |= text.contains(',') && grouper(text).is_none()
            }
            _ => self.grouping = self.grouping.or(grouper(text).filter(|_| !text.ends_with("000"))),
        }
    }

    pub fn count(&self, text: &str) -> Result<u32, String> {
        let digits = match grouper(text).filter(|mark| {
            !(matches!(mark, '.' | ',') && self.grouping.is_some_and(|known| known != *mark))
        }) {
            Some('.' | ',') if self.grouping.is_none() && text.ends_with("000") => {
                return Err(either_mark(text));
            }
            Some(mark) => text.replace(mark, ""),
            None if self.grouping == Some(',') && text.contains('.') => text.replace(',', ""),
            None if self.grouping == Some('.') && text.contains(',') => {
                text.replace('.', "").replace(',', ".")
            }
            None => text.replace(',', "."),
        };
        let count = digits
            .parse::<f64>()
            .ok()
            .filter(|count| count.fract() == 0.0 && (0.0..=f64::from(MAX_TOKENS)).contains(count));
        count.map(|count| count as u32).ok_or_else(|| {
            format!("{} is no whole number of tokens up to {MAX_TOKENS}; correct it", shown(text))
        })
    }

    /// Seconds from some origin. A plain number is in `usual` units, unless its size tells.
    pub fn time(&mut self, text: &str, usual: TimeUnit) -> Result<f64, String> {
        if grouper(text) == Some(',') && !self.has_decimal_comma && self.grouping != Some('.') {
            return Err(either_mark(text));
        }
        let number = text.replace(',', ".").parse::<f64>().ok();
        let number = number.filter(|number| number.abs() < 1e15 && compact(text).is_none());
        if *self.is_numeric.get_or_insert(number.is_some()) != number.is_some() {
            return Err(format!(
                "{} is not a time of the same kind as the first row's; correct it",
                shown(text)
            ));
        }
        let Some(number) = number else {
            let moment = compact(text).map_or_else(|| self.moment(text), Ok)?;
            return Ok((moment - *self.origin.get_or_insert(moment)).as_seconds_f64());
        };
        let unit = match (self.unit, number) {
            (Some(unit), _) => unit,
            (None, 1e11..) => TimeUnit::Ms,
            (None, 1e9..) => TimeUnit::S,
            (None, 36_526.0..73_051.0) if usual == TimeUnit::S && number.fract() != 0.0 => {
                return Err(format!(
                    "{} could be a spreadsheet's date or seconds; give --time-unit days or s",
                    shown(text)
                ));
            }
            (None, _) => {
                self.is_unit_assumed = true;
                usual
            }
        };
        if self.is_unit_assumed && unit == TimeUnit::Ms && number.fract() != 0.0 {
            return Err(format!(
                "{} could be seconds or milliseconds; give --time-unit s or ms",
                shown(text)
            ));
        }
        Ok(number
            * match *self.unit.insert(unit) {
                TimeUnit::Ms => 1e-3,
                TimeUnit::S => 1.0,
                TimeUnit::Days => 86_400.0,
            })
    }

    fn moment(&mut self, text: &str) -> Result<NaiveDateTime, String> {
        let wrong = || {
            format!("{} is no date with a time; write it as 2023-11-16 18:15:46.68", shown(text))
        };
        let colon = text.find(':').ok_or_else(wrong)?;
        let (date, time) =
            text.split_at(text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len());
        let date = self.date(date.trim_end_matches(['T', ',', ' ']))?.ok_or_else(wrong)?;
        let time = time.replace(',', ".").replace('\u{202f}', " ");
        let time = time.trim_end_matches("UTC").trim_end_matches('Z').trim_end();
        let local = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"]
            .iter()
            .find_map(|form| NaiveTime::parse_from_str(time, form).ok());
        let zoned =
            || DateTime::parse_from_str(&format!("{date} {time}"), "%F %H:%M:%S%.f %#z").ok();
        local
            .map(|time| date.and_time(time))
            .or_else(|| Some(zoned()?.naive_utc()))
            .ok_or_else(wrong)
    }

    fn date(&mut self, text: &str) -> Result<Option<NaiveDate>, String> {
        let numeric = day_and_month(text);
        if numeric.is_some_and(|[a, b]| a != b || may_begin_with_year(text))
            && self.order.is_none()
            && self.only_date.get_or_insert_with(|| text.into()) != text
        {
            return Err(format!(
                "{} could have its day or its month first, or its year; give --date-order dmy, mdy or ymd",
                shown(text)
            ));
        }
        let words =
            Vec::from_iter(text.split(['/', '.', '-', ' ', ',']).filter(|word| !word.is_empty()))
                .join(" ");
        let forms: &[&str] = match (numeric, self.order) {
            (Some(_), Some(DateOrder::Dmy)) | (Some([13..=31, _]), None) => {
                &["%d %m %y", "%d %m %Y"]
            }
            (Some(_), Some(DateOrder::Ymd)) => &["%y %m %d"],
            (Some(_), _) => &["%m %d %y", "%m %d %Y"],
            (None, _) => &[
                "%Y %m %d",
                "%d %B %y",
                "%d %B %Y",
                "%B %d %Y",
                "%A %d %B %Y",
                "%A %B %d %Y",
                "%Y%m%d",
            ],
        };
        Ok(forms.iter().find_map(|form| NaiveDate::parse_from_str(&words, form).ok()))
    }
}

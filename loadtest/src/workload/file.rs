//! A workload's file: which format it has, and its sessions in the order of their times.

use std::path::{Path, PathBuf};

use super::cells::Spelling;
use super::entry::Entry;
use super::session::Sessions;
use super::source::{Fault, Source};
use super::table::Table;
use super::{Input, Options, Session, json};
use crate::{Error, Result};

/// Lines that may come before the data.
const MOST_TITLE_LINES: usize = 30;

type Entries<'a> = Box<dyn Iterator<Item = std::result::Result<Entry, Fault>> + Send + 'a>;

pub struct File {
    path: PathBuf,
    spelling: Spelling,
    pub format: &'static str,
    /// Sessions.
    pub count: u64,
    earliest: f64,
    /// From the earliest time to the latest, if the rows have times.
    pub span: Option<f64>,
    /// A trace whose rows are out of order. It has no text, so it is small.
    sorted: Option<Vec<Session>>,
}

/// Whether a line ends as a JSON row does, or is a row of figures.
fn looks_like_data(line: &[u8]) -> bool {
    let line = line.trim_ascii();
    let is_figures = line.iter().any(u8::is_ascii_digit)
        && !line.iter().any(|byte| byte.is_ascii_alphabetic() && !b"TZ".contains(byte))
        && line.split(|byte| b",;\t|".contains(byte)).filter(|cell| !cell.is_empty()).count() > 1;
    is_figures || (line.ends_with(b"}") && !line.starts_with(b"#"))
}

impl File {
    pub fn open(path: &Path, options: &Options) -> Result<Self> {
        let spelling = Spelling::new(options);
        let mut file = Self {
            path: path.into(),
            spelling,
            format: "",
            count: 0,
            earliest: 0.0,
            span: None,
            sorted: None,
        };
        file.check().map_err(|fault| file.explain(fault))?;
        Ok(file)
    }

    fn explain(&self, Fault(line, cause): Fault) -> Error {
        let place = line.map(|line| format!(", line {line}")).unwrap_or_default();
        Error(format!("{}{place}: {cause}", self.path.display()))
    }

    fn check(&mut self) -> std::result::Result<(), Fault> {
        if !std::fs::metadata(&self.path)?.is_file() {
            return Err(Fault(
                None,
                "it is no plain file; save the workload in one, since it is read more than once"
                    .into(),
            ));
        }
        if let (mut source, Some(mut table)) = self.start()? {
            table.survey(&mut source, &mut self.spelling)?;
        }
        let mut format = "";
        let mut count = 0;
        let mut range = None::<(f64, f64)>;
        let mut disorder = None;
        let mut has_text = false;
        for entry in self.entries()? {
            let Entry { line, format: own, session } = entry?;
            if count > 0 && session.at.is_some() != range.is_some() {
                return Err(Fault(
                    Some(line),
                    "some rows have a time and some have none; give it to all or to none".into(),
                ));
            }
            if let Some(at) = session.at {
                let (earliest, latest) = range.unwrap_or((at, at));
                disorder = disorder.or((at < latest).then_some(line));
                range = Some((earliest.min(at), latest.max(at)));
            }
            has_text |= session.turns.iter().any(|turn| !matches!(turn.input, Input::Made(_)));
            format = if count == 0 { own } else { format };
            count += 1;
        }
        if count == 0 {
            return Err(Fault(None, "it has no requests; add some".into()));
        } else if disorder.is_some() && has_text {
            return Err(Fault(
                disorder,
                "the row's time is before an earlier row's; sort the file by time".into(),
            ));
        } else if disorder.is_some() {
            let mut sorted = self
                .entries()?
                .map(|entry| Ok(entry?.session))
                .collect::<std::result::Result<Vec<_>, Fault>>()?;
            sorted.sort_by(|a, b| a.at.unwrap_or(0.0).total_cmp(&b.at.unwrap_or(0.0)));
            self.sorted = Some(sorted);
        }
        self.format = format;
        self.count = count;
        self.earliest = range.unwrap_or_default().0;
        self.span = range.map(|(earliest, latest)| latest - earliest);
        Ok(())
    }

    /// Skips any title. Returns the file at its first row, and its columns if it is a table.
    fn start(&self) -> std::result::Result<(Source, Option<Table>), Fault> {
        let mut source = Source::open(&self.path)?;
        let mut early = None;
        for _ in 0..MOST_TITLE_LINES {
            let row = match source.peek(b"[")? {
                Some(b'{' | b']') | None => None,
                Some(_) => source.line()?,
            };
            let table =
                row.as_ref().map(|row| Table::from_header(row, &mut source)).transpose()?.flatten();
            match (row, early) {
                (Some((line, text)), _) if table.is_none() => {
                    early = early.or(looks_like_data(&text).then_some(line));
                    // A quote in the title may have taken the lines after it.
                    source = Source::open(&self.path)?;
                    while source.line()?.is_some_and(|(number, _)| number < line) {}
                }
                (_, None) => return Ok((source, table)),
                (_, line) => {
                    return Err(Fault(line, "the row looks like data, but is cut off or comes before the header; correct or move it".into()));
                }
            }
            if source.peek(b"")?.is_none() {
                break;
            }
        }
        let known = "give uncompressed JSON Lines, ShareGPT, an OpenAI batch, a Mooncake trace, or a table \
                     whose header has ContextTokens and GeneratedTokens";
        Err(Fault(None, format!("its format is not known; {known}")))
    }

    fn entries(&self) -> std::result::Result<Entries<'_>, Fault> {
        let (mut source, mut table) = self.start()?;
        let mut spelling = self.spelling.clone();
        let mut next = move || match &mut table {
            Some(table) => table.next(&mut source, &mut spelling),
            None => json::next(&mut source, &mut spelling),
        };
        Ok(Box::new(std::iter::from_fn(move || next().transpose())))
    }

    /// Sessions a second among the first `most`, up to the time `until`. If those are not spread
    /// over time, it is that of the whole file.
    pub fn rate(&self, most: u64, until: f64) -> Option<f64> {
        let span = self.span.filter(|span| *span > 0.0)?;
        let part = || {
            let times = self.sessions().map_while(|session| session.ok()?.at);
            let (before, last) = (0..most).zip(times).take_while(|(_, at)| *at <= until).last()?;
            (last > 0.0).then(|| before as f64 / last)
        };
        let is_cut = most < self.count || until < span;
        is_cut.then(part).flatten().or(Some((self.count - 1) as f64 / span))
    }

    /// With times from the earliest.
    pub fn sessions(&self) -> Sessions<'_> {
        let sessions: Sessions<'_> = match (&self.sorted, self.entries()) {
            (Some(sorted), _) => Box::new(sorted.iter().cloned().map(Ok)),
            (None, Err(fault)) => Box::new(std::iter::once(Err(self.explain(fault)))),
            (None, Ok(entries)) => {
                let mut entries = entries.peekable();
                let is_emptied = entries
                    .peek()
                    .is_none()
                    .then(|| Err(Fault(None, "it was emptied while in use".into())));
                Box::new(
                    entries
                        .chain(is_emptied)
                        .map(|entry| Ok(entry.map_err(|fault| self.explain(fault))?.session)),
                )
            }
        };
        Box::new(
            sessions.map(|session| {
                session.map(|s| Session { at: s.at.map(|at| at - self.earliest), ..s })
            }),
        )
    }
}

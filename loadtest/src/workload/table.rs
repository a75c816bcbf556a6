//! A table of times and token counts, as Azure's traces are.

use super::cells::{Meaning, Spelling, plain, time_unit};
use super::entry::Entry;
use super::json::hashed;
use super::options::TimeUnit;
use super::session::hash;
use super::source::{Fault, MAX_ROW_BYTES, Row, Source};
use super::{Input, Segment, Session, Turn};

const MEANINGS: [Meaning; 3] = [Meaning::Time, Meaning::Input, Meaning::Output];

/// Which columns count.
pub struct Table {
    parser: Parser,
    delimiter: u8,
    header: Vec<String>,
    /// By [`MEANINGS`]. Only the time may be absent.
    columns: [Option<usize>; 3],
    /// That of a Mooncake trace which was saved as a table.
    hash_ids: Option<usize>,
}

/// The most lines that a header's quoted cells may span.
const MAX_HEADER_LINES: usize = 30;

/// Cuts lines into cells.
struct Parser {
    csv: csv_core::Reader,
    text: Vec<u8>,
    ends: Vec<usize>,
}

impl Parser {
    fn new(delimiter: u8) -> Self {
        let csv = csv_core::ReaderBuilder::new().delimiter(delimiter).build();
        Self { csv, text: Vec::new(), ends: Vec::new() }
    }

    /// Takes a line, and returns the row's cells unless a quoted one goes on in the next.
    fn read_line(&mut self, line: &[u8]) -> Option<Vec<String>> {
        let line = [line, b"\n"].concat();
        let had_bytes = self.text.len();
        let had_cells = self.ends.len();
        self.text.resize(had_bytes + line.len(), 0);
        self.ends.resize(had_cells + line.len(), 0);
        let (outcome, _, bytes, cells) =
            self.csv.read_record(&line, &mut self.text[had_bytes..], &mut self.ends[had_cells..]);
        self.text.truncate(had_bytes + bytes);
        self.ends.truncate(had_cells + cells);
        if outcome != csv_core::ReadRecordResult::Record {
            return None;
        }
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        let cell = |(start, end): (usize, &usize)| {
            String::from_utf8_lossy(&self.text[start..*end]).trim().to_owned()
        };
        let cells = starts.zip(&self.ends).map(cell).collect();
        self.text.clear();
        self.ends.clear();
        Some(cells)
    }
}

impl Table {
    /// Unless the line is no header. `source` has the lines after it, in which a quoted cell may go on.
    pub fn from_header((line, text): &Row, source: &mut Source) -> Result<Option<Self>, Fault> {
        let mut lines = vec![text.clone()];
        for delimiter in *b",;\t|" {
            let mut parser = Parser::new(delimiter);
            let mut header = lines.iter().find_map(|line| parser.read_line(line));
            while header.is_none() && lines.len() < MAX_HEADER_LINES {
                let Some((_, next)) = source.line()? else { break };
                header = parser.read_line(&next);
                lines.push(next);
            }
            let header = header.unwrap_or_default();
            let meanings = Vec::from_iter(header.iter().map(|name| Meaning::of(&plain(name))));
            let columns =
                MEANINGS.map(|meaning| meanings.iter().position(|one| *one == Some(meaning)));
            if columns[1..].contains(&None) {
                continue;
            }
            if let Some(again) = (0..header.len())
                .find(|at| meanings[*at].is_some() && !columns.contains(&Some(*at)))
            {
                return Err(Fault(
                    Some(*line),
                    format!(
                        "the column {:?} says the same as an earlier one; remove one",
                        header[again]
                    ),
                ));
            }
            let hash_ids = header.iter().position(|name| plain(name) == "hashids");
            return Ok(Some(Self { parser, delimiter, header, columns, hash_ids }));
        }
        Ok(None)
    }

    /// The next row that is neither blank, nor a comment or a Markdown fence, nor the header again.
    fn row(&mut self, source: &mut Source) -> Result<Option<(u64, Vec<String>)>, Fault> {
        while let Some((line, mut text)) = source.line()? {
            if matches!(text[0], b'#' | b'`') {
                continue;
            }
            let cells = loop {
                if let Some(cells) = self.parser.read_line(&text) {
                    break cells;
                }
                let next = source.line()?.filter(|_| self.parser.text.len() < MAX_ROW_BYTES);
                let unclosed =
                    || Fault(Some(line), "a quote in the row is never closed; correct it".into());
                text = next.ok_or_else(unclosed)?.1;
            };
            let is_blank = cells.iter().all(|cell| matches!(&**cell, "" | "\u{1a}"));
            if !is_blank && cells != self.header {
                return Ok(Some((line, cells)));
            }
        }
        Ok(None)
    }

    /// Goes through the rows for what they show of their spelling.
    pub fn survey(&mut self, source: &mut Source, spelling: &mut Spelling) -> Result<(), Fault> {
        while let Some((_, cells)) = self.row(source)? {
            for (meaning, column) in MEANINGS.into_iter().zip(self.columns) {
                column
                    .and_then(|at| cells.get(at))
                    .into_iter()
                    .for_each(|cell| spelling.learn(meaning, cell));
            }
        }
        spelling.learn_unit(self.columns[0].and_then(|at| time_unit(&plain(&self.header[at]))?));
        spelling.learn_unit(self.hash_ids.map(|_| TimeUnit::Ms));
        // Where commas part the cells, they are no decimal marks.
        spelling.grouping = spelling.grouping.or((self.delimiter == b',').then_some(','));
        Ok(())
    }

    pub fn next(
        &mut self,
        source: &mut Source,
        spelling: &mut Spelling,
    ) -> Result<Option<Entry>, Fault> {
        let Some((line, cells)) = self.row(source)? else { return Ok(None) };
        let (filled, named) = [&cells, &self.header]
            .map(|row| row.iter().rposition(|cell| !cell.is_empty()).map_or(0, |at| at + 1))
            .into();
        if filled > named {
            return Err(Fault(
                Some(line),
                format!("the row has {filled} cells where the header has {named}; correct it"),
            ));
        }
        let cell = |at: usize| cells.get(at).map_or("", String::as_str);
        let header = &self.header;
        let blame =
            |at: usize| move |cause| Fault(Some(line), format!("in {}, {cause}", header[at]));
        let count = |column: Option<usize>| {
            column.map_or(Ok(0), |at| spelling.count(cell(at)).map_err(blame(at)))
        };
        let input = count(self.columns[1])?;
        let output = count(self.columns[2])?;
        let at = self.columns[0]
            .map(|at| spelling.time(cell(at), TimeUnit::S).map_err(blame(at)))
            .transpose()?;
        // Traces have requests that failed, with no tokens. They still cost a server one.
        let input = input.max(1);
        let output = output.max(1);
        let (format, segments) = match self.hash_ids {
            None => ("azure", vec![Segment { id: hash(line), len: input }]),
            Some(at) => {
                let ids = cell(at).split(['[', ']', ',', ';', ' ']).filter(|id| !id.is_empty());
                ("mooncake", hashed(Some(ids.collect()), input, line).map_err(blame(at))?)
            }
        };
        let turns = vec![Turn::new(Input::Made(segments), output, true)];
        Ok(Some(Entry { line, format, session: Session { at, turns, lap: 0 } }))
    }
}

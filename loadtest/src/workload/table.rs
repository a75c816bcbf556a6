//! A table of times and token counts, as Azure's traces are.

use super::cells::{Meaning, Spelling, plain, time_unit};
use super::file::Entry;
use super::json::hashed;
use super::options::TimeUnit;
use super::session::hash;
use super::source::{Fault, Row, Source};
use super::{Input, Segment, Session, Turn};

const MEANINGS: [Meaning; 3] = [Meaning::Time, Meaning::Input, Meaning::Output];

/// Which columns count.
pub struct Table {
    delimiter: u8,
    header: Vec<String>,
    /// By [`MEANINGS`]. Only the time may be absent.
    columns: [Option<usize>; 3],
    /// That of a Mooncake trace which was saved as a table.
    hash_ids: Option<usize>,
}

fn split(line: &[u8], delimiter: u8) -> Vec<String> {
    let cell = |cell: &[u8]| String::from_utf8_lossy(cell).trim().to_owned();
    if !line.contains(&b'"') {
        return line.split(|byte| *byte == delimiter).map(cell).collect();
    }
    let mut reader =
        csv::ReaderBuilder::new().has_headers(false).delimiter(delimiter).from_reader(line);
    reader.byte_records().flatten().next().iter().flatten().map(cell).collect()
}

impl Table {
    /// Unless the line is no header.
    pub fn from_header((line, text): &Row) -> Result<Option<Self>, Fault> {
        for delimiter in *b",;\t|" {
            let header = split(text, delimiter);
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
            return Ok(Some(Self { delimiter, header, columns, hash_ids }));
        }
        Ok(None)
    }

    /// The next row that is neither blank, nor a comment or a Markdown fence, nor the header again.
    fn row(&self, source: &mut Source) -> Result<Option<(u64, Vec<String>)>, Fault> {
        while let Some((line, text)) = source.line()? {
            let cells = split(&text, self.delimiter);
            let is_blank = cells.iter().all(|cell| matches!(&**cell, "" | "\u{1a}"));
            if !is_blank && cells != self.header && !matches!(text[0], b'#' | b'`') {
                return Ok(Some((line, cells)));
            }
        }
        Ok(None)
    }

    /// Goes through the rows for what they show of their spelling.
    pub fn survey(&self, source: &mut Source, spelling: &mut Spelling) -> Result<(), Fault> {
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
        &self,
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
        let blame =
            |at: usize| move |cause| Fault(Some(line), format!("in {}, {cause}", self.header[at]));
        let count = |column: Option<usize>| {
            column.map_or(Ok(0), |at| spelling.count(cell(at)).map_err(blame(at)))
        };
        let (input, output) = (count(self.columns[1])?, count(self.columns[2])?);
        let at = self.columns[0]
            .map(|at| spelling.time(cell(at), TimeUnit::S).map_err(blame(at)))
            .transpose()?;
        // Traces have requests that failed, with no tokens. They still cost a server one.
        let (input, output) = (input.max(1), output.max(1));
        let (format, segments) = match self.hash_ids {
            None => ("azure", vec![Segment { id: hash(line), len: input }]),
            Some(at) => {
                let ids = cell(at).split(['[', ']', ',', ';', ' ']).filter(|id| !id.is_empty());
                ("mooncake", hashed(Some(ids.collect()), input, line).map_err(blame(at))?)
            }
        };
        let turns = vec![Turn::new(Input::Made(segments), output, true)];
        Ok(Some(Entry { line, format, session: Session { at, turns } }))
    }
}

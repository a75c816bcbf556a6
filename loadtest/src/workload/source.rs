//! A file as lines, or as the JSON values in it, in any encoding that a byte-order mark announces.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

/// The most in one line or value.
pub const MAX_ROW_BYTES: usize = 64 << 20;

/// What is wrong with a file, and on which line, if one is to blame.
pub struct Fault(pub Option<u64>, pub String);

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self(None, format!("it cannot be read ({error}); check its path and its permissions"))
    }
}

pub struct Source {
    reader: BufReader<Box<dyn Read + Send>>,
    /// The number of the line that the next byte is on.
    line: u64,
    follows_return: bool,
    /// JSON lists that have begun and not ended.
    pub open_lists: usize,
}

/// A row, with the line that it begins on.
pub type Row = (u64, Vec<u8>);

fn too_long(line: u64) -> Fault {
    Fault(Some(line), format!("the row is longer than {} MiB; shorten it", MAX_ROW_BYTES >> 20))
}

impl Source {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new();
        let text = decoder.utf8_passthru(true).strip_bom(true).build(std::fs::File::open(path)?);
        Ok(Self {
            reader: BufReader::with_capacity(64 << 10, Box::new(text)),
            line: 1,
            follows_return: false,
            open_lists: 0,
        })
    }

    /// Counts a byte that has been taken. A line ends in LF, CRLF or CR.
    fn count(&mut self, byte: u8) {
        self.line += u64::from(byte == b'\r' || (byte == b'\n' && !self.follows_return));
        self.follows_return = byte == b'\r';
    }

    /// Skips white space and the bytes of `also`, and returns the next byte without taking it.
    pub fn peek(&mut self, also: &[u8]) -> io::Result<Option<u8>> {
        loop {
            match self.reader.fill_buf()?.first().copied() {
                Some(byte) if byte.is_ascii_whitespace() || also.contains(&byte) => {
                    self.open_lists = (self.open_lists + usize::from(byte == b'['))
                        .saturating_sub(usize::from(byte == b']'));
                    self.count(byte);
                }
                next => return Ok(next),
            }
            self.reader.consume(1);
        }
    }

    /// The next line that is not empty.
    pub fn line(&mut self) -> Result<Option<Row>, Fault> {
        let mut number = self.line;
        let mut text = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            let len = end.unwrap_or(buffer.len());
            let ending = end.map(|at| buffer[at]);
            text.extend(&buffer[..len]);
            self.reader.consume(len + usize::from(end.is_some()));
            self.follows_return &= len == 0;
            ending.into_iter().for_each(|byte| self.count(byte));
            match (ending, text.len()) {
                (_, MAX_ROW_BYTES..) => return Err(too_long(number)),
                (Some(_), 0) => number = self.line,
                (None, _) if len > 0 => {}
                _ => return Ok((!text.is_empty()).then_some((number, text))),
            }
        }
    }

    /// The next object of a file that lists them in an array, or one after another.
    pub fn object(&mut self) -> Result<Option<Row>, Fault> {
        // A comment, a Markdown fence, or the mark with which some editors end a file, is no row.
        let first = loop {
            match self.peek(b"[],\x1a")? {
                None if self.open_lists > 0 => {
                    return Err(Fault(
                        Some(self.line),
                        "the list has no end, so the file is cut off; save it again".into(),
                    ));
                }
                None => return Ok(None),
                Some(b'#' | b'/' | b'`') => drop(self.line()?),
                Some(first) => break first,
            }
        };
        let start = self.line;
        let mut text = Vec::new();
        if first != b'{' {
            return Err(Fault(
                Some(start),
                "the row is no JSON object; correct or remove it".into(),
            ));
        }
        let mut depth = 0usize;
        let mut in_string = false;
        let mut is_escaped = false;
        while text.len() < MAX_ROW_BYTES {
            let buffer = self.reader.fill_buf()?;
            let mut ends = |byte: &u8| {
                match (in_string, std::mem::take(&mut is_escaped), byte) {
                    // No string spans lines, so a row that is cut off takes no others with it.
                    (true, _, b'\n' | b'\r') => return true,
                    (_, true, _) => {}
                    (true, _, b'\\') => is_escaped = true,
                    (_, _, b'"') => in_string = !in_string,
                    (false, _, b'{') => depth += 1,
                    (false, _, b'}') => depth -= 1,
                    _ => {}
                }
                depth == 0
            };
            let end = buffer.iter().position(&mut ends);
            let from = text.len();
            let len = end.map_or(buffer.len(), |at| at + 1);
            text.extend(&buffer[..len]);
            self.reader.consume(len);
            text[from..].iter().for_each(|byte| self.count(*byte));
            if end.is_some() || len == 0 {
                return Ok(Some((start, text)));
            }
        }
        Err(too_long(start))
    }
}

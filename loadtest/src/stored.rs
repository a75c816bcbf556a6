//! The files that users keep. Each begins with its format and its version, and every later release
//! reads them.

use std::fs::File;
use std::io::{BufReader, BufWriter, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tandem_sim::Profile;

use crate::report::Report;
use crate::{Error, Result};

/// The content of such a file.
pub trait Stored: Serialize + DeserializeOwned {
    /// Its `format`.
    const FORMAT: &str;
    /// The newest `version` of that.
    const VERSION: u32;
    /// The command that writes one.
    const WRITER: &str;

    /// Says what is wrong with content that has the right shape.
    fn check(&self) -> std::result::Result<(), String>;
}

impl Stored for Report {
    const FORMAT: &str = "tandem-loadtest";
    const VERSION: u32 = 1;
    const WRITER: &str = "tandem loadtest";

    fn check(&self) -> std::result::Result<(), String> {
        if self.runs.is_empty() { Err("it has no run".into()) } else { Ok(()) }
    }
}

impl Stored for Profile {
    const FORMAT: &str = "tandem-profile";
    const VERSION: u32 = 1;
    const WRITER: &str = "tandem doctor --profile";

    fn check(&self) -> std::result::Result<(), String> {
        Profile::check(self)
    }
}

#[derive(Serialize)]
struct Stamped<'a, T> {
    format: &'a str,
    version: u32,
    #[serde(flatten)]
    content: &'a T,
}

#[derive(Deserialize)]
struct Stamp {
    #[serde(default)]
    format: String,
    #[serde(default)]
    version: u32,
}

fn parse<T: DeserializeOwned>(path: &Path) -> std::result::Result<T, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let text = encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    serde_json::from_reader(BufReader::new(text)).map_err(|error| error.to_string())
}

/// Reads a file of this or any earlier version.
pub fn read<T: Stored>(path: &Path) -> Result<T> {
    let unusable = |cause: String| {
        Error(format!(
            "{} is not usable: {cause}; give a file that `{}` wrote",
            path.display(),
            T::WRITER
        ))
    };
    let Stamp { format, version } = parse(path).map_err(unusable)?;
    if format != T::FORMAT {
        return Err(unusable(format!("its format is not {}", T::FORMAT)));
    } else if version > T::VERSION {
        return Err(Error(format!(
            "{} has version {version}, which is newer than this release; upgrade Tandem",
            path.display()
        )));
    }
    let content: T = parse(path).map_err(unusable)?;
    content.check().map(|()| content).map_err(unusable)
}

fn stamped<T: Stored>(content: &T) -> Stamped<'_, T> {
    Stamped { format: T::FORMAT, version: T::VERSION, content }
}

/// Writes the newest version.
pub fn write<T: Stored>(content: &T, out: impl Write) -> std::io::Result<()> {
    let mut out = BufWriter::new(out);
    serde_json::to_writer(&mut out, &stamped(content))?;
    writeln!(out).and_then(|()| out.flush())
}

/// Writes the newest version of a small file that people read too.
pub fn write_indented<T: Stored>(content: &T, mut out: impl Write) -> std::io::Result<()> {
    writeln!(out, "{}", serde_json::to_string_pretty(&stamped(content))?)
}

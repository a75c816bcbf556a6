//! The output folder: the best draft so far, and until the run ends, its samples and its record.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tandem_checkpoint::{CONFIG, ORIGIN_KEY, WEIGHTS};

use crate::files::{Stored, Writer, at, damaged};
use crate::{Error, Result, Sample};

/// What a tuned model takes over from the one that it began as.
const TEXT_FILES: [&str; 6] = [
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
];
const WORK: &str = "distill-work";
const RECORD: &str = "run.json";
/// Of the record and the samples.
const VERSION: u64 = 1;
/// There has to be room for the samples of so many tokens.
const LEAST_TOKENS: u64 = 1 << 14;
/// Samples leave this free too: for headers, norms, the config, the record, and files' last blocks.
const SPARE_BYTES: u64 = 1 << 20;

/// What to do about what a folder holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// It has to be absent or empty.
    New,
    /// Go on with its run.
    Resume,
    /// Remove what an earlier run wrote.
    Overwrite,
}

/// What a sample is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Set {
    /// Learning.
    Training,
    /// Judging what was learnt.
    HeldOut,
}

/// How far a run has come.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    version: u64,
    /// By flag, what has to stay the same.
    job: Map<String, Value>,
    seconds: f64,
    /// Prompts that were begun.
    asked: u64,
    /// In each set.
    samples: [u64; 2],
    /// In all answers.
    tokens: u64,
    training: Option<Training>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Training {
    /// On the run's clock.
    pub began: f64,
    /// Samples, with their repeats.
    pub seen: u64,
    /// Held-out accept lengths: the first, the highest, and that of the draft in the folder.
    pub first: f64,
    pub best: f64,
    pub saved: f64,
}

/// An output folder, which no other run can take while this lives.
pub struct Folder {
    path: PathBuf,
    writer: Writer,
    record: Record,
    /// When this process took the run up, and what the run's clock showed then.
    resumed: (Instant, f64),
    /// Bytes to leave free for the draft and the one that replaces it.
    reserve: u64,
    _lock: File,
}

impl Folder {
    /// Refuses a folder that cannot be opened this way. It changes nothing.
    pub fn check(path: &Path, opening: Opening) -> Result<()> {
        let is_empty = match fs::read_dir(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => true,
            listing => listing.map_err(at(path))?.next().is_none(),
        };
        File::open(path).ok().map(|folder| lock(folder, path)).transpose()?;
        let is_unfinished = path.join(WORK).join(RECORD).exists();
        let is_ours = || {
            let config = fs::read(path.join(CONFIG)).unwrap_or_default();
            serde_json::from_slice(&config).is_ok_and(|json: Value| json[ORIGIN_KEY].is_object())
        };
        let has_model = own_files().any(|name| path.join(name).exists());
        match opening {
            Opening::Resume if !is_unfinished => Err(Error::NothingToResume(path.into())),
            _ if has_model && !is_unfinished && !is_ours() => Err(Error::Foreign(path.into())),
            Opening::New if is_unfinished => Err(Error::Unfinished(path.into())),
            Opening::New if !is_empty => Err(Error::Taken(path.into())),
            _ => Ok(()),
        }
    }

    /// Opens it for a run that began at `start`, whose draft takes `draft_bytes` and whose samples take
    /// `token_bytes` a token. `job` holds, by flag, what a resumed run has to have in common with this one.
    pub(crate) fn open(
        path: &Path,
        opening: Opening,
        job: Map<String, Value>,
        draft_bytes: u64,
        token_bytes: u64,
        start: Instant,
    ) -> Result<Self> {
        let reserve = 2 * draft_bytes;
        let work = path.join(WORK);
        let samples = LEAST_TOKENS * token_bytes + SPARE_BYTES;
        let samples = if opening == Opening::Resume { 0 } else { samples };
        require_room(path, opening, reserve + samples)?;
        fs::create_dir_all(path).map_err(at(path))?;
        let _lock = lock(File::open(path).map_err(at(path))?, path)?;
        let record = if opening == Opening::Resume {
            read_record(path, &job)?
        } else {
            clear(path)?;
            // The samples hold users' prompts.
            DirBuilder::new().mode(0o700).create(&work).map_err(at(&work))?;
            Record { version: VERSION, job, ..Record::default() }
        };
        let writer = Writer { scratch: work.join("partial") };
        let resumed = (start, record.seconds);
        let mut folder = Self { path: path.into(), writer, record, resumed, reserve, _lock };
        folder.note().map(|()| folder)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The run's clock, which stands still between a kill and the resumption.
    pub fn seconds(&self) -> f64 {
        self.resumed.1 + self.resumed.0.elapsed().as_secs_f64()
    }

    /// How many prompts have been begun, as [`Self::add`] was last told.
    pub fn asked(&self) -> u64 {
        self.record.asked
    }

    /// How many samples a set has.
    pub fn count(&self, set: Set) -> u64 {
        self.record.samples[set as usize]
    }

    /// The tokens in all answers.
    pub fn tokens(&self) -> u64 {
        self.record.tokens
    }

    /// Whether there is a draft in it. No samples are added after that.
    pub fn has_draft(&self) -> bool {
        self.path.join(CONFIG).exists()
    }

    /// Keeps a sample, unless that would leave no room for the draft. Says whether there was room.
    pub fn add(&mut self, set: Set, sample: &Sample, asked: u64) -> Result<bool> {
        let tensors = sample.stored();
        let bytes: u64 = tensors.iter().map(|tensor| tensor.bytes.len() as u64).sum();
        if free_bytes(&self.path)? < self.reserve + SPARE_BYTES + bytes {
            return Ok(false);
        }
        if sample.draft_tokens() > 0 {
            self.writer.tensors(&self.sample_path(set, self.count(set)), &tensors)?;
            self.record.samples[set as usize] += 1;
            self.record.tokens += (sample.tokens.len() - sample.prompt) as u64;
        }
        self.record.asked = asked;
        self.note().map(|()| true)
    }

    /// Leaves only the draft.
    pub fn finish(self) -> Result<()> {
        let work = self.path.join(WORK);
        // First, so that a kill cannot leave a record without its samples.
        fs::remove_file(work.join(RECORD))
            .and_then(|()| fs::remove_dir_all(&work))
            .map_err(at(&work))
    }

    fn sample_path(&self, set: Set, number: u64) -> PathBuf {
        let set = if set == Set::Training { "training" } else { "held-out" };
        self.path.join(WORK).join(format!("{set}-{number}.safetensors"))
    }

    pub(crate) fn sample(&self, set: Set, number: u64) -> Result<Sample> {
        Sample::read(&self.sample_path(set, number))
    }

    pub(crate) fn training(&self) -> Option<Training> {
        self.record.training
    }

    pub(crate) fn note_training(&mut self, training: Training) -> Result<()> {
        self.record.training = Some(training);
        self.note()
    }

    fn note(&mut self) -> Result<()> {
        self.record.seconds = self.seconds();
        let text = serde_json::to_vec_pretty(&self.record).expect("a record is plain data");
        self.writer.bytes(&self.path.join(WORK).join(RECORD), &text)
    }

    /// Writes the first draft, with the tokenizer in the folder `text` if it has one.
    pub(crate) fn begin(
        &self,
        config: &Value,
        weights: &[Stored],
        text: Option<&Path>,
    ) -> Result<()> {
        for name in TEXT_FILES {
            if let Some(from) = text.map(|text| text.join(name)).filter(|from| from.exists()) {
                self.writer.bytes(&self.path.join(name), &fs::read(&from).map_err(at(&from))?)?;
            }
        }
        self.save(weights)?;
        // Last, since it is what makes the folder a model.
        self.writer.bytes(&self.path.join(CONFIG), format!("{config:#}\n").as_bytes())
    }

    pub(crate) fn save(&self, weights: &[Stored]) -> Result<()> {
        self.writer.tensors(&self.path.join(WEIGHTS), weights)
    }
}

/// The config comes last, since it tells whose the others are.
fn own_files() -> impl Iterator<Item = &'static str> {
    TEXT_FILES.into_iter().chain([WEIGHTS, CONFIG])
}

fn lock(folder: File, path: &Path) -> Result<File> {
    match folder.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::Busy(path.into())),
        // Some network file systems have no locks.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(folder),
    }
}

fn clear(folder: &Path) -> Result<()> {
    let mut files = own_files().map(|name| folder.join(name)).filter(|path| path.exists());
    files.try_for_each(|path| fs::remove_file(&path).map_err(at(&path)))?;
    let work = folder.join(WORK);
    if work.exists() { fs::remove_dir_all(&work).map_err(at(&work)) } else { Ok(()) }
}

fn read_record(folder: &Path, job: &Map<String, Value>) -> Result<Record> {
    let path = folder.join(WORK).join(RECORD);
    let json: Value =
        serde_json::from_slice(&fs::read(&path).map_err(at(&path))?).map_err(damaged(&path))?;
    if let Some(version) = json["version"].as_u64().filter(|version| *version > VERSION) {
        return Err(Error::Later { path, version });
    }
    let record: Record = serde_json::from_value(json).map_err(damaged(&path))?;
    match job.keys().rev().find(|flag| *record.job.get(*flag).unwrap_or(&Value::Null) != job[*flag])
    {
        Some(flag) => Err(Error::OtherJob { folder: folder.into(), flag: flag.clone() }),
        None => Ok(record),
    }
}

/// On the disk where `path` is, or would be made.
fn free_bytes(path: &Path) -> Result<u64> {
    let existing = path.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let disk = rustix::fs::statvfs(existing).map_err(|cause| at(existing)(cause.into()))?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Files of an earlier run count as room if they are to be replaced.
fn require_room(path: &Path, opening: Opening, needed: u64) -> Result<()> {
    let samples = fs::read_dir(path.join(WORK)).into_iter().flatten().flatten();
    let samples = samples.filter(|_| opening == Opening::Overwrite).map(|entry| entry.path());
    let replaced = samples.chain(own_files().map(|name| path.join(name)));
    let replaced = replaced.flat_map(fs::metadata).map(|file| file.len());
    let free = free_bytes(path)? + replaced.sum::<u64>();
    if free >= needed {
        return Ok(());
    }
    Err(Error::NoRoom { folder: path.into(), free: ByteSize(free), needed: ByteSize(needed) })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = r#"{
        "version": 1, "job": {"--prompts": "5e"}, "seconds": 61.5, "asked": 9, "samples": [7, 2], "tokens": 300,
        "training": {"began": 30.0, "seen": 12, "first": 1.0, "best": 2.5, "saved": 2.25}
    }"#;

    #[test]
    fn a_record_of_version_1_opens_whole_and_a_later_one_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let first = FIRST.parse::<Value>().unwrap();
        fs::create_dir(folder.path().join(WORK)).unwrap();
        let read = |text: &str| {
            fs::write(folder.path().join("distill-work/run.json"), text).unwrap();
            read_record(folder.path(), first["job"].as_object().unwrap())
        };
        assert_eq!(serde_json::to_value(read(FIRST).unwrap()).unwrap(), first);
        assert!(matches!(read(r#"{"version": 2}"#), Err(Error::Later { version: 2, .. })));
    }
}

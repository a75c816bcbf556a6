//! API keys, and what each kind allows.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use tandem_domain::Digest;

use crate::SecurityError;
use crate::watched::{self, Texts, Watched};

/// Keys are compared by their hashes, so that the time of a comparison tells nothing of them.
fn hash(key: &[u8]) -> Digest {
    Digest::of("key", [key])
}

/// `place` says where the key was given, so that the message need not quote it.
pub(crate) fn check<'a>(key: &'a str, place: &str) -> Result<&'a str, SecurityError> {
    match key.trim() {
        key if !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(key),
        _ => Err(SecurityError(format!("{place} is no key; give printable ASCII without spaces"))),
    }
}

/// For each key's hash, the lowest `priority` that it may ask for.
type Table = HashMap<Digest, i32>;

/// Reads `KEY`, then perhaps `priority=N`, then perhaps a comment.
fn entry(line: &str, place: &str) -> Result<(Digest, i32), SecurityError> {
    let mut words = line.split_whitespace();
    let key = hash(check(words.next().unwrap_or_default(), place)?.as_bytes());
    let settings = Vec::from_iter(words.take_while(|word| !word.starts_with('#')));
    let priority = match settings[..] {
        [] => Some(0),
        [setting] => setting.strip_prefix("priority=").and_then(|number| number.parse().ok()),
        _ => None,
    };
    let remedy = "give printable ASCII without spaces, then at most priority=N and a # comment";
    Ok((key, priority.ok_or_else(|| SecurityError(format!("{place} is no key; {remedy}")))?))
}

fn entries(text: &str, file: &str) -> impl Iterator<Item = Result<(Digest, i32), SecurityError>> {
    let lines = text.lines().flat_map(|line| line.split('\r')).map(str::trim).zip(1..);
    let filled = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    filled.map(move |(line, number)| entry(line, &format!("line {number} of {file}")))
}

/// Keys of one kind.
#[derive(Clone)]
pub struct Keys(Arc<Watched<Table>>);

impl Keys {
    /// Those `given` with `flag`, and one from each line of `file`. `None` if there is neither.
    pub fn open(
        flag: &str,
        given: &[String],
        file: Option<&Path>,
    ) -> Result<Option<Self>, SecurityError> {
        let given = given.iter().map(|line| entry(line, flag)).collect::<Result<Table, _>>()?;
        let name = file.map(|file| file.display().to_string()).unwrap_or_default();
        let make = |texts: &[String]| {
            let listed = texts.iter().flat_map(|text| entries(text, &name));
            listed.chain(given.clone().into_iter().map(Ok)).collect()
        };
        // Only what the file says now lets anybody in, so that no mistake keeps a removed key working.
        let update = {
            let given = given.clone();
            let name = name.clone();
            move |texts: &Texts, _: &Table| {
                let texts = watched::all(texts)
                    .inspect_err(|error| {
                        tracing::error!("{error}. None of its keys works until then")
                    })
                    .unwrap_or_default();
                let (usable, bad): (Vec<_>, Vec<_>) =
                    texts.iter().flat_map(|text| entries(text, &name)).partition(Result::is_ok);
                if let Some(Err(first)) = bad.first() {
                    tracing::warn!("{first}. Skipping {} such lines", bad.len());
                }
                Some(usable.into_iter().flatten().chain(given.clone()).collect())
            }
        };
        let keys = Watched::open(file.as_slice(), make, update)?;
        match (keys.get().is_empty(), file) {
            (false, _) => Ok(Some(Self(keys))),
            (true, None) => Ok(None),
            (true, Some(_)) => {
                Err(SecurityError(format!("{name} has no key; put one on each line")))
            }
        }
    }
}

/// What a call needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    /// To use the models.
    Use,
    /// To see status and policy.
    Read,
    /// To change policy.
    Govern,
}

/// Who a call came from.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    /// Stands for its key. It is the same for all calls where none is asked for.
    pub key: Digest,
    /// The lowest `priority`, and so the most urgent, that it may ask for.
    pub min_priority: i32,
}

/// A router's keys. With none, anybody may do anything.
#[derive(Clone, Default)]
pub struct Access {
    /// May use and read. Without them, anybody may.
    pub users: Option<Keys>,
    /// May read and govern.
    pub admins: Option<Keys>,
}

/// Why a call is not let in, with what to tell its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denied {
    /// It has no key, or one that is not known.
    Unauthenticated(&'static str),
    /// Its key lacks the right.
    Forbidden(&'static str),
}

impl Access {
    /// Whether there is any key.
    pub fn is_guarded(&self) -> bool {
        self.users.is_some() || self.admins.is_some()
    }

    /// Checks the value of an `authorization` header.
    pub fn check(&self, header: Option<&[u8]>, right: Right) -> Result<Caller, Denied> {
        let is_open =
            if right == Right::Govern { !self.is_guarded() } else { self.users.is_none() };
        if is_open {
            // With no key of either kind, every caller is an admin.
            let min_priority = if self.is_guarded() { 0 } else { i32::MIN };
            return Ok(Caller { min_priority, ..Caller::default() });
        }
        let parts = header.and_then(|header| header.split_at_checked("bearer ".len()));
        let Some((_, key)) = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
        else {
            let message = "a key is needed; send it as `Authorization: Bearer KEY`";
            return Err(Denied::Unauthenticated(message));
        };
        let key = hash(key.trim_ascii());
        let find = |keys: &Option<Keys>| keys.as_ref()?.0.get().get(&key).copied();
        let min_priority = find(&self.users);
        match (right, min_priority.is_some(), find(&self.admins).is_some()) {
            (_, false, false) => Err(Denied::Unauthenticated("the key is not known; send another")),
            (Right::Use, false, _) => {
                Err(Denied::Forbidden("an admin key cannot use models; send an API key"))
            }
            (Right::Govern, _, false) => Err(Denied::Forbidden(
                "an API key cannot change policy; send one of the router's --admin-key",
            )),
            _ => Ok(Caller { key, min_priority: min_priority.unwrap_or(0) }),
        }
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code::{self, Ok as Yes, PermissionDenied as Forbidden, Unauthenticated as Unknown};

    use super::*;

    fn codes(access: &Access, header: &str) -> [Code; 3] {
        let code = |denied| match denied {
            Denied::Unauthenticated(_) => Unknown,
            Denied::Forbidden(_) => Forbidden,
        };
        [Right::Use, Right::Read, Right::Govern]
            .map(|right| access.check(Some(header.as_bytes()), right).map_or_else(code, |_| Yes))
    }

    #[test]
    fn each_kind_of_key_has_its_own_rights() {
        let [users, admins] = ["u", "a"].map(|key| Keys::open("", &[key.into()], None).unwrap());
        let both = Access { users: users.clone(), admins: admins.clone() };
        assert_eq!(codes(&both, "bearer  u"), [Yes, Yes, Forbidden]);
        assert_eq!(codes(&both, "Bearer a"), [Forbidden, Yes, Yes]);
        for header in ["", "u", "Bearer ", "Bearer uu", "Basic  u"] {
            assert_eq!(codes(&both, header), [Unknown; 3]);
        }
        assert_eq!(codes(&Access { users, admins: None }, "Bearer u"), [Yes, Yes, Forbidden]);
        assert_eq!(codes(&Access { users: None, admins }, ""), [Yes, Yes, Unknown]);
        assert_eq!(codes(&Access::default(), ""), [Yes; 3]);
    }

    #[test]
    fn a_key_is_only_as_urgent_as_its_line_allows() {
        let lines =
            ["plain", "with#mark priority=-5 # on call", "batch priority=3"].map(String::from);
        let access = Access { users: Keys::open("", &lines, None).unwrap(), admins: None };
        let limit = |access: &Access, key: &str| {
            access.check(Some(format!("Bearer {key}").as_bytes()), Right::Use).unwrap().min_priority
        };
        assert_eq!(["plain", "with#mark", "batch"].map(|key| limit(&access, key)), [0, -5, 3]);
        assert_eq!(limit(&Access { users: None, admins: access.users }, ""), 0);
        assert_eq!(limit(&Access::default(), ""), i32::MIN);
        for line in ["k priority=high", "k priority=1 priority=2", "k priorty=1"] {
            assert!(Keys::open("", &[line.into()], None).is_err(), "{line}");
        }
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved_and_no_error_quotes_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let open = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            Keys::open("", &[], Some(file.path())).map(|keys| keys.unwrap().0.get())
        };
        let clean = open(b"one\ntwo\n").unwrap();
        let text = "\u{feff}one \r\n\r\n# ops team\r\n\ttwo\t# Zoë, until May";
        let wide = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [text.as_bytes(), &wide, b"one\rtwo\r", b"one # Zo\xeb\ntwo"] {
            assert_eq!(open(bytes).unwrap(), clean);
        }
        let fault = open(b"one\r\nmy secret\r\n").unwrap_err().0;
        assert!(fault.starts_with("line 2 of ") && !fault.contains("secret"), "{fault}");
        assert!(open(b"# nobody\n").unwrap_err().0.contains("has no key"));
        assert!(open(&vec![b'k'; 5 << 20]).unwrap_err().0.contains("larger than 4 MiB"));
    }
}

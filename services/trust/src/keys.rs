//! API keys, and what each kind allows.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use tandem_domain::Digest;
use tonic::Status;

use crate::TrustError;
use crate::watched::Watched;

/// Keys are compared by their hashes, so that the time of a comparison tells nothing of them.
fn hash(key: &[u8]) -> Digest {
    Digest::of("key", [key])
}

/// `place` says where the key was given, so that the message need not quote it.
pub(crate) fn check<'a>(key: &'a str, place: &str) -> Result<&'a str, TrustError> {
    match key.trim() {
        key if !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(key),
        _ => Err(TrustError(format!("{place} is no key; give printable ASCII without spaces"))),
    }
}

/// Keys of one kind.
#[derive(Clone)]
pub struct Keys(Arc<Watched<HashSet<Digest>>>);

impl Keys {
    /// Those `given` with `flag`, and one from each line of `file`. `None` if there is neither.
    pub fn open(
        flag: &str,
        given: &[String],
        file: Option<&Path>,
    ) -> Result<Option<Self>, TrustError> {
        let given = given.iter().map(|key| Ok(hash(check(key, flag)?.as_bytes())));
        let given = given.collect::<Result<HashSet<_>, TrustError>>()?;
        let name = file.map(|file| file.display().to_string()).unwrap_or_default();
        let none = TrustError(format!("{name} has no key; put one on each line"));
        let keys = Watched::open(file.as_slice(), move |texts| {
            let mut keys = given.clone();
            let lines = texts.iter().flat_map(|text| {
                text.lines().flat_map(|line| line.split('\r')).map(str::trim).zip(1..)
            });
            for (line, number) in lines.filter(|(l, _)| !l.is_empty() && !l.starts_with('#')) {
                keys.insert(hash(check(line, &format!("line {number} of {name}"))?.as_bytes()));
            }
            Ok(keys)
        })?;
        match (keys.get().is_empty(), file) {
            (false, _) => Ok(Some(Self(keys))),
            (true, None) => Ok(None),
            (true, Some(_)) => Err(none),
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

/// Stands for the key that a call came with. It is the same for all calls where none is asked for.
#[derive(Clone, Copy, Default)]
pub struct Caller(pub Digest);

/// A router's keys. With none, anybody may do anything.
#[derive(Clone, Default)]
pub struct Access {
    /// May use and read. Without them, anybody may.
    pub users: Option<Keys>,
    /// May read and govern.
    pub admins: Option<Keys>,
}

impl Access {
    /// Whether there is any key.
    pub fn is_guarded(&self) -> bool {
        self.users.is_some() || self.admins.is_some()
    }

    /// Checks the value of an `authorization` header.
    pub fn check(&self, header: Option<&[u8]>, right: Right) -> Result<Caller, Status> {
        let is_open =
            if right == Right::Govern { !self.is_guarded() } else { self.users.is_none() };
        if is_open {
            return Ok(Caller::default());
        }
        let parts = header.and_then(|header| header.split_at_checked("bearer ".len()));
        let Some((_, key)) = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
        else {
            let message = "a key is needed; send it as `Authorization: Bearer KEY`";
            return Err(Status::unauthenticated(message));
        };
        let key = hash(key.trim_ascii());
        let is_among =
            |keys: &Option<Keys>| keys.as_ref().is_some_and(|k| k.0.get().contains(&key));
        match (right, is_among(&self.users), is_among(&self.admins)) {
            (_, false, false) => Err(Status::unauthenticated("the key is not known; send another")),
            (Right::Use, false, _) => {
                Err(Status::permission_denied("an admin key cannot use models; send an API key"))
            }
            (Right::Govern, _, false) => Err(Status::permission_denied(
                "an API key cannot change policy; send one of the router's --admin-key",
            )),
            _ => Ok(Caller(key)),
        }
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code::{self, Ok as Yes, PermissionDenied as Denied, Unauthenticated as Unknown};

    use super::*;

    fn codes(access: &Access, header: &str) -> [Code; 3] {
        [Right::Use, Right::Read, Right::Govern].map(|right| {
            access.check(Some(header.as_bytes()), right).map_or_else(|s| s.code(), |_| Yes)
        })
    }

    #[test]
    fn each_kind_of_key_has_its_own_rights() {
        let [users, admins] = ["u", "a"].map(|key| Keys::open("", &[key.into()], None).unwrap());
        let both = Access { users: users.clone(), admins: admins.clone() };
        assert_eq!(codes(&both, "bearer  u"), [Yes, Yes, Denied]);
        assert_eq!(codes(&both, "Bearer a"), [Denied, Yes, Yes]);
        for header in ["", "u", "Bearer ", "Bearer uu", "Basic  u"] {
            assert_eq!(codes(&both, header), [Unknown; 3]);
        }
        assert_eq!(codes(&Access { users, admins: None }, "Bearer u"), [Yes, Yes, Denied]);
        assert_eq!(codes(&Access { users: None, admins }, ""), [Yes, Yes, Unknown]);
        assert_eq!(codes(&Access::default(), ""), [Yes; 3]);
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved_and_no_error_quotes_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let open = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            Keys::open("", &[], Some(file.path())).map(|keys| keys.unwrap().0.get())
        };
        let (clean, text) =
            (open(b"one\ntwo\n").unwrap(), "\u{feff}one \r\n\r\n# ops team\r\n\ttwo");
        let wide = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [text.as_bytes(), &wide, b"one\rtwo\r"] {
            assert_eq!(open(bytes).unwrap(), clean);
        }
        let fault = open(b"one\r\nmy secret\r\n").unwrap_err().0;
        assert!(fault.starts_with("line 2 of ") && !fault.contains("secret"), "{fault}");
        assert!(open(b"# nobody\n").unwrap_err().0.contains("has no key"));
        assert!(open(&vec![b'k'; 5 << 20]).unwrap_err().0.contains("larger than 4 MiB"));
    }
}

//! Single attempts to learn about a file and to download it.
//!
//! hf-hub takes whatever body comes for the file, and does not wait when it is told to.

use std::error::Error;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, ETAG, RANGE, RETRY_AFTER};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use sha2::{Digest, Sha256};

use super::cache::is_commit;

/// How long a download may make no progress.
const STALL: Duration = Duration::from_secs(60);

pub enum Failure {
    /// With the commit, if the Hub has the model and lacks only the file.
    NotFound(Option<String>),
    Denied,
    /// Another attempt may work, after the time that the server names.
    Transient {
        cause: String,
        wait: Option<Duration>,
    },
    Fatal(String),
}

fn transient(cause: impl ToString) -> Failure {
    Failure::Transient { cause: cause.to_string(), wait: None }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        if error.is_builder() { Self::Fatal(cause) } else { transient(cause) }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Fatal(error.to_string())
    }
}

/// What the Hub says of a file.
pub struct Metadata {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
    pub has_xet: bool,
}

impl Metadata {
    /// The ETag of a large file is its SHA-256.
    fn sha256(&self) -> Option<&str> {
        (self.etag.len() == 64 && self.etag.bytes().all(|byte| byte.is_ascii_hexdigit()))
            .then_some(&self.etag)
    }
}

fn header(response: &Response, name: impl reqwest::header::AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// `Retry-After` has seconds or a date. The Hub itself writes `RateLimit: "api";r=0;t=SECONDS`.
fn requested_wait(response: &Response) -> Option<Duration> {
    let until_reset = || {
        header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="))
    };
    let is_limited = response.status() == StatusCode::TOO_MANY_REQUESTS;
    let text = header(response, RETRY_AFTER).or_else(|| until_reset().filter(|_| is_limited))?;
    let until_date = || {
        (chrono::DateTime::parse_from_rfc2822(text).ok()?.to_utc() - chrono::Utc::now())
            .to_std()
            .ok()
    };
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

fn refusal(response: &Response) -> Failure {
    let cause = format!("the server answered {}", response.status());
    match response.status().as_u16() {
        401 | 403 => Failure::Denied,
        408 | 429 | 500.. => Failure::Transient { cause, wait: requested_wait(response) },
        _ => Failure::Fatal(cause),
    }
}

/// `HF_TOKEN`, or else the one that `hf auth login` has stored.
fn token() -> Option<String> {
    let stored = || {
        let path =
            std::env::var_os("HF_TOKEN_PATH").map_or(hf_hub::hf_home().join("token"), Into::into);
        Some(encoding_rs::UTF_8.decode(&std::fs::read(path).ok()?).0.into())
    };
    let token = std::env::var("HF_TOKEN").ok().filter(|token| !token.is_empty()).or_else(stored)?;
    Some(token.trim().to_owned())
        .filter(|token| !token.is_empty() && !super::is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

pub struct Http {
    /// Stops at a redirect to another host, since the Hub's own answer has the metadata.
    for_metadata: Client,
    for_content: Client,
    endpoint: String,
    token: Option<String>,
}

impl Http {
    pub fn new() -> Result<Self, Failure> {
        let client = || {
            Client::builder()
                .user_agent(concat!("tandem/", env!("CARGO_PKG_VERSION")))
                .read_timeout(STALL)
        };
        let within_hub = Policy::custom(|attempt| match attempt.previous() {
            [first, ..] if first.origin() == attempt.url().origin() => {
                Policy::default().redirect(attempt)
            }
            _ => attempt.stop(),
        });
        let endpoint = std::env::var("HF_ENDPOINT").ok().filter(|endpoint| !endpoint.is_empty());
        Ok(Self {
            for_metadata: client().redirect(within_hub).build()?,
            for_content: client().build()?,
            endpoint: endpoint
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            token: token(),
        })
    }

    pub fn url(&self, id: &str, revision: &str, file: &str) -> String {
        format!("{}/{id}/resolve/{}/{file}", self.endpoint, revision.replace('/', "%2F"))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        let request = self.token.iter().fold(request, RequestBuilder::bearer_auth);
        Ok(request.header(ACCEPT_ENCODING, "identity").send().await?)
    }

    pub async fn metadata(&self, url: &str, patience: Duration) -> Result<Metadata, Failure> {
        let response = self.send(self.for_metadata.head(url).timeout(patience)).await?;
        let commit =
            header(&response, "x-repo-commit").filter(|text| is_commit(text)).map(String::from);
        let status = response.status();
        // Mirrors say nothing with their 404s, and the Hub names a commit or an error code.
        let is_page =
            header(&response, CONTENT_TYPE).is_some_and(|kind| kind.starts_with("text/html"));
        let is_hubs = commit.is_some() || header(&response, "x-error-code").is_some();
        if status == StatusCode::NOT_FOUND && is_page && !is_hubs {
            return Err(transient(
                "the server answered 404 with an error page that is not the Hub's",
            ));
        } else if status == StatusCode::NOT_FOUND {
            return Err(Failure::NotFound(commit));
        } else if !status.is_success() && !status.is_redirection() {
            return Err(refusal(&response));
        }
        let etag = header(&response, "x-linked-etag").or(header(&response, ETAG));
        let etag =
            etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').replace('/', "-"));
        let own_size = header(&response, CONTENT_LENGTH).filter(|_| status.is_success());
        let (commit, etag) = commit
            .zip(etag)
            .ok_or_else(|| transient("the answer is not the Hub's, but perhaps a proxy's page"))?;
        Ok(Metadata {
            commit,
            etag,
            size: header(&response, "x-linked-size")
                .or(own_size)
                .and_then(|size| size.parse().ok()),
            has_xet: header(&response, "x-xet-hash").is_some(),
        })
    }

    /// Fills `partial` with the file. What is already there is kept if a hash can vouch for it.
    pub async fn download(
        &self,
        url: &str,
        metadata: &Metadata,
        partial: &Path,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<(), Failure> {
        let mut file = File::options().create(true).append(true).read(true).open(partial)?;
        let kept = file.metadata()?.len();
        let resumes = kept > 0 && metadata.sha256().is_some() && Some(kept) < metadata.size;
        let mut request = self.for_content.get(url);
        if resumes {
            request = request.header(RANGE, format!("bytes={kept}-"));
        }
        let mut response = self.send(request).await?;
        let mut done = match response.status() {
            StatusCode::OK => 0,
            StatusCode::PARTIAL_CONTENT if resumes => kept,
            _ => return Err(refusal(&response)),
        };
        let is_other = |len: u64| metadata.size.is_some_and(|size| size != len);
        if response.content_length().is_some_and(|len| is_other(done + len)) {
            return Err(transient(
                "the server sent something of another size, perhaps an error page",
            ));
        }
        file.set_len(done)?;
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; 1 << 20];
        let mut earlier = File::open(partial)?;
        while let len @ 1.. = earlier.read(&mut buffer)? {
            hasher.update(&buffer[..len]);
        }
        while let Some(chunk) = response.chunk().await? {
            done += chunk.len() as u64;
            if metadata.size.is_some_and(|size| done > size) {
                break;
            }
            hasher.update(&chunk);
            file.write_all(&chunk)?;
            progress(done);
        }
        if is_other(done) {
            return Err(transient("the file came cut off, or as an error page"));
        }
        let hash = String::from_iter(hasher.finalize().iter().map(|byte| format!("{byte:02x}")));
        if metadata.sha256().is_some_and(|want| !want.eq_ignore_ascii_case(&hash)) {
            file.set_len(0)?;
            return Err(transient("the file came with the wrong checksum"));
        }
        Ok(file.sync_data()?)
    }
}

/// Reads a switch as the Hub's own clients do.
pub(crate) fn is_set(variable: &str) -> bool {
    let value = std::env::var(variable).unwrap_or_default().to_lowercase();
    ["1", "on", "yes", "true"].contains(&value.as_str())
}

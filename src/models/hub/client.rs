//! Requests to the hub, with retries and exponential backoff.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::{Download, Kind, variable};
use super::refusal::{Refused, asked_wait, header};
use super::{is_hash, verify};

/// The longest wait for a connection, a read or a write. `HF_HUB_DOWNLOAD_TIMEOUT` can shorten it.
const TIMEOUT: Duration = Duration::from_secs(25);
/// Retries stop after this long, or this many attempts, with no progress.
const MAX_STALL: Duration = Duration::from_secs(55);
const MAX_ATTEMPTS: u32 = 5;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_REDIRECTS: usize = 5;
/// A wait of this length is announced, and an interrupt is looked for as often.
const NOTICEABLE_WAIT: Duration = Duration::from_secs(1);

pub struct Client {
    agent: Agent,
    endpoint: String,
    kind: Kind,
    repository: String,
    token: Option<String>,
    timeout: Duration,
}

/// The response after any redirects, and what the hub itself said on the way.
struct Reply {
    response: Response<Body>,
    commit: Option<String>,
    hash: Option<String>,
    size: Option<u64>,
}

enum Failure {
    Permanent(String),
    /// Worth a retry. `retry_after` is the wait that the hub asked for.
    Transient {
        message: String,
        retry_after: Option<Duration>,
    },
}

impl Failure {
    fn transient(message: String) -> Self {
        Self::Transient { message, retry_after: None }
    }

    fn into_message(self) -> String {
        match self {
            Self::Permanent(message) | Self::Transient { message, .. } => message,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Retry {
    Never,
    WithBackoff,
}

/// A commit and the names of its files.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

impl Client {
    pub fn new(kind: Kind, repository: &str, token: Option<String>) -> Self {
        let asked = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse().ok());
        let timeout = asked.filter(|&seconds| seconds > 0).map_or(TIMEOUT, Duration::from_secs).min(TIMEOUT);
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds much faster than aws-lc")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Self { agent: config.build().into(), endpoint, kind, repository: repository.to_owned(), token, timeout }
    }

    /// The commit that `revision` is at. The hub gives it in its response for any file, even one that it lacks.
    pub fn commit(&self, revision: &str, file: &str, retry: Retry) -> Result<String, String> {
        let ask = || self.follow(Method::HEAD, self.url(revision, file), 0);
        let reply = match retry {
            Retry::WithBackoff => self.with_retries(|_| ask())?,
            Retry::Never => ask().map_err(Failure::into_message)?,
        };
        reply.commit.ok_or_else(|| match reply.response.status() {
            status if status.is_success() => format!("{} did not answer as a model hub does", self.endpoint),
            _ => self.refusal(revision, file, &reply.response),
        })
    }

    /// The commit that `revision` is at, and its files.
    pub fn listing(&self, revision: &str) -> Result<Listing, String> {
        let Self { endpoint, kind, repository, .. } = self;
        let url = format!("{endpoint}/api/{}/{repository}/revision/{}", kind.plural(), revision.replace('/', "%2F"));
        let mut response = self.with_retries(|_| self.follow(Method::GET, url.clone(), 0))?.response;
        if !response.status().is_success() {
            return Err(self.refusal(revision, "list of files", &response));
        }
        let text = response.body_mut().read_to_vec().map_err(|error| format!("{url} cannot be fetched: {error}"))?;
        let reply: serde_json::Value = serde_json::from_slice(&text).unwrap_or_default();
        let files = reply["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        let commit = reply["sha"].as_str().filter(|commit| is_hash(commit));
        let commit = commit.ok_or_else(|| format!("{} did not answer as a model hub does", self.endpoint))?;
        Ok(Listing { commit: commit.to_owned(), files: files.map(Into::into).collect() })
    }

    /// A file's contents as they arrive, if the hub gives them. Dropping the reader ends the transfer.
    pub fn open(&self, commit: &str, file: &str) -> Result<Option<impl Read + use<>>, String> {
        let response = self.with_retries(|_| self.follow(Method::GET, self.url(commit, file), 0))?.response;
        Ok(response.status().is_success().then(|| response.into_body().into_reader()))
    }

    /// Completes `partial`, unless the contents are `cached` already. `report` gets the bytes so far and the total.
    pub fn download(
        &self,
        commit: &str,
        file: &str,
        partial: &mut File,
        cached: &dyn Fn(&str) -> bool,
        mut report: impl FnMut(u64, Option<u64>),
    ) -> Result<Download, String> {
        let unwritable = |error| Failure::Permanent(format!("{file} cannot be written to the cache: {error}"));
        let mut was_corrupt = false;
        self.with_retries(|on_progress| {
            let mut done = partial.seek(SeekFrom::End(0)).map_err(unwritable)?;
            let Reply { mut response, commit: reported_commit, hash, size } =
                self.follow(Method::GET, self.url(commit, file), done)?;
            let status = response.status();
            let range = header(&response, "content-range").unwrap_or_default();
            let resumes = status == StatusCode::PARTIAL_CONTENT && range.starts_with(&format!("bytes {done}-"));
            let whole = range.rsplit('/').next().and_then(|size| size.parse().ok());
            let total = size.or(if resumes { whole } else { response.body().content_length() });
            match status {
                _ if status.is_success() && hash.as_deref().is_some_and(cached) => return Ok(Download::Complete(hash)),
                _ if resumes => {}
                StatusCode::OK | StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                    partial.set_len(0).map_err(unwritable)?;
                    done = partial.seek(SeekFrom::Start(0)).map_err(unwritable)?;
                    if status != StatusCode::OK {
                        return Err(Failure::transient(format!("the download of {file} cannot be resumed")));
                    }
                }
                // With a hash, the hub has the file, and the 404 came from the CDN that it redirected to.
                StatusCode::NOT_FOUND if hash.is_none() => {
                    let is_permanent =
                        reported_commit.is_some() && header(&response, "x-error-code") == Some("EntryNotFound");
                    return Ok(Download::Absent { is_permanent });
                }
                _ => return Err(Failure::Permanent(self.refusal(commit, file, &response))),
            }
            let stopped = |cause: String| Failure::transient(format!("the download stopped in {file}: {cause}"));
            let is_web_page = response.body().mime_type() == Some("text/html") && hash.is_none();
            let mut body = response.body_mut().as_reader();
            let mut buffer = vec![0; 1 << 16];
            report(done, total);
            while let count @ 1.. = body.read(&mut buffer).map_err(|error| stopped(error.to_string()))? {
                crate::Interrupt::check().map_err(|error| Failure::Permanent(error.to_string()))?;
                partial.write_all(&buffer[..count]).map_err(unwritable)?;
                done += count as u64;
                on_progress(done);
                report(done, total);
            }
            if total.is_some_and(|total| done < total) && !is_web_page {
                return Err(stopped(format!("it ended after {done} bytes")));
            }
            let found = verify::fault(file, partial, hash.as_deref()).map_err(unwritable)?;
            let Some(fault) = is_web_page.then_some("it is a web page").or(found) else {
                return Ok(Download::Complete(hash));
            };
            partial.set_len(0).map_err(unwritable)?;
            let message = format!("the download of {file} is not kept: {fault}");
            // A corrupt download is retried once.
            if was_corrupt {
                return Err(Failure::Permanent(message));
            }
            was_corrupt = true;
            Err(Failure::transient(message))
        })
    }

    /// Follows redirects, from byte `from` on. A HEAD goes no further than the first response that names a commit.
    fn follow(&self, method: Method, mut url: String, from: u64) -> Result<Reply, Failure> {
        let mut commit = None;
        let mut hash = None;
        let mut size = None;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(&method, &url, from)?;
            let hex = |name| {
                header(&response, name)
                    .map(|text| text.trim_start_matches("W/").trim_matches('"').to_owned())
                    .filter(|text| is_hash(text))
            };
            commit = commit.or(hex("x-repo-commit"));
            // A CDN's ETag is another kind of hash, and a redirect's is the hash of its own body.
            let hub_etag =
                hex("etag").filter(|_| origin(&url) == origin(&self.endpoint) && response.status().is_success());
            hash = hash.or(hex("x-linked-etag").or(hub_etag).filter(|hash| [40, 64].contains(&hash.len())));
            size = size.or(header(&response, "x-linked-size").and_then(|size| size.parse().ok()));
            url = match header(&response, "location").filter(|_| response.status().is_redirection()) {
                Some(_) if method == Method::HEAD && commit.is_some() => {
                    return Ok(Reply { response, commit, hash, size });
                }
                Some(path) if path.starts_with("//") => format!("{}:{path}", url.split(':').next().unwrap_or_default()),
                Some(path) if path.starts_with('/') => origin(&url) + path,
                Some(other) => other.to_owned(),
                None => return Ok(Reply { response, commit, hash, size }),
            };
        }
        Err(Failure::Permanent(format!("{} redirects too often", self.endpoint)))
    }

    fn refusal(&self, revision: &str, file: &str, response: &Response<Body>) -> String {
        Refused { file, revision, page: self.page(), has_token: self.token.is_some() }.explain(response)
    }

    fn page(&self) -> String {
        let section = if self.kind == Kind::Dataset { "datasets/" } else { "" };
        format!("{}/{section}{}", self.endpoint, self.repository)
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let escape = |byte: u8| {
            if byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) {
                char::from(byte).to_string()
            } else {
                format!("%{byte:02X}")
            }
        };
        let revision = revision.replace('/', "%2F");
        let file = file.bytes().map(escape).collect::<String>();
        format!("{}/resolve/{revision}/{file}", self.page())
    }

    fn send(&self, method: &Method, url: &str, from: u64) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url).header("Accept-Encoding", "identity");
        if let Some(token) = self.token.as_ref().filter(|_| origin(url) == origin(&self.endpoint)) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        let outcome = request.body(()).map_err(Into::into).and_then(|request| self.agent.run(request));
        let response = outcome.map_err(|error| {
            let message = format!("{url} cannot be fetched: {error}");
            if is_transient(&error) { Failure::transient(message) } else { Failure::Permanent(message) }
        })?;
        let status = response.status();
        if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
            let limit = if status.is_server_error() { "" } else { ", since its rate limit is reached" };
            let message = format!("{url} cannot be fetched: the hub answers HTTP {status}{limit}");
            let retry_after = asked_wait(&response);
            let advice = match retry_after.filter(|wait| !wait.is_zero()) {
                Some(wait) => format!("try again in {} seconds", wait.as_secs()),
                None => "try again later".into(),
            };
            return Err(Failure::Transient { message: format!("{message}; {advice}"), retry_after });
        }
        Ok(response)
    }

    /// Retries `attempt` after transient failures. It reports how many bytes it has, and getting further than any
    /// earlier attempt resets the backoff and the limits.
    fn with_retries<T>(&self, mut attempt: impl FnMut(&mut dyn FnMut(u64)) -> Result<T, Failure>) -> Result<T, String> {
        let mut furthest = 0;
        let mut last_progress = Instant::now();
        let mut failures = 0;
        loop {
            let mut on_progress = |bytes| {
                if bytes > furthest {
                    furthest = bytes;
                    last_progress = Instant::now();
                    failures = 0;
                }
            };
            let (message, retry_after) = match attempt(&mut on_progress) {
                Ok(result) => return Ok(result),
                Err(Failure::Permanent(message)) => return Err(message),
                Err(Failure::Transient { message, retry_after }) => (message, retry_after),
            };
            let backoff = retry_after.unwrap_or(FIRST_BACKOFF * (1 << failures));
            failures += 1;
            // A hub that has named a time is not a silent one, so its answer is expected at once.
            let next_attempt = if retry_after.is_some() { Duration::ZERO } else { self.timeout };
            let stall_if_retry_fails = (last_progress.elapsed() + next_attempt).saturating_add(backoff);
            if failures == MAX_ATTEMPTS || stall_if_retry_fails > MAX_STALL {
                return Err(message);
            }
            if retry_after.is_some_and(|wait| wait > NOTICEABLE_WAIT) {
                log::warn!("the hub is busy, and asks for a wait of {} seconds", backoff.as_secs());
            }
            wait(backoff).map_err(|error| error.to_string())?;
        }
    }
}

fn wait(time: Duration) -> crate::Result<()> {
    let end = Instant::now() + time;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        std::thread::sleep(left.min(NOTICEABLE_WAIT));
        crate::Interrupt::check()?;
    }
    Ok(())
}

fn is_transient(error: &ureq::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    match error {
        ureq::Error::Timeout(_) => true,
        ureq::Error::Io(error) => {
            matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
        }
        _ => false,
    }
}

/// The scheme, the host and the port. The token goes only where all three are the hub's.
fn origin(url: &str) -> String {
    url.split('/').take(3).collect::<Vec<_>>().join("/")
}

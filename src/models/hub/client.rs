//! Requests to the hub, which are tried again while there is hope.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use super::cache::variable;
use super::is_hash;

/// The longest silence in one try. `HF_HUB_DOWNLOAD_TIMEOUT` can shorten it.
const SILENCE: Duration = Duration::from_secs(25);
/// The longest time, and the most tries, with no new byte.
const PATIENCE: Duration = Duration::from_secs(55);
const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const REDIRECTS: usize = 5;

pub struct Client {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
    silence: Duration,
}

enum Failure {
    Lasting(String),
    /// With the pause that the hub asked for.
    Passing(String, Option<Duration>),
}

impl Client {
    pub fn new(repository: &str, token: Option<String>) -> Self {
        let asked = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse().ok());
        let silence = asked.filter(|&seconds| seconds > 0).map_or(SILENCE, Duration::from_secs).min(SILENCE);
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds much faster than aws-lc")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(silence))
            .timeout_connect(Some(silence))
            .timeout_per_read(Some(silence))
            .timeout_per_write(Some(silence));
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Self { agent: config.build().into(), endpoint, repository: repository.to_owned(), token, silence }
    }

    /// The commit that `revision` is at. The hub tells it in its answer about any file, even one that it lacks.
    pub fn commit(&self, revision: &str, file: &str) -> Result<String, String> {
        let mut url = self.url(revision, file);
        for _ in 0..REDIRECTS {
            // A large file's redirect names the commit, and the store that it leads to does not.
            let request = || self.agent.head(&url).config().max_redirects(0).build();
            let response = self.retrying(|_| self.send(request(), &url))?;
            if let Some(commit) = header(&response, "x-repo-commit").filter(|commit| is_hash(commit)) {
                return Ok(commit.to_owned());
            }
            url = match header(&response, "location") {
                Some(path) if path.starts_with('/') => url.split('/').take(3).collect::<Vec<_>>().join("/") + path,
                Some(other) => other.to_owned(),
                None if response.status().is_success() => break,
                None => return Err(refusal(file, response.status())),
            };
        }
        Err(format!("{} did not answer as a model hub does", self.endpoint))
    }

    /// Completes `partial`, or gives false if the commit has no such file. `report` gets the bytes done and in all.
    pub fn download(
        &self,
        commit: &str,
        file: &str,
        partial: &mut File,
        mut report: impl FnMut(u64, Option<u64>),
    ) -> Result<bool, String> {
        let url = self.url(commit, file);
        let unwritable = |error| Failure::Lasting(format!("{file} cannot be written to the cache: {error}"));
        self.retrying(|reached| {
            let mut done = partial.seek(SeekFrom::End(0)).map_err(unwritable)?;
            let (request, range) = (self.agent.get(&url), format!("bytes={done}-"));
            let mut response = self.send(if done > 0 { request.header("Range", range) } else { request }, &url)?;
            let status = response.status();
            let range = header(&response, "content-range").unwrap_or_default();
            let resumes = status == StatusCode::PARTIAL_CONTENT && range.starts_with(&format!("bytes {done}-"));
            let whole = range.rsplit('/').next().and_then(|size| size.parse().ok());
            let total = if resumes { whole } else { response.body().content_length() };
            match status {
                _ if resumes => {}
                StatusCode::OK | StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                    done = partial.set_len(0).and_then(|()| partial.seek(SeekFrom::Start(0))).map_err(unwritable)?;
                    if status != StatusCode::OK {
                        return Err(Failure::Passing(format!("the download of {file} cannot be resumed"), None));
                    }
                }
                StatusCode::NOT_FOUND => return Ok(false),
                _ => return Err(Failure::Lasting(refusal(file, status))),
            }
            let stopped = |cause: String| Failure::Passing(format!("the download stopped in {file}: {cause}"), None);
            let (mut body, mut buffer) = (response.body_mut().as_reader(), vec![0; 1 << 16]);
            loop {
                report(done, total);
                match body.read(&mut buffer).map_err(|error| stopped(error.to_string()))? {
                    0 if total.is_none_or(|total| total == done) => return Ok(true),
                    0 => return Err(stopped(format!("it ended after {done} bytes"))),
                    count => {
                        partial.write_all(&buffer[..count]).map_err(unwritable)?;
                        done += count as u64;
                        reached(done);
                    }
                }
            }
        })
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let (revision, file) = (revision.replace('/', "%2F"), file.bytes().map(escape).collect::<String>());
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.repository)
    }

    fn send(
        &self,
        mut request: RequestBuilder<ureq::typestate::WithoutBody>,
        url: &str,
    ) -> Result<Response<Body>, Failure> {
        if let Some(token) = self.token.as_ref().filter(|_| url.starts_with(&format!("{}/", self.endpoint))) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.call().map_err(|error| {
            use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
            let message = format!("{url} cannot be fetched: {error}");
            match error {
                ureq::Error::Timeout(_) => Failure::Passing(message, None),
                ureq::Error::Io(error)
                    if matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof) =>
                {
                    Failure::Passing(message, None)
                }
                _ => Failure::Lasting(message),
            }
        })?;
        let status = response.status();
        if status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error() {
            let pause = header(&response, "retry-after").and_then(|seconds| seconds.parse().ok());
            let message = format!("{url} cannot be fetched: the hub answers HTTP {status}; try again later");
            return Err(Failure::Passing(message, pause.map(Duration::from_secs)));
        }
        Ok(response)
    }

    /// Repeats `attempt` after passing failures. It says how many bytes it has reached, and a new most is fresh hope.
    fn retrying<T>(&self, mut attempt: impl FnMut(&mut dyn FnMut(u64)) -> Result<T, Failure>) -> Result<T, String> {
        let (mut most, mut since, mut failures) = (0, Instant::now(), 0);
        loop {
            let mut reached = |bytes| {
                if bytes > most {
                    (most, since, failures) = (bytes, Instant::now(), 0);
                }
            };
            let (message, pause) = match attempt(&mut reached) {
                Ok(result) => return Ok(result),
                Err(Failure::Lasting(message)) => return Err(message),
                Err(Failure::Passing(message, asked)) => (message, asked.unwrap_or(FIRST_PAUSE * (1 << failures))),
            };
            failures += 1;
            if failures == TRIES || (since.elapsed() + self.silence).saturating_add(pause) > PATIENCE {
                return Err(message);
            }
            std::thread::sleep(pause);
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn not_found(file: &str, status: u16) -> String {
    format!("the hub has no {file} under that name, or it is private or gated and needs HF_TOKEN (HTTP {status})")
}

fn refusal(file: &str, status: StatusCode) -> String {
    match status.as_u16() {
        status @ (401 | 403 | 404) => not_found(file, status),
        _ => format!("the hub answers HTTP {status} for {file}"),
    }
}

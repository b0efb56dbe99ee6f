//! Requests to the hub, which are tried again while there is hope.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::{Download, variable};
use super::{is_hash, verify};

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

/// The answer at the end of any redirects, and what the hub itself said on the way.
struct Reply {
    response: Response<Body>,
    commit: Option<String>,
    hash: Option<String>,
    size: Option<u64>,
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
            .max_redirects(0)
            .timeout_resolve(Some(silence))
            .timeout_connect(Some(silence))
            .timeout_per_read(Some(silence))
            .timeout_per_write(Some(silence));
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/').to_owned();
        Self { agent: config.build().into(), endpoint, repository: repository.to_owned(), token, silence }
    }

    /// The commit that `revision` is at. The hub tells it in its answer about any file, even one that it lacks.
    /// Unless it is `patient`, it asks only once.
    pub fn commit(&self, revision: &str, file: &str, patient: bool) -> Result<String, String> {
        let ask = || self.follow(Method::HEAD, self.url(revision, file), 0);
        let reply = if patient {
            self.retrying(|_| ask())
        } else {
            ask().map_err(|(Failure::Lasting(cause) | Failure::Passing(cause, _))| cause)
        }?;
        reply.commit.ok_or_else(|| match reply.response.status() {
            status if status.is_success() => format!("{} did not answer as a model hub does", self.endpoint),
            status => refusal(file, status),
        })
    }

    /// The commit that `revision` is at, and its files.
    pub fn listing(&self, revision: &str) -> Result<(String, Vec<String>), String> {
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, self.repository, revision.replace('/', "%2F"));
        let mut response = self.retrying(|_| self.follow(Method::GET, url.clone(), 0))?.response;
        if !response.status().is_success() {
            return Err(refusal("list of files", response.status()));
        }
        let text = response.body_mut().read_to_vec().map_err(|error| format!("{url} cannot be fetched: {error}"))?;
        let reply: serde_json::Value = serde_json::from_slice(&text).unwrap_or_default();
        let files = reply["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        let commit = reply["sha"].as_str().filter(|commit| is_hash(commit));
        let commit = commit.ok_or_else(|| format!("{} did not answer as a model hub does", self.endpoint))?;
        Ok((commit.to_owned(), files.map(Into::into).collect()))
    }

    /// Completes `partial`, unless the contents are `cached` already. `report` gets the bytes done and in all.
    pub fn download(
        &self,
        [commit, file]: [&str; 2],
        partial: &mut File,
        cached: &dyn Fn(&str) -> bool,
        mut report: impl FnMut(u64, Option<u64>),
    ) -> Result<Download, String> {
        let unwritable = |error| Failure::Lasting(format!("{file} cannot be written to the cache: {error}"));
        let mut was_spoilt = false;
        self.retrying(|reached| {
            let mut done = partial.seek(SeekFrom::End(0)).map_err(unwritable)?;
            let Reply { mut response, commit: said_commit, hash, size } =
                self.follow(Method::GET, self.url(commit, file), done)?;
            let status = response.status();
            let range = header(&response, "content-range").unwrap_or_default();
            let resumes = status == StatusCode::PARTIAL_CONTENT && range.starts_with(&format!("bytes {done}-"));
            let whole = range.rsplit('/').next().and_then(|size| size.parse().ok());
            let total = size.or(if resumes { whole } else { response.body().content_length() });
            match status {
                _ if status.is_success() && hash.as_deref().is_some_and(cached) => return Ok(Download::Whole(hash)),
                _ if resumes => {}
                StatusCode::OK | StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                    done = partial.set_len(0).and_then(|()| partial.seek(SeekFrom::Start(0))).map_err(unwritable)?;
                    if status != StatusCode::OK {
                        return Err(Failure::Passing(format!("the download of {file} cannot be resumed"), None));
                    }
                }
                // A store that lacks what the hub has sent us to is no sign that the model lacks it.
                StatusCode::NOT_FOUND if hash.is_none() => {
                    let for_good = said_commit.is_some() && header(&response, "x-error-code") == Some("EntryNotFound");
                    return Ok(Download::Absent { for_good });
                }
                _ => return Err(Failure::Lasting(refusal(file, status))),
            }
            let stopped = |cause: String| Failure::Passing(format!("the download stopped in {file}: {cause}"), None);
            let is_a_page = response.body().mime_type() == Some("text/html") && hash.is_none();
            let mut body = response.body_mut().as_reader();
            let mut buffer = vec![0; 1 << 16];
            report(done, total);
            while let count @ 1.. = body.read(&mut buffer).map_err(|error| stopped(error.to_string()))? {
                crate::Interrupt::check().map_err(|error| Failure::Lasting(error.to_string()))?;
                partial.write_all(&buffer[..count]).map_err(unwritable)?;
                done += count as u64;
                reached(done);
                report(done, total);
            }
            if total.is_some_and(|total| done < total) && !is_a_page {
                return Err(stopped(format!("it ended after {done} bytes")));
            }
            let found = verify::fault(file, partial, hash.as_deref()).map_err(unwritable)?;
            let Some(fault) = is_a_page.then_some("it is a web page").or(found) else {
                return Ok(Download::Whole(hash));
            };
            partial.set_len(0).map_err(unwritable)?;
            let message = format!("the download of {file} is not kept: {fault}");
            Err(if std::mem::replace(&mut was_spoilt, true) {
                Failure::Lasting(message)
            } else {
                Failure::Passing(message, None)
            })
        })
    }

    /// Follows redirects, from byte `from` on. A HEAD goes no further than the first answer that names a commit.
    fn follow(&self, method: Method, mut url: String, from: u64) -> Result<Reply, Failure> {
        let mut commit = None;
        let mut hash = None;
        let mut size = None;
        for _ in 0..=REDIRECTS {
            let response = self.send(&method, &url, from)?;
            let hex = |name| {
                header(&response, name)
                    .map(|text| text.trim_start_matches("W/").trim_matches('"').to_owned())
                    .filter(|text| is_hash(text))
            };
            commit = commit.or(hex("x-repo-commit"));
            // A store's own tags are of other kinds, and a redirect's is that of its message.
            let own_tag =
                hex("etag").filter(|_| origin(&url) == origin(&self.endpoint) && response.status().is_success());
            hash = hash.or(hex("x-linked-etag").or(own_tag).filter(|hash| [40, 64].contains(&hash.len())));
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
        Err(Failure::Lasting(format!("{} redirects too often", self.endpoint)))
    }

    fn url(&self, revision: &str, file: &str) -> String {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let revision = revision.replace('/', "%2F");
        let file = file.bytes().map(escape).collect::<String>();
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.repository)
    }

    fn send(&self, method: &Method, url: &str, from: u64) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url).header("Accept-Encoding", "identity");
        if let Some(token) = self.token.as_ref().filter(|_| origin(url) == origin(&self.endpoint)) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        let response =
            request.body(()).map_err(Into::into).and_then(|request| self.agent.run(request)).map_err(|error| {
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
        let mut most = 0;
        let mut since = Instant::now();
        let mut failures = 0;
        loop {
            let mut reached = |bytes| {
                if bytes > most {
                    most = bytes;
                    since = Instant::now();
                    failures = 0;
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

/// The scheme, the host and the port. The token goes only where all three are the hub's.
fn origin(url: &str) -> String {
    url.split('/').take(3).collect::<Vec<_>>().join("/")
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

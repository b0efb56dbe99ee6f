//! What the hub means when it does not give a file.

use std::time::Duration;

use ureq::Body;
use ureq::http::{Response, StatusCode};

/// Why a request for `file` at `revision` was refused, and what would help. `page` is the repository's on the hub.
pub struct Refused<'a> {
    pub file: &'a str,
    pub revision: &'a str,
    pub page: String,
    pub has_token: bool,
}

impl Refused<'_> {
    pub fn explain(&self, response: &Response<Body>) -> String {
        let Self { file, revision, page, has_token } = self;
        let status = response.status().as_u16();
        let said = header(response, "x-error-message");
        let cause = match (header(response, "x-error-code"), status) {
            (_, 401) if *has_token && said.is_some_and(|said| said.starts_with("Invalid credentials")) => {
                "the hub does not accept the token; renew the one in HF_TOKEN, or log in again".to_owned()
            }
            (Some("GatedRepo"), 403) if *has_token => {
                format!("it is gated, and the token's account has no access yet; accept its licence at {page}")
            }
            (Some("GatedRepo"), _) => format!("it is gated; accept its licence at {page}, and set a valid HF_TOKEN"),
            (Some("RevisionNotFound"), _) => format!("it has no branch, tag or commit named {revision}"),
            (Some("EntryNotFound"), _) => lacks(file),
            (_, 403) => format!("the hub forbids access to {file}; see {page} for its terms"),
            (_, 401 | 404) if *has_token => format!("{}, or it is private and not open to the token", lacks(file)),
            (_, 401 | 404) => format!("{}, or it is private and needs HF_TOKEN", lacks(file)),
            _ => format!("the hub does not give {file}"),
        };
        format!("{cause} (HTTP {status}{})", said.map_or(String::new(), |said| format!(": {said}")))
    }
}

pub fn lacks(file: &str) -> String {
    format!("the hub has no {file} under that name")
}

/// The wait that a busy hub asks for, in `Retry-After` or in `RateLimit`.
pub fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let retry_after = header(response, "retry-after").and_then(|seconds| seconds.parse().ok());
    let limits = header(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS);
    let resets = limits.unwrap_or_default().split(',').filter_map(seconds_to_reset);
    resets.chain(retry_after).max().map(Duration::from_secs)
}

/// For a quota that is used up, as in `"api";r=0;t=55`. A second is added, since the time is rounded.
fn seconds_to_reset(limit: &str) -> Option<u64> {
    let number = |name: &str| {
        let mut parameters = limit.split(';').filter_map(|parameter| parameter.split_once('='));
        parameters.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u64>().ok()
    };
    number("t").filter(|_| number("r").unwrap_or(0) == 0).map(|seconds| seconds.saturating_add(1))
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

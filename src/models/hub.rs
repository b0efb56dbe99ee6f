//! Finding a model on disk, or fetching it from the Hugging Face hub into the cache that `transformers` uses too.
//!
//! `hf-hub` knows the cache. The requests are made here, since its client ignores the system's certificates.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use hf_hub::{Cache, CacheRepo};
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{CONFIG_FILE, Gpt2Config, TOKENIZER_FILE, WEIGHTS_FILE, create_folder};
use crate::io::write_atomically;
use crate::{Error, Result};

const FILES: [&str; 3] = [CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE];
const ANSWER_TIME: Duration = Duration::from_secs(300);
const DOWNLOAD_TIME: Duration = Duration::from_secs(4 * 3600);

/// The folder of a GPT-2 model: `name` itself if it is a folder, or else the cached copy of the hub's model of that
/// name, such as `distilbert/distilgpt2`.
///
/// Files that the cache lacks are downloaded, and `on_download` is told each one's name and size first.
/// `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_OFFLINE` have their usual meanings.
pub fn gpt2_folder(name: &str, mut on_download: impl FnMut(&str, Option<u64>)) -> Result<PathBuf> {
    if Path::new(name).is_dir() {
        return Ok(name.into());
    }
    if Path::new(name).exists() {
        return Err(Error::file(name, format_args!("this is a file; give the folder that holds {CONFIG_FILE}")));
    }
    let absent = |reason: String| Error::file(name, format_args!("there is no such folder, and {reason}"));
    if !is_hub_name(name) {
        return Err(absent("it is not a hub name such as distilbert/distilgpt2".into()));
    }
    let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
    let repo = cache.model(name.to_owned());
    if let Some(folder) = complete_copy(&repo) {
        return Ok(folder);
    }
    if env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase())) {
        return Err(absent("the cache has no whole copy, and HF_HUB_OFFLINE is set".into()));
    }

    let client = Client::new(name, env::var("HF_TOKEN").ok().or_else(|| cache.token()));
    let commit = client.commit().map_err(absent)?;
    let folder = repo.pointer_path(&commit);
    create_folder(&folder)?;
    for file in FILES {
        if !folder.join(file).exists() {
            let mut response = client.ask(Method::GET, file).map_err(|reason| Error::file(name, reason))?;
            on_download(file, response.body().content_length());
            let mut copy = |to: &mut dyn io::Write| io::copy(&mut response.body_mut().as_reader(), to);
            write_atomically(folder.join(file), |to| {
                copy(to).map(drop).map_err(|error| io::Error::other(format!("the download stopped: {error}")))
            })?;
        }
        if file == CONFIG_FILE {
            // Another architecture is refused before its weights are fetched.
            Gpt2Config::load(&folder)?;
        }
    }
    repo.create_ref(&commit).map_err(|error| Error::file(cache.path(), error))?;
    Ok(folder)
}

fn is_hub_name(name: &str) -> bool {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    let is_part = |part: &str| !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed);
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

fn complete_copy(repo: &CacheRepo) -> Option<PathBuf> {
    let paths = FILES.iter().map(|file| repo.get(file)).collect::<Option<Vec<_>>>()?;
    Some(paths[0].parent()?.to_owned())
}

struct Client {
    agent: Agent,
    base: String,
    token: Option<String>,
}

impl Client {
    fn new(name: &str, token: Option<String>) -> Self {
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_recv_response(Some(ANSWER_TIME))
            .timeout_recv_body(Some(DOWNLOAD_TIME));
        let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let base = format!("{}/{name}/resolve/main", endpoint.trim_end_matches('/'));
        Self { agent: config.build().into(), base, token }
    }

    fn ask(&self, method: Method, file: &str) -> Result<Response<Body>, String> {
        let mut request = Request::builder().method(method).uri(format!("{}/{file}", self.base));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let response = request.body(()).map_err(ureq::Error::from).and_then(|request| self.agent.run(request));
        response.map_err(|error| match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
                format!("the hub has no {file} under that name, or it is private (HTTP {status})")
            }
            error => format!("{}/{file} cannot be fetched: {error}", self.base),
        })
    }

    /// The revision that `main` is at, which names its folder in the cache.
    fn commit(&self) -> Result<String, String> {
        let response = self.ask(Method::HEAD, CONFIG_FILE)?;
        let commit = response.headers().get("x-repo-commit").and_then(|value| value.to_str().ok());
        let commit = commit.filter(|hash| !hash.is_empty() && hash.bytes().all(|digit| digit.is_ascii_hexdigit()));
        commit.map(str::to_owned).ok_or_else(|| format!("{} did not answer as a model hub does", self.base))
    }
}

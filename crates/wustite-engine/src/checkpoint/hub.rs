//! Downloads from the Hugging Face hub into its standard cache, so that a model is stored once for every tool.

use std::env;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Response, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::weights::{INDEX_FILE, SINGLE_FILE, shard_names};
use super::{CONFIG, GENERATION_CONFIG, ModelConfig};
use crate::text::{CHAT_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG};
use crate::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(60);

/// How far one file's download has come.
#[derive(Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name.
    pub file: &'a str,
    /// The bytes on disk.
    pub done: u64,
    /// The file's size, if the hub gave it.
    pub total: Option<u64>,
}

type Progress<'a> = &'a mut dyn FnMut(&Download<'_>);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Files {
    Config,
    All,
}

pub(super) struct Hub {
    model: String,
    endpoint: String,
    /// This model's folder in the cache.
    cache: PathBuf,
    token: Option<String>,
    /// Absent when `HF_HUB_OFFLINE` is set.
    agent: Option<Agent>,
}

pub(super) fn is_plain_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

pub(super) fn is_model_id(model: &str) -> bool {
    model.split_once('/').is_some_and(|(owner, name)| is_plain_name(owner) && is_plain_name(name))
}

impl Hub {
    pub fn from_environment(model: &str) -> Result<Self> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let folder = |name| variable(name).map(PathBuf::from);
        let user_cache = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = folder("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let cache = folder("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub")));
        let cache =
            cache.ok_or_else(|| Error::Hub { model: model.into(), problem: "set HF_HOME to a folder".into() })?;
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home?.join("token")).ok());
        let offline =
            variable("HF_HUB_OFFLINE").is_some_and(|v| ["1", "true", "yes", "on"].contains(&&*v.to_lowercase()));
        Ok(Self {
            model: model.into(),
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            cache: cache.join(format!("models--{}", model.replace('/', "--"))),
            token: token.map(|token| token.trim().to_owned()),
            agent: (!offline).then(agent),
        })
    }

    /// Returns the model's folder. A model that is whole in the cache needs no network.
    pub fn fetch(&self, files: Files, progress: Progress<'_>) -> Result<PathBuf> {
        let commit = self.commit()?;
        let folder = self.cache.join("snapshots").join(&commit);
        let missing = |name: &str| self.error(format_args!("it has no {name}"));
        let mut fetch = |name: &str| self.fetch_file(&commit, name, progress);
        if !fetch(CONFIG)? {
            return Err(missing(CONFIG));
        }
        // Refuse an unsupported model before its weights are downloaded.
        ModelConfig::read(&folder.join(CONFIG))?;
        if files == Files::Config {
            return Ok(folder);
        }
        for name in [GENERATION_CONFIG, TOKENIZER_CONFIG, CHAT_TEMPLATE] {
            fetch(name)?;
        }
        let mut needed = vec![TOKENIZER.to_owned()];
        if !folder.join(SINGLE_FILE).exists() && fetch(INDEX_FILE)? {
            needed.extend(shard_names(&folder.join(INDEX_FILE))?);
        } else {
            needed.push(SINGLE_FILE.to_owned());
        }
        for name in needed {
            if !fetch(&name)? {
                return Err(missing(&name));
            }
        }
        Ok(folder)
    }

    /// The commit in the cache, or else the hub's newest. Every file comes from that one commit.
    fn commit(&self) -> Result<String> {
        let reference = self.cache.join("refs/main");
        if let Some(commit) = fs::read_to_string(&reference).ok().filter(|commit| is_plain_name(commit.trim())) {
            return Ok(commit.trim().to_owned());
        }
        let agent =
            self.agent.as_ref().ok_or_else(|| self.error("it is not in the cache, and HF_HUB_OFFLINE is set"))?;
        let url = format!("{}/api/models/{}/revision/main", self.endpoint, self.model);
        let response = self.send(agent.get(url))?;
        let response =
            response.ok_or_else(|| self.error("there is no such folder here, and no such model on the hub"))?;
        let text = response.into_body().read_to_string().map_err(|error| self.error(error))?;
        let answer: serde_json::Value = serde_json::from_str(&text).unwrap_or_default();
        let commit = answer["sha"].as_str().filter(|commit| is_plain_name(commit));
        let commit = commit.ok_or_else(|| self.error(format_args!("{} named no commit", self.endpoint)))?;
        write_with_folders(&reference, commit)?;
        Ok(commit.to_owned())
    }

    /// Whether the model has this file.
    fn fetch_file(&self, commit: &str, name: &str, progress: Progress<'_>) -> Result<bool> {
        let target = self.cache.join("snapshots").join(commit).join(name);
        let known_absent = self.cache.join(".no_exist").join(commit).join(name);
        if target.exists() || known_absent.exists() {
            return Ok(target.exists());
        }
        let Some(agent) = &self.agent else {
            return match name {
                GENERATION_CONFIG | TOKENIZER_CONFIG | CHAT_TEMPLATE | INDEX_FILE => Ok(false),
                _ => Err(self.error(format_args!("{name} is not in the cache, and HF_HUB_OFFLINE is set"))),
            };
        };

        // The lock makes a second process wait, and what an interrupted download left is continued.
        let partial = target.with_file_name(format!("{name}.incomplete"));
        let on_disk = |error| Error::file(&partial, error);
        let lock_path = self.cache.join("download.lock");
        write_with_folders(&lock_path, "")?;
        let lock = File::open(&lock_path).map_err(on_disk)?;
        lock.lock().map_err(on_disk)?;
        if target.exists() {
            return Ok(true);
        }
        let have = partial.metadata().map_or(0, |metadata| metadata.len());
        // The last byte is asked for again, so that the range is never empty.
        let resume_at = have.saturating_sub(1);
        let mut request = agent.get(format!("{}/{}/resolve/{commit}/{name}", self.endpoint, self.model));
        if resume_at > 0 {
            request = request.header(header::RANGE, format!("bytes={resume_at}-"));
        }
        let Some(response) = self.send(request)? else {
            write_with_folders(&known_absent, "")?;
            return Ok(false);
        };
        let done = if response.status() == 206 { resume_at } else { 0 };
        fs::create_dir_all(self.cache.join("snapshots").join(commit)).map_err(on_disk)?;
        let mut file = File::options().create(true).append(true).open(&partial).map_err(on_disk)?;
        file.set_len(done).map_err(on_disk)?;

        let total = response.body().content_length().map(|rest| done + rest);
        let mut state = Download { file: name, done, total };
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 18]);
        loop {
            progress(&state);
            match body.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => {
                    file.write_all(&buffer[..count]).map_err(on_disk)?;
                    state.done += count as u64;
                }
                Err(error) => return Err(self.error(format_args!("{name} broke off ({error}); run again to resume"))),
            }
        }
        fs::rename(&partial, &target).map_err(on_disk)?;
        Ok(true)
    }

    /// `None` stands for 404.
    fn send(&self, request: RequestBuilder<WithoutBody>) -> Result<Option<Response<Body>>> {
        let request = match &self.token {
            Some(token) => request.header(header::AUTHORIZATION, format!("Bearer {token}")),
            None => request,
        };
        match request.call() {
            Ok(response) => Ok(Some(response)),
            Err(ureq::Error::StatusCode(404)) => Ok(None),
            Err(ureq::Error::StatusCode(status @ (401 | 403))) => Err(self.error(format_args!(
                "there is no such folder here, and the hub answered {status}; check the name, or set HF_TOKEN if the model is gated"
            ))),
            Err(error) => Err(self.error(format_args!("{}: {error}", self.endpoint))),
        }
    }

    fn error(&self, problem: impl Display) -> Error {
        Error::Hub { model: self.model.clone(), problem: problem.to_string() }
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the other provider takes minutes to build")]
fn agent() -> Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("wustite/", env!("CARGO_PKG_VERSION")))
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(PATIENCE))
        .timeout_recv_response(Some(PATIENCE))
        .build()
        .into()
}

fn write_with_folders(path: &Path, contents: &str) -> Result<()> {
    let folders = path.parent().map_or(Ok(()), fs::create_dir_all);
    folders.and_then(|()| fs::write(path, contents)).map_err(|error| Error::file(path, error))
}

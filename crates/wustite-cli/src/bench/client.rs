//! As much of an OpenAI client as timing a stream needs.

use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use ureq::http::{Response, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, BodyReader, RequestBuilder};

use super::report::Timeline;

const CONNECT_PATIENCE: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: u64 = 1 << 30;

pub struct Client {
    agent: Agent,
    /// Ends in `/v1`.
    base: String,
    key: Option<String>,
}

impl Client {
    /// `url` may come with or without its scheme, its `/v1` and a route.
    #[allow(deprecated, reason = "the same provider as the engine uses for downloads")]
    pub fn new(url: &str, key: Option<String>, timeout: Duration, connections: usize) -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // A proxy from the environment would be timed too.
            .proxy(None)
            .timeout_connect(Some(CONNECT_PATIENCE))
            .timeout_global(Some(timeout))
            .max_idle_connections(connections)
            .max_idle_connections_per_host(connections);
        let scheme = if url.contains("://") { "" } else { "http://" };
        let root =
            ["/", "/completions", "/chat", "/v1"].iter().fold(url, |url, end| url.strip_suffix(end).unwrap_or(url));
        Self { agent: config.build().into(), base: format!("{scheme}{root}/v1"), key }
    }

    /// `preferred` if the server lists it, or else the first that it does list.
    pub fn choose_model(&self, preferred: &str) -> Result<String> {
        let url = format!("{}/models", self.base);
        let list =
            || -> Result<Value> { Ok(serde_json::from_reader(accept(self.sign(self.agent.get(&url)).call()?)?)?) };
        let list = list().with_context(|| format!("cannot list the models at {url}"))?;
        let names = list["data"].as_array().into_iter().flatten().filter_map(|model| model["id"].as_str());
        let name = names.min_by_key(|&name| name != preferred);
        Ok(name.with_context(|| format!("{url} lists no model; name one with --model"))?.to_owned())
    }

    /// Sends a request for a stream, and times it. If the server reports no usage, each chunk counts as a token.
    pub fn stream(&self, route: &str, body: &Value, input_tokens: usize) -> Result<Timeline> {
        let request = self.sign(self.agent.post(format!("{}/{route}", self.base))).content_type("application/json");
        let (body, sent) = (body.to_string(), Instant::now());
        let mut timeline = Timeline { sent, first_token: sent, last_token: sent, input_tokens, output_tokens: 0 };
        let (mut usage, mut finished) = (Value::Null, false);
        for line in BufReader::new(accept(request.send(body)?)?).lines() {
            let (line, now) = (line.context("the stream broke off")?, Instant::now());
            let Some(data) = line.strip_prefix("data:").map(str::trim).filter(|&data| data != "[DONE]") else {
                continue;
            };
            let mut chunk: Value = serde_json::from_str(data).context("the stream holds a chunk that is not JSON")?;
            ensure!(chunk["error"].is_null(), "{}", error_message(data));
            let choice = &chunk["choices"][0];
            let delta = &choice["delta"];
            let texts = [&choice["text"], &delta["content"], &delta["reasoning_content"], &delta["reasoning"]];
            let has_text = texts.iter().any(|text| text.as_str().is_some_and(|text| !text.is_empty()));
            let is_last = choice["finish_reason"].is_string();
            if (has_text || is_last) && timeline.output_tokens == 0 {
                timeline.first_token = now;
            }
            if has_text || is_last {
                timeline.last_token = now;
            }
            timeline.output_tokens += usize::from(has_text);
            finished |= is_last;
            if chunk["usage"].is_object() {
                usage = chunk["usage"].take();
            }
        }
        ensure!(finished, "the response is not a stream that ends in a finish_reason");
        let count = |name: &str, otherwise| usage[name].as_u64().map_or(otherwise, |count| count as usize);
        timeline.input_tokens = count("prompt_tokens", input_tokens);
        timeline.output_tokens = count("completion_tokens", timeline.output_tokens);
        Ok(timeline)
    }

    fn sign<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.key {
            Some(key) => request.header(header::AUTHORIZATION, format!("Bearer {key}")),
            None => request,
        }
    }
}

/// The body of a good response, or the server's reason for a bad one.
fn accept(mut response: Response<Body>) -> Result<BodyReader<'static>> {
    let status = response.status();
    if !status.is_success() {
        bail!("{status}: {}", error_message(&response.body_mut().read_to_string().unwrap_or_default()));
    }
    Ok(response.into_body().into_with_config().limit(MAX_RESPONSE_BYTES).reader())
}

fn error_message(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    json["error"]["message"].as_str().unwrap_or(body).chars().take(500).collect()
}

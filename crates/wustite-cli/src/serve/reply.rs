//! Answers in OpenAI's forms, whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Map, Value, json};

use super::answer::{Delta, Placed};
use super::error::{ApiResult, json_response};
use super::request::Api;
use super::routes::Service;
use super::worker::Updates;

/// What the request said about its reply.
pub struct Format {
    pub api: Api,
    pub choices: usize,
    pub prompt_tokens: usize,
    pub logprobs: bool,
    pub stream: bool,
    pub stream_usage: bool,
}

/// A reply in the making. To drop it, as the HTTP server does when the client leaves, cancels its answers.
pub struct Reply {
    service: Arc<Service>,
    format: Format,
    updates: Updates,
    id: String,
    created: u64,
    open_choices: usize,
    completion_tokens: usize,
}

impl Reply {
    pub fn new(service: Arc<Service>, format: Format, updates: Updates) -> Self {
        let prefix = if format.api == Api::Chat { "chatcmpl" } else { "cmpl" };
        let (id, open_choices) = (format!("{prefix}-{:032x}", fastrand::u128(..)), format.choices);
        Self { service, format, updates, id, created: unix_time(), open_choices, completion_tokens: 0 }
    }

    pub async fn respond(mut self) -> ApiResult<Response> {
        if self.format.stream {
            return Ok(self.into_stream());
        }
        let mut answers: Vec<Delta> = (0..self.format.choices).map(|_| Delta::default()).collect();
        while self.open_choices > 0 {
            let delta = self.next().await?;
            answers[delta.index].extend(delta);
        }
        // With log-probabilities this takes long enough to delay other clients' streams.
        let write = move || {
            let choices = answers.iter().map(|answer| self.choice(answer)).collect::<ApiResult<_>>()?;
            Ok(json_response(&self.envelope(choices, Some(self.usage()))))
        };
        tokio::task::spawn_blocking(write).await?
    }

    fn into_stream(self) -> Response {
        let role = |index| {
            let delta = json!({ "role": "assistant", "content": "" });
            self.chunk(json!({ "index": index, "delta": delta, "logprobs": null, "finish_reason": null }))
        };
        let roles: Vec<String> = (0..self.format.choices).filter(|_| self.format.api == Api::Chat).map(role).collect();
        let chunks = stream::unfold(Some(self), |reply| async {
            let mut reply = reply?;
            if reply.open_choices == 0 {
                let usage = reply.format.stream_usage.then(|| reply.envelope(Vec::new(), Some(reply.usage())))?;
                return Some((usage.to_string(), None));
            }
            Some(match reply.next().await.and_then(|delta| reply.choice(&delta)) {
                Ok(choice) => (reply.chunk(choice), Some(reply)),
                Err(error) => (error.body().to_string(), None),
            })
        });
        let lines = stream::iter(roles).chain(chunks).chain(stream::iter(["[DONE]".to_owned()]));
        let events = Sse::new(lines.map(|line| Ok::<_, Infallible>(Event::default().data(line))));
        // The header keeps nginx from collecting the stream.
        ([("x-accel-buffering", "no")], events.keep_alive(KeepAlive::new())).into_response()
    }

    async fn next(&mut self) -> ApiResult<Delta> {
        let update = self.updates.recv().await;
        let delta = update.unwrap_or_else(|| Err(self.service.worker.why_dropped()))?;
        if let Some(end) = delta.end {
            self.open_choices -= 1;
            self.completion_tokens += end.tokens;
        }
        Ok(delta)
    }

    fn chunk(&self, choice: Value) -> String {
        self.envelope(vec![choice], self.format.stream_usage.then_some(Value::Null)).to_string()
    }

    fn envelope(&self, choices: Vec<Value>, usage: Option<Value>) -> Value {
        let object = match (self.format.api, self.format.stream) {
            (Api::Chat, false) => "chat.completion",
            (Api::Chat, true) => "chat.completion.chunk",
            (Api::Completions, _) => "text_completion",
        };
        let model = &self.service.model.name;
        let mut envelope = json!({ "id": self.id, "object": object, "created": self.created, "model": model });
        envelope["choices"] = choices.into();
        if let Some(usage) = usage {
            envelope["usage"] = usage;
        }
        envelope
    }

    fn usage(&self) -> Value {
        let (prompt, completion) = (self.format.prompt_tokens, self.completion_tokens);
        json!({ "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion })
    }

    fn choice(&self, delta: &Delta) -> ApiResult<Value> {
        let mut choice = json!({ "index": delta.index, "finish_reason": delta.end.map(|end| end.reason) });
        choice["logprobs"] = match self.format.api {
            _ if !self.format.logprobs => Value::Null,
            Api::Chat => self.chat_logprobs(&delta.tokens)?,
            Api::Completions => self.completion_logprobs(&delta.tokens)?,
        };
        let (key, content) = match (self.format.api, self.format.stream) {
            (Api::Chat, false) => ("message", json!({ "role": "assistant", "content": delta.text, "refusal": null })),
            (Api::Chat, true) => ("delta", json!({ "content": delta.text })),
            (Api::Completions, _) => ("text", json!(delta.text)),
        };
        choice[key] = content;
        Ok(choice)
    }

    fn chat_logprobs(&self, tokens: &[Placed]) -> ApiResult<Value> {
        let entry = |&(id, logprob): &(u32, f32)| -> ApiResult<Value> {
            let bytes = self.service.model.text.token_bytes(id)?;
            Ok(json!({ "token": token_name(&bytes), "logprob": finite(logprob), "bytes": bytes }))
        };
        let mut content = Vec::new();
        for Placed { token, .. } in tokens {
            let mut chosen = entry(&(token.id, token.logprob))?;
            chosen["top_logprobs"] = token.alternatives.iter().map(entry).collect::<ApiResult<_>>()?;
            content.push(chosen);
        }
        Ok(Map::from_iter([("content".into(), content.into()), ("refusal".into(), Value::Null)]).into())
    }

    fn completion_logprobs(&self, tokens: &[Placed]) -> ApiResult<Value> {
        let name = |id| self.service.model.text.token_bytes(id).map(|bytes| token_name(&bytes));
        let (mut names, mut likeliest) = (Vec::new(), Vec::new());
        for Placed { token, .. } in tokens {
            names.push(name(token.id)?);
            // This API lists the chosen token even when it is not among the likeliest.
            let mut listed = Map::new();
            for &(id, logprob) in token.alternatives.iter().chain([&(token.id, token.logprob)]) {
                listed.insert(name(id)?, finite(logprob).into());
            }
            likeliest.push(listed);
        }
        let logprobs: Vec<f32> = tokens.iter().map(|placed| finite(placed.token.logprob)).collect();
        let offsets: Vec<usize> = tokens.iter().map(|placed| placed.chars.start).collect();
        Ok(json!({ "tokens": names, "token_logprobs": logprobs, "top_logprobs": likeliest, "text_offset": offsets }))
    }
}

/// Part of a character is written as `bytes:\xe2\x80`.
fn token_name(bytes: &[u8]) -> String {
    let escaped = |_| bytes.iter().fold("bytes:".to_owned(), |name, byte| name + &format!("\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(escaped, str::to_owned)
}

/// JSON has no infinity; this is OpenAI's stand-in.
fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

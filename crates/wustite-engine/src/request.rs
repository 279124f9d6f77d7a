//! What goes into the engine, and what comes out.

use crate::{Error, Result};

/// How tokens are chosen: temperature, then top-k, then top-p, then min-p, as in `transformers`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    pub(crate) temperature: f32,
    pub(crate) top_k: u32,
    pub(crate) top_p: f32,
    pub(crate) min_p: f32,
    pub(crate) seed: u64,
}

impl Sampling {
    /// Always the likeliest token: temperature 0, no filter, seed 0.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: 0 }
    }

    /// Divides the logits. 0 is greedy.
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Keeps this many of the likeliest tokens. 0 keeps all.
    #[must_use]
    pub fn top_k(self, top_k: u32) -> Self {
        Self { top_k, ..self }
    }

    /// Keeps the fewest likeliest tokens whose probabilities add up to this. 1 keeps all.
    #[must_use]
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Drops tokens whose probability is below this share of the likeliest one's. 0 keeps all.
    #[must_use]
    pub fn min_p(self, min_p: f32) -> Self {
        Self { min_p, ..self }
    }

    /// The same seed, prompt and logits give the same tokens, whatever else is in the batch.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let Self { temperature, top_p, min_p, .. } = *self;
        if !(temperature >= 0.0 && temperature.is_finite()) {
            Err(format!("temperature is {temperature}, and must be a finite number, 0 or more"))
        } else if !(top_p > 0.0 && top_p <= 1.0) {
            Err(format!("top_p is {top_p}, and must be above 0 and at most 1"))
        } else if !(0.0..=1.0).contains(&min_p) {
            Err(format!("min_p is {min_p}, and must be from 0 to 1"))
        } else {
            Ok(())
        }
    }
}

/// A prompt to continue.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) prompt: Vec<u32>,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) sampling: Sampling,
    pub(crate) samples: usize,
    pub(crate) alternatives: usize,
    pub(crate) ignore_eos: bool,
}

impl Request {
    /// The most samples that one request may ask for.
    pub const MAX_SAMPLES: usize = 1024;

    /// One greedy answer, which runs until an end token or the end of the context.
    pub fn new(prompt: impl Into<Vec<u32>>) -> Self {
        let sampling = Sampling::greedy();
        Self { prompt: prompt.into(), max_tokens: None, sampling, samples: 1, alternatives: 0, ignore_eos: false }
    }

    /// The most tokens in each answer. They must fit in the context with the prompt.
    #[must_use]
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens: Some(max_tokens), ..self }
    }

    /// How tokens are chosen.
    #[must_use]
    pub fn sampling(self, sampling: Sampling) -> Self {
        Self { sampling, ..self }
    }

    /// Several answers that share the prompt's pages. Sample `i` uses the seed plus `i`.
    #[must_use]
    pub fn samples(self, samples: usize) -> Self {
        Self { samples, ..self }
    }

    /// Reports this many of the likeliest tokens at each position, in [`Token::alternatives`].
    ///
    /// Their logits are read on the host, so the steps of such a request do not overlap.
    #[must_use]
    pub fn alternatives(self, alternatives: usize) -> Self {
        Self { alternatives, ..self }
    }

    /// Goes on past end tokens.
    #[must_use]
    pub fn ignore_eos(self, ignore_eos: bool) -> Self {
        Self { ignore_eos, ..self }
    }
}

/// What an engine accepts. A copy can check requests on another thread.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub(crate) vocabulary: usize,
    pub(crate) context: usize,
    pub(crate) cache_tokens: usize,
}

impl Limits {
    /// The most tokens in a prompt and one answer together: the context, or the KV cache if that is smaller.
    pub fn max_sequence_tokens(&self) -> usize {
        self.context.min(self.cache_tokens)
    }

    /// Refuses a request that can never run, with [`Error::Request`].
    pub fn check(&self, request: &Request) -> Result<()> {
        let refuse = |problem: String| Err(Error::Request(problem));
        let (prompt, answer) = (request.prompt.len(), request.max_tokens.unwrap_or(1));
        if prompt == 0 {
            return refuse("the prompt is empty".into());
        }
        if answer == 0 {
            return refuse("max_tokens must be at least 1".into());
        }
        for (room, what) in [(self.context, "context"), (self.cache_tokens, "KV cache")] {
            if prompt.saturating_add(answer) > room {
                return refuse(format!(
                    "a prompt of {prompt} tokens and an answer of {answer} do not fit in the {what} of {room} tokens"
                ));
            }
        }
        if let Some(token) = request.prompt.iter().find(|&&token| token as usize >= self.vocabulary) {
            return refuse(format!("token id {token} is outside the vocabulary of {} tokens", self.vocabulary));
        }
        if !(1..=Request::MAX_SAMPLES).contains(&request.samples) {
            return refuse(format!("{} samples were asked for; give 1 to {}", request.samples, Request::MAX_SAMPLES));
        }
        request.sampling.check().map_err(Error::Request)
    }
}

/// Names a request. Ids rise in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub(crate) u64);

/// News of one answer: a token, its end, or both.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Event {
    /// The request that the answer belongs to.
    pub request: RequestId,
    /// Which of its samples, from 0.
    pub sample: usize,
    /// The next token. An end token is reported too. Absent only when the answer failed.
    pub token: Option<Token>,
    /// Set on the answer's last event.
    pub finish: Option<Finish>,
}

/// A generated token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// The natural log of its probability under the model, before temperature and filters.
    pub logprob: f32,
    /// The likeliest ids with their log-probabilities, best first, if [`Request::alternatives`] asked for them.
    pub alternatives: Vec<(u32, f32)>,
}

/// Why an answer ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Finish {
    /// The model gave an end token.
    Stop,
    /// The answer reached its token limit.
    Length,
    /// The device refused its step, or its logits were not numbers. Other requests go on.
    Failed(String),
}

//! Between text and token ids, with a tokenizer or without one.

use wustite_engine::{Detokenizer, Message, Result, Tokenizer};

use super::error::{ApiError, ApiResult};

pub enum Text {
    Tokenizer(Tokenizer),
    /// Random weights have no tokenizer. Each token then reads as a space and its id.
    Ids,
}

/// Turns one answer's tokens into whole characters.
pub struct Decoder(Option<Detokenizer>);

impl Text {
    pub fn encode(&self, prompt: &str) -> ApiResult<Vec<u32>> {
        Ok(self.tokenizer("prompt")?.encode(prompt)?)
    }

    pub fn encode_chat(&self, messages: &[Message]) -> ApiResult<Vec<u32>> {
        Ok(self.tokenizer("messages")?.encode_chat(messages)?)
    }

    pub fn token_bytes(&self, id: u32) -> Result<Vec<u8>> {
        match self {
            Self::Tokenizer(tokenizer) => tokenizer.token_bytes(id),
            Self::Ids => Ok(spell(id).into_bytes()),
        }
    }

    pub fn decoder(&self, prompt: &[u32]) -> Decoder {
        match self {
            Self::Tokenizer(tokenizer) => Decoder(Some(tokenizer.detokenizer(prompt))),
            Self::Ids => Decoder(None),
        }
    }

    fn tokenizer(&self, param: &'static str) -> ApiResult<&Tokenizer> {
        match self {
            Self::Tokenizer(tokenizer) => Ok(tokenizer),
            Self::Ids => Err(ApiError::invalid(
                param,
                "this model has random weights and no tokenizer; send token ids to /v1/completions",
            )),
        }
    }
}

impl Decoder {
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.0.as_mut().map_or_else(|| Ok(spell(id)), |detokenizer| detokenizer.push(id))
    }

    pub fn finish(&mut self) -> Result<String> {
        self.0.as_mut().map_or(Ok(String::new()), Detokenizer::finish)
    }
}

fn spell(id: u32) -> String {
    format!(" {id}")
}

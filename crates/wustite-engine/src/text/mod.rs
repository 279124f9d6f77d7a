//! Between text and token ids.

mod chat;
mod detokenizer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use chat::ChatTemplate;
pub use chat::Message;
pub use detokenizer::Detokenizer;

use crate::{Error, Result, read_text};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// A checkpoint's tokenizer and chat template. Clones share them.
#[derive(Clone)]
pub struct Tokenizer(Arc<Shared>);

struct Shared {
    folder: PathBuf,
    tokenizer: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
}

impl Tokenizer {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(TOKENIZER);
        let mut tokenizer: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(|e| Error::file(&path, e))?;
        // Some files keep the settings that they were trained with, which would cut or pad a prompt in silence.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| Error::file(&path, error))?;
        Ok(Self(Arc::new(Shared { folder: folder.to_owned(), tokenizer, template: ChatTemplate::open(folder)? })))
    }

    /// The ids of a plain prompt, with whatever start token the model expects.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        // A start token alone would hide that there is nothing to continue.
        self.encode_with(text, !text.is_empty())
    }

    /// The ids of a conversation, up to where the assistant's answer starts. Message text is never evaluated.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let missing = || Error::Request("this model has no chat template; give it a plain prompt".into());
        self.encode_with(&self.0.template.as_ref().ok_or_else(missing)?.render(messages)?, false)
    }

    /// The text of these ids, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0.tokenizer.decode(ids, true).map_err(|error| self.error(error))
    }

    /// The text of one token on its own, special or not. Part of a character shows as U+FFFD.
    pub fn token_text(&self, id: u32) -> Result<String> {
        self.0.tokenizer.decode(&[id], false).map_err(|error| self.error(error))
    }

    /// The bytes that one token stands for, which may be part of a character.
    pub fn token_bytes(&self, id: u32) -> Result<Vec<u8>> {
        let (text, piece) = (self.token_text(id)?, self.0.tokenizer.id_to_token(id).unwrap_or_default());
        let fallback = piece.strip_prefix("<0x").and_then(|hex| u8::from_str_radix(hex.strip_suffix('>')?, 16).ok());
        let bytes = match fallback {
            Some(byte) => Some(vec![byte]),
            None if text.contains(char::REPLACEMENT_CHARACTER) => piece.chars().map(byte_level_byte).collect(),
            // A SentencePiece decoder strips the space from a text's first token.
            None => piece.starts_with('▁').then(|| piece.replace('▁', " ").into_bytes()),
        };
        Ok(bytes.unwrap_or_else(|| text.into_bytes()))
    }

    /// Starts turning the tokens that follow `prompt` into text.
    pub fn detokenizer(&self, prompt: &[u32]) -> Detokenizer {
        Detokenizer::new(self.clone(), prompt)
    }

    fn encode_with(&self, text: &str, special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.0.tokenizer.encode_fast(text, special_tokens);
        Ok(encoding.map_err(|error| Error::Request(format!("cannot tokenize the prompt: {error}")))?.get_ids().to_vec())
    }

    fn error(&self, error: tokenizers::Error) -> Error {
        Error::file(&self.0.folder.join(TOKENIZER), error)
    }
}

/// Byte-level BPE writes a printable Latin-1 byte as itself, and the others in order from U+0100.
fn byte_level_byte(symbol: char) -> Option<u8> {
    let mut unprintable = (0..=0x20).chain(0x7f..=0xa0).chain([0xad]);
    u8::try_from(symbol).ok().or_else(|| unprintable.nth(symbol as usize - 0x100))
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Tokenizer").field(&self.0.folder).finish()
    }
}

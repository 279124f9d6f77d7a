use super::Tokenizer;
use crate::Result;

/// Tokens of the prompt that are decoded with the first new ones: a decoder may strip a space from the start of a text.
const CONTEXT: usize = 4;
/// Past this many tokens, a trailing U+FFFD is taken to be meant, which keeps the work for each token bounded.
const MAX_HELD: usize = 32;

/// Turns tokens into text as they arrive, and holds back part of a character until its remaining bytes come.
#[derive(Debug)]
pub struct Detokenizer {
    tokenizer: Tokenizer,
    /// A few tokens whose text is already out, then those that are held.
    window: Vec<u32>,
    emitted: usize,
}

impl Detokenizer {
    pub(super) fn new(tokenizer: Tokenizer, prompt: &[u32]) -> Self {
        let window = prompt[prompt.len().saturating_sub(CONTEXT)..].to_vec();
        Self { tokenizer, emitted: window.len(), window }
    }

    /// Adds a token, and returns the text that is now certain, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.window.push(token);
        let text = self.held_text()?;
        let held = self.window.len() - self.emitted;
        if held < MAX_HELD && (text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER)) {
            return Ok(String::new());
        }
        self.window.drain(..self.emitted);
        self.emitted = held;
        Ok(text)
    }

    /// Returns whatever is still held. An unfinished character shows as U+FFFD.
    pub fn finish(&mut self) -> Result<String> {
        let text = self.held_text()?;
        self.emitted = self.window.len();
        Ok(text)
    }

    fn held_text(&mut self) -> Result<String> {
        let mut before = self.tokenizer.decode(&self.window[..self.emitted])?;
        // Some decoders spoil a whole run of bytes that starts inside a character.
        while before.contains(char::REPLACEMENT_CHARACTER) {
            self.window.remove(0);
            self.emitted -= 1;
            before = self.tokenizer.decode(&self.window[..self.emitted])?;
        }
        match self.tokenizer.decode(&self.window)?.strip_prefix(&before) {
            Some(new) => Ok(new.to_owned()),
            None => self.tokenizer.decode(&self.window[self.emitted..]),
        }
    }
}

//! One answer's text as its tokens come, with stop strings applied.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use wustite_engine::{Finish, Token};

use super::error::{ApiError, ApiResult};
use super::text::Decoder;

pub struct Answer {
    /// Its place among the request's choices.
    index: usize,
    decoder: Decoder,
    filter: StopFilter,
    /// If log-probabilities are wanted, the tokens whose text is not out yet. They too could give a stop string away.
    held_tokens: Option<VecDeque<Placed>>,
    tokens: usize,
    decoded_chars: usize,
    released_chars: usize,
}

/// A token, and the characters of the answer that it completed.
pub struct Placed {
    pub token: Token,
    pub chars: Range<usize>,
}

/// The next piece of an answer.
#[derive(Default)]
pub struct Delta {
    pub index: usize,
    pub text: String,
    pub tokens: Vec<Placed>,
    pub end: Option<End>,
}

#[derive(Clone, Copy)]
pub struct End {
    pub reason: &'static str,
    /// All that were generated, with any end token or stop string.
    pub tokens: usize,
}

impl Answer {
    pub fn new(index: usize, decoder: Decoder, stops: Arc<[String]>, logprobs: bool) -> Self {
        let (filter, held_tokens) = (StopFilter { stops, held: String::new() }, logprobs.then(VecDeque::new));
        Self { index, decoder, filter, held_tokens, tokens: 0, decoded_chars: 0, released_chars: 0 }
    }

    /// Takes the engine's news, and returns what may be shown of it.
    pub fn push(&mut self, token: Option<Token>, finish: Option<Finish>) -> ApiResult<Option<Delta>> {
        let reason = match finish {
            None => None,
            Some(Finish::Failed(cause)) => return Err(ApiError::internal(format!("the answer failed: {cause}"))),
            Some(Finish::Length) => Some("length"),
            Some(_) => Some("stop"),
        };
        self.tokens += 1;
        let token = token.filter(|_| reason != Some("stop"));
        let mut text = token.as_ref().map_or(Ok(String::new()), |token| self.decoder.push(token.id))?;
        if reason.is_some() {
            text += &self.decoder.finish()?;
        }
        let chars = self.decoded_chars..self.decoded_chars + text.chars().count();
        self.decoded_chars = chars.end;
        if let (Some(held), Some(token)) = (&mut self.held_tokens, token) {
            held.push_back(Placed { token, chars });
        }

        let (text, stopped) = self.filter.push(&text, reason.is_some());
        self.released_chars += text.chars().count();
        let released = self.released_chars;
        let is_out = |Placed { chars, .. }: &Placed| match stopped {
            true => chars.start < released,
            false => reason.is_some() || (chars.start < released && chars.end <= released),
        };
        let tokens = self.held_tokens.as_mut().map(|held| held.drain(..held.partition_point(is_out)).collect());
        let end = stopped.then_some("stop").or(reason).map(|reason| End { reason, tokens: self.tokens });
        let is_news = !text.is_empty() || end.is_some();
        Ok(is_news.then(|| Delta { index: self.index, text, tokens: tokens.unwrap_or_default(), end }))
    }
}

impl Delta {
    pub fn extend(&mut self, next: Self) {
        self.text += &next.text;
        self.tokens.extend(next.tokens);
        (self.index, self.end) = (next.index, next.end);
    }
}

/// Holds back text that may turn out to start a stop string.
struct StopFilter {
    stops: Arc<[String]>,
    held: String,
}

impl StopFilter {
    /// Returns the text that is now safe to show, and whether a stop string follows it.
    fn push(&mut self, text: &str, is_last: bool) -> (String, bool) {
        self.held += text;
        let stop = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        let may_stop = |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let doubt = || self.held.char_indices().map(|(start, _)| start).find(may_stop).filter(|_| !is_last);
        let rest = self.held.split_off(stop.or_else(doubt).unwrap_or(self.held.len()));
        (std::mem::replace(&mut self.held, rest), stop.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streamed_text_ends_before_the_first_stop_and_is_held_no_longer_than_needed() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut word = |lengths: Range<usize>| -> String {
            (0..random.usize(lengths)).map(|_| ['a', 'b', 'é', '🙂'][random.usize(..4)]).collect()
        };
        for _ in 0..5000 {
            let stops: Arc<[String]> = [word(2..6), word(3..5)].into();
            let mut filter = StopFilter { stops: stops.clone(), held: String::new() };
            let (mut whole, mut shown) = (String::new(), String::new());
            for left in (0..12).rev() {
                let piece = word(0..4);
                whole += &piece;
                let (text, stopped) = filter.push(&piece, left == 0);
                shown += &text;
                let stop = stops.iter().filter_map(|stop| whole.find(stop)).min();
                assert_eq!(stopped, stop.is_some());
                if stopped || left == 0 {
                    assert_eq!(shown, whole[..stop.unwrap_or(whole.len())]);
                    break;
                }
                let held = whole.strip_prefix(&shown).unwrap();
                assert!(stops.iter().any(|stop| stop.starts_with(held)), "{held:?} is held for {stops:?}");
            }
        }
    }
}

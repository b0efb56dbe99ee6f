//! A conversation with a model, whose cache lasts from one turn to the next.

use super::{Generation, LanguageModel, Message, Sampling, TextStream, Tokenizer};
use crate::{Error, Result};

/// No template opens an answer with more. Some write that opening otherwise once the answer is history.
const OPENING_TOKENS: usize = 16;

/// Answers the turns of a conversation. Only what is new in each is read.
#[derive(Debug)]
pub struct Dialogue<'a> {
    model: &'a LanguageModel,
    tokenizer: &'a Tokenizer,
    sampling: Sampling,
    generation: Option<Generation<'a>>,
}

/// The text of one answer, in pieces. Each is worked out when it is asked for.
#[must_use]
pub struct Answer<'a, 'b> {
    generation: &'b mut Generation<'a>,
    /// `None` at the end.
    stream: Option<TextStream<'a>>,
    /// The prompt's tokens.
    pub prompt_len: usize,
    /// How many of those the cache held.
    pub cached: usize,
    /// How many of the oldest messages were left out, since the context was full. A system text never is.
    pub forgotten: usize,
}

impl<'a> Dialogue<'a> {
    /// One that has read nothing.
    pub fn new(model: &'a LanguageModel, tokenizer: &'a Tokenizer, sampling: Sampling) -> Self {
        Self { model, tokenizer, sampling, generation: None }
    }

    /// Begins the answer to `messages`, the whole conversation so far, in at most `count` tokens.
    pub fn answer(&mut self, messages: &[Message], count: usize) -> Result<Answer<'a, '_>> {
        let mut kept = messages.to_vec();
        let context = self.model.context_length();
        let first = kept.iter().take_while(|message| message.role == "system").count();
        let mut prompt = self.tokenizer.chat_prompt(&kept)?;
        while prompt.len() + count.min(context / 4) > context && kept.len() > first + 2 {
            // A question and its answer, since templates insist that roles take turns.
            kept.drain(first..first + 2);
            prompt = self.tokenizer.chat_prompt(&kept)?;
        }
        if prompt.len() > context {
            return Err(Error::invalid(
                "chat",
                format!("the message's {} tokens are past the context length, {context}", prompt.len()),
            ));
        }
        let generation = match self.generation.take() {
            Some(generation) => generation,
            None => (self.model.generate(&prompt, usize::MAX, self.sampling)?)
                .stopping_at(self.tokenizer.end_of_turn().ok().flatten()),
        };
        let generation = self.generation.insert(generation.keeping(self.tokenizer.chat_preamble(&kept)?));
        generation.restart(&prompt, count)?;
        let cached = generation.cached();
        let forgotten = messages.len() - kept.len();
        let stream = Some(self.tokenizer.stream(&[]));
        generation.mark_before(OPENING_TOKENS)?;
        Ok(Answer { generation, stream, prompt_len: prompt.len(), cached, forgotten })
    }
}

impl Iterator for Answer<'_, '_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        match self.generation.next() {
            Some(token) => self.stream.as_mut().map(|stream| stream.push(token?)),
            None => self.stream.take().map(|mut stream| stream.finish()),
        }
    }
}

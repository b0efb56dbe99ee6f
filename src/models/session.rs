//! A loaded model that continues texts and answers chats.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::continuation::Continuation;
use super::generate::Sequence;
use super::{Chat, LanguageModel, Message, Sampling, TextStream, Tokenizer, generation_config};
use crate::io::plain_text;
use crate::{Error, Result};

/// No template's generation prompt is longer. Some write it differently once the answer is part of the history.
const GENERATION_PROMPT_TOKENS: usize = 16;

/// A language model with its tokenizer and a KV cache, which lasts from one reply to the next. So only what is new in a
/// conversation needs prefill. A clone shares all three.
///
/// ```
/// use tilegrad::models::{LanguageModel, ReplyOptions, Session, Tokenizer};
/// # let config = r#"{"model_type": "gpt2", "vocab_size": 256, "n_embd": 8, "n_layer": 1, "n_head": 1}"#;
/// # let model = LanguageModel::new(config, tilegrad::DType::F32, &tilegrad::Device::cpu())?;
///
/// let session = Session::new(model, Tokenizer::bytes()?);
/// let options = ReplyOptions { tokens: 5, ..ReplyOptions::default() };
/// let text: String = session.generate("Once upon", &options)?.collect::<tilegrad::Result<_>>()?;
/// assert_eq!(session.generate("Once upon a", &options)?.cached_tokens.min(9), 9);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Session {
    model: Arc<LanguageModel>,
    tokenizer: Arc<Tokenizer>,
    /// Read once, since reading it may warn.
    default_sampling: Arc<OnceLock<Result<Sampling>>>,
    /// That of the last reply. A reply that starts while another has it gets a new one.
    spare: Arc<Mutex<Sequence>>,
}

/// The length and sampling of a reply. What is `None` is as the model's `generation_config.json` or GGUF file says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReplyOptions {
    /// The most new tokens: by default 1,024.
    pub tokens: usize,
    /// 0 is greedy decoding, with no repetition penalty unless one is given. If the model names none, it is 0.8.
    pub temperature: Option<f64>,
    /// See [`Sampling::top_k`]. If the model names none, it is 40.
    pub top_k: Option<usize>,
    /// See [`Sampling::top_p`].
    pub top_p: Option<f64>,
    /// See [`Sampling::repetition_penalty`].
    pub repetition_penalty: Option<f64>,
    /// Seeds the device first. Without it, the draws continue from those of the last reply.
    pub seed: Option<u64>,
}

impl Default for ReplyOptions {
    fn default() -> Self {
        Self { tokens: 1024, temperature: None, top_k: None, top_p: None, repetition_penalty: None, seed: None }
    }
}

/// New text, in pieces. Each is computed when it is asked for, and may be empty.
#[derive(Debug)]
#[must_use]
pub struct Reply {
    session: Session,
    /// `None` once it has gone back to the session.
    sequence: Option<Sequence>,
    stream: TextStream<Arc<Tokenizer>>,
    /// Whether it has given a stop token.
    has_stopped: bool,
    /// The prompt's tokens.
    pub prompt: Vec<i32>,
    /// How many of those were in the KV cache.
    pub cached_tokens: usize,
    /// The tokens that have been generated so far.
    pub new_tokens: Vec<i32>,
    /// How many of a chat's oldest messages did not fit the context window. The system prompt always stays.
    pub dropped_messages: usize,
    /// How many tokens have been dropped so far, as the window filled during the reply.
    pub dropped_tokens: usize,
}

impl Session {
    /// A session with an empty KV cache.
    pub fn new(model: LanguageModel, tokenizer: Tokenizer) -> Self {
        Self {
            model: Arc::new(model),
            tokenizer: Arc::new(tokenizer),
            default_sampling: Arc::default(),
            spare: Arc::default(),
        }
    }

    /// The model. After changing its weights, [clear the cache](Self::clear_cache).
    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    /// The tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The same model with another tokenizer, such as one that has other chat templates.
    #[must_use]
    pub fn with_tokenizer(self, tokenizer: Tokenizer) -> Self {
        Self { tokenizer: Arc::new(tokenizer), ..self }
    }

    /// Empties the KV cache, and frees its memory. Call it after the model has changed: by a training step, by new LoRA
    /// adapters, or by reading a reply [without them](crate::nn::without_adapters).
    pub fn clear_cache(&self) {
        *self.spare.lock() = Sequence::default();
    }

    /// Continues `text`.
    pub fn generate(&self, text: &str, options: &ReplyOptions) -> Result<Reply> {
        let text = self.continuing(text, options)?;
        let prompt = text.tokens.clone();
        let sequence = self.start(text, options)?;
        // The first new token's text may depend on those before it.
        let stream = TextStream::new(self.tokenizer.clone(), &prompt);
        Ok(self.reply(prompt, sequence, stream))
    }

    /// Answers `chat`, which is the whole conversation so far, up to the end of the assistant's turn.
    pub fn chat(&self, chat: &Chat, options: &ReplyOptions) -> Result<Reply> {
        let (text, dropped_messages) = self.answering(chat, options)?;
        let prompt = text.tokens.clone();
        let mut reply = self.reply(prompt, self.start(text, options)?, TextStream::new(self.tokenizer.clone(), &[]));
        reply.dropped_messages = dropped_messages;
        if let Some(sequence) = &mut reply.sequence
            && self.model.decoder.is_recurrent()
        {
            sequence.mark_before_last(&self.model, GENERATION_PROMPT_TOKENS)?;
        }
        Ok(reply)
    }

    pub(super) fn continuing(&self, text: &str, options: &ReplyOptions) -> Result<Continuation> {
        self.continuation(&self.tokenizer.encode_with_special_tokens(&plain_text(text))?, options)
    }

    /// The prompt for `chat`, and how many of its messages that has no room for.
    pub(super) fn answering(&self, chat: &Chat, options: &ReplyOptions) -> Result<(Continuation, usize)> {
        let (kept, prompt) = self.within_context(chat, options.tokens)?;
        let mut text = self.continuation(&prompt, options)?;
        text.keep(self.tokenizer.chat_preamble(&kept)?);
        text.stop_tokens.extend(self.tokenizer.end_of_turn().ok().flatten());
        Ok((text, chat.messages.len() - kept.messages.len()))
    }

    fn continuation(&self, prompt: &[i32], options: &ReplyOptions) -> Result<Continuation> {
        self.tokenizer.check_embedding(self.model.vocab_size(), prompt)?;
        Continuation::new(&self.model, prompt, options.tokens)
    }

    /// As many of the newest exchanges of `chat` as leave room for an answer, with its system prompt, and their tokens.
    fn within_context(&self, chat: &Chat, answer_tokens: usize) -> Result<(Chat, Vec<i32>)> {
        let context = self.model.context_length();
        let longest = context - answer_tokens.min(context / 4);
        let first_turn = chat.messages.iter().take_while(|message| message.role == "system").count();
        // Whole exchanges go, with their tool calls, since templates insist that a chat begins with the user.
        let questions = (first_turn + 1..chat.messages.len()).filter(|&turn| chat.messages[turn].role == "user");
        let starts = Vec::from_iter(questions.rev().chain([first_turn]));
        let newest = |exchanges: usize| -> Result<(Chat, Vec<i32>)> {
            let messages = chat.messages[..first_turn].iter().chain(&chat.messages[starts[exchanges - 1]..]);
            let plain = |message: &Message| Message { content: plain_text(&message.content), ..message.clone() };
            let mut kept = Chat { messages: messages.map(plain).collect(), variables: chat.variables.clone() };
            self.tokenizer.separate_reasoning(&mut kept)?;
            let prompt = self.tokenizer.chat_prompt_with(&kept)?;
            Ok((kept, prompt))
        };
        // The count doubles and is then bisected, so that the time depends on the context and not on the chat's length.
        let mut best = newest(1)?;
        let mut fitting = 1;
        let mut too_many = starts.len() + 1;
        while fitting + 1 < too_many {
            let has_overshot = too_many <= starts.len();
            let exchanges = if has_overshot { fitting.midpoint(too_many) } else { starts.len().min(2 * fitting) };
            let (kept, prompt) = newest(exchanges)?;
            if prompt.len() <= longest {
                best = (kept, prompt);
                fitting = exchanges;
            } else {
                too_many = exchanges;
            }
        }
        let (kept, prompt) = best;
        if prompt.len() > context {
            let cause = format!("the message's {} tokens are past the context length, {context}", prompt.len());
            return Err(Error::invalid("chat", cause));
        }
        Ok((kept, prompt))
    }

    fn start(&self, text: Continuation, options: &ReplyOptions) -> Result<Sequence> {
        let sampling = self.sampling(text.tokens.len(), options)?;
        let mut spare = self.spare.lock();
        spare.start(&self.model, text, sampling)?;
        if let Some(seed) = options.seed {
            self.model.device().set_seed(seed);
        }
        Ok(std::mem::take(&mut spare))
    }

    fn reply(&self, prompt: Vec<i32>, sequence: Sequence, stream: TextStream<Arc<Tokenizer>>) -> Reply {
        Reply {
            session: self.clone(),
            cached_tokens: sequence.cache.len(),
            sequence: Some(sequence),
            stream,
            prompt,
            new_tokens: Vec::new(),
            dropped_messages: 0,
            dropped_tokens: 0,
            has_stopped: false,
        }
    }

    pub(super) fn sampling(&self, prompt_len: usize, options: &ReplyOptions) -> Result<Sampling> {
        let of_the_model = self.default_sampling.get_or_init(|| {
            if let Some(generation) = &self.model.generation {
                generation_config::warn_of_shorter_limit(generation, prompt_len, options.tokens);
            }
            self.model.sampling(Sampling::temperature(0.8).top_k(40))
        });
        let mut sampling = match options.temperature {
            Some(0.0) => Sampling::greedy(),
            _ => of_the_model.clone()?,
        };
        if let Some(temperature) = options.temperature {
            sampling = sampling.at_temperature(temperature);
        }
        if let Some(count) = options.top_k {
            sampling = sampling.top_k(count);
        }
        if let Some(share) = options.top_p {
            sampling = sampling.top_p(share);
        }
        if let Some(penalty) = options.repetition_penalty {
            sampling = sampling.repetition_penalty(penalty);
        }
        Ok(sampling)
    }
}

impl Reply {
    /// The turn to add to a chat, given all the `text` of this reply. A thought that was cut off is its reasoning, and no
    /// answer.
    pub fn as_message(&self, text: &str) -> Result<Message> {
        if self.has_stopped {
            return Ok(Message::new("assistant", text));
        }
        self.session.tokenizer.unfinished_turn(&self.prompt, text)
    }

    fn give_cache_back(&mut self) {
        if let Some(sequence) = self.sequence.take() {
            *self.session.spare.lock() = sequence;
        }
    }
}

impl Iterator for Reply {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        let sequence = self.sequence.as_mut()?;
        let Some(token) = sequence.next_token(&self.session.model) else {
            self.give_cache_back();
            return Some(self.stream.finish());
        };
        self.dropped_tokens = sequence.text.dropped.len();
        Some(token.and_then(|token| {
            self.new_tokens.push(token);
            self.has_stopped = sequence.text.stop_tokens.contains(&token);
            text_of(token, &sequence.text.stop_tokens, &self.session.tokenizer, &mut self.stream)
        }))
    }
}

/// A stop token is no part of the text, unless it is ordinary text, such as a line break.
pub(super) fn text_of(
    token: i32,
    stop_tokens: &[i32],
    tokenizer: &Tokenizer,
    stream: &mut TextStream<impl Deref<Target = Tokenizer> + Clone>,
) -> Result<String> {
    let is_silent = stop_tokens.contains(&token) && tokenizer.is_added(token);
    if is_silent { Ok(String::new()) } else { stream.push(token) }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.give_cache_back();
    }
}

//! A session's answers to many prompts at once.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::continuation::Continuation;
use super::generate_batch::{BatchGeneration, Request, seeded};
use super::session::text_of;
use super::{Chat, Message, ReplyOptions, Session, TextStream, Tokenizer};
use crate::io::plain_text;
use crate::{Error, Result, Tensor};

/// What a [`Session`] is asked.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// A text to continue.
    Text(String),
    /// A conversation to answer.
    Chat(Chat),
    /// A chat if the model has a template, and otherwise [text under Alpaca's headings](alpaca_prompt).
    Instruction(Chat),
}

impl Prompt {
    /// Itself, but for an instruction that `tokenizer` has no template for, which is text.
    pub fn for_tokenizer(&self, tokenizer: &Tokenizer) -> Cow<'_, Self> {
        match self {
            Self::Instruction(chat) if !tokenizer.has_chat_template() && chat.variables.is_empty() => {
                alpaca_prompt(&chat.messages).map_or(Cow::Borrowed(self), |text| Cow::Owned(Self::Text(text)))
            }
            _ => Cow::Borrowed(self),
        }
    }

    /// Its tokens, up to where the answer starts.
    pub fn tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<i32>> {
        match &*self.for_tokenizer(tokenizer) {
            Self::Text(text) => tokenizer.encode_with_special_tokens(&plain_text(text)),
            Self::Chat(chat) | Self::Instruction(chat) => tokenizer.chat_prompt_with(chat),
        }
    }

    /// A string, or a list of messages with `role` and `content`.
    pub fn as_json(&self) -> Value {
        let as_object = |message: &Message| {
            let mut object =
                json!({ "role": message.role, "content": message.content.clone() + &message.parts.concat() });
            for (name, value) in &message.fields {
                object[name] = value.clone();
            }
            object
        };
        match self {
            Self::Text(text) => json!(text),
            Self::Chat(chat) | Self::Instruction(chat) => chat.messages.iter().map(as_object).collect(),
        }
    }

    /// All of its text, without any template.
    pub fn whole_text(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Chat(chat) | Self::Instruction(chat) => {
                chat.messages.iter().map(|message| &*message.content).collect()
            }
        }
    }
}

/// An instruction as a model with no chat template reads it, if `messages` are that and perhaps a system prompt.
pub fn alpaca_prompt(messages: &[Message]) -> Option<String> {
    let (system, question) = match messages {
        [question] => (String::new(), question),
        [system, question] => (format!("{}\n\n", system.content), question),
        _ => return None,
    };
    Some(format!("{system}### Instruction:\n{}\n\n### Response:\n", question.content))
}

/// A whole reply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    /// The new text.
    pub text: String,
    /// The prompt's tokens.
    pub prompt: Vec<i32>,
    /// The tokens that were generated.
    pub new_tokens: Vec<i32>,
    /// See [`Reply::dropped_messages`](super::Reply::dropped_messages).
    pub dropped_messages: usize,
    /// See [`Reply::dropped_tokens`](super::Reply::dropped_tokens).
    pub dropped_tokens: usize,
}

/// The answer to each prompt, in order, from [`Session::answer_all`]. They are computed as they are asked for.
#[derive(Debug)]
#[must_use]
pub struct Answers<'a> {
    session: &'a Session,
    generation: BatchGeneration<'a>,
    asked: std::vec::IntoIter<Asked>,
}

#[derive(Debug)]
struct Asked {
    tokens: Vec<i32>,
    is_chat: bool,
    dropped_messages: usize,
}

impl Session {
    /// Answers many prompts at once, which takes far less time than one after another. Each gets the reply that it would
    /// get alone with the same seed, but for near ties. A prompt that is repeated gets the next seed each time.
    ///
    /// ```
    /// use tilegrad::models::{LanguageModel, Prompt, ReplyOptions, Session, Tokenizer};
    /// # let config = r#"{"model_type": "gpt2", "vocab_size": 256, "n_embd": 8, "n_layer": 1, "n_head": 1}"#;
    /// # let model = LanguageModel::new(config, tilegrad::DType::F32, &tilegrad::Device::cpu())?;
    ///
    /// let session = Session::new(model, Tokenizer::bytes()?);
    /// let prompts = ["Once upon", "To be"].map(|text| Prompt::Text(text.into()));
    /// for answer in session.answer_all(&prompts, &ReplyOptions { tokens: 5, ..ReplyOptions::default() })? {
    ///     println!("{}", answer?.text);
    /// }
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    pub fn answer_all(&self, prompts: &[Prompt], options: &ReplyOptions) -> Result<Answers<'_>> {
        let mut texts = Vec::new();
        let mut asked = Vec::new();
        for (number, prompt) in (1..).zip(prompts) {
            let prompt = &*prompt.for_tokenizer(self.tokenizer());
            let prepared = self.prepare(prompt, options);
            let (text, dropped_messages) =
                prepared.map_err(|error| Error::job(format_args!("prompt {number}: {error}")))?;
            let is_chat = !matches!(prompt, Prompt::Text(_));
            asked.push(Asked { tokens: text.tokens.clone(), is_chat, dropped_messages });
            texts.push(text);
        }
        let sampling = self.sampling(texts.first().map_or(0, |text| text.tokens.len()), options)?;
        let seed = match options.seed {
            Some(seed) => seed,
            None => Tensor::randint([], 0..1 << 24, self.model().device())?.item::<i32>()? as u64,
        };
        let generation = BatchGeneration::new(self.model(), seeded(texts, seed), sampling)?;
        Ok(Answers { session: self, generation, asked: asked.into_iter() })
    }

    /// Fails if `prompt` cannot be answered, as when it is empty or longer than the context.
    pub fn check_prompt(&self, prompt: &Prompt, options: &ReplyOptions) -> Result<()> {
        self.prepare(&prompt.for_tokenizer(self.tokenizer()), options).map(drop)
    }

    fn prepare(&self, prompt: &Prompt, options: &ReplyOptions) -> Result<(Continuation, usize)> {
        match prompt {
            Prompt::Text(text) => self.continuing(text, options).map(|text| (text, 0)),
            Prompt::Chat(chat) | Prompt::Instruction(chat) => self.answering(chat, options),
        }
    }
}

impl Answers<'_> {
    /// See [`BatchGeneration::at_once`].
    pub fn at_once(self, max_rows: usize) -> Self {
        Self { generation: self.generation.at_once(max_rows), ..self }
    }

    /// See [`BatchGeneration::generated_tokens`].
    pub fn generated_tokens(&self) -> usize {
        self.generation.generated_tokens()
    }

    fn answer(&self, asked: Asked, Request { text: continuation, new_tokens, .. }: Request) -> Result<Answer> {
        let before: &[i32] = if asked.is_chat { &[] } else { &asked.tokens };
        Ok(Answer {
            text: self.session.tokenizer().reply_text(before, &new_tokens, &continuation.stop_tokens)?,
            prompt: asked.tokens,
            new_tokens,
            dropped_messages: asked.dropped_messages,
            dropped_tokens: continuation.dropped.len(),
        })
    }
}

impl Tokenizer {
    /// The text that `new_tokens` add to the text `before` them, as a reply shows it. A special token among the `stop_tokens` is left out.
    pub fn reply_text(&self, before: &[i32], new_tokens: &[i32], stop_tokens: &[i32]) -> Result<String> {
        let mut stream = TextStream::new(self, before);
        let mut text = String::new();
        for &token in new_tokens {
            text += &text_of(token, stop_tokens, self, &mut stream)?;
        }
        Ok(text + &stream.finish()?)
    }
}

impl Iterator for Answers<'_> {
    type Item = Result<Answer>;

    fn next(&mut self) -> Option<Self::Item> {
        let request = self.generation.next_request()?;
        let asked = self.asked.next()?;
        Some(request.and_then(|request| self.answer(asked, request)))
    }
}

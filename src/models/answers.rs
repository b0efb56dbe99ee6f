//! A session's answers to many prompts at once.

use super::generate_batch::{BatchGeneration, Request};
use super::session::text_of;
use super::{Chat, Message, ReplyOptions, Session, TextStream};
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
            let as_text = match prompt {
                Prompt::Instruction(chat) if !self.tokenizer().has_chat_template() && chat.variables.is_empty() => {
                    alpaca_prompt(&chat.messages).map(Prompt::Text)
                }
                _ => None,
            };
            let prompt = as_text.as_ref().unwrap_or(prompt);
            let prepared = match prompt {
                Prompt::Text(text) => self.continuing(text, options).map(|text| (text, 0)),
                Prompt::Chat(chat) | Prompt::Instruction(chat) => self.answering(chat, options),
            };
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
        let generation = BatchGeneration::new(self.model(), texts, sampling, seed)?;
        Ok(Answers { session: self, generation, asked: asked.into_iter() })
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
        let tokenizer = self.session.tokenizer();
        let mut stream = TextStream::new(tokenizer, if asked.is_chat { &[] } else { &asked.tokens });
        let mut text = String::new();
        for &token in &new_tokens {
            text += &text_of(token, &continuation, tokenizer, &mut stream)?;
        }
        text += &stream.finish()?;
        Ok(Answer {
            text,
            prompt: asked.tokens,
            new_tokens,
            dropped_messages: asked.dropped_messages,
            dropped_tokens: continuation.dropped.len(),
        })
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

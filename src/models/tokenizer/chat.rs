//! Conversations as tokens, by the model's own template.

use jiff::ZonedDateTime;
use serde_json::{Value, json};

use super::amendment::reads_variable;
use super::conversation::{Conversation, Ending, TrainingText, left_out};
use super::named_templates::DEFAULT;
use super::reasoning::{
    REASONING_KEYS, closes_a_thought, move_thought_to_field, opens_a_thought, thought_in_other_tags,
};
use super::template::{OP, Template, with_generation_filters};
use super::{Chat, Example, Message, Tokenizer, failed, harmony, special_text, token_ids};
use crate::io::plain_text;
use crate::models::continuation::common_prefix_len;
use crate::{Error, Result};

impl Tokenizer {
    /// Whether the model has a chat template.
    pub fn has_chat_template(&self) -> bool {
        self.templates.contains_key(DEFAULT)
    }

    /// The tokens of a conversation, with the generation prompt at its end.
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Vec<i32>> {
        self.chat_prompt_with(&messages.into())
    }

    /// [`chat_prompt`](Self::chat_prompt), with tools and other variables. It is an error if the template leaves a tool out.
    pub fn chat_prompt_with(&self, chat: &Chat) -> Result<Vec<i32>> {
        let text = self.conversation(chat)?.prompt()?;
        check_shows_tools(chat, &text)?;
        self.encode(&text)
    }

    /// Moves the reasoning of earlier answers out of their text, if the template takes it apart, so that the template
    /// decides how much of it a prompt keeps.
    pub(in crate::models) fn separate_reasoning(&self, chat: &mut Chat) -> Result<()> {
        let source = self.template_for(chat)?;
        if reads_variable(source, REASONING_KEYS[0]) || harmony::is_used_by(source) {
            chat.messages.iter_mut().for_each(move_thought_to_field);
        }
        Ok(())
    }

    /// How many tokens of a chat's prompt come before the user's first message: the system prompt and any tools.
    pub fn chat_preamble(&self, chat: &Chat) -> Result<usize> {
        let system = chat.messages.iter().take_while(|message| message.role == "system").cloned();
        let asking = |question| {
            let messages = system.clone().chain([Message::new("user", question)]).collect();
            self.chat_prompt_with(&Chat { messages, variables: chat.variables.clone() })
        };
        Ok(common_prefix_len(&asking("a")?, &asking("b")?))
    }

    /// The special token with which the template closes an answer, if it has one.
    pub fn end_of_turn(&self) -> Result<Option<i32>> {
        let example = self.chat_example(&[Message::new("user", "a"), Message::new("assistant", "b")])?;
        let added = self.inner.get_added_tokens_decoder();
        let eos = self.special_token("eos_token");
        let text = self.encode("b")?;
        let in_loss = example.tokens.iter().zip(&example.is_answer).filter(|(_, is_in_loss)| **is_in_loss);
        let closing: Vec<i32> =
            in_loss.rev().map(|(&token, _)| token).take_while(|&token| !text.contains(&token)).collect();
        let is_special = |token: &i32| added.contains_key(&(*token as u32)) || Some(*token) == eos;
        Ok(closing.into_iter().take(4).rfind(is_special))
    }

    /// A conversation whose answers are the assistant's turns, each with the tokens that end it.
    pub fn chat_example(&self, messages: &[Message]) -> Result<Example> {
        let examples = self.chat_examples(&messages.into(), usize::MAX)?;
        let cause = "in this template each answer needs an example of its own; call chat_examples";
        <[Example; 1]>::try_from(examples).map(|[example]| example).map_err(|_| Error::invalid(OP, cause))
    }

    /// [`chat_example`](Self::chat_example), with tools and other variables. It is an error if the template leaves
    /// any of the text out. Where it writes the system prompt or the reasoning only at the end of a conversation,
    /// there is an example for each answer, up to the first that is longer than `context` tokens.
    pub fn chat_examples(&self, chat: &Chat, context: usize) -> Result<Vec<Example>> {
        let rescued = self.with_thoughts_rescued(chat)?;
        let conversation = self.conversation(rescued.as_ref().unwrap_or(chat))?;
        let mut examples = Vec::new();
        for training_text in conversation.training_texts()? {
            let training_text = training_text?;
            check_shows_tools(chat, &training_text.text)?;
            examples.push(self.example(&training_text)?);
            if examples.last().is_some_and(|example| example.tokens.len() > context) {
                break;
            }
        }
        Ok(examples)
    }

    /// For training, `chat` with the thoughts that the template would cut from its answers' text moved to their
    /// `reasoning_content`, if there are any.
    fn with_thoughts_rescued(&self, chat: &Chat) -> Result<Option<Chat>> {
        if !self.is_fitted || chat.messages.iter().all(|message| thought_in_other_tags(message).is_none()) {
            return Ok(None);
        }
        let text = self.conversation(chat)?.text(Ending::LastMessage)?;
        let mut rescued = chat.clone();
        for message in &mut rescued.messages {
            if thought_in_other_tags(message).is_some_and(|thought| !text.contains(thought)) {
                move_thought_to_field(message);
            }
        }
        Ok(Some(rescued))
    }

    /// The assistant's turn for a `reply` to `prompt` that was cut off. It is all reasoning if the prompt opened a thought
    /// and the reply did not end it.
    pub(in crate::models) fn unfinished_turn(&self, prompt: &[i32], reply: &str) -> Result<Message> {
        const LAST_TOKENS: usize = 16;
        let last = Vec::from_iter(prompt[prompt.len().saturating_sub(LAST_TOKENS)..].iter().map(|&id| id as u32));
        let ending = self.inner.decode(&last, false).map_err(failed(OP))?;
        if !opens_a_thought(&ending) || closes_a_thought(reply) {
            return Ok(Message::new("assistant", reply));
        }
        let mut turn = Message::new("assistant", "");
        turn.fields.insert(REASONING_KEYS[0].into(), reply.into());
        Ok(turn)
    }

    /// Plain text whose answer is `completion` and the EOS token. `prompt` may be empty.
    pub fn completion_example(&self, prompt: &str, completion: &str) -> Result<Example> {
        let mut tokens = self.encode_with_special_tokens(&format!("{prompt}{completion}"))?;
        tokens.extend(self.special_token("eos_token").filter(|eos| tokens.last() != Some(eos)));
        let prompt_len = common_prefix_len(&tokens, &self.encode_with_special_tokens(prompt)?);
        Ok(Example::new(tokens, prompt_len))
    }

    /// Today's date, if the template may write it. Give it to [`on_date`](Self::on_date) to get the same tokens later.
    pub fn template_date(&self) -> Option<String> {
        self.templates.values().any(|source| source.contains("strftime_now")).then(|| self.now().date().to_string())
    }

    /// A tokenizer whose template is told that it is the start of a day, such as `2025-03-14`.
    pub fn on_date(&self, date: &str) -> Result<Self> {
        let day = date.parse::<jiff::civil::Date>().and_then(|date| date.to_zoned_datetime(jiff::tz::TimeZone::UTC));
        Ok(Self { clock: Some(day.map_err(|error| Error::invalid(OP, error))?), ..self.clone() })
    }

    fn now(&self) -> ZonedDateTime {
        self.clock.clone().unwrap_or_else(ZonedDateTime::now)
    }

    fn conversation<'a>(&'a self, chat: &'a Chat) -> Result<Conversation<'a>> {
        let source = self.template_for(chat)?;
        let mut conversation = self.conversation_in(source, chat)?;
        conversation.bos = self.special_text("bos_token").filter(|_| self.starts_chats_with_bos);
        conversation.shows_each_prompt = self.is_fitted;
        conversation.stops_only_at_the_end = harmony::is_used_by(source);
        Ok(conversation)
    }

    /// What a template writes for `messages`, unless it refuses them.
    pub(super) fn probe(&self, source: &str, messages: &[Message], ending: Ending) -> Option<String> {
        let source = with_generation_filters(&plain_text(source));
        let chat = Chat::from(messages);
        self.conversation_in(&source, &chat).ok()?.text(ending).ok()
    }

    fn conversation_in<'a>(&self, source: &'a str, chat: &'a Chat) -> Result<Conversation<'a>> {
        let special = self.settings.entries.iter().filter(|(name, _)| name.ends_with("_token"));
        let special = special.filter_map(|(name, entry)| Some((name.clone(), json!(special_text(entry)?)))).collect();
        let input_bytes = format!("{chat:?}").len();
        let template = Template::new(source, input_bytes, self.now())?;
        Ok(Conversation::new(template, chat, special))
    }

    /// Tokenizes a text, and turns the byte ranges of its answers into a loss mask.
    fn example(&self, TrainingText { text, answers, is_exact }: &TrainingText) -> Result<Example> {
        let encoding = self.inner.encode(text.as_str(), false).map_err(failed(OP))?;
        let mut answers = answers.iter().peekable();
        let mut is_closed = false;
        let mut is_answer = Vec::new();
        for (&id, &(from, to)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            while answers.next_if(|answer| answer.end <= from).is_some() {
                is_closed = false;
            }
            // A range that was found by comparing texts can overrun the closing token into something that merely
            // starts the same way, such as the next turn's header.
            let is_in_loss =
                answers.peek().is_some_and(|answer| to > answer.start && (to <= answer.end || *is_exact || !is_closed));
            is_closed |= is_in_loss && self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id);
            is_answer.push(is_in_loss);
        }
        Ok(Example { tokens: token_ids(&encoding), is_answer })
    }
}

fn check_shows_tools(chat: &Chat, rendered: &str) -> Result<()> {
    let tools = chat.variables.get("tools").and_then(Value::as_array).into_iter().flatten();
    let mut names = tools.filter_map(|tool| tool.get("function").unwrap_or(tool)["name"].as_str());
    match names.find(|name| !rendered.contains(name)) {
        Some(name) => Err(left_out(format_args!("`tools`, such as {name}"))),
        None => Ok(()),
    }
}

//! One example, in the forms that `trl`, Alpaca, ShareGPT and OpenAI write.

use std::sync::Arc;

use serde_json::Value;

use super::columns::suggestion;
use super::fields::{FIELDS, Fields, MESSAGES, is_empty, string, would_be_lost};
use super::label::{self, Label};
use super::messages::{messages, with_variables};
use super::pair;
use crate::data::Question;
use crate::io::{Parsed, plain_text};
use crate::models::{Chat, Example, Message, Prompt, Tokenizer, alpaca_prompt};
use crate::setting::REWARD;

const FORMS: &str = "`text`, `prompt` and `completion`, `instruction` and `output`, `chosen` and `rejected`, `messages` or `conversations`";

#[derive(Debug)]
pub struct Record {
    /// Of a preference pair, the chosen side.
    pub form: Form,
    pub rejected: Option<Form>,
    /// What it says of its answer, if it has one.
    pub label: Option<Label>,
    /// Its other fields, such as an id.
    pub unused: Vec<String>,
}

#[derive(Debug)]
pub enum Form {
    /// A text that is learnt whole. Unless it `is_finished`, it goes on in the next record.
    Document {
        text: String,
        is_finished: bool,
    },
    /// A prompt, which may be empty, and the completion that the loss is computed on.
    Plain {
        prompt: String,
        completion: String,
    },
    Chat(Chat),
    /// A chat if the model has a template, and otherwise text under Alpaca's headings.
    Instruction(Chat),
    /// A prompt for the model to answer.
    Question(Arc<Question>),
}

impl From<Form> for Record {
    fn from(form: Form) -> Self {
        Self { form, rejected: None, label: None, unused: Vec::new() }
    }
}

impl Record {
    pub fn read(object: &Value) -> Parsed<Self> {
        let fields = Fields::of(object).ok_or_else(|| format!("an example must be an object with {FORMS}"))?;
        if !pair::is_a_pair(&fields) {
            return Self::of(fields, object);
        }
        let [chosen, rejected] = pair::sides(fields)?;
        let is_a_copy = |value: &Value| Some(value) == chosen.0.get("completion");
        let rejected =
            Fields(rejected.0.into_iter().filter(|(name, x)| name == "completion" || !is_a_copy(x)).collect());
        Ok(Self { rejected: Some(Self::of(rejected, object)?.form), label: None, ..Self::of(chosen, object)? })
    }

    fn of(mut fields: Fields, object: &Value) -> Parsed<Self> {
        let Some(form) = Form::take_from(&mut fields)? else {
            let is_for_rewards = ["prompt", "question", "problem"].iter().any(|name| fields.has(name));
            let or_reward = if is_for_rewards { format!(", or give a {REWARD} for GRPO") } else { String::new() };
            return Err(format!("an example needs {FORMS}, {}{or_reward}", suggestion(object, "completion")));
        };
        fields.0.retain(|_, value| !is_empty(value));
        let label = form.take_label(&mut fields);
        let texts = form.texts();
        // Some sets repeat a part of the example, or the whole of it, in a field of its own.
        let is_a_copy = |value: &Value| {
            let Some(copy) = value.as_str().map(plain_text) else { return false };
            let all = texts.iter().map(|text| text.trim());
            all.clone().any(|text| text == copy.trim()) || all.flat_map(str::lines).all(|line| copy.contains(line))
        };
        if let Some((name, _)) =
            fields.0.iter().find(|(name, value)| FIELDS.contains(&name.as_str()) && !is_a_copy(value))
        {
            return Err(would_be_lost(name));
        }
        Ok(Self { form, rejected: None, label, unused: fields.0.into_iter().map(|(name, _)| name).collect() })
    }
}

impl Form {
    pub fn is_a_chat(&self, tokenizer: &Tokenizer) -> bool {
        match self {
            Self::Chat(_) => true,
            Self::Instruction(_) => tokenizer.has_chat_template(),
            Self::Question(question) => !matches!(*question.prompt.for_tokenizer(tokenizer), Prompt::Text(_)),
            Self::Document { .. } | Self::Plain { .. } => false,
        }
    }

    /// A chat that has answers.
    pub fn chat(&self) -> Option<&Chat> {
        if let Self::Chat(chat) | Self::Instruction(chat) = self { Some(chat) } else { None }
    }

    pub fn sequences(&self, tokenizer: &Tokenizer, context: usize) -> crate::Result<Vec<Example>> {
        let sequence = match self {
            Self::Document { text, is_finished: true } => tokenizer.completion_example("", text)?,
            Self::Document { text, .. } => Example::new(tokenizer.encode_with_special_tokens(text)?, 0),
            Self::Plain { prompt, completion } => tokenizer.completion_example(prompt, completion)?,
            Self::Instruction(Chat { messages, variables })
                if !self.is_a_chat(tokenizer) && messages.len() <= 3 && variables.is_empty() =>
            {
                let Some((answer, asked)) = messages.split_last() else { return Ok(Vec::new()) };
                tokenizer.completion_example(&alpaca_prompt(asked).unwrap_or_default(), &answer.content)?
            }
            Self::Chat(chat) | Self::Instruction(chat) => return tokenizer.chat_examples(chat, context),
            Self::Question(question) => Example::new(question.prompt.tokens(tokenizer)?, usize::MAX),
        };
        Ok(vec![sequence])
    }

    /// `None` if the fields are of no known form.
    fn take_from(fields: &mut Fields) -> Parsed<Option<Self>> {
        let has_lists = ["prompt", "completion"].iter().any(|name| fields.0.get(*name).is_some_and(Value::is_array));
        let has_system = fields.has_system();
        let form = if let Some(all) = fields.take(MESSAGES) {
            Self::Chat(chat(messages(&all)?, fields)?)
        } else if fields.has("prompt") && (fields.has("completion") || fields.has("response")) {
            if !has_lists && !has_system {
                let prompt = fields.text(&["prompt"])?;
                let completion = fields.text(&["completion", "response"])?;
                return Ok(Some(Self::Plain { prompt, completion }));
            }
            let mut turns = |names: &[&str], role| match fields.take(names).unwrap_or_default() {
                list @ Value::Array(_) => messages(&list),
                text => Ok(vec![Message::new(role, string(&text, names[0])?)]),
            };
            let mut all = turns(&["prompt"], "user")?;
            let completion = turns(&["completion", "response"], "assistant")?;
            for message in &mut all {
                message.is_in_loss = false;
            }
            Self::Chat(chat([all, completion].concat(), fields)?)
        } else if fields.has("instruction") && (fields.has("output") || fields.has("response")) {
            let turns = vec![fields.instruction()?, Message::new("assistant", fields.text(&["output", "response"])?)];
            Self::Instruction(chat(turns, fields)?)
        } else if fields.has("text") {
            Self::Document { text: fields.text(&["text"])?, is_finished: true }
        } else {
            return Ok(None);
        };
        Ok(Some(form))
    }

    /// A verdict of bad counts under either name, and on any of a chat's answers.
    fn take_label(&self, fields: &mut Fields) -> Option<Label> {
        let messages = match self {
            Self::Document { .. } | Self::Question(_) => return None,
            Self::Plain { .. } => &[][..],
            Self::Chat(chat) | Self::Instruction(chat) => &chat.messages,
        };
        let mut labels = Vec::new();
        for name in label::NAMES {
            let own = fields.0.get(name).map(Label::of);
            if matches!(own, Some(Label::Good | Label::Bad)) {
                fields.take(&[name]);
            }
            labels.extend(own);
            let answers = messages.iter().filter(|message| message.is_answer());
            labels.extend(answers.filter_map(|answer| answer.fields.get(name)).map(Label::of));
        }
        labels.iter().find(|&&label| label == Label::Bad).or(labels.first()).copied()
    }

    fn texts(&self) -> Vec<&str> {
        match self {
            Self::Document { text, .. } => vec![text],
            Self::Question(_) => Vec::new(),
            Self::Plain { prompt, completion } => vec![prompt, completion],
            Self::Chat(chat) | Self::Instruction(chat) => {
                chat.messages.iter().map(|message| &*message.content).collect()
            }
        }
    }
}

/// A chat to train on.
fn chat(messages: Vec<Message>, fields: &mut Fields) -> Parsed<Chat> {
    if messages.iter().all(|message| message.role != "assistant") {
        return Err("no message has the role `assistant`, so there is no answer to learn".into());
    }
    with_variables(messages, fields)
}

//! Giving a fine-tuned model the prompts that its training showed.
//!
//! A template's generation prompt need not be what it writes before an answer. Qwen3.5's opens a thought that a plain
//! answer has closed, and Gemma 4's adds an empty one that a plain answer lacks.

use serde_json::{Map, Value};

use super::amendment::{Amended, PromptChange, THINKING, reads_variable};
use super::conversation::Ending;
use super::named_templates::{self, DEFAULT, Templates};
use super::reasoning::{has_reasoning, opens_a_thought};
use super::template::OP;
use super::{Chat, Message, Tokenizer};
use crate::{Error, Result};

/// The variables that are the content of one chat, and no switches.
const CONTENT: [&str; 4] = ["messages", "add_generation_prompt", "tools", "documents"];
/// A text that no template writes by itself.
const ANSWER: &str = "\u{e000}";

impl Tokenizer {
    /// Gives the chat template's variables, such as `enable_thinking`, these defaults, in the files that are saved too.
    /// `chat_template` names the template that becomes the default one.
    pub fn with_template_defaults(mut self, variables: &Map<String, Value>) -> Result<Self> {
        if let Some(name) = CONTENT.iter().find(|name| variables.contains_key(**name)) {
            return Err(Error::invalid(OP, format_args!("`{name}` belongs to each chat, and can have no default")));
        }
        if !variables.is_empty() {
            self.warn_of_unread_variables(variables);
            self.given_defaults.extend(variables.keys().cloned());
            self.set_templates(with_defaults(self.chat_templates(), variables)?);
        }
        Ok(self)
    }

    /// Warns of those `variables` that no chat template of the model has, since they may be misspelt.
    pub fn warn_of_unread_variables(&self, variables: &Map<String, Value>) {
        for name in variables.keys().filter(|name| *name != named_templates::KEY) {
            if !self.templates.values().any(|source| reads_variable(source, name)) {
                log::warn!("the model's chat template has no variable {name:?}");
            }
        }
    }

    /// The tokenizer for training on `chats`, and for the model that results, unless there are none. Its template's
    /// defaults are the variables that all the chats share, and each answer in its examples follows its generation prompt.
    pub fn fitted_to(&self, chats: &[&Chat]) -> Option<Self> {
        let mut shared = chats.first()?.variables.clone();
        shared.retain(|name, value| {
            !CONTENT.contains(&name.as_str()) && chats.iter().all(|chat| chat.variables.get(name) == Some(value))
        });
        let shows_reasoning =
            |chat: &Chat| chat.messages.iter().any(|message| message.is_answer() && has_reasoning(message));
        let thinks = chats.iter().filter(|chat| shows_reasoning(chat)).count() * 2 > chats.len();
        // A chat that names no template of the model is refused later, with its place in the data.
        let mut templates = with_defaults(self.chat_templates(), &shared).ok()?;
        let sets_thinking = shared.contains_key(THINKING) || self.given_defaults.iter().any(|name| name == THINKING);
        for source in templates.values_mut() {
            let omits_bos = self.only_texts_get_bos(source);
            let mut amended = Amended { prompt: None, omits_bos, ..Amended::parse(source) };
            if thinks && !sets_thinking {
                // An earlier fine-tune may have turned it off.
                amended.allow_thinking();
            }
            amended.prompt = self.prompt_change(&amended, thinks);
            *source = amended.to_string();
        }
        let mut fitted = Self { is_fitted: true, ..self.clone() };
        if templates != self.chat_templates() {
            fitted.set_templates(templates);
        }
        Some(fitted)
    }

    /// Whether `other` makes the same prompts, and ends texts with the same token.
    pub fn prompts_as(&self, other: &Self) -> bool {
        self.templates == other.templates
            && self.starts_chats_with_bos == other.starts_chats_with_bos
            && self.special_token("eos_token") == other.special_token("eos_token")
            && self.inner.get_vocab_size(true) == other.inner.get_vocab_size(true)
    }

    /// What makes the template prompt for an answer as it writes one, with or without reasoning. `None` if it does so
    /// already, or cannot be made to.
    fn prompt_change(&self, template: &Amended, thinks: bool) -> Option<PromptChange> {
        let question = [Message::new("user", "a")];
        let plain_chat = [question[0].clone(), Message::new("assistant", ANSWER)];
        let mut chat = plain_chat.clone();
        if thinks {
            chat[1].fields.insert("reasoning_content".into(), ANSWER.into());
        }
        let source = template.to_string();
        let shown = self.probe(&source, &chat, Ending::LastMessage)?;
        let (before_answer, _) = shown.split_once(ANSWER)?;
        // Reasoning may be in an answer's own text, where this probe has none.
        let shows_reasoning = shown.matches(ANSWER).count() > 1;
        let fits = |source: &str| {
            self.probe(source, &question, Ending::GenerationPrompt).is_some_and(|prompt| {
                if opens_a_thought(&prompt) && !shows_reasoning {
                    return thinks;
                }
                before_answer.starts_with(&prompt)
            })
        };
        if fits(&source) {
            return None;
        }
        let usual_header = || {
            let asked = self.probe(&source, &question, Ending::LastMessage)?;
            let answered = self.probe(&source, &plain_chat, Ending::LastMessage)?;
            Some(PromptChange::replaced_by(answered.strip_prefix(&asked)?.split_once(ANSWER)?.0))
        };
        [Some(PromptChange::thinking(thinks)), usual_header()].into_iter().flatten().find(|change| {
            let changed = Amended { prompt: Some(change.clone()), ..template.clone() }.to_string();
            fits(&changed) && self.probe(&changed, &chat, Ending::LastMessage).as_ref() == Some(&shown)
        })
    }
}

fn with_defaults(mut templates: Templates, variables: &Map<String, Value>) -> Result<Templates> {
    if let Some(name) = variables.get(named_templates::KEY) {
        let chosen = named_templates::named(&templates, name)?.to_owned();
        templates.insert(DEFAULT.into(), chosen);
    }
    for source in templates.values_mut() {
        let mut amended = Amended::parse(source);
        for (name, value) in variables {
            amended.set_default(name, value);
        }
        *source = amended.to_string();
    }
    Ok(templates)
}

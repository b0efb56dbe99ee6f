//! A conversation, as a chat template takes it.

use serde_json::{Map, Value};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said, unless it is in `parts`.
    pub content: String,
    /// Texts that follow one another. A template that takes only whole texts gets them joined.
    pub parts: Vec<String>,
    /// Whatever else the template is to get, such as `reasoning_content` or `tool_calls`.
    pub fields: Map<String, Value>,
    /// Whether it counts in the loss, if it is the assistant's.
    pub is_in_loss: bool,
}

impl Message {
    /// A turn of `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), parts: Vec::new(), fields: Map::new(), is_in_loss: true }
    }

    /// Whether it is an assistant's turn that counts in the loss.
    pub fn is_answer(&self) -> bool {
        self.role == "assistant" && self.is_in_loss
    }
}

/// Messages, and the template's other variables.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chat {
    /// In order.
    pub messages: Vec<Message>,
    /// Such as `tools` or `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl From<&[Message]> for Chat {
    fn from(messages: &[Message]) -> Self {
        Self { messages: messages.to_vec(), variables: Map::new() }
    }
}

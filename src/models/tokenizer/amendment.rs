//! What is added to a chat template's source. It is plain Jinja, so other programs follow it too. Each addition is a
//! first line that ends in a comment, by which it is found again.

use std::fmt;

use serde_json::Value;

const BOS: &str = "{{- bos_token }}{# tilegrad: the BOS token #}\n";
const NO_BOS: &str = "{# tilegrad: it was fine-tuned with no BOS token #}\n";
const DEFAULT_END: &str = "{# tilegrad: as in fine-tuning #}\n";
const PROMPT_END: &str = "{# tilegrad: the prompt that fine-tuning showed #}\n";
pub const THINKING: &str = "enable_thinking";
/// llama.cpp sets `enable_thinking` without being asked, so there another variable must agree.
const IN_GGUF: &str = "{%- if not (allow_thinking is defined and allow_thinking) %}{%- set enable_thinking = false %}\
    {%- endif %}{# tilegrad: it was fine-tuned without thinking #}\n";

/// It turns the template's own generation prompt off, unless thinking is asked for.
const BEFORE_OWN_PROMPT: &str = "{%- set prompts_as_trained = add_generation_prompt and messages \
    and messages[-1]['role'] == 'user' and not (enable_thinking is defined and enable_thinking) %}\
    {%- if prompts_as_trained %}{%- set add_generation_prompt = false %}{%- endif %}";
const OWN_PROMPT_START: &str = "{% if prompts_as_trained %}";

#[derive(Clone, Default)]
pub struct Amended {
    pub adds_bos: bool,
    /// Whether its chats have no BOS token, though texts do and llama.cpp would add one.
    pub omits_bos: bool,
    /// Statements that give variables their defaults.
    pub defaults: Vec<String>,
    /// The statements before and after the original that change its generation prompt.
    pub prompt: Option<PromptChange>,
    pub original: String,
}

#[derive(Clone)]
pub struct PromptChange {
    before: String,
    after: Option<String>,
}

impl PromptChange {
    /// Sets the default of the template's own switch.
    pub fn thinking(is_on: bool) -> Self {
        Self { before: default_statement(THINKING, &is_on.into()), after: None }
    }

    /// Puts `text` in place of the generation prompt.
    pub fn replaced_by(text: &str) -> Self {
        let after = format!("{{{{ {} }}}}{{% endif %}}", literal(&text.into()));
        Self { before: BEFORE_OWN_PROMPT.into(), after: Some(after) }
    }
}

impl Amended {
    pub fn parse(source: &str) -> Self {
        let mut amended = Self { original: source.into(), ..Self::default() };
        for line in source.split_inclusive('\n') {
            if line == BOS {
                amended.adds_bos = true;
            } else if line == NO_BOS {
                amended.omits_bos = true;
            } else if let Some(statement) = line.strip_suffix(DEFAULT_END) {
                amended.defaults.push(statement.into());
            } else if let Some(before) = line.strip_suffix(PROMPT_END) {
                amended.prompt = Some(PromptChange { before: before.into(), after: None });
            } else {
                break;
            }
            amended.original.drain(..line.len());
        }
        if let Some(prompt) = &mut amended.prompt
            && let Some((original, after)) = amended.original.rsplit_once(OWN_PROMPT_START)
        {
            prompt.after = Some(after.into());
            amended.original = format!("{original}\n");
        }
        amended
    }

    /// Whether it gives the prompt of its fine-tune only if `enable_thinking` is absent or false.
    fn needs_thinking_off(&self) -> bool {
        let mut statements = self.defaults.iter().chain(self.prompt.as_ref().map(|prompt| &prompt.before));
        let off = default_statement(THINKING, &false.into());
        statements
            .find(|statement| statement.contains(THINKING))
            .is_some_and(|first| [&*off, BEFORE_OWN_PROMPT].contains(&&**first))
    }

    /// Takes away a default of false for `enable_thinking`.
    pub fn allow_thinking(&mut self) {
        self.defaults.retain(|statement| *statement != default_statement(THINKING, &false.into()));
    }

    /// Gives a variable a default, if the template reads it.
    pub fn set_default(&mut self, name: &str, value: &Value) {
        if reads_variable(&self.original, name) {
            let statement = default_statement(name, value);
            match self.defaults.iter_mut().find(|other| other.starts_with(&if_undefined(name))) {
                Some(earlier) => *earlier = statement,
                None => self.defaults.push(statement),
            }
        }
    }
}

impl fmt::Display for Amended {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.adds_bos {
            f.write_str(BOS)?;
        }
        if self.omits_bos {
            f.write_str(NO_BOS)?;
        }
        for statement in &self.defaults {
            write!(f, "{statement}{DEFAULT_END}")?;
        }
        let Some(PromptChange { before, after }) = &self.prompt else { return f.write_str(&self.original) };
        write!(f, "{before}{PROMPT_END}")?;
        let Some(after) = after else { return f.write_str(&self.original) };
        // Jinja drops a template's last line break, which would no longer be last.
        let original = ["\r\n", "\n"].iter().find_map(|end| self.original.strip_suffix(end));
        write!(f, "{}{OWN_PROMPT_START}{after}", original.unwrap_or(&self.original))
    }
}

/// A template as a GGUF file has it, so that llama.cpp too gives the prompt of its fine-tune.
pub fn to_gguf(source: &str) -> String {
    if Amended::parse(source).needs_thinking_off() { format!("{IN_GGUF}{source}") } else { source.into() }
}

/// The reverse of [`to_gguf`].
pub fn from_gguf(source: &str) -> &str {
    source.strip_prefix(IN_GGUF).unwrap_or(source)
}

/// Whether `name` is an identifier that `source` has.
pub fn reads_variable(source: &str, name: &str) -> bool {
    let mut words = source.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    name.starts_with(|letter: char| !letter.is_ascii_digit()) && words.any(|word| word == name)
}

fn if_undefined(name: &str) -> String {
    format!("{{%- if {name} is not defined %}}")
}

fn default_statement(name: &str, value: &Value) -> String {
    format!("{}{{%- set {name} = {} %}}{{%- endif %}}", if_undefined(name), literal(value))
}

/// A value in Jinja, on one line.
fn literal(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(literal)).join(", ")),
        Value::Object(entries) => {
            let entry = |(key, value): (&String, &Value)| format!("{}: {}", Value::from(key.as_str()), literal(value));
            format!("{{ {} }}", Vec::from_iter(entries.iter().map(entry)).join(", "))
        }
        _ => value.to_string(),
    }
}

//! Finding a chat template to use in place of a model's own.

use std::path::Path;

use super::tokenizer::templates_in_config;
use super::{ChatTemplates, Progress, Repo, Tokenizer};
use crate::io::{Config, Gguf, read_text};
use crate::setting::CHAT_TEMPLATE;
use crate::{Error, Result};

const CHATML: &str = "chatml";
const CHATML_END: &str = "<|im_end|>";

/// The templates that `name` stands for, for [`Tokenizer::with_chat_templates`]. It is a Jinja file, a `tokenizer_config.json`, one
/// of `tokenizer`'s own named templates, `chatml`, or another model. `chatml` shows tools and reasoning.
pub fn find_chat_templates(
    name: &str,
    tokenizer: &Tokenizer,
    on_download: impl FnMut(Progress),
) -> Result<ChatTemplates> {
    let path = Path::new(name);
    let has_extension = |wanted: &str| path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case(wanted));
    let mut own = tokenizer.chat_templates();
    let source = if has_extension("json") {
        return some_of(name, templates_in_config(&Config::load(path)?));
    } else if has_extension("jinja") || (path.is_file() && !Gguf::is_gguf(path)) {
        read_text(path)?
    } else if let Some(source) = own.remove(name) {
        source
    } else if name.eq_ignore_ascii_case(CHATML) {
        chatml(tokenizer)
    } else if path.exists() || name.contains('/') {
        let model =
            if path.is_file() { path.to_owned() } else { Repo::open(name)?.on_progress(on_download).tokenizer()? };
        return some_of(name, Tokenizer::load(model)?.chat_templates());
    } else {
        let names = Vec::from_iter([CHATML].into_iter().chain(own.keys().map(String::as_str))).join(", ");
        let given = CHAT_TEMPLATE.set_to(name);
        return Err(Error::job(format_args!("{given} is no file, no model, and none of the templates {names}")));
    };
    Ok(ChatTemplates::from([("default".into(), source)]))
}

fn some_of(name: &str, templates: ChatTemplates) -> Result<ChatTemplates> {
    if templates.is_empty() { Err(Error::file(name, "it has no chat template")) } else { Ok(templates) }
}

/// A model can stop only at a single token, so without ChatML's own its answers end with the EOS token.
fn chatml(tokenizer: &Tokenizer) -> String {
    let needs_eos = tokenizer.token_id(CHATML_END).is_none() && tokenizer.special_token("eos_token").is_some();
    let end = if needs_eos { "eos_token".into() } else { format!("'{CHATML_END}'") };
    include_str!("chatml.jinja").replace("END_OF_ANSWER", &end)
}

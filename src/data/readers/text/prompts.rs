//! The prompts of some examples, for a model to answer.

use super::layout;
use super::record::prompt_of;
use crate::data::DataSource;
use crate::error::require;
use crate::models::{Prompt, Tokenization};
use crate::{Error, Result, io};

/// Each example's `prompt`, `instruction` or `messages`, as training would show it, without any answer that it ends with.
pub fn read_prompts(source: DataSource) -> Result<Vec<Prompt>> {
    let objects = match source {
        DataSource::Path(path) => layout::objects(path, &io::read_text(path)?, Tokenization::default())?,
        DataSource::Records(records) => {
            Some((1..).map(|number| format!("example {number}")).zip(records.objects().iter().cloned()).collect())
        }
    };
    let objects = objects.unwrap_or_default();
    require!(in source.name(), !objects.is_empty(), "it has no examples; give JSON Lines or CSV with `prompt` or `messages`");
    let read = |(location, object)| {
        prompt_of(&object).map_err(|cause| Error::file(source.name(), format_args!("{location}: {cause}")))
    };
    objects.into_iter().map(read).collect()
}

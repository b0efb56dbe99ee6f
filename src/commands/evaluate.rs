//! `evaluate`.

use serde_json::{Value, json};

use super::frontend::{Frontend, counter};
use super::language::{LoadArgs, TemplateArgs};
use super::values::{Count, Data};
use crate::Result;
use crate::train::{Evaluation, Work};

declare! {
    /// Measure a language model's loss and perplexity on a file
    ///
    /// The file is read as `finetune` reads it, and the same tokens are scored: all of a text, or an example's answers.
    pub struct EvaluateArgs {
        /// A text, JSON Lines, a JSON array or a CSV table, in UTF-8 or UTF-16
        #[arg(long, value_name = "FILE")]
        data: Data,
        /// Tokens in an example [default: 128 of a text, up to 1024 of an example, and no more than the model reads]
        #[arg(long, value_name = "N")]
        context: Option<Count>,
        #[command(flatten)]
        template: TemplateArgs,
        /// Print one line of JSON with loss, perplexity and tokens
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        load: LoadArgs,
    }
}

impl EvaluateArgs {
    /// Loads the model and measures it.
    pub fn run(&self, frontend: &dyn Frontend) -> Result<Evaluation> {
        let context = self.context.map(Count::get);
        let session = self.load.load(Work::Evaluate { context }, frontend)?;
        let tokenizer = session.tokenizer().clone().with_template_defaults(&self.template.variables())?;
        let measure = || Evaluation::of(session.model(), &tokenizer, self.data.source(), context, counter(frontend));
        let evaluation = self.load.device.profiled(session.model().device(), frontend, measure)?;
        for note in &evaluation.notes {
            frontend.note(note);
        }
        Ok(evaluation)
    }
}

/// The result of `evaluate`, as JSON.
pub fn describe_evaluation(evaluation: &Evaluation) -> Value {
    json!({ "loss": evaluation.loss, "perplexity": evaluation.perplexity(), "tokens": evaluation.tokens })
}

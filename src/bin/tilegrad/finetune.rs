//! `tilegrad finetune`.

use std::path::PathBuf;

use anyhow::Result;
use tilegrad::data::Validation;
use tilegrad::train::Finetune;

use crate::training::TrainingArgs;
use crate::values::at_least_one;

/// Train a language model, or LoRA adapters for one, on a text or on examples in JSON or CSV
///
/// A text is cut into examples of --context tokens. An example has `text`, `prompt` and `completion`, `instruction` and
/// `output`, `messages` or `conversations`, and the loss is on its answers only. The defaults are AdamW, clipping at
/// 1, batches of 4 and a cosine schedule after a warm-up: 1 epoch at 1e-4, or at 5e-4 for adapters, and 300 steps at
/// 3e-3 for tiny. --out gets what `generate` loads, and so does Hugging Face's transformers or peft.
#[derive(clap::Args)]
#[command(mut_arg("out", |out| out.required(true)))]
pub struct Args {
    /// A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct, a folder, or `tiny` for a new byte-level model
    #[arg(long, value_name = "NAME[@REVISION]|DIR|tiny")]
    model: String,
    /// A text, JSON Lines, a JSON array or a CSV table, in UTF-8 or UTF-16
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Tokens in an example [default: 128 of a text, up to 1024 of a line of JSON, and no more than the model reads]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    context: Option<usize>,
    /// How many examples to draw and hold out, which may be 0, or a file of others [default: a tenth, up to 256]
    #[arg(long, value_name = "N|FILE")]
    validation: Option<Validation>,
    /// Work each block's activations out again in the backward pass: less memory, and more time
    #[arg(long)]
    recompute: bool,

    /// Train low-rank adapters, such as of rank 8, and leave the model's weights frozen
    #[arg(long, value_name = "RANK", value_parser = at_least_one, help_heading = "Adapters")]
    lora: Option<usize>,
    /// Scale the adapters by this over their rank [default: twice the rank]
    #[arg(long, value_name = "X", requires = "lora", help_heading = "Adapters")]
    lora_alpha: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj [default: every linear layer but the output's]
    #[arg(long, value_name = "NAMES", requires = "lora", value_delimiter = ',', num_args = 1.., help_heading = "Adapters")]
    lora_targets: Vec<String>,
    /// Train these adapters further, in place of new ones
    #[arg(long, value_name = "NAME|DIR", conflicts_with = "lora", help_heading = "Adapters")]
    adapter: Option<String>,
    /// Write a whole model with the adapters merged in, in place of the adapters
    #[arg(long, help_heading = "Adapters")]
    merge: bool,

    #[command(flatten)]
    training: TrainingArgs,
}

pub fn run(args: Args) -> Result<()> {
    let Args { model, data, context, validation, recompute, lora, lora_alpha, lora_targets, adapter, merge, training } =
        args;
    training.run(&Finetune {
        model,
        architecture: None,
        data,
        context,
        validation,
        recompute,
        lora,
        lora_alpha,
        lora_targets,
        adapter,
        merge,
    })
}

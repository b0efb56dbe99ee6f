//! `tilegrad generate`.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;
use tilegrad::DType;
use tilegrad::io::plain_text;
use tilegrad::models::{LanguageModel, Message, Sampling, Tokenizer};
use tilegrad::nn::Lora;
use tilegrad::train::Finetune;

use crate::device_args::DeviceArgs;
use crate::downloads;
use crate::values::at_least_one;

/// Continue a text, or answer it, with a language model
#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder such as the --out of `finetune`
    #[arg(long, value_name = "NAME[@REVISION]|DIR")]
    model: String,
    /// LoRA adapters to apply, such as the --out of `finetune --lora`
    #[arg(long, value_name = "NAME|DIR")]
    adapter: Option<String>,
    /// The type of the weights and the activations
    #[arg(long, default_value = "f32", ignore_case = true)]
    dtype: Float,
    /// The text to go on from, or with --chat to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Give the prompt as a user's message, in the model's chat template
    #[arg(long)]
    chat: bool,
    /// A system message to put before it
    #[arg(long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens to add. The model may end the text sooner
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = at_least_one)]
    tokens: usize,
    /// Higher is more adventurous; 0 always takes the likeliest token
    #[arg(long, value_name = "X", default_value_t = 0.8, allow_negative_numbers = true)]
    temperature: f64,
    /// Draw among this many of the likeliest tokens
    #[arg(long, value_name = "N", default_value_t = 40, value_parser = at_least_one)]
    top_k: usize,
    /// And of those, among the fewest that hold this share of the probability
    #[arg(long, value_name = "X", default_value_t = 1.0, allow_negative_numbers = true)]
    top_p: f64,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print one line of JSON with prompt_ids, new_ids, text and tokens_per_second
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum Float {
    F32,
    F16,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        args.model != Finetune::TINY || Path::new(Finetune::TINY).is_dir(),
        "the tiny model has no weights until it is trained; run `tilegrad finetune --model tiny`, and give its --out here"
    );
    let (device, folder) = (args.device.open()?, downloads::open(&args.model)?.language_model()?);
    let model = LanguageModel::load(&folder, if args.dtype == Float::F16 { DType::F16 } else { DType::F32 }, &device)?;
    if let Some(name) = &args.adapter {
        let lora = Lora::load(&model, downloads::open(name)?.adapters()?)?;
        lora.other_base(&args.model).into_iter().for_each(|warning| note!("{warning}"));
        if lora.check_can_merge().is_ok() {
            lora.merge()?;
        }
    }

    let (tokenizer, prompt) = (Tokenizer::load(&folder)?, plain_text(&args.prompt));
    let (prompt_ids, preamble, mut text) = if args.chat {
        let system = args.system.as_deref().map(|text| Message::new("system", plain_text(text)));
        let messages: Vec<_> = system.into_iter().chain([Message::new("user", prompt)]).collect();
        (tokenizer.chat_prompt(&messages)?, tokenizer.chat_preamble(&messages)?, String::new())
    } else {
        (tokenizer.encode_with_special_tokens(&prompt)?, 0, prompt)
    };
    let mut stream = tokenizer.stream(if args.chat { &[] } else { &prompt_ids });
    device.set_seed(args.seed);
    let sampling = Sampling::temperature(args.temperature).top_k(args.top_k).top_p(args.top_p);
    let end_of_turn = args.chat.then(|| tokenizer.end_of_turn().ok()).flatten().flatten();
    let mut generation = model.generate(&prompt_ids, args.tokens, sampling)?.keeping(preamble).stopping_at(end_of_turn);

    let show = |text: &str| if args.json { Ok(()) } else { write!(io::stdout(), "{text}").and(io::stdout().flush()) };
    show(&text)?;
    let mut add = |more: String| {
        text += &more;
        show(&more)
    };
    let (mut new_ids, start) = (Vec::new(), Instant::now());
    let seconds = args.device.profiled(&device, || {
        for token in generation.by_ref() {
            let token = token?;
            new_ids.push(token);
            add(stream.push(token)?)?;
        }
        add(stream.finish()?)?;
        show("\n")?;
        Ok(start.elapsed().as_secs_f64())
    })?;

    if generation.forgotten() > 0 {
        let (context, forgotten) = (model.context_length(), generation.forgotten());
        note!(
            "the context of {context} tokens filled, so {forgotten} older ones were forgotten; any start token and system text were kept"
        );
    }
    let rate = new_ids.len() as f64 / seconds;
    if args.json {
        say!("{}", json!({ "prompt_ids": prompt_ids, "new_ids": new_ids, "text": text, "tokens_per_second": rate }));
    } else {
        note!("{} tokens, {rate:.1} tokens/s, on {device}", new_ids.len());
    }
    Ok(())
}

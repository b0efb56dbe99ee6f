//! `tilegrad finetune`.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use indicatif::HumanBytes;
use serde_json::{Map, Value, json};

use crate::cli::device_args::DryRun;
use crate::cli::listener::Listener;
use crate::cli::report::{Report, precision_in_words};
use crate::cli::training::TrainingArgs;
use crate::cli::values::{at_least_one, format_among};
use crate::data::Validation;
use crate::train::{Finetune, FitChoices, Job, Plan, Precision};
use crate::{Device, Format};

const FITTING: &str = "Fitting the memory, by default as a plan finds best";

/// Train a language model, or LoRA adapters for one, on a text or on examples in JSON or CSV
///
/// A text is cut into examples of --context tokens. An example has `text`, `prompt` and `completion`, `instruction` and
/// `output`, `messages` or `conversations`, and the loss is on its answers only. The defaults are AdamW, clipping at
/// 1, batches of 4 and a cosine schedule after a warm-up: 1 epoch at 1e-4, or at 5e-4 for adapters, and 300 steps at
/// 3e-3 for tiny. --out gets what `generate` loads, and so does Hugging Face's transformers or peft.
#[derive(clap::Args)]
#[command(mut_arg("out", |out| out.required_unless_present("dry_run")))]
pub struct Args {
    /// A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct or OWNER/NAME:Q4_K_M, a GGUF file, a folder, or `tiny` for a new byte-level model
    #[arg(long, value_name = "NAME[@REVISION]|FILE|DIR|tiny")]
    model: String,
    /// A text, JSON Lines, a JSON array or a CSV table, in UTF-8 or UTF-16
    #[arg(long, value_name = "FILE", required_unless_present = "dry_run")]
    data: Option<PathBuf>,
    /// Tokens in an example [default: 128 of a text, up to 1024 of a line of JSON, and no more than the model reads]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    context: Option<usize>,
    /// How many examples to draw and hold out, which may be 0, or a file of others [default: a tenth, up to 256]
    #[arg(long, value_name = "N|FILE")]
    validation: Option<Validation>,

    /// Train nothing: plan a step of the full --context for a class of adapter, such as nvidia, or for the gpu that is here
    #[arg(long, value_name = "CLASS|gpu", conflicts_with = "resume", help_heading = FITTING)]
    dry_run: Option<DryRun>,
    /// Examples that go through the model at once
    #[arg(long, value_name = "N", value_parser = at_least_one, help_heading = FITTING)]
    micro_batch: Option<usize>,
    /// Work each block's activations out again in the backward pass: less memory, and more time
    #[arg(long, help_heading = FITTING)]
    recompute: bool,
    /// Never do that
    #[arg(long, conflicts_with = "recompute", help_heading = FITTING)]
    no_recompute: bool,
    /// Keep each block's input in the host's memory until the backward pass
    #[arg(long, help_heading = FITTING)]
    offload: bool,
    /// Never do that
    #[arg(long, conflicts_with = "offload", help_heading = FITTING)]
    no_offload: bool,
    /// Keep this many frozen layers in the host's memory, and send each to the device as it is used
    #[arg(long, value_name = "N", help_heading = FITTING)]
    stream_layers: Option<usize>,

    /// Train low-rank adapters, such as of rank 8, and leave the model's weights frozen
    #[arg(long, value_name = "RANK", value_parser = at_least_one, help_heading = "Adapters")]
    lora: Option<usize>,
    /// Scale the adapters by this over their rank [default: twice the rank]
    #[arg(long, value_name = "X", requires = "lora", help_heading = "Adapters")]
    lora_alpha: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj [default: the blocks' linear layers]
    #[arg(long, value_name = "NAMES", requires = "lora", value_delimiter = ',', num_args = 1.., help_heading = "Adapters")]
    lora_targets: Vec<String>,
    /// Train these adapters further, in place of new ones
    #[arg(long, value_name = "NAME|DIR", conflicts_with = "lora", help_heading = "Adapters")]
    adapter: Option<String>,
    /// Round the frozen weights to fewer bits as they are loaded
    #[arg(long, value_parser = format_among(&["q8_0", "q4_k"]), ignore_case = true, help_heading = "Adapters")]
    quantize: Option<Format>,
    /// Write a whole model with the adapters merged in, in place of the adapters
    #[arg(long, help_heading = "Adapters")]
    merge: bool,

    #[command(flatten)]
    training: TrainingArgs,
}

impl Args {
    fn job(&self) -> Finetune {
        let either = |yes: bool, no: bool| (yes || no).then_some(yes);
        Finetune {
            model: self.model.clone(),
            architecture: None,
            data: self.data.clone().unwrap_or_default(),
            context: self.context,
            validation: self.validation.clone(),
            fit: FitChoices {
                micro_batch: self.micro_batch,
                recompute: either(self.recompute, self.no_recompute),
                offload: either(self.offload, self.no_offload),
                streamed_layers: self.stream_layers,
            },
            quantize: self.quantize,
            lora: self.lora,
            lora_alpha: self.lora_alpha,
            lora_targets: self.lora_targets.clone(),
            adapter: self.adapter.clone(),
            merge: self.merge,
        }
    }

    fn plan(&self, target: DryRun) -> Result<(Plan, Precision, Device)> {
        let job = self.job();
        let device = self.training.device.open_dry(target)?;
        let mut settings = job.defaults(&device)?;
        let mut report = Report::new(self.training.json, &device, 1);
        self.training.adjust(&mut settings);
        Ok((job.plan(&device, &settings, |event| Ok(report.show(event)?))?, settings.precision, device))
    }
}

pub fn run(args: &Args) -> Result<()> {
    args.dry_run.map_or_else(|| args.training.run(&args.job()), |target| dry_run(args, target))
}

pub fn call(args: &Args, listener: &dyn Listener) -> Result<Value> {
    let Some(target) = args.dry_run else { return args.training.call(&args.job(), listener) };
    args.plan(target).map(|(plan, precision, device)| json_of(&plan, precision, &device))
}

fn json_of(plan: &Plan, precision: Precision, device: &Device) -> Value {
    let fit = plan.fit;
    let parts = Map::from_iter(plan.parts.map(|(name, bytes)| (name.into(), bytes.into())));
    json!({
        "adapter": device.to_string(), "fits": plan.refusal.is_none(), "limit_bytes": plan.limit, "precision": precision,
        "context": fit.length, "micro_batch": fit.micro_batch, "recompute": fit.recompute, "offload": fit.offload,
        "streamed_layers": fit.streamed_layers, "parts": parts,
        "peak_bytes": plan.peak_bytes(), "host_bytes": plan.host_bytes, "uploaded_bytes": plan.uploaded_bytes,
        "dispatches": plan.dispatches, "flops": plan.flops, "tensor_core_flops": plan.tensor_core_flops,
    })
}

fn dry_run(args: &Args, target: DryRun) -> Result<()> {
    let (plan, precision, device) = args.plan(target)?;
    if args.training.json {
        say!("{}", json_of(&plan, precision, &device));
    } else {
        let limit =
            plan.limit.map_or(", with no --memory-budget".into(), |limit| format!(", with {} free", HumanBytes(limit)));
        say!("device  {device}{limit}\nplan    {}, in {}\n{plan}", plan.fit, precision_in_words(precision));
    }
    plan.refusal.map_or(Ok(()), |refusal| Err(anyhow!(refusal)))
}

//! The flags for training adapters in place of the whole model.

use std::path::Path;

use anyhow::{Result, ensure};
use tilegrad::models::LanguageModel;
use tilegrad::nn::{Lora, LoraOptions, Module};

use crate::pretrained;
use crate::training::{Identity, at_least_one};

/// The keys of a run's identity.
const RANK: &str = "--lora";
const ALPHA: &str = "--lora-alpha";
const TARGETS: &str = "--lora-targets";
const START: &str = "--adapter";
const FROZEN: &str = "frozen weights";

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Adapters")]
pub struct LoraArgs {
    /// Train low-rank adapters, such as of rank 8, and leave the model's weights frozen
    #[arg(long, value_name = "RANK", value_parser = at_least_one)]
    lora: Option<usize>,
    /// Scale the adapters by this over their rank [default: twice the rank]
    #[arg(long, value_name = "X", requires = "lora")]
    lora_alpha: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj [default: every linear layer but the output's]
    #[arg(long, value_name = "NAMES", requires = "lora", value_delimiter = ',', num_args = 1..)]
    lora_targets: Vec<String>,
    /// Train these adapters further, in place of new ones
    #[arg(long, value_name = "NAME|DIR", conflicts_with = "lora")]
    adapter: Option<String>,
    /// Write a whole model with the adapters merged in, in place of the adapters
    #[arg(long)]
    pub merge: bool,
}

impl LoraArgs {
    pub fn is_wanted(&self) -> bool {
        self.lora.is_some() || self.adapter.is_some()
    }

    /// These flags, with the resumed run's in place of those that are absent.
    pub fn or_resumed(&self, resumed: Option<&Identity>) -> Result<Self> {
        let Some(run) = resumed else { return Ok(self.clone()) };
        ensure!(run.contains_key(FROZEN) || !self.is_wanted(), "cannot resume: the run trains no adapters");
        let saved = |key: &str| run.get(key).filter(|value| !value.is_empty());
        let targets = saved(TARGETS).into_iter().flat_map(|names| names.split(',')).map(str::to_owned);
        Ok(Self {
            lora: self.lora.or_else(|| saved(RANK)?.parse().ok()),
            lora_alpha: self.lora_alpha.or_else(|| saved(ALPHA)?.parse().ok()),
            lora_targets: if self.lora_targets.is_empty() { targets.collect() } else { self.lora_targets.clone() },
            adapter: self.adapter.clone().or_else(|| saved(START).cloned()),
            merge: self.merge,
        })
    }

    /// `model` is the folder of the model, unless that is new.
    pub fn check(&self, model: Option<&Path>, out: Option<&Path>) -> Result<()> {
        ensure!(self.is_wanted() || !self.merge, "--merge is for --lora");
        ensure!(!self.is_wanted() || model.is_some(), "adapters are for a trained model, and tiny is a new one");
        let out = out.and_then(|out| out.canonicalize().ok());
        let is_out = |path: &Path| out.is_some() && path.canonicalize().ok() == out;
        ensure!(
            !(self.is_wanted() && model.is_some_and(is_out)
                || self.adapter.as_ref().is_some_and(|x| is_out(x.as_ref()))),
            "--out cannot be the folder of --model or --adapter, which a resumed run loads again"
        );
        Ok(())
    }

    /// Gives the model its adapters, if it is to have any, and adds what they are to the run's identity.
    pub fn attach(&self, model: &LanguageModel, identity: &mut Identity) -> Result<Option<Lora>> {
        if !self.is_wanted() {
            return Ok(None);
        }
        let frozen = fingerprint(model)?;
        let mut targets: Vec<&str> = self.lora_targets.iter().flat_map(|names| names.split_whitespace()).collect();
        targets.retain(|&name| name != "all-linear");
        targets.sort_unstable();
        let alpha = self.lora.map(|rank| self.lora_alpha.unwrap_or(2.0 * rank as f64));
        let lora = match (&self.adapter, self.lora.zip(alpha)) {
            (_, Some((rank, alpha))) => {
                Lora::attach(model, LoraOptions::new(rank).alpha(alpha).targets(targets.clone()))?
            }
            (name, None) => pretrained::attach_adapters(model, name.as_deref().unwrap_or_default())?,
        };
        let entries = [
            (RANK, self.lora.map(|rank| rank.to_string())),
            (ALPHA, alpha.map(|alpha| alpha.to_string())),
            (TARGETS, Some(targets.join(","))),
            (START, self.adapter.clone()),
            (FROZEN, Some(frozen)),
        ];
        identity.extend(entries.map(|(key, value)| (key.to_owned(), value.unwrap_or_default())));
        Ok(Some(lora))
    }
}

/// A checkpoint of adapters leaves the model out, so the first row of each weight stands for it.
fn fingerprint(model: &LanguageModel) -> Result<String> {
    let mut checksum = flate2::Crc::new();
    for weight in model.state_dict().values() {
        let row = if weight.rank() > 1 { weight.select(0, 0)? } else { weight.clone() };
        row.to_vec::<f32>()?.iter().for_each(|value| checksum.update(&value.to_le_bytes()));
    }
    Ok(format!("checksum {:08x}", checksum.sum()))
}

//! The settings of new LoRA adapters, for language models and for encoders.

use crate::error::require;
use crate::nn::LoraOptions;
use crate::setting::{LORA, LORA_ALPHA, LORA_DROPOUT, LORA_TARGETS};
use crate::train::Fact;
use crate::{Param, Result, no_grad};

/// What a job was given, or a run has saved. Without a rank there are no new adapters.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoraSettings {
    pub rank: Option<usize>,
    pub alpha: Option<f64>,
    pub targets: Vec<String>,
    pub dropout: Option<f64>,
}

impl LoraSettings {
    /// These, with those of a resumed run where none is given, and with the default alpha.
    pub fn over(self, saved: Self) -> Result<Self> {
        require!(
            self.rank.is_some() || (self.alpha.is_none() && self.targets.is_empty() && self.dropout.is_none()),
            "{LORA_DROPOUT}, {LORA_ALPHA} and {LORA_TARGETS} are for {LORA}"
        );
        let dropout = self.dropout.or(saved.dropout).filter(|&dropout| dropout != 0.0);
        require!(
            dropout.is_none_or(|dropout| (0.0..1.0).contains(&dropout)),
            "{LORA_DROPOUT} must be 0 or more, and below 1"
        );
        let named = if self.targets.is_empty() { saved.targets } else { self.targets };
        let names = named.iter().flat_map(|names| names.split(',')).flat_map(str::split_whitespace);
        let mut targets: Vec<String> = names.filter(|&name| name != "all-linear").map(Into::into).collect();
        targets.sort_unstable();
        Ok(Self { rank: self.rank.or(saved.rank), alpha: self.alpha.or(saved.alpha), targets, dropout }
            .with_default_alpha())
    }

    pub fn with_default_alpha(self) -> Self {
        Self { alpha: self.alpha.or(self.rank.map(LoraOptions::default_alpha)), ..self }
    }

    /// With no targets, those are the model's usual ones.
    pub fn options(&self) -> Option<LoraOptions> {
        Some(
            LoraOptions::new(self.rank?).alpha(self.alpha?).targets(&self.targets).dropout(self.dropout.unwrap_or(0.0)),
        )
    }

    pub fn facts(&self) -> [Fact; 4] {
        [
            Fact::new(LORA, self.rank.map_or("none".into(), |rank| rank.to_string())),
            Fact::new(LORA_ALPHA, self.alpha.map_or("none".into(), |alpha| alpha.to_string())),
            Fact::new(LORA_TARGETS, if self.targets.is_empty() { "the usual".into() } else { self.targets.join(",") }),
            Fact::new(LORA_DROPOUT, self.dropout.unwrap_or(0.0)),
        ]
    }
}

/// A checksum of the frozen `weights` that a checkpoint leaves out. The first row of each stands for it.
pub fn checksum<'a>(weights: impl Iterator<Item = &'a Param>) -> Result<u32> {
    let mut checksum = flate2::Crc::new();
    for weight in weights.filter(|weight| !weight.device().is_dry_run()) {
        let row = no_grad(|| if weight.shape().len() > 1 { weight.rows(0..1) } else { Ok(weight.value()) })?;
        checksum.update(bytemuck::cast_slice(&row.to_vec::<f32>()?));
    }
    Ok(checksum.sum())
}

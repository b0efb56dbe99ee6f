//! Learning the next token, as the trainer sees it.

use std::path::{Path, PathBuf};

use super::recipe::Learnt;
use crate::data::Dataset;
use crate::models::Tokenizer;
use crate::nn::{Layer, Lora, Module};
use crate::train::evaluate::labels_of;
use crate::train::objective::IGNORED_LABEL;
use crate::train::{Fit, Subject, Task};
use crate::{DType, Result, Tensor};

pub struct NextToken {
    pub learnt: Learnt,
    pub data: Dataset,
    /// A dry run has none.
    pub output: Option<Output>,
}

/// What is written at the end.
pub struct Output {
    /// The model as the user named it, and where that is.
    pub name: String,
    pub source: Option<PathBuf>,
    pub tokenizer: Tokenizer,
    pub merge: bool,
    /// Whether the model has had to be told to stop at the end of a turn.
    pub has_new_stop: bool,
}

/// The model was given the run's dtype when it was built.
impl Task for NextToken {
    fn subject(&self) -> Subject {
        let Learnt { model, adapters, .. } = &self.learnt;
        Subject::LanguageModel(model.to_string(), adapters.as_ref().map(|(_, adapters)| adapters.clone()))
    }

    fn data(&self) -> &Dataset {
        &self.data
    }

    fn model(&self) -> &dyn Module {
        &self.learnt.model
    }

    fn saved(&self) -> &dyn Module {
        self.learnt.adapters.as_ref().map_or(self.model(), |(lora, _)| lora)
    }

    fn source(&self) -> Option<&Path> {
        self.output.as_ref()?.source.as_deref()
    }

    fn outputs(&self, inputs: &Tensor, _: DType) -> Result<Tensor> {
        self.learnt.model.forward(inputs)
    }

    fn loss(&self, inputs: &Tensor, targets: &Tensor, _: DType) -> Result<Tensor> {
        self.learnt.model.loss(inputs, &labels_of(targets)?)
    }

    fn measure(&self, inputs: &Tensor, targets: &Tensor, _: DType) -> Result<[Tensor; 2]> {
        let [loss, right] = self.learnt.model.score(inputs, &labels_of(targets)?)?;
        Ok([loss, Tensor::stack(&[right, targets.ne(IGNORED_LABEL)?.sum(..)?], 0)?])
    }

    fn fit(&self) -> Option<Fit> {
        Some(self.learnt.fit)
    }

    fn save_memory(&mut self, bytes: u64) -> Result<bool> {
        self.learnt.save_memory(bytes)
    }

    fn files(&self) -> Vec<&str> {
        let Some(Output { merge, has_new_stop, tokenizer, .. }) = &self.output else { return Vec::new() };
        match self.learnt.adapters.is_some() && !merge {
            true => Lora::FILES.into_iter().chain(has_new_stop.then_some("generation_config.json")).collect(),
            false => self.learnt.model.files().chain(tokenizer.files()).collect(),
        }
    }

    fn export(&self, folder: &Path) -> Result<()> {
        let (Learnt { model, adapters, .. }, Some(output)) = (&self.learnt, &self.output) else { return Ok(()) };
        if let Some((lora, _)) = adapters.as_ref().filter(|_| !output.merge) {
            model.save_adapters(lora, folder, &output.name)?;
            return if output.has_new_stop { model.save_generation_settings(folder) } else { Ok(()) };
        }
        output.tokenizer.save(folder)?;
        model.save_merged(folder)
    }
}

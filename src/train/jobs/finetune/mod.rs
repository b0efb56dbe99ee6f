//! The job of `tilegrad finetune`.

mod base;
mod objective;
mod options;
mod policy;
mod prepare;
mod recipe;
mod remedies;
mod task;

use objective::RewardSource;
pub use options::Finetune;
use prepare::Prepared;
use task::{FinetuneTask, Output};

use super::Rewards;
use super::adapters::checksum;
use super::files::ModelFiles;
use super::subject::{BaseSpec, Subject, preparation_of};
use crate::data::{Dataset, Preparation};
use crate::error::require;
use crate::models::{GENERATION_FILE, Tokenizer};
use crate::nn::{Module, Weights};
use crate::setting::DATA;
use crate::train::{Job, Keep, LrSchedule, OptimizerKind, PlanReport, Precision, Settings, Setup, Trainer};
use crate::{Device, Error, Result};

impl Finetune {
    /// Plans the run that `trainer` would make, whose device must be a dry run. It needs no weights.
    ///
    /// With data and a number of steps, it plans for those examples, and walks the [steps](PlanReport::steps). Otherwise it plans
    /// for examples of the full context, and needs the data only to tell its kind.
    pub fn plan(&self, trainer: Trainer) -> Result<PlanReport> {
        trainer.without_running(&self, |setup| {
            require!(setup.device.is_dry_run(), "a plan needs a device that is a dry run");
            let corpus = self.corpus(None, setup)?;
            let (recipe, dataset) = match corpus {
                Some(corpus) if setup.settings.steps.is_some() => {
                    let Prepared { recipe, dataset, .. } = self.prepare(corpus, None, setup)?;
                    (recipe, Some(dataset))
                }
                corpus => (self.recipe(setup, self.context, corpus.as_ref())?, None),
            };
            let length = dataset.as_ref().map_or(recipe.context * recipe.sides(), Dataset::longest);
            let fitted = remedies::search(&recipe, &setup.planner, length, setup.device.free_bytes())?;
            if fitted.shortage.is_some() {
                return Ok(fitted);
            }
            let mut fitted = setup.planner.with_whole_step(fitted, recipe.on_blank_tokens(length))?;
            if let Some(dataset) = dataset {
                setup.device.trim();
                let task = recipe.task(dataset, &fitted.plan, setup.device)?;
                fitted.steps = setup.planner.walk(task, &fitted, |batch| batch.sequences.token_counts())?;
            }
            Ok(fitted)
        })
    }

    /// The fingerprint of the task's base model, which must be the resumed run's.
    fn checked_base(&self, task: &FinetuneTask, setup: &Setup) -> Result<BaseSpec> {
        let has_reference = task.spec.beta().is_some();
        let mut base = BaseSpec::of(&task.policy.model, task.adapters.is_some() || has_reference)?;
        // The adapters that it continues are a part of the reference model.
        if let Some(continued) =
            task.adapters.as_ref().filter(|adapters| has_reference && adapters.spec.start.is_some())
        {
            let of_adapters = checksum(continued.lora.parameters().iter())?;
            base.checksum = base.checksum.map(|of_weights| of_weights ^ of_adapters);
        }
        if let Some(Subject::LanguageModel(_, _, Some(saved), _)) = setup.resumed.and_then(Subject::of)
            && !self.allow_other_base
        {
            base.check_continues(&saved)?;
        }
        Ok(base)
    }

    fn output(
        &self,
        task: &mut FinetuneTask,
        files: Option<ModelFiles>,
        tokenizer: Tokenizer,
        setup: &Setup,
    ) -> Result<Output> {
        let has_merged = setup.resumed.is_some_and(|run| run.files.iter().any(|file| file == Weights::FILE));
        let merge = self.merge.unwrap_or(has_merged);
        if let (Some(files), Some(adapters)) = (&files, &task.adapters) {
            files.add_stop_tokens(&mut task.policy.model, &tokenizer);
            adapters.lora.warn_of_other_base(&files.name);
            if merge {
                adapters.lora.check_can_merge()?;
            }
        }
        let start = files.as_ref().and_then(|files| files.adapter.as_ref());
        Ok(Output {
            has_own_generation: task.policy.model.stop_tokens() != task.base_stop_tokens
                || start.is_some_and(|folder| folder.join(GENERATION_FILE).exists()),
            has_own_tokenizer: files.as_ref().is_some_and(ModelFiles::adapter_has_tokenizer),
            name: files.as_ref().map_or(String::new(), |files| files.name.clone()),
            source: files.map(|files| files.model),
            tokenizer,
            merge,
        })
    }
}

impl Job for &Finetune {
    type Task = FinetuneTask;

    fn defaults(&self, device: &Device) -> Result<Settings> {
        let shared = Settings {
            optimizer: OptimizerKind::AdamW,
            schedule: LrSchedule::Cosine,
            clip: 1.0,
            batch: 4,
            keep: Keep::Best,
            precision: if self.has_adapters() && device.has_tensor_cores() { Precision::Mixed } else { Precision::F32 },
            ..Settings::default()
        };
        let lr = if self.has_adapters() { 5e-4 } else { 1e-4 };
        Ok(match &*self.model {
            Finetune::TINY => Settings { epochs: None, steps: Some(300), lr: 3e-3, warmup: 20, ..shared },
            _ => Settings { epochs: Some(1), lr, warmup: 5, ..shared },
        })
    }

    fn task(self, setup: &mut Setup) -> Result<FinetuneTask> {
        let saved = match setup.resumed.and_then(preparation_of) {
            Some(Preparation::Text(saved)) => Some(saved),
            _ => None,
        };
        let corpus =
            self.corpus(saved.as_ref(), setup)?.ok_or_else(|| Error::job(format_args!("give {DATA} to train on")))?;
        let Prepared { recipe, corpus, tokenizer, has_changed_tokenizer, dataset } =
            self.prepare(corpus, saved.as_ref(), setup)?;
        let rewards = recipe.objective.grpo().map(|spec| self.chosen_rewards(spec)).transpose()?;
        let rewards = Rewards::start(&rewards.unwrap_or_default(), self.reward_timeout)?;
        corpus.questions().try_for_each(|question| rewards.check(question))?;

        let mut task = setup.fit_with(
            |planner, limit| remedies::search(&recipe, planner, dataset.longest(), limit),
            |setup, fitted| {
                if let Some(files) = recipe.files.as_ref().filter(|files| files.model.is_dir()) {
                    setup.open(&files.name)?.weights()?;
                }
                // Batches of many lengths would fill the pool, and the run would hold more than its plan has said.
                setup.device.set_memory_target(setup.device.counters().live_bytes + fitted.usage.peak_bytes());
                recipe.task(dataset.clone(), &fitted.plan, setup.device)
            },
        )?;
        if recipe.files.is_some() {
            task.base = Some(self.checked_base(&task, setup)?);
        }
        task.objective = recipe.objective(RewardSource::Real { rewards, tokenizer: Box::new(tokenizer.clone()) });
        for token in corpus.end_tokens(&tokenizer) {
            task.policy.model.add_stop_token(token);
        }
        // An earlier release's run may be writing over the model that it will load again, whose template must stay.
        let may_fit = saved.is_none_or(|saved| saved.tokenization.fits_template_to_chats) || task.adapters.is_some();
        let fitted = corpus.fitted(&tokenizer).filter(|_| may_fit);
        // The same model in another kind of file may not add the BOS token.
        let is_new = |fitted: &Tokenizer| !fitted.prompts_as(&tokenizer) || fitted.adds_bos_to_chats();
        let has_new_template = fitted.as_ref().is_some_and(is_new) || has_changed_tokenizer;
        let mut output = self.output(&mut task, recipe.files, fitted.unwrap_or(tokenizer), setup)?;
        output.has_own_tokenizer |= has_new_template;
        task.output = Some(output);
        Ok(task)
    }
}

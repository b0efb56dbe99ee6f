//! All that a fine-tune does before it loads any weight: reading its data, and fetching the model's other files.

use std::path::Path;

use super::Finetune;
use super::recipe::Recipe;
use crate::data::{Corpus, CorpusOptions, DataSource, Dataset, FinetuneMethod, Preparation, TextPreparation};
use crate::error::require;
use crate::models::{Tokenization, Tokenizer, built_in_decoder, find_chat_templates};
use crate::nn::AdapterInfo;
use crate::setting::{ADAPTER, CONTEXT, METHOD, MODEL, NEW_TOKENS, OUT};
use crate::train::Setup;
use crate::train::jobs::dataset::context_within;
use crate::train::jobs::files::{ModelFiles, model_name};
use crate::train::jobs::sequences::row_lengths;
use crate::{DType, Result};

/// The tokens in an example, for a plan with no data.
const USUAL_CONTEXT: usize = 1024;

/// A run's examples, and what made them.
pub struct Prepared {
    pub recipe: Recipe,
    pub corpus: Corpus,
    pub tokenizer: Tokenizer,
    /// Whether an option has made it differ from the model's.
    pub has_changed_tokenizer: bool,
    pub dataset: Dataset,
}

/// What is `given`, unless that is nothing and a resumed run has `saved` its own.
fn or_saved<T: Clone + Default + PartialEq>(given: &T, saved: Option<&T>) -> T {
    saved.filter(|_| *given == T::default()).unwrap_or(given).clone()
}

impl Finetune {
    /// Reads the data, if any is given, as the run that `saved` its preparation did.
    pub(super) fn corpus(&self, saved: Option<&TextPreparation>, setup: &mut Setup) -> Result<Option<Corpus>> {
        let method = self.chosen_method(setup);
        let options = CorpusOptions {
            columns: or_saved(&self.columns, saved.map(|saved| &saved.columns)),
            method: method.unwrap_or_default(),
            context: self.context.or(saved.map(|saved| saved.context)),
            tokenization: saved.map_or_else(Tokenization::default, |saved| saved.tokenization),
        };
        let corpus = match &self.records {
            Some(records) => Corpus::open_with(DataSource::Records(records), options)?,
            None if self.data.as_os_str().is_empty() => return Ok(None),
            None => Corpus::open_with(DataSource::Files(&setup.data_files(&self.data, &self.more_data)?), options)?,
        };
        Ok(Some(if method.is_none() { corpus.with_implied_method() } else { corpus }))
    }

    /// Tokenises `corpus`, as the run that `saved` its preparation did, if this resumes one.
    pub(super) fn prepare(
        &self,
        corpus: Corpus,
        saved: Option<&TextPreparation>,
        setup: &mut Setup,
    ) -> Result<Prepared> {
        let tokenization = saved.map_or_else(Tokenization::default, |saved| saved.tokenization);
        let mut recipe = self.recipe(setup, self.context.or(saved.map(|saved| saved.context)), Some(&corpus))?;
        let mut tokenizer =
            recipe.files.as_ref().map_or_else(Tokenizer::bytes, |files| files.tokenizer_with(tokenization))?;
        let new_tokens = or_saved(&self.new_tokens, saved.map(|saved| &saved.new_tokens));
        (tokenizer, recipe.new_tokens) = tokenizer.with_new_tokens(&new_tokens)?;
        let chat_templates = match &self.chat_template {
            Some(name) => {
                Some(find_chat_templates(name, &tokenizer, |progress| drop((setup.report)(progress.into())))?)
            }
            None => saved.and_then(|saved| saved.chat_templates.clone()),
        };
        if let Some(templates) = &chat_templates {
            tokenizer = tokenizer.with_chat_templates(templates.clone());
            if tokenizer.end_of_turn().is_ok_and(|end| end.is_none()) {
                log::warn!(
                    "no special token ends this template's answers, so the model cannot learn to stop; see {NEW_TOKENS}"
                );
            }
        }
        let kwargs = or_saved(&self.chat_template_kwargs, saved.map(|saved| &saved.chat_template_kwargs));
        tokenizer = tokenizer.with_template_defaults(&kwargs)?;
        // A template that writes today's date must give the same tokens when the run is resumed.
        if let Some(date) = saved.and_then(|saved| saved.date.clone()).or(tokenizer.template_date()) {
            tokenizer = tokenizer.on_date(&date)?;
        }
        let has_changed_tokenizer = !kwargs.is_empty() || chat_templates.is_some() || !recipe.new_tokens.is_empty();

        let model = recipe.dry_model()?;
        let packer = recipe.packer(&model);
        let vocab_size = model.vocab_size().max(recipe.new_tokens.last().map_or(0, |last| last.id as usize + 1));
        let corpus = corpus.for_vocab_size(vocab_size).packed_by(packer);
        let mut dataset = corpus.dataset(&tokenizer, recipe.context, self.validation(saved)?, setup.settings.seed)?;
        if let Preparation::Text(preparation) = &mut dataset.preparation {
            preparation.chat_template_kwargs = kwargs;
            preparation.chat_templates = chat_templates;
            preparation.new_tokens = new_tokens;
        }
        if self.method.is_none() && corpus.method() != FinetuneMethod::Sft {
            dataset.report.notes.push(format!("it trains with {}", METHOD.set_to(corpus.method())));
        }
        if let Some(packer) = packer.filter(|_| !recipe.is_plain_text && corpus.method() != FinetuneMethod::Grpo) {
            recipe.row_lengths = Some(row_lengths(&dataset.train, &packer, recipe.batch, dataset.longest())?);
        }
        Ok(Prepared { recipe, corpus, tokenizer, has_changed_tokenizer, dataset })
    }

    /// Fetches all but the model's weights.
    pub(super) fn recipe(&self, setup: &mut Setup, context: Option<usize>, corpus: Option<&Corpus>) -> Result<Recipe> {
        let usual_context = corpus.map_or(USUAL_CONTEXT, Corpus::default_context);
        let batch = setup.settings.batch.div_ceil(setup.planner.ranks);
        require!(context != Some(0), "{CONTEXT} must be 1 or more");
        let method = corpus.map(Corpus::method).or(self.chosen_method(setup)).unwrap_or_default();
        let objective = self.objective(method, setup)?;
        let adapters = self.adapters(setup)?;
        let architecture = self.architecture.unwrap_or(built_in_decoder);
        let start = adapters.as_ref().and_then(|adapters| adapters.start.as_deref());
        let adapter = start.map(|name| setup.open(name)?.adapters()).transpose()?;
        let name = model_name(&self.model, adapter.as_deref())?;
        let out = setup.out.and_then(|out| out.canonicalize().ok());
        let is_out = |name: &str| out.is_some() && Path::new(name).canonicalize().ok() == out;
        let reads_model_again = adapters.is_some() || objective.beta().is_some();
        require!(
            !reads_model_again || !start.into_iter().chain([&*name]).any(is_out),
            "{OUT} cannot be the folder of {MODEL} or {ADAPTER}, which a resumed run loads again"
        );
        // Weights that are trained must be f32.
        let info = adapter.as_ref().map(AdapterInfo::read).transpose()?.unwrap_or_default();
        let trains_whole_weights =
            !info.modules_to_save.is_empty() || adapters.as_ref().is_some_and(|x| x.trains_embeddings);
        let frozen_dtype = if trains_whole_weights { DType::F32 } else { setup.settings.precision.dtype() };
        let files = match &*name {
            Self::TINY => None,
            _ => Some(ModelFiles { model: setup.open(&name)?.without_weights(architecture)?, name, adapter }),
        };
        let recipe = Recipe {
            files,
            architecture,
            adapters,
            new_tokens: Vec::new(),
            objective,
            // A resumed run has a stricter check of its own.
            allow_other_base: self.allow_other_base || setup.resumed.is_some(),
            frozen_dtype,
            context: context.unwrap_or(usual_context),
            batch,
            is_plain_text: corpus.is_some_and(Corpus::is_plain_text),
            row_lengths: None,
        };
        let model_context = recipe.dry_model()?.context_length();
        Ok(Recipe { context: context_within(context, usual_context, model_context)?, ..recipe })
    }
}

//! LoRA adapters in the file format of Hugging Face's `peft`.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::info::{self, CONFIG_FILE, FINGERPRINT_KEY, PREFIX, WEIGHTS_FILE};
use super::patterns::{expert_names, own_setting, renamed};
use super::{AdapterInfo, Lora, LoraOptions, NewAdapter, adaptable_sites, no_such_layer};
use crate::error::ensure;
use crate::io::{self, Config};
use crate::nn::adapter::Site;
use crate::nn::{Module, Visitor, Weights};
use crate::{Error, Param, Result};

/// The settings that are read, or that cannot change what the adapters compute. The weights' names say which layers
/// have one. `peft` keeps gaining variants, so any other setting must be off.
const KNOWN_SETTINGS: &str = "alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config \
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha \
    lora_dropout megatron_core modules_to_save modules_to_tie \
    peft_type peft_version qalora_group_size r rank_pattern revision runtime_config target_modules target_parameters \
    task_type use_rslora";

/// The model that adapters are saved for.
#[derive(Clone, Debug, Default)]
pub struct BaseModel<'a> {
    /// Its hub name or folder, if it is a language model.
    pub name: Option<&'a str>,
    /// If `peft` knows it as a part of a larger model: its own prefix of weight names, then the prefix in the files.
    pub nesting: Option<[&'a str; 2]>,
    /// What tells it from other models, as [`AdapterInfo`] will give it back.
    pub fingerprint: Option<String>,
}

impl Lora {
    /// The files in a folder of LoRA adapters: the configuration, then the weights.
    pub const FILES: [&str; 2] = [CONFIG_FILE, WEIGHTS_FILE];

    /// Attaches the adapters that `peft` or [`save`](Self::save) wrote in `folder`, in evaluation mode. After an error
    /// the model has none. Their `modules_to_save` replace the model's, and are trained with them.
    pub fn load(model: &(impl Module + ?Sized), folder: impl AsRef<Path>) -> Result<Self> {
        Self::load_renamed(model, folder, |name| Some(name.to_owned()))
    }

    /// [`load`](Self::load), where `rename` gives each tensor the model's name for it, or with `None` leaves it out.
    pub fn load_renamed(
        model: &(impl Module + ?Sized),
        folder: impl AsRef<Path>,
        rename: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let path = folder.as_ref().join(WEIGHTS_FILE);
        let config = Config::load(folder.as_ref().join(CONFIG_FILE))?;
        let weights = info::weights(folder.as_ref())?.renamed(rename)?;
        let info = AdapterInfo::read(folder)?;
        let as_file_error = |error| match error {
            Error::Invalid { message, .. } => Error::file(&path, message),
            other => other,
        };
        let sites = adaptable_sites(model).map_err(as_file_error)?;
        let experts = expert_names(sites.iter().filter(|site| info.targets_parameter(&site.name)));
        let weights =
            weights.renamed(|name| Some(renamed(name, experts.iter().map(|[ours, theirs]| [theirs, ours]))))?;
        let mut lora = Self::for_weights(&weights, &config, sites).map_err(as_file_error)?;
        let mut base_weights: BTreeMap<String, Param> = model.named_parameters().into_iter().collect();
        // A layer whose weight is tied has it under the other layer's name.
        base_weights
            .extend(Visitor::over(model).sites.into_iter().map(|site| (format!("{}.weight", site.name), site.weight)));
        let carried = |(name, _): (&str, _)| {
            let weight = base_weights.get(&name.replace(".base_layer", ""))?;
            Some((name.to_owned(), weight.clone()))
        };
        lora.carried = weights.shapes().filter_map(carried).collect();
        lora.info = info;
        weights.load_into(&lora)?;
        lora.set_training(false);
        lora.install(model);
        Ok(lora)
    }

    /// Adapters that have yet to load those `weights`.
    fn for_weights(weights: &Weights, config: &Config, mut sites: Vec<Site>) -> Result<Self> {
        let mut options = options(config)?;
        let a_matrices =
            weights.shapes().filter_map(|(name, shape)| Some((name.strip_suffix("lora_A.weight")?, shape)));
        let shapes = BTreeMap::from_iter(a_matrices.map(|(name, shape)| (name.trim_end_matches('.'), shape)));
        ensure!(!shapes.is_empty(), "these are not adapters of rank {}", options.rank);
        for name in shapes.keys() {
            ensure!(sites.iter().any(|site| site.name == *name), "{}", no_such_layer(name, &sites));
        }
        sites.retain(|site| shapes.contains_key(&*site.name));
        options.targets = sites.iter().filter(|site| site.experts().is_none()).map(|site| site.name.clone()).collect();
        // Rank-stabilised adapters are scaled by `alpha / √rank`.
        let is_stabilised = config.flag("use_rslora")?;
        let scale_of = |alpha: f64, rank: usize| alpha / if is_stabilised { (rank as f64).sqrt() } else { rank as f64 };
        let mut layers = Vec::new();
        for site in sites {
            let rank = own_setting(config, "rank_pattern", &site)?.map_or(options.rank, |rank| rank as usize);
            let alpha = own_setting(config, "alpha_pattern", &site)?.unwrap_or(options.alpha);
            let all_ranks = rank.saturating_mul(site.experts().unwrap_or(1));
            ensure!(shapes[&*site.name].first() == Some(&all_ranks), "these are not adapters of rank {rank}");
            layers.push(NewAdapter { site, rank, scale: scale_of(alpha, rank) });
        }
        if is_stabilised {
            options.alpha *= (options.rank as f64).sqrt();
        }
        Self::of(layers, options)
    }

    /// Logs a warning if the adapters' files name a base model other than `model`, which is a hub name or a folder, and have
    /// no fingerprint of it to go by.
    pub fn warn_of_other_base(&self, model: &str) {
        let Some(base) = self.info.base_model.as_deref().filter(|_| self.info.base_fingerprint.is_none()) else {
            return;
        };
        // A model keeps the last part of its name when it is copied or fetched, and the name may be from Windows.
        let last_part = |name: &str| {
            let without_revision = || name.replace('\\', "/").split('@').take(1).collect();
            let path = Path::new(name).canonicalize().unwrap_or_else(|_| without_revision());
            path.file_name().map(|part| part.to_ascii_lowercase())
        };
        if last_part(base) != last_part(model) {
            log::warn!("the adapters were made for another base model, {base}, not {model}");
        }
    }

    /// Writes `adapter_config.json` and `adapter_model.safetensors` in `folder`, which is made if need be.
    /// `base_model` is the hub name or folder of the language model that they adapt, if it is one.
    pub fn save(&self, folder: impl AsRef<Path>, base_model: Option<&str>) -> Result<()> {
        self.save_for(folder, BaseModel { name: base_model, ..BaseModel::default() })
    }

    /// [`save`](Self::save), with more about the base model.
    pub fn save_for(&self, folder: impl AsRef<Path>, base: BaseModel) -> Result<()> {
        let BaseModel { name: base_model, nesting, fingerprint } = base;
        let rename = |name: &str| {
            let Some([model_prefix, file_prefix]) = nesting else { return name.to_owned() };
            name.strip_prefix(model_prefix).map_or(name.to_owned(), |rest| format!("{file_prefix}{rest}"))
        };
        let experts = expert_names(self.layers.iter().map(|(site, _)| site));
        let in_peft =
            |name: &str| format!("{PREFIX}{}", rename(&renamed(name, experts.iter().map(<[_; 2]>::each_ref))));
        let weights = self.state_dict().into_iter().map(|(name, value)| (in_peft(&name), value));
        let mut metadata = BTreeMap::from([("format".into(), "pt".into())]);
        metadata.extend(fingerprint.map(|fingerprint| (FINGERPRINT_KEY.into(), fingerprint)));
        io::save_safetensors_with_metadata(io::path_to_write(&folder, WEIGHTS_FILE)?, &weights.collect(), &metadata)?;
        let LoraOptions { rank, alpha, dropout, targets, .. } = &self.options;
        // To `peft`, experts and most routers are parameters, and no modules.
        let as_parameter = |site: &Site| match site.experts() {
            Some(_) => Some(site.name.clone()),
            None => {
                let is_a_router = site.slot.only_if_named && site.is_named("router");
                Some(format!("{}.weight", site.name)).filter(|name| is_a_router || self.info.targets_parameter(name))
            }
        };
        let sites = || self.layers.iter().map(|(site, _)| site);
        let parameters = Vec::from_iter(sites().filter_map(as_parameter).map(|name| rename(&name)));
        // Full names are needed, since the larger model's other parts may have layers with the same suffixes.
        let targets = if nesting.is_some() || !parameters.is_empty() {
            sites().filter(|site| as_parameter(site).is_none()).map(|site| rename(&site.name)).collect()
        } else {
            targets.clone()
        };
        let mut config = json!({
            "peft_type": "LORA",
            "task_type": base_model.map(|_| "CAUSAL_LM"),
            "base_model_name_or_path": base_model,
            "r": rank,
            "lora_alpha": alpha,
            "lora_dropout": dropout,
            "target_modules": targets,
            "fan_in_fan_out": sites().any(|site| site.slot.is_transposed && site.experts().is_none()),
            "bias": "none",
            "inference_mode": true,
        });
        if !parameters.is_empty() {
            config["target_parameters"] = json!(parameters);
        }
        for (site, adapter) in &self.layers {
            let own_rank = adapter.down.shape()[0] / site.experts().unwrap_or(1);
            if own_rank != *rank || (adapter.scale - self.scale()).abs() > 1e-12 * self.scale().abs() {
                let name = rename(&as_parameter(site).unwrap_or(site.name.clone()));
                config["rank_pattern"][&name] = json!(own_rank);
                config["alpha_pattern"][&name] = json!(adapter.scale * own_rank as f64);
            }
        }
        if !self.info.modules_to_save.is_empty() {
            config["modules_to_save"] = json!(self.info.modules_to_save);
        }
        if self.info.keeps_ties {
            config["ensure_weight_tying"] = json!(true);
        }
        Config::parse(&config.to_string())?.save(io::path_to_write(folder, CONFIG_FILE)?)
    }
}

fn options(config: &Config) -> Result<LoraOptions> {
    config.only("peft_type", &[json!("LORA")])?;
    config.only("bias", &[json!("none")])?;
    // The other initialisations change the base model's weights too.
    config.only(
        "init_lora_weights",
        &[json!(true), json!(false), json!("gaussian"), json!("eva"), json!("orthogonal")],
    )?;
    let off = [Value::Null, json!(false), json!({}), json!([])];
    let is_known = |name: &str| KNOWN_SETTINGS.split(' ').any(|known| known == name);
    if let Some((name, value)) = config.entries.iter().find(|(name, value)| !is_known(name) && !off.contains(value)) {
        return Err(config.error(format_args!("{name} is {value}, which is not supported")));
    }
    let rank: usize = config.get("r")?.unwrap_or(8);
    let alpha: f64 = config.get("lora_alpha")?.unwrap_or(8.0);
    Ok(LoraOptions::new(rank).alpha(alpha).dropout(config.get("lora_dropout")?.unwrap_or(0.0)))
}

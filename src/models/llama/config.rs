//! From a `config.json` to the settings of each layer.

use serde_json::json;

use super::families::{DEFAULTS, FAMILIES, FIXED, Family};
use super::positions::Positions;
use crate::Result;
use crate::io::Config;
use crate::models::decoder::layer_count;

/// Far past any published model, and small enough for no product of sizes to overflow.
const MAX_HEADS: usize = 1 << 15;

pub const FULL: &str = "full_attention";
pub const SLIDING: &str = "sliding_attention";
pub const LINEAR: &str = "linear_attention";

#[derive(Debug)]
pub struct Settings {
    pub family: &'static Family,
    /// With the family's defaults and traits.
    pub config: Config,
    pub width: usize,
    pub heads: usize,
    pub context: usize,
    pub epsilon: f64,
    pub has_gelu: bool,
    /// Those that differ, which layers name by their place here.
    pub positions: Vec<Positions>,
    pub layers: Vec<LayerSettings>,
}

#[derive(Debug)]
pub struct LayerSettings {
    pub kind: &'static str,
    pub inner: usize,
    pub key_heads: usize,
    pub head_width: usize,
    /// How many keys a query sees, if not all before it.
    pub window: Option<usize>,
    /// `None` if its queries and keys are not turned.
    pub positions: Option<usize>,
    /// The earlier layer whose keys and values it reads, if it has none of its own.
    pub lender: Option<usize>,
}

impl Settings {
    pub fn read(given: &Config) -> Result<Self> {
        let model_type: String = given.need("model_type")?;
        let family = FAMILIES.iter().find(|family| family.model_type == model_type).unwrap_or(&FAMILIES[0]);
        let mut config = given.with_defaults(family.defaults)?.with_defaults(DEFAULTS)?;
        config.entries.extend(Config::parse(family.fixed)?.with_defaults(FIXED)?.entries);
        let activation: String = config.need("activation_key")?;
        config.only(&activation, &[json!("silu"), json!("swish"), json!("gelu_pytorch_tanh")])?;
        config.only("rope_interleaved", &[json!(false)])?;
        config.only("attn_logit_softcapping", &[])?;
        config.only("use_bidirectional_attention", &[json!(false), json!("vision")])?;
        let mut settings = Self {
            width: config.size("hidden_size")?,
            heads: config.size("num_attention_heads")?,
            context: config.size("max_position_embeddings")?,
            epsilon: config.need("rms_norm_eps")?,
            has_gelu: config.entries.get(&activation).is_some_and(|name| name == "gelu_pytorch_tanh"),
            positions: Vec::new(),
            layers: Vec::new(),
            family,
            config,
        };
        let is_turned = settings.turned_layers()?;
        let kinds = settings.kinds(&is_turned)?;
        (0..kinds.len()).try_for_each(|layer| settings.add_layer(&kinds, is_turned[layer]))?;
        if kinds.contains(&LINEAR) {
            settings.config.only(&activation, &[json!("silu"), json!("swish")])?;
        }
        settings.context = settings.positions.iter().fold(settings.context, |most, own| most.max(own.context));
        Ok(settings)
    }

    /// Whether a key of the config, or a trait of the family, is true.
    pub fn has(&self, name: &str) -> bool {
        self.config.entries.get(name).is_some_and(|value| *value == true)
    }

    fn window(&self) -> Result<Option<usize>> {
        if self.config.flag("use_sliding_window")? { self.config.optional_size("sliding_window") } else { Ok(None) }
    }

    fn turned_layers(&self) -> Result<Vec<bool>> {
        let (config, count) = (&self.config, layer_count(&self.config, "num_hidden_layers")?);
        if !self.has("skips_rope") {
            return Ok(vec![true; count]);
        }
        let every = config.size("no_rope_layer_interval")?;
        match config.get::<Vec<u8>>("no_rope_layers")? {
            Some(flags) if flags.len() < count => {
                Err(config.error(format_args!("no_rope_layers does not list {count} layers")))
            }
            flags => {
                Ok((0..count).map(|at| flags.as_ref().map_or((at + 1) % every != 0, |flags| flags[at] != 0)).collect())
            }
        }
    }

    /// They are listed, or they follow the family's pattern, or some have the window.
    fn kinds(&self, is_turned: &[bool]) -> Result<Vec<&'static str>> {
        let (config, count, has_window) = (&self.config, is_turned.len(), self.window()?.is_some());
        let (other, first) = (config.get::<String>("pattern_of")?, config.get("max_window_layers")?.unwrap_or(0));
        let every = config.get::<String>("pattern_key")?.map(|key| config.size(&key));
        let usual = |every: Option<usize>, layer: usize| match other.as_deref().zip(every) {
            Some((other, every)) => {
                if (layer + 1).is_multiple_of(every) {
                    FULL
                } else {
                    other
                }
            }
            None if has_window && if self.has("skips_rope") { !is_turned[layer] } else { layer >= first } => SLIDING,
            None => FULL,
        };
        let mut names = match config.get::<Vec<String>>("layer_types")? {
            Some(names) => names,
            None => every.transpose().map(|every| (0..count).map(|layer| usual(every, layer).to_owned()).collect())?,
        };
        if names.len() != count {
            return Err(config.error(format_args!("layer_types does not list {count} layers")));
        }
        if self.has("ends_with_full_attention") {
            names[count - 1] = FULL.into();
        }
        let known = [Some(FULL), has_window.then_some(SLIDING), (other.as_deref() == Some(LINEAR)).then_some(LINEAR)];
        let kind = |name: &String| {
            let found = known.into_iter().flatten().find(|kind| kind == name);
            found.ok_or_else(|| {
                config.error(format_args!("layer_types has {name}, which is not supported with these settings"))
            })
        };
        names.iter().map(kind).collect()
    }

    fn add_layer(&mut self, kinds: &[&'static str], is_turned: bool) -> Result<()> {
        let (config, layer, heads) = (&self.config, self.layers.len(), self.heads);
        let (kind, own) = (kinds[layer], self.overrides(layer, kinds[layer])?);
        let size = |name| own.optional_size(name)?.map_or_else(|| config.optional_size(name), |size| Ok(Some(size)));
        let (key_heads, head_width) =
            (size("num_key_value_heads")?.unwrap_or(heads), size("head_dim")?.unwrap_or(self.width / heads));
        if heads > MAX_HEADS || !heads.is_multiple_of(key_heads) {
            let cause =
                format_args!("num_attention_heads {heads} cannot be shared among num_key_value_heads {key_heads}");
            return Err(config.error(cause));
        }
        if !(2..=MAX_HEADS).contains(&head_width) || !head_width.is_multiple_of(2) {
            return Err(
                config.error(format_args!("head_dim is {head_width}, and must be even and from 2 to {MAX_HEADS}"))
            );
        }
        let first_borrower = kinds.len().saturating_sub(config.get("num_kv_shared_layers")?.unwrap_or(0));
        let lender =
            kinds[..first_borrower].iter().rposition(|other| *other == kind).filter(|_| layer >= first_borrower);
        if layer >= first_borrower && lender.is_none() {
            return Err(config.error(format_args!("num_kv_shared_layers leaves no {kind} layer with keys of its own")));
        }
        let inner = config
            .size("intermediate_size")?
            .saturating_mul(if lender.is_some() && self.has("use_double_wide_mlp") { 2 } else { 1 });
        let (window, positions) = (
            self.window()?.filter(|_| kind == SLIDING),
            (is_turned && kind != LINEAR).then(|| Positions::read(config, kind, head_width)),
        );
        let positions = positions.transpose()?.map(|own| {
            self.positions.iter().position(|known| *known == own).unwrap_or_else(|| {
                self.positions.push(own);
                self.positions.len() - 1
            })
        });
        self.layers.push(LayerSettings { kind, inner, key_heads, head_width, window, positions, lender });
        Ok(())
    }

    /// The sizes that a layer has of its own.
    fn overrides(&self, layer: usize, kind: &str) -> Result<Config> {
        let (config, listed) = (&self.config, self.config.section("per_layer_config")?);
        let number = listed.entries.keys().find(|key| key.parse() == Ok(layer));
        let mut own = listed.section(number.map_or("", String::as_str))?;
        if let Some(name) =
            own.entries.keys().find(|name| !["head_dim", "num_key_value_heads"].contains(&name.as_str()))
        {
            return Err(config.error(format_args!("per_layer_config sets {name}, which is not supported")));
        }
        if !config.entries.contains_key("per_layer_config") && kind == FULL {
            own.set("head_dim", config.optional_size("global_head_dim")?);
            own.set(
                "num_key_value_heads",
                config.optional_size("num_global_key_value_heads")?.filter(|_| self.has("attention_k_eq_v")),
            );
        }
        Ok(own)
    }
}

//! `layer_types`: which kind of attention each block has.

use crate::Result;
use crate::io::Config;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LayerType {
    Full,
    Sliding,
    Linear,
}

impl LayerType {
    /// As `config.json` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full_attention",
            Self::Sliding => "sliding_attention",
            Self::Linear => "linear_attention",
        }
    }

    /// `count` layers of this type, but for every `interval`th, which has full attention.
    pub fn with_full_every(self, interval: usize, count: usize) -> Vec<Self> {
        (1..=count).map(|number| if number.is_multiple_of(interval) { Self::Full } else { self }).collect()
    }

    /// The interval between full layers that `key` gives, unless `layer_types` leaves it no say.
    pub fn read_interval(config: &Config, key: &str, default: usize) -> Result<usize> {
        let is_listed = config.get::<Vec<String>>("layer_types")?.is_some();
        if is_listed { Ok(default) } else { config.size_or(key, default) }
    }

    /// For a family whose `count` layers are all of this type: an error if `config` lists any others.
    pub fn require_of_all(self, config: &Config, count: usize) -> Result<()> {
        if Self::read(config, vec![self; count], Some(self))?.iter().any(|&layer| layer != self) {
            return Err(config.error(format!("layer_types must all be {} with these settings", self.name())));
        }
        Ok(())
    }

    /// Those that `config` lists, or else the family's `usual` ones. Beside full attention, only `other` is allowed.
    pub fn read(config: &Config, usual: Vec<Self>, other: Option<Self>) -> Result<Vec<Self>> {
        let names = match config.get::<Vec<String>>("layer_types")? {
            Some(names) => names,
            None => usual.iter().map(|layer| layer.name().to_owned()).collect(),
        };
        if names.len() != usual.len() {
            return Err(config.error(format_args!("layer_types does not list {} layers", usual.len())));
        }
        let allowed = [Some(Self::Full), other];
        let parse = |name: &String| {
            let found = allowed.into_iter().flatten().find(|layer| layer.name() == name);
            found.ok_or_else(|| {
                config.error(format!("layer_types has {name}, which is not supported with these settings"))
            })
        };
        names.iter().map(parse).collect()
    }

    /// Each layer's sliding window, if it has one, by the types that [`read`](Self::read) gives.
    pub fn read_windows(config: &Config, usual: Vec<Self>, window: Option<usize>) -> Result<Vec<Option<usize>>> {
        let layers = Self::read(config, usual, window.map(|_| Self::Sliding))?;
        Ok(layers.into_iter().map(|layer| window.filter(|_| layer == Self::Sliding)).collect())
    }
}

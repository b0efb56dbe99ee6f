//! A model's safetensors files, read straight into its parameters.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::{WEIGHTS_FILE, is_inside, read_json};
use crate::io::pieces::{self, Stored};
use crate::nn::state::match_names;
use crate::nn::{Module, Visitor};
use crate::{Error, Result};

pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// Weights on disk, of which only the names and shapes have been read.
///
/// ```
/// # use tilegrad::{Device, io, models::Weights, nn::{Linear, Module}};
/// # let (folder, device) = (tempfile::tempdir().unwrap(), Device::cpu());
/// # io::save_safetensors(folder.path().join("model.safetensors"), &Linear::new(3, 2, &device)?.state_dict())?;
/// let model = Linear::new(3, 2, &device)?.without_bias();
/// Weights::open(&folder)?.renamed(|name| (name != "bias").then(|| name.to_owned()))?.load_into(&model)?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct Weights {
    /// The file to blame.
    path: PathBuf,
    tensors: BTreeMap<String, Stored>,
}

impl Weights {
    /// `path` is a safetensors file, or a folder with `model.safetensors` or with its shards and their index.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let folder = path.as_ref();
        let (whole, index) = (folder.join(WEIGHTS_FILE), folder.join(INDEX_FILE));
        let (path, files) = if !folder.is_dir() {
            (folder.to_owned(), vec![folder.to_owned()])
        } else if !whole.exists() && index.exists() {
            let shards = shard_names(&index)?.iter().map(|name| folder.join(name)).collect();
            (index, shards)
        } else if !whole.exists() && folder.join("pytorch_model.bin").exists() {
            return Err(Error::file(whole, "this is missing; convert pytorch_model.bin with save_pretrained"));
        } else {
            (whole.clone(), vec![whole])
        };
        let lists = files.iter().map(|file| pieces::list(file)).collect::<Result<Vec<_>>>()?;
        Self::of(path, lists.into_iter().flatten())
    }

    fn of(path: PathBuf, named: impl Iterator<Item = (String, Stored)>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for (name, tensor) in named {
            if tensors.insert(name.clone(), tensor).is_some() {
                return Err(Error::file(path, format_args!("two tensors are both {name}")));
            }
        }
        Ok(Self { path, tensors })
    }

    /// Gives each tensor the name that the model has for it, or with `None` leaves it out.
    pub fn renamed(self, rename: impl Fn(&str) -> Option<String>) -> Result<Self> {
        Self::of(self.path, self.tensors.into_iter().filter_map(|(name, tensor)| Some((rename(&name)?, tensor))))
    }

    /// Each tensor's name and shape.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.iter().map(|(name, tensor)| (&**name, &*tensor.shape))
    }

    /// [`load_state_dict`](Module::load_state_dict) in little more memory than the model's own: each tensor goes a
    /// piece at a time into its parameter's dtype. Names and shapes are checked before anything changes, but a value
    /// that does not fit, or tied weights that differ, leave the model partly loaded.
    pub fn load_into(&self, model: &(impl Module + ?Sized)) -> Result<()> {
        self.load_tied(model, None)
    }

    /// `tie` is a second name, then the first, of a parameter that the model lists once.
    pub(super) fn load_tied(&self, model: &(impl Module + ?Sized), tie: Option<[&str; 2]>) -> Result<()> {
        let mut params = Visitor::over(model).params;
        if let Some([second, first]) = tie {
            let param = params.iter().find(|(name, _)| name == first).map(|(_, param)| param.clone());
            params.extend(param.map(|param| (second.to_owned(), param)));
        }
        let blame = |message| Error::file(&self.path, message);
        for (param, names) in match_names(&params, &self.shapes().collect()).map_err(blame)? {
            let (tensor, like) = (&self.tensors[names[0]], param.value());
            for other in &names[1..] {
                if !tensor.equals(&self.tensors[*other])? {
                    return Err(blame(crate::nn::state::tied_but_different(names[0], other)));
                }
            }
            param.set(&tensor.load(like.dtype(), like.device())?)?;
        }
        Ok(())
    }

    /// Keeps a wrong config from building billions of layers.
    pub(super) fn check_layers(&self, layers: usize) -> Result<()> {
        match self.tensors.len() {
            count if count < layers => {
                Err(Error::file(&self.path, format_args!("{count} tensors are too few for {layers} layers")))
            }
            _ => Ok(()),
        }
    }
}

/// The files that an index names.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let entries = read_json(index)?;
    let shards = entries.get("weight_map").and_then(|map| map.as_object());
    let shards = shards.ok_or_else(|| Error::file(index, "this is damaged: it has no weight_map"))?;
    let name = |shard: &serde_json::Value| match shard.as_str() {
        Some(name) if is_inside(name) => Ok(name.to_owned()),
        _ => Err(Error::file(index, format_args!("{shard} is not the name of a file beside it"))),
    };
    shards.values().map(name).collect()
}

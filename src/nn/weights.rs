//! A model's safetensors files, read straight into its parameters.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::state::{StateDict, match_names, tied_but_different};
use super::{Module, Visitor};
use crate::io::pieces::{self, Stored};
use crate::io::{self, Config};
use crate::{Error, Result};

/// Weights on disk, of which only the names and shapes have been read.
///
/// ```
/// # use tilegrad::{Device, io, nn::{Linear, Module, Weights}};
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
    /// The name of a model's weights in its folder.
    pub const FILE: &str = "model.safetensors";
    /// The name of the list of their shards, if they are in several files.
    pub const INDEX_FILE: &str = "model.safetensors.index.json";

    /// `path` is a safetensors file, or a folder with `model.safetensors` or with its shards and their index.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let folder = path.as_ref();
        let (whole, index) = (folder.join(Self::FILE), folder.join(Self::INDEX_FILE));
        let (path, files) = if !folder.is_dir() {
            (folder.to_owned(), vec![folder.to_owned()])
        } else if !whole.exists() && index.exists() {
            let shards = Self::shard_names(&index)?;
            (index, shards.iter().map(|name| io::path_within(folder, name)).collect::<Result<_>>()?)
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
        let params = Visitor::over(model).params;
        let blame = |message| Error::file(&self.path, message);
        for (param, names) in match_names(&params, &self.shapes().collect()).map_err(blame)? {
            let (tensor, like) = (&self.tensors[names[0]], param.value());
            for other in &names[1..] {
                if !tensor.equals(&self.tensors[*other])? {
                    return Err(blame(tied_but_different(names[0], other)));
                }
            }
            param.set(&tensor.load(like.dtype(), like.device())?)?;
        }
        Ok(())
    }

    /// The files that an index names.
    pub fn shard_names(index: impl AsRef<Path>) -> Result<BTreeSet<String>> {
        Ok(Config::load(index)?.need::<BTreeMap<String, String>>("weight_map")?.into_values().collect())
    }

    /// Writes tensors as `transformers` does, as the file `name` in `folder`, which is made if need be.
    pub fn save(folder: impl AsRef<Path>, name: &str, tensors: &StateDict) -> Result<()> {
        let metadata = BTreeMap::from([("format".into(), "pt".into())]);
        io::save_safetensors_with_metadata(io::path_to_write(folder, name)?, tensors, &metadata)
    }
}

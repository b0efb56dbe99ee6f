//! A model's safetensors or GGUF files, read straight into its parameters.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::state::{StateDict, match_names, tied_but_different};
use super::{Module, Visitor};
use crate::error::require;
use crate::io::pieces::{self, Stored};
use crate::io::{self, Config, Gguf, joined, nf4};
use crate::{Error, Format, Param, Result};

/// How a loaded matrix is stored: quantised or not, on the device or in host RAM. The default is an ordinary tensor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement {
    /// The format to quantise to. If its blocks do not divide the matrix's rows, [a finer one](Format::or_finer) is
    /// used, or else an ordinary tensor.
    pub format: Option<Format>,
    /// See [`Param::keep_on_host`].
    pub on_host: bool,
    /// Leaves a table frozen in its file, in its format there. An [`Embedding`](super::Embedding) reads the rows that it looks up.
    pub in_file: bool,
}

/// How [`Weights::join`] makes one tensor of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Join {
    /// Along a new first axis.
    Stacked,
    /// One after another, along this axis.
    Concatenated(usize),
    /// By turns, along this axis.
    Interleaved(usize),
}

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
    /// The file that errors name.
    path: PathBuf,
    tensors: BTreeMap<String, Stored>,
}

impl Weights {
    /// The name of a model's weights in its folder.
    pub const FILE: &str = "model.safetensors";
    /// The name of the list of their shards, if they are in several files.
    pub const INDEX_FILE: &str = "model.safetensors.index.json";

    /// `path` is a safetensors or GGUF file, or a folder with `model.safetensors` or with its shards and their index.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        if Gguf::is_gguf(&path) {
            return Self::of_gguf(&Gguf::open(path)?);
        }
        let folder = path.as_ref();
        let whole = folder.join(Self::FILE);
        let index = folder.join(Self::INDEX_FILE);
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
        let mut weights = Self::of(path, lists.into_iter().flatten())?;
        nf4::join(&mut weights.tensors)?;
        joined::join_mxfp4(&mut weights.tensors)?;
        Ok(weights)
    }

    /// Whether a folder has `model.safetensors`, or an index and all its shards.
    pub fn are_in(folder: impl AsRef<Path>) -> bool {
        let has = |name: &str| folder.as_ref().join(name).exists();
        has(Self::FILE)
            || Self::shard_names(folder.as_ref().join(Self::INDEX_FILE)).is_ok_and(|all| all.iter().all(|x| has(x)))
    }

    /// The weights of a GGUF file that is already open.
    pub fn of_gguf(file: &Gguf) -> Result<Self> {
        Self::of(file.metadata.path().to_owned(), file.tensors.iter().cloned())
    }

    /// What a file of `model` would hold, with each tensor in the given `format`. Only a dry run can load them.
    pub fn assumed(model: &(impl Module + ?Sized), format: impl Fn(&str, &Param) -> Format) -> Self {
        let assume = |(name, param): (String, Param)| {
            (name.clone(), Stored::assumed(&name, param.shape(), format(&name, &param)))
        };
        Self { path: PathBuf::new(), tensors: Visitor::over(model).params.into_iter().map(assume).collect() }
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

    /// Permutes a tensor's rows on load, or with `axis` 1 a matrix's columns. `order` has each one's index in the file.
    pub fn reorder(&mut self, name: &str, axis: usize, order: Vec<usize>) -> Result<()> {
        let Some(tensor) = self.tensors.get_mut(name) else { return Ok(()) };
        let row = tensor.shape.iter().skip(1).product::<usize>();
        let block = tensor.format().map_or(1, Format::block_len);
        let is_permutation = BTreeSet::from_iter(order.iter().copied()).into_iter().eq(0..order.len());
        let fits = is_permutation && !tensor.is_transposed && tensor.shape.get(axis) == Some(&order.len());
        match axis {
            0 if fits && row.is_multiple_of(block) && !order.is_empty() => tensor.row_order = Some(order),
            1 if fits && tensor.shape.len() == 2 => tensor.column_order = Some(order),
            _ => {
                let message = format!("the shape of {name} does not fit the model's heads");
                return Err(Error::file(&self.path, message));
            }
        }
        Ok(())
    }

    /// Applies `transform` to each element of a tensor as it is loaded.
    pub fn convert(&mut self, name: &str, transform: fn(f32) -> f32) {
        if let Some(tensor) = self.tensors.get_mut(name) {
            tensor.transform = Some(transform);
        }
    }

    /// Gives a tensor an axis of size 1 before its last.
    pub fn unsqueeze(&mut self, name: &str) {
        if let Some(tensor) = self.tensors.get_mut(name) {
            let last = tensor.shape.len().saturating_sub(1);
            tensor.shape.insert(last, 1);
        }
    }

    /// Transposes a matrix, or each of a stack, as it is loaded.
    pub fn transpose(&mut self, name: &str) {
        if let Some(tensor) = self.tensors.get_mut(name).filter(|tensor| (2..=3).contains(&tensor.shape.len())) {
            let rank = tensor.shape.len();
            tensor.shape.swap(rank - 2, rank - 1);
            tensor.is_transposed ^= true;
        }
    }

    /// Replaces some tensors of one shape with one that is called `name`. Along the first axis, the last may be shorter.
    pub fn join(&mut self, name: &str, parts: &[String], how: Join) -> Result<()> {
        let mut take = |part: &String| {
            self.tensors.remove(part).ok_or_else(|| Error::file(&self.path, format_args!("it has no {part}")))
        };
        let parts = parts.iter().map(&mut take).collect::<Result<Vec<_>>>()?;
        let mut shape = parts.first().map(|part| part.shape.clone()).unwrap_or_default();
        let (Join::Concatenated(axis) | Join::Interleaved(axis)) = how else {
            shape.insert(0, parts.len());
            return self.insert_joined(name, parts, shape, 1);
        };
        require!(in &self.path, axis < shape.len(), "the parts of {name} have no axis {axis}");
        shape[axis] = parts.iter().filter_map(|part| part.shape.get(axis)).sum();
        match how {
            Join::Interleaved(_) => self.insert_joined(name, parts, shape, axis + 1),
            _ => self.insert_joined(name, parts, shape, axis),
        }
    }

    /// [`join`](Self::join)s each two tensors whose names differ only in having one of the `parts`, and puts `whole` there.
    pub fn join_pairs(&mut self, whole: &str, [first, second]: [&str; 2], how: Join) -> Result<()> {
        for name in Vec::from_iter(self.tensors.keys().filter(|name| name.contains(first)).cloned()) {
            self.join(&name.replace(first, whole), &[name.clone(), name.replace(first, second)], how)?;
        }
        Ok(())
    }

    /// Joins the rows of `NAME.shard_0.weight`, `NAME.shard_1.weight` and so on into `NAME.weight`.
    pub fn join_shards(&mut self) -> Result<()> {
        let layers = self.tensors.keys().filter_map(|name| name.strip_suffix(".shard_0.weight"));
        for layer in Vec::from_iter(layers.map(str::to_owned)) {
            let names = (0..).map(|shard: usize| format!("{layer}.shard_{shard}.weight"));
            let shards = Vec::from_iter(names.take_while(|name| self.tensors.contains_key(name)));
            self.join(&format!("{layer}.weight"), &shards, Join::Concatenated(0))?;
        }
        Ok(())
    }

    /// Leaves out a vector of 64-bit integers that the model computes for itself. It is an error if the file has other `values`.
    pub fn remove_constant(&mut self, name: &str, values: &[i64]) -> Result<()> {
        let Some(tensor) = self.tensors.remove(name) else { return Ok(()) };
        let expected = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
        let agrees = tensor.shape == [values.len()] && tensor.bytes(0..values.len())? == expected;
        require!(in &self.path, agrees, "{name} is not what the config gives, which is {values:?}");
        Ok(())
    }

    /// The parts take turns, each with the elements of its axes from `first_axis` on.
    fn insert_joined(&mut self, name: &str, parts: Vec<Stored>, shape: Vec<usize>, first_axis: usize) -> Result<()> {
        let is_plain = |(place, part): (usize, &Stored)| {
            let may_be_shorter = first_axis == 0 && place + 1 == parts.len();
            let is_shorter = part.shape.get(1..) == parts[0].shape.get(1..) && part.shape < parts[0].shape;
            let fits = part.shape == parts[0].shape || (may_be_shorter && is_shorter);
            fits && !part.is_transposed && part.column_order.is_none()
        };
        let are_plain = !parts.is_empty() && parts.iter().enumerate().all(is_plain);
        require!(in &self.path, are_plain, "the parts of {name} differ in shape");
        let own = &parts[0].shape;
        let run = own[first_axis + own.len() - shape.len()..].iter().product();
        let earlier = self.tensors.insert(name.to_owned(), Stored::joined(name, parts, run, &shape)?);
        require!(in &self.path, earlier.is_none(), "it has {name} both whole and in parts");
        Ok(())
    }

    /// Each tensor's name and shape.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.iter().map(|(name, tensor)| (&**name, &*tensor.shape))
    }

    /// A CRC-32 of every tensor's bytes, which does not depend on how they are split among files.
    pub fn checksum(&self) -> Result<u32> {
        let mut checksum = flate2::Crc::new();
        for tensor in self.tensors.values() {
            tensor.add_to(&mut checksum)?;
        }
        Ok(checksum.sum())
    }

    /// The format that the file has a tensor in, if it has the tensor and that is of floats.
    pub fn format(&self, name: &str) -> Option<Format> {
        self.tensors.get(name)?.format()
    }

    /// Some rows of a matrix, or matrices of a stack, still in its [`format`](Self::format). Of the changes on load, only the order of rows applies.
    pub fn blocks(&self, name: &str, rows: Range<usize>) -> Result<Vec<u8>> {
        let lacking = || Error::file(&self.path, format_args!("it has no matrix {name} with the rows {rows:?}"));
        let tensor = self.tensors.get(name).ok_or_else(lacking)?;
        match tensor.file_shape()[..] {
            [all, ref rest @ ..] if !rest.is_empty() && !rows.is_empty() && rows.end <= all => {
                let each: usize = rest.iter().product();
                tensor.bytes(rows.start * each..rows.end * each)
            }
            _ => Err(lacking()),
        }
    }

    /// Fails unless the names and shapes are those of `model`. No weight is read.
    pub fn check_shapes(&self, model: &(impl Module + ?Sized)) -> Result<()> {
        let params = Visitor::over(model).params;
        match_names(&params, &self.shapes().collect()).map(drop).map_err(|message| Error::file(&self.path, message))
    }

    /// [`load_state_dict`](Module::load_state_dict) in little more memory than the model's own: each tensor goes a
    /// piece at a time into its parameter's dtype. Names and shapes are checked before anything changes, but a value
    /// that does not fit, or tied weights that differ, leave the model partly loaded.
    pub fn load_into(&self, model: &(impl Module + ?Sized)) -> Result<()> {
        self.load_placed(model, |_, _, _| Placement::default())
    }

    /// [`load_into`](Self::load_into), where `place` is asked about each matrix and each stack of experts, given its name, its parameter and its
    /// format in the file.
    pub fn load_placed(
        &self,
        model: &(impl Module + ?Sized),
        place: impl Fn(&str, &Param, Option<Format>) -> Placement,
    ) -> Result<()> {
        let Visitor { params, sites, .. } = Visitor::over(model);
        let stacks =
            BTreeSet::from_iter(sites.iter().filter(|site| site.experts().is_some()).map(|site| site.weight.id()));
        let blame = |message| Error::file(&self.path, message);
        for (param, names) in match_names(&params, &self.shapes().collect()).map_err(blame)? {
            let tensor = &self.tensors[names[0]];
            let device = param.device();
            for other in names[1..].iter().filter(|_| !device.is_dry_run()) {
                if !tensor.equals(&self.tensors[*other])? {
                    return Err(blame(tied_but_different(names[0], other)));
                }
            }
            let is_matrix = (param.shape().len() == 2 || stacks.contains(&param.id())) && param.dtype().is_float();
            let columns = tensor.file_shape().pop().unwrap_or(1);
            let Placement { format, on_host, in_file } =
                if is_matrix { place(names[0], param, tensor.format()) } else { Placement::default() };
            if in_file {
                param.set_packed(tensor.left_in_file(device)?);
                continue;
            }
            // Only a matrix in a format can stay in host RAM.
            let format = format.or(on_host.then(|| Format::of(param.dtype())));
            let format = format.map(|format| format.or_finer(columns));
            match format.filter(|format| format.suits(columns)) {
                Some(format) => param.set_packed(tensor.pack(format, device, on_host)?),
                None => param.set(&tensor.load(param.dtype(), device)?)?,
            }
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

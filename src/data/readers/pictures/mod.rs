//! Pictures in a folder for each class. Only their paths are held: a batch is decoded when it is asked for.

#[cfg(feature = "pictures")]
mod decode;
mod folders;
mod processor;

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

pub use folders::has_picture_name;
use folders::{Class, Search};

use crate::data::examples::{Source, Targets, zeros};
use crate::data::names::{folded, some_of};
use crate::data::split::{chosen, hold_out};
use crate::data::{Answer, Dataset, Examples, PredictionInputs, Preparation};
use crate::error::require;
use crate::models::{Interpolation, ResNetConfig};
use crate::setting::{IMAGE_SIZE, MIRROR, NO_AUGMENT};
use crate::{Device, Error, Result, Tensor};

#[cfg(not(feature = "pictures"))]
mod decode {
    use super::{Error, Path, PicturePreparation, Result};

    pub fn check(path: &Path, _: u64) -> Result<(usize, u32)> {
        Err(Error::file(path, "reading pictures needs tilegrad's `pictures` feature"))
    }

    pub fn prepare(path: &Path, _: &PicturePreparation, _: Option<[f64; 4]>, _: &mut [f32]) -> Result<()> {
        check(path, 0).map(drop)
    }
}

/// The side that a small network's pictures are scaled to, unless all are smaller.
const SMALL_SIZE: usize = 64;
const MAX_SIZE: usize = 4096;
/// A set of this many pixels is decoded in a few seconds, and so is decoded whole before training.
const CHECKED_PIXELS: u64 = 1 << 27;

/// The settings of [`Dataset::pictures`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PictureOptions {
    /// The side of the square that pictures are scaled to: by default a pretrained model's own, or else at most 64.
    pub image_size: Option<usize>,
    /// Train without random crops.
    pub no_augment: bool,
    /// Mirror half of the training pictures, where left and right make no difference to the class.
    pub mirror: bool,
}

/// How pictures become a network's inputs.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct PicturePreparation {
    /// Their names, in order.
    pub classes: Vec<String>,
    size: usize,
    /// The share of the shorter side that the central square takes.
    crop: f64,
    mean: [f64; 3],
    std: [f64; 3],
    augment: bool,
    /// A record of format 1 has neither, and its fingerprint covers the rest.
    #[serde(default = "always", skip_serializing_if = "Clone::clone")]
    mirror: bool,
    #[serde(default, skip_serializing_if = "is_bicubic")]
    interpolation: Interpolation,
    /// Whether the whole picture is squeezed into the square, and not its middle taken.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    squeezes: bool,
    /// Whether a picture that is not augmented is scaled whole and in one step, as `transformers` does it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    scales_whole: bool,
}

fn always() -> bool {
    true
}

fn is_bicubic(interpolation: &Interpolation) -> bool {
    *interpolation == Interpolation::Bicubic
}

impl From<&ResNetConfig> for PicturePreparation {
    fn from(config: &ResNetConfig) -> Self {
        let ResNetConfig { image_size: size, crop, mean, std, interpolation, .. } = *config;
        Self {
            classes: Vec::new(),
            size,
            crop,
            mean,
            std,
            augment: true,
            mirror: false,
            interpolation,
            squeezes: false,
            scales_whole: false,
        }
    }
}

impl PicturePreparation {
    /// Notes all this in a model's own configuration, for the programs that will load it.
    pub(crate) fn describe(&self, config: &mut ResNetConfig) {
        config.image_size = self.size;
        config.crop = self.crop;
        config.mean = self.mean;
        config.std = self.std;
        config.class_names = self.classes.clone();
        config.interpolation = self.interpolation;
    }
}

struct Pictures {
    paths: Vec<PathBuf>,
    recipe: PicturePreparation,
}

impl Source for Pictures {
    fn len(&self) -> usize {
        self.paths.len()
    }

    fn upload(&self, indices: &[usize], seed: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        let size = self.recipe.size;
        let seed = seed.filter(|_| self.recipe.augment);
        let mut values = zeros(indices.len(), 3 * size * size)?;
        let decoded = values.par_chunks_mut(3 * size * size).zip(indices).map(|(planes, &index)| {
            decode::prepare(&self.paths[index], &self.recipe, seed.map(|seed| draws(seed, index)), planes)
        });
        // Gathered first, so that the error is the first picture's and not the fastest thread's.
        decoded.collect::<Vec<_>>().into_iter().collect::<Result<()>>()?;
        Ok((Tensor::from_slice(&values, [indices.len(), 3, size, size], device)?, None))
    }
}

/// Numbers from 0 to 1 that depend on the epoch's seed and the picture alone, not on its batch or rank.
fn draws(seed: u64, index: usize) -> [f64; 4] {
    // SplitMix64's last step.
    let mix = |mut bits: u64| {
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    };
    let bits = mix(mix(seed).wrapping_add(index as u64 + 1));
    [0, 16, 32, 48].map(|shift| f64::from((bits >> shift) as u16) / 65_536.0)
}

/// The pictures under `root`. `base` is how the resumed run or the pretrained model prepares them.
pub fn load(root: &Path, options: &PictureOptions, base: Option<PicturePreparation>) -> Result<Dataset> {
    require!(in root, root.is_dir(), "give a folder that holds a folder of pictures for each class");
    let mut search = Search::default();
    let (train_root, test_root) = search.splits(root)?;
    let found = search.classes(&train_root)?;
    let classes: Vec<String> = found.iter().map(|class| class.name.clone()).collect();
    require!(
        in train_root, classes.len() >= 2,
        "there must be a folder of JPEG, PNG or WebP pictures for each of two or more classes, but there are {}; nor \
         is it a set of IDX files, with no such file as train-images-idx3-ubyte", classes.len()
    );
    let all = label(found, &classes)?;
    let given_test = label(test_root.map_or(Ok(Vec::new()), |folder| search.classes(&folder))?, &classes)?;
    let mut report = search.report();
    report.notes.push(format!("{} classes: {}", classes.len(), some_of(&classes)));
    let [train, test] = if given_test.is_empty() {
        report
            .notes
            .push("there are no classes under val/ or test/, so a fifth of each class is the validation set".into());
        hold_out(&all.iter().map(|(_, class)| *class).collect::<Vec<_>>(), root)?.map(|part| chosen(&all, &part))
    } else {
        [all, given_test]
    };

    let paths: Vec<&Path> = train.iter().chain(&test).map(|(path, _)| &**path).collect();
    let checks = paths.par_iter().map(|path| decode::check(path, CHECKED_PIXELS / paths.len() as u64));
    let checks = checks.collect::<Vec<_>>().into_iter().collect::<Result<Vec<_>>>()?;
    let checks = &checks[..train.len()];

    let size = checks.iter().map(|&(shorter_side, _)| shorter_side).max().unwrap_or(1).min(SMALL_SIZE);
    let plain = || PicturePreparation {
        classes: Vec::new(),
        size,
        crop: 1.0,
        mean: [0.5; 3],
        std: [0.25; 3],
        augment: true,
        mirror: false,
        interpolation: Interpolation::Bicubic,
        squeezes: false,
        scales_whole: false,
    };
    let mut recipe = PicturePreparation { classes, ..base.unwrap_or_else(plain) };
    recipe.size = options.image_size.unwrap_or(recipe.size);
    recipe.augment = recipe.augment && !options.no_augment;
    recipe.mirror = recipe.mirror || options.mirror;
    require!(recipe.augment || !options.mirror, "{MIRROR} cannot go with {NO_AUGMENT}");
    require!((1..=MAX_SIZE).contains(&recipe.size), "give {IMAGE_SIZE} from 1 to {MAX_SIZE}, not {}", recipe.size);

    let mut checksum = flate2::Crc::new();
    checksum.update(&serde_json::to_vec(&recipe).map_err(Error::job)?);
    for ((_, of_file), (_, class)) in checks.iter().zip(&train) {
        checksum.update([of_file.to_le_bytes(), class.to_le_bytes()].as_flattened());
    }
    let [train, test] = [train, test].map(|part| {
        let (paths, classes) = part.into_iter().unzip();
        examples(paths, Targets::Classes(classes), &recipe, checksum.sum())
    });
    Ok(Dataset { train, test, preparation: Preparation::Pictures(recipe), report })
}

fn examples(paths: Vec<PathBuf>, targets: Targets, recipe: &PicturePreparation, checksum: u32) -> Examples {
    Examples::new(Pictures { paths, recipe: recipe.clone() }, targets, &[3, recipe.size, recipe.size], checksum)
}

fn class_named(name: &str, classes: &[String]) -> Option<usize> {
    let exact = classes.binary_search_by(|class| class.as_str().cmp(name)).ok();
    exact.or_else(|| classes.iter().position(|class| folded(class) == folded(name)))
}

fn label(found: Vec<Class>, classes: &[String]) -> Result<Vec<(PathBuf, i32)>> {
    let mut labelled = Vec::new();
    for Class { name, folder, pictures } in found {
        let Some(class) = class_named(&name, classes) else {
            return Err(Error::file(
                folder,
                format_args!("no training pictures are of this class, only of {}", some_of(classes)),
            ));
        };
        labelled.extend(pictures.into_iter().map(|path| (path, class as i32)));
    }
    Ok(labelled)
}

/// The pictures that `paths` name or hold. One that was found in a class's folder has that class as its answer.
pub fn prediction_inputs(given: &[PathBuf], recipe: &PicturePreparation) -> Result<PredictionInputs> {
    let mut search = Search::default();
    let mut paths = Vec::new();
    let mut answers = Vec::new();
    let mut notes = Vec::new();
    for path in given {
        if !path.is_dir() {
            paths.push(path.clone());
            answers.push(None);
            continue;
        }
        let test_root = Search::default().splits(path).map_or(None, |(_, test)| test);
        notes.extend(test_root.iter().map(|folder| format!("the pictures are those of {}", folder.display())));
        let root = test_root.as_ref().unwrap_or(path);
        let found = search.pictures(root)?;
        require!(in root, !found.is_empty(), "the folder holds no JPEG, PNG or WebP pictures");
        for picture in found {
            let folder = picture.parent().and_then(|parent| parent.strip_prefix(root).ok()?.iter().next());
            let class = folder.and_then(|name| class_named(&name.to_string_lossy(), &recipe.classes));
            answers.push(class.map(|class| Answer::Class(recipe.classes[class].clone())));
            paths.push(picture);
        }
    }
    notes.extend(search.report().into_notes());
    let names = paths.iter().map(|path| path.display().to_string()).collect();
    Ok(PredictionInputs {
        examples: examples(paths, Targets::None, recipe, 0),
        source: given[0].clone(),
        names,
        answers,
        notes,
    })
}

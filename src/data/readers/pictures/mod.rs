//! Images in a folder for each class. Only their paths are held: a batch is decoded when it is asked for.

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
use crate::data::readers::names::folded;
use crate::data::report::some_of;
use crate::data::split::{TrainValidation, select, stratified_split};
use crate::data::{Answer, Dataset, Examples, PredictionInputs, Preparation};
use crate::error::require;
use crate::models::{Interpolation, ResNetConfig};
use crate::setting::{IMAGE_SIZE, MIRROR, NO_AUGMENT};
use crate::{Device, Error, Result, Tensor};

#[cfg(not(feature = "pictures"))]
mod decode {
    use super::{Augmentation, Error, ImageSummary, Path, PicturePreparation, Result};

    pub fn check(path: &Path, _: u64) -> Result<ImageSummary> {
        Err(Error::file(path, "reading images needs tilegrad's `pictures` feature"))
    }

    pub fn prepare(path: &Path, _: &PicturePreparation, _: Option<Augmentation>, _: &mut [f32]) -> Result<()> {
        check(path, 0).map(drop)
    }
}

/// The side that a small network's images are resized to, unless all are smaller.
const SMALL_SIZE: usize = 64;
const MAX_SIZE: usize = 4096;
/// A set of this many pixels is decoded in a few seconds, and so is decoded whole before training.
const CHECKED_PIXELS: u64 = 1 << 27;

/// The settings of [`Dataset::pictures`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PictureOptions {
    /// The side of the square that images are resized to: by default a pretrained model's own, or else at most 64.
    pub image_size: Option<usize>,
    /// Train without random crops.
    pub no_augment: bool,
    /// Mirror half of the training images, where left and right make no difference to the class.
    pub mirror: bool,
}

/// How images are resized, cropped, normalised and augmented to become a network's inputs.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct PicturePreparation {
    /// The class names, in order.
    pub classes: Vec<String>,
    size: usize,
    /// The share of the shorter side that the centre crop takes.
    crop: f64,
    mean: [f64; 3],
    std: [f64; 3],
    augment: bool,
    /// Checkpoint format 1 lacks this field and those below. They are omitted at their defaults, so that its
    /// fingerprints still match.
    #[serde(default = "always", skip_serializing_if = "Clone::clone")]
    mirror: bool,
    #[serde(default, skip_serializing_if = "is_bicubic")]
    interpolation: Interpolation,
    /// Whether the whole image is resized to a square, without keeping its aspect ratio.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    squeezes: bool,
    /// Whether an image that is not augmented is resized in one step before it is cropped, as `transformers` does it.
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
    /// Writes the preprocessing into a ResNet's configuration, for the programs that will load it.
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
    preparation: PicturePreparation,
}

impl Source for Pictures {
    fn len(&self) -> usize {
        self.paths.len()
    }

    fn upload(&self, indices: &[usize], seed: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        let size = self.preparation.size;
        let seed = seed.filter(|_| self.preparation.augment);
        let mut values = zeros(indices.len(), 3 * size * size)?;
        let decoded = values.par_chunks_mut(3 * size * size).zip(indices).map(|(planes, &index)| {
            let augmentation = seed.map(|seed| Augmentation::draw(seed, index));
            decode::prepare(&self.paths[index], &self.preparation, augmentation, planes)
        });
        // Collected first, so that the error is the first image's and not the fastest thread's.
        decoded.collect::<Vec<_>>().into_iter().collect::<Result<()>>()?;
        Ok((Tensor::from_slice(&values, [indices.len(), 3, size, size], device)?, None))
    }
}

/// What checking an image file finds.
struct ImageSummary {
    shorter_side: usize,
    checksum: u32,
}

/// The random numbers, each from 0 to 1, that pick an image's crop and whether it is mirrored.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "pictures"), expect(dead_code, reason = "only the decoder reads the fields"))]
struct Augmentation {
    size: f64,
    left: f64,
    top: f64,
    flip: f64,
}

impl Augmentation {
    /// Depends only on the epoch's seed and the image's index, not on its batch or rank.
    fn draw(seed: u64, index: usize) -> Self {
        // SplitMix64's last step.
        let mix = |mut bits: u64| {
            bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            bits ^ (bits >> 31)
        };
        let bits = mix(mix(seed).wrapping_add(index as u64 + 1));
        let uniform = |shift: u32| f64::from((bits >> shift) as u16) / 65_536.0;
        Self { size: uniform(0), left: uniform(16), top: uniform(32), flip: uniform(48) }
    }
}

/// Reads the images under `root`. `base` is how the resumed run or the pretrained model prepares them.
pub fn load(root: &Path, options: &PictureOptions, base: Option<PicturePreparation>) -> Result<Dataset> {
    require!(in root, root.is_dir(), "give a folder that holds a folder of images for each class");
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
    let found_test = match test_root {
        Some(folder) => search.classes(&folder)?,
        None => Vec::new(),
    };
    let given_test = label(found_test, &classes)?;
    let mut report = search.report();
    report.notes.push(format!("{} classes: {}", classes.len(), some_of(&classes)));
    let TrainValidation { train, validation: test } = if given_test.is_empty() {
        let note = "there are no classes under val/ or test/, so a fifth of each class is the validation set";
        report.notes.push(note.into());
        let labels: Vec<i32> = all.iter().map(|(_, class)| *class).collect();
        stratified_split(&labels, root)?.map(|indices| select(&all, indices))
    } else {
        TrainValidation { train: all, validation: given_test }
    };

    let paths: Vec<&Path> = train.iter().chain(&test).map(|(path, _)| &**path).collect();
    let checks = paths.par_iter().map(|path| decode::check(path, CHECKED_PIXELS / paths.len() as u64));
    let checks = checks.collect::<Vec<_>>().into_iter().collect::<Result<Vec<_>>>()?;
    let checks = &checks[..train.len()];

    let size = checks.iter().map(|image| image.shorter_side).max().unwrap_or(1).min(SMALL_SIZE);
    let from_scratch = || PicturePreparation {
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
    let mut preparation = PicturePreparation { classes, ..base.unwrap_or_else(from_scratch) };
    preparation.size = options.image_size.unwrap_or(preparation.size);
    preparation.augment = preparation.augment && !options.no_augment;
    preparation.mirror = preparation.mirror || options.mirror;
    require!(preparation.augment || !options.mirror, "{MIRROR} cannot go with {NO_AUGMENT}");
    require!(
        (1..=MAX_SIZE).contains(&preparation.size),
        "give {IMAGE_SIZE} from 1 to {MAX_SIZE}, not {}",
        preparation.size
    );

    let mut checksum = flate2::Crc::new();
    checksum.update(&serde_json::to_vec(&preparation).map_err(Error::job)?);
    for (image, (_, class)) in checks.iter().zip(&train) {
        checksum.update([image.checksum.to_le_bytes(), class.to_le_bytes()].as_flattened());
    }
    let [train, test] = [train, test].map(|part| {
        let (paths, classes) = part.into_iter().unzip();
        examples(paths, Targets::Classes(classes), &preparation, checksum.sum())
    });
    Ok(Dataset { train, test, preparation: Preparation::Pictures(preparation), report })
}

fn examples(paths: Vec<PathBuf>, targets: Targets, preparation: &PicturePreparation, checksum: u32) -> Examples {
    let shape = [3, preparation.size, preparation.size];
    Examples::new(Pictures { paths, preparation: preparation.clone() }, targets, &shape, checksum)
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
                format_args!("no training images are of this class, only of {}", some_of(classes)),
            ));
        };
        labelled.extend(pictures.into_iter().map(|path| (path, class as i32)));
    }
    Ok(labelled)
}

/// The images that the `given` paths name or hold. One that was found in a class's folder has that class as its answer.
pub fn prediction_inputs(given: &[PathBuf], preparation: &PicturePreparation) -> Result<PredictionInputs> {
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
        if let Some(folder) = &test_root {
            notes.push(format!("the images are those of {}", folder.display()));
        }
        let root = test_root.as_ref().unwrap_or(path);
        let found = search.pictures(root)?;
        require!(in root, !found.is_empty(), "the folder holds no JPEG, PNG or WebP images");
        for picture in found {
            let folder = picture.parent().and_then(|parent| parent.strip_prefix(root).ok()?.iter().next());
            let class = folder.and_then(|name| class_named(&name.to_string_lossy(), &preparation.classes));
            answers.push(class.map(|class| Answer::Class(preparation.classes[class].clone())));
            paths.push(picture);
        }
    }
    notes.extend(search.report().into_notes());
    let names = paths.iter().map(|path| path.display().to_string()).collect();
    Ok(PredictionInputs {
        examples: examples(paths, Targets::None, preparation, 0),
        source: given[0].clone(),
        names,
        answers,
        notes,
    })
}

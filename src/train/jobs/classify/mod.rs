//! The job of `tilegrad train`: a backbone that reads the examples, and a head for their targets.

mod backbone;
mod confusion;
mod encoder;
mod head;
mod input;
mod prediction;
mod resnet;
mod small;
mod task;
mod trained;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use backbone::{Backbone, Blueprint, Tuning};
pub use confusion::Confusion;
use encoder::{EncoderBackbone, Preprocessor};
use head::Head;
use input::Input;
pub use prediction::{Prediction, PredictionScore};
use resnet::ResNetBackbone;
use small::Small;
use task::Supervised;
pub use trained::Trained;

use super::adapters::LoraSettings;
use super::dataset::TaskData;
use super::subject::{NetworkSpec, Subject, preparation_of};
use crate::data::{DataKind, DataSource, PictureOptions, Records, TableOptions};
use crate::error::require;
use crate::io::Config;
use crate::models::{Outputs, Repo, ResNetConfig};
use crate::setting::{DATA, MODEL};
use crate::train::{Job, Settings, Setup};
use crate::{Device, Format, Result};

/// Trains a model to give the class of an image, a text, a row or an array, or a quantity. Give a
/// [`Trainer`](crate::train::Trainer) a reference to it.
#[derive(Clone, Debug, Default)]
pub struct Classify {
    /// A folder with a folder of images for each class, a table as [`DataFiles::find`](crate::data::DataFiles::find) takes it, a folder of IDX files or an `.npz`.
    /// By default it is the built-in digits.
    pub data: Option<PathBuf>,
    /// More files of that table.
    pub more_data: Vec<PathBuf>,
    /// The rows of a table, from memory, in place of `data`.
    pub records: Option<Records>,
    /// `mlp`, `cnn`, or a pretrained ResNet, ViT, DINOv2 or text encoder by its name on the hub or its folder. By
    /// default images get `cnn`, and the rest `mlp`.
    pub model: Option<String>,
    /// Freeze a pretrained backbone, and train only its new head.
    pub freeze: bool,
    /// Train only a pretrained transformer's new head, and LoRA adapters of this rank, which are merged in at the end.
    pub lora: Option<usize>,
    /// The adapters are scaled by this over their rank. By default it is twice the rank.
    pub lora_alpha: Option<f64>,
    /// The layers to adapt: by default the blocks' linear layers.
    pub lora_targets: Vec<String>,
    /// The dropout on the adapters' inputs: by default none.
    pub lora_dropout: Option<f64>,
    /// Quantise a transformer's frozen matrices to this.
    pub quantize: Option<Format>,
    /// The options for images.
    pub pictures: PictureOptions,
    /// The options for a table.
    pub table: TableOptions,
}

impl Classify {
    fn input(&self) -> Input<'_> {
        let source = self.records.as_ref().map(DataSource::Records).or(self.data.as_deref().map(DataSource::Path));
        Input { source, pictures: &self.pictures, table: &self.table }
    }

    /// The backbone that is asked for, or else the resumed run's, or else the usual one for the data.
    fn backbone(&self, saved: Option<&NetworkSpec>, kind: DataKind, setup: &mut Setup) -> Result<Box<dyn Backbone>> {
        let name = self.model.as_deref().or(match saved {
            Some(NetworkSpec::Mlp) => Some("mlp"),
            Some(NetworkSpec::Cnn) => Some("cnn"),
            Some(NetworkSpec::Encoder(encoder)) => Some(&encoder.model),
            _ => None,
        });
        if let (None, Some(NetworkSpec::ResNet { architecture, .. })) = (name, saved) {
            return Ok(Box::new(ResNetBackbone::saved(architecture)));
        }
        if let Some(small) = Small::choose(name, kind) {
            return Ok(Box::new(small));
        }
        // A model that is not supported is refused before its weights are fetched.
        let name = name.unwrap_or_default().to_owned();
        let mut repo = setup.open(&name)?;
        Ok(if is_from_timm(&mut repo)? {
            let config = ResNetConfig::load(repo.file(Config::FILE)?.with_file_name(""))?;
            Box::new(ResNetBackbone { name: Some(name), config })
        } else {
            Box::new(EncoderBackbone { preprocessor: Preprocessor::fetch(&mut repo, Outputs::None)?, name })
        })
    }

    /// The tuning that is asked for, with the resumed run's choices where none is given.
    fn tuning(&self, saved: Option<&NetworkSpec>) -> Result<Tuning> {
        let saved = match saved {
            Some(NetworkSpec::ResNet { frozen, .. }) => Tuning { freeze: *frozen, ..Tuning::default() },
            Some(NetworkSpec::Encoder(encoder)) => {
                Tuning { freeze: encoder.frozen, lora: encoder.lora(), quantize: encoder.quantize }
            }
            _ => Tuning::default(),
        };
        let lora = LoraSettings {
            rank: self.lora,
            alpha: self.lora_alpha,
            targets: self.lora_targets.clone(),
            dropout: self.lora_dropout,
        };
        Ok(Tuning {
            freeze: self.freeze || saved.freeze,
            lora: lora.over(saved.lora)?,
            quantize: self.quantize.or(saved.quantize),
        })
    }
}

fn is_from_timm(repo: &mut Repo) -> Result<bool> {
    Ok(Config::load(repo.file(Config::FILE)?)?.entries.contains_key("architecture"))
}

impl Job for &Classify {
    type Task = Supervised;

    fn defaults(&self, _: &Device) -> Result<Settings> {
        let input = self.input();
        let kind = input.kind()?;
        if let Some(small) = Small::choose(self.model.as_deref(), kind) {
            return Ok(small.defaults(&input, kind));
        }
        let name = self.model.as_deref().unwrap_or_default();
        require!(
            name.contains('/') || Path::new(name).is_dir(),
            "{MODEL} must be mlp, cnn, a folder, or a name on the hub such as timm/resnet18.a1_in1k"
        );
        require!(
            kind != DataKind::Arrays,
            "a pretrained {MODEL} is for a folder of images or a table of texts in {DATA}"
        );
        let tuning = self.tuning(None)?;
        let is_a_resnet = is_from_timm(&mut Repo::open(name)?)?;
        Ok(if is_a_resnet { ResNetBackbone::defaults(&tuning) } else { EncoderBackbone::defaults(&tuning) })
    }

    fn task(self, setup: &mut Setup) -> Result<Supervised> {
        let saved = match setup.resumed.and_then(Subject::of) {
            Some(Subject::Classifier(classifier)) => Some(classifier.network),
            _ => None,
        };
        let input = self.input();
        let kind = input.kind()?;
        let tuning = self.tuning(saved.as_ref())?;
        let backbone = self.backbone(saved.as_ref(), kind, setup)?;
        backbone.check(kind, &tuning)?;
        require!(
            kind == DataKind::Table || self.more_data.is_empty(),
            "only a table can be in several files of {DATA}"
        );
        let is_in_files = kind == DataKind::Table && self.records.is_none();
        let files = self
            .data
            .as_ref()
            .filter(|_| is_in_files)
            .map(|first| setup.data_files(first, &self.more_data))
            .transpose()?;
        let input = Input { source: files.as_ref().map(DataSource::Files).or(input.source), ..input };
        let dataset = backbone.read(&input, setup.resumed.and_then(preparation_of))?;
        // A longer validation example needs no gradient, and goes in a smaller batch.
        let longest = dataset.train.longest();
        let data = Arc::new(TaskData::new(dataset, longest)?);
        let source = backbone.pretrained().map(|name| setup.open(name)?.weights()).transpose()?;

        let head = Head::new(&data.dataset.preparation, data.dataset.classes());
        let blueprint = Blueprint {
            head: &head,
            shape: data.dataset.train.shape(),
            preparation: &data.dataset.preparation,
            tuning: &tuning,
            weights: source.as_deref(),
        };
        let activations = setup.settings.precision.dtype();
        let build = |device: &Device| {
            Ok(Supervised {
                network: backbone.build(&blueprint, device)?,
                head: head.clone(),
                data: data.clone(),
                trains_only_the_head: tuning.freeze,
                can_split_batches: backbone.plans_memory(),
                activations,
                source: source.clone(),
                base_model: backbone.pretrained().map(Into::into),
            })
        };
        if backbone.plans_memory() { setup.fit(|device, _| build(device)) } else { build(setup.device) }
    }
}

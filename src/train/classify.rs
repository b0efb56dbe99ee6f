//! The job of `tilegrad train`.

use std::path::{Path, PathBuf};

use super::classifier::{Classifier, Layers, Network};
use super::{Decay, Job, Keep, Method, Settings, Setup, Subject, Task};
use crate::data::{self, Dataset, Form, PictureOptions, Preparation, TableOptions};
use crate::error::require;
use crate::io::Config;
use crate::models::{Encoder, ResNet, ResNetConfig};
use crate::nn::{Module, Weights};
use crate::{DType, Device, Error, Format, Result, Tensor};

/// A ResNet halves a picture five times. At this size or less, one picture leaves batch norm a single value.
const RESNET_STRIDE: usize = 32;

/// Trains a model to give the class of a picture, a row or an array, or a row's quantity.
#[derive(Clone, Debug, Default)]
pub struct Classify {
    /// A folder with a folder of pictures for each class, a CSV table, a folder of IDX files or an `.npz`.
    /// By default it is the built-in digits.
    pub data: Option<PathBuf>,
    /// `mlp`, `cnn`, or a pretrained ResNet, ViT, DINOv2 or encoder of texts by its name on the hub or its folder. By default pictures get `cnn`, and
    /// the rest `mlp`.
    pub model: Option<String>,
    /// Train only a pretrained model's new head.
    pub freeze: bool,
    /// Train only a pretrained transformer's new head, and adapters of this rank. They are merged in at the end.
    pub lora: Option<usize>,
    /// Round such a model's frozen matrices to this.
    pub quantize: Option<Format>,
    /// For pictures.
    pub pictures: PictureOptions,
    /// For a table.
    pub table: TableOptions,
}

struct Supervised {
    classifier: Classifier,
    layers: Layers,
    /// The folder of a pretrained model.
    source: Option<PathBuf>,
    data: Dataset,
}

impl Classify {
    fn pretrained(&self) -> Option<&str> {
        self.model.as_deref().filter(|name| !["mlp", "cnn"].contains(name))
    }

    /// That which is asked for, with the resumed run's choices where none is given.
    #[cfg(feature = "hub")]
    fn encoder(&self, earlier: Option<&Network>) -> Result<Option<Network>> {
        let (name, frozen, lora, quantize) = match earlier {
            Some(Network::Encoder { model, frozen, lora, quantize, .. }) => (Some(&**model), *frozen, *lora, *quantize),
            _ => (None, false, None, None),
        };
        let Some(name) = self.pretrained().or(name.filter(|_| self.model.is_none())) else { return Ok(None) };
        let frozen = self.freeze || frozen;
        let lora = self.lora.or(lora);
        let quantize = self.quantize.or(quantize);
        // The run may be resumed from another folder.
        let model = Path::new(name).canonicalize().map_or(name.to_owned(), |path| path.to_string_lossy().into_owned());
        Ok(encoder_reads_pictures(name)?.map(|_| Network::Encoder { model, frozen, lora, quantize, base: 0 }))
    }

    fn form(&self) -> Result<Form> {
        let Some(path) = &self.data else { return Ok(Form::Arrays) };
        let is_named_as_arrays = path.is_dir() || path.extension().is_some_and(|extension| extension == "npz");
        Ok(match Form::of(path)? {
            // A table may have any other name.
            Form::Arrays if self.table.target.is_some() && !is_named_as_arrays => Form::Table,
            form => form,
        })
    }

    fn dataset(&self, resumed: Option<&Preparation>, pretrained: Option<&ResNetConfig>) -> Result<Dataset> {
        let Some(path) = &self.data else { return Ok(Dataset::digits()) };
        match (resumed.cloned(), self.form()?) {
            (Some(Preparation::Table(saved)), _) => data::load_table(path, &self.table, Some(saved)),
            (_, Form::Table) => data::load_table(path, &self.table, None),
            (Some(Preparation::Pictures(saved)), _) => data::load_pictures(path, &self.pictures, Some(saved)),
            (_, Form::Pictures) => data::load_pictures(path, &self.pictures, pretrained.map(Into::into)),
            (_, Form::Arrays) => Dataset::load(path),
        }
    }
}

impl Job for Classify {
    fn defaults(&self, _: &Device) -> Result<Settings> {
        let form = self.form()?;
        let pretrained = self.pretrained().is_some();
        let is_a_name = |name: &str| name.contains('/') || Path::new(name).is_dir();
        require!(
            self.pretrained().is_none_or(is_a_name),
            "--model must be mlp, cnn, a folder, or a name on the hub such as timm/resnet18.a1_in1k"
        );
        require!(
            form == Form::Table || self.table == TableOptions::default(),
            "--target and its like are for a table in --data"
        );
        require!(
            form == Form::Pictures || self.pictures == PictureOptions::default(),
            "--image-size, --mirror and --no-augment are for a folder of pictures in --data"
        );
        require!(
            form != Form::Arrays || !pretrained,
            "a pretrained --model is for a folder of pictures or a table of texts in --data"
        );
        let reads_pictures = self.pretrained().map(encoder_reads_pictures).transpose()?.flatten();
        match (form, reads_pictures) {
            (Form::Table, Some(false)) | (Form::Pictures, Some(true)) => {
                let lr = if self.freeze {
                    2e-3
                } else if self.lora.is_some() {
                    5e-4
                } else {
                    5e-5
                };
                let usual = Settings { epochs: Some(3), batch: 16, keep: Keep::Best, clip: 1.0, ..Settings::default() };
                return Ok(Settings { lr, optimizer: Method::AdamW, schedule: Decay::Cosine, ..usual });
            }
            (Form::Pictures, Some(false)) => {
                return Err(Error::job("this --model reads texts; give a table in --data, with --text"));
            }
            _ => require!(
                form == Form::Pictures || !pretrained,
                "this pretrained --model is for a folder of pictures in --data"
            ),
        }
        let on_arrays = if self.data.is_some() { 3 } else { 30 };
        let (epochs, batch, lr) = match form {
            Form::Pictures if pretrained => (3, 32, if self.freeze { 3e-3 } else { 3e-4 }),
            Form::Pictures => (10, 32, 1e-3),
            Form::Table => (30, 32, 2e-3),
            Form::Arrays if self.model.as_deref() == Some("cnn") => (on_arrays, 64, 2e-3),
            Form::Arrays => (on_arrays, 128, 1e-3),
        };
        let keep = if form == Form::Arrays { Keep::Last } else { Keep::Best };
        Ok(Settings { epochs: Some(epochs), batch, lr, keep, ..Settings::default() })
    }

    fn task(&self, mut setup: Setup) -> Result<Box<dyn Task + '_>> {
        let Setup { device, resumed, .. } = setup;
        let earlier = match resumed.map(|record| &record.subject) {
            Some(Subject::Classifier(classifier)) => Some(classifier.network.clone()),
            _ => None,
        };
        #[cfg(feature = "hub")]
        if let Some(network) = self.encoder(earlier.as_ref())? {
            let path = self.data.as_ref().ok_or_else(|| Error::job("give the run's own --data"))?;
            return Ok(Box::new(super::encoder::Tuned::new(network, path, (&self.table, &self.pictures), &mut setup)?));
        }
        require!(
            self.table.text.is_none(),
            "--text needs a pretrained --model, such as distilbert/distilbert-base-uncased"
        );
        require!(
            self.lora.is_none() && self.quantize.is_none(),
            "--lora and --quantize are for a pretrained transformer in --model"
        );
        let frozen = self.freeze || matches!(earlier, Some(Network::ResNet { frozen: true, .. }));
        let source = self.pretrained().map(|name| resnet_folder(name, &mut setup)).transpose()?;
        let config = source.as_ref().map(ResNetConfig::load).transpose()?;
        let network = match (&config, self.model.as_deref(), earlier) {
            (Some(config), ..) => Network::ResNet { architecture: config.architecture.clone(), frozen },
            (_, None, Some(Network::ResNet { architecture, .. })) => Network::ResNet { architecture, frozen },
            (_, None, Some(network)) => network,
            (_, name, _) if name.map_or(self.form()? == Form::Pictures, |name| name == "cnn") => Network::Cnn,
            _ => Network::Mlp,
        };
        require!(!self.freeze || matches!(network, Network::ResNet { .. }), "--freeze is for a pretrained --model");

        let data = self.dataset(resumed.map(|record| &record.preparation), config.as_ref())?;
        let classifier = Classifier { network, shape: data.train.shape().to_vec(), outputs: data.classes().max(1) };
        if let (Network::ResNet { frozen: false, .. }, [.., side]) = (&classifier.network, &classifier.shape[..]) {
            let least = RESNET_STRIDE + 1;
            require!(
                *side >= least,
                "without --freeze, a ResNet needs pictures and an --image-size of {least} or more"
            );
        }
        let weights = source.as_ref().map(|folder| ResNet::load(folder, device)).transpose()?;
        Ok(Box::new(Supervised {
            layers: classifier.build(&data.preparation, weights, device)?,
            classifier,
            source,
            data,
        }))
    }
}

/// `None` if it is one of `timm`'s models, which are no encoders.
fn encoder_reads_pictures(name: &str) -> Result<Option<bool>> {
    #[cfg(feature = "hub")]
    let config = Config::load(crate::models::Repo::open(name)?.file("config.json")?)?;
    #[cfg(not(feature = "hub"))]
    let config = Config::load(Path::new(name).join("config.json"))?;
    (!config.entries.contains_key("architecture")).then(|| Encoder::reads_pictures(&config)).transpose()
}

#[cfg(feature = "hub")]
fn resnet_folder(name: &str, setup: &mut Setup) -> Result<PathBuf> {
    let mut repo = setup.open(name)?;
    // Another architecture is refused before its weights are fetched.
    ResNetConfig::load(repo.file("config.json")?.with_file_name(""))?;
    repo.weights()
}

#[cfg(not(feature = "hub"))]
fn resnet_folder(name: &str, _: &mut Setup) -> Result<PathBuf> {
    Ok(name.into())
}

impl Task for Supervised {
    fn subject(&self) -> Subject {
        Subject::Classifier(self.classifier.clone())
    }

    fn data(&self) -> &Dataset {
        &self.data
    }

    /// The rest of a frozen model stays in evaluation, so that its batch norms keep their statistics.
    fn model(&self) -> &dyn Module {
        match (&self.layers, &self.classifier.network) {
            (Layers::ResNet(model), Network::ResNet { frozen: true, .. }) => model.head(),
            _ => self.layers.all(),
        }
    }

    fn saved(&self) -> &dyn Module {
        self.layers.all()
    }

    fn source(&self) -> Option<&Path> {
        self.source.as_deref()
    }

    fn outputs(&self, inputs: &Tensor, dtype: DType) -> Result<Tensor> {
        self.layers.all().forward(&inputs.cast(dtype)?)
    }

    fn files(&self) -> Vec<&str> {
        if let Layers::Small(_) = self.layers { vec![Weights::FILE] } else { vec![Weights::FILE, "config.json"] }
    }

    fn export(&self, folder: &Path) -> Result<()> {
        match &self.layers {
            Layers::Small(layers) => Weights::save(folder, Weights::FILE, &layers.state_dict()),
            Layers::ResNet(model) => model.save(folder),
            Layers::Encoder(model) => model.save(folder),
        }
    }
}

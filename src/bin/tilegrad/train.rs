//! `tilegrad train`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::Value;
use tilegrad::data::Dataset;
use tilegrad::models::{ResNet, ResNetConfig};
use tilegrad::nn::Module;
use tilegrad::{DType, Device, Tensor, io};

use crate::classifier::{Classifier, Kind, Network};
use crate::inputs::{Data, Form, Labelled, Recipe, pictures, table};
use crate::pretrained;
use crate::training::{self, Identity, Objective, Settings, Setup, Split, Task, TrainingArgs};

/// A ResNet halves a picture five times. At this size or less, one picture leaves batch norm a single value.
const RESNET_STRIDE: usize = 32;

/// Train a model on pictures, a table or arrays
///
/// The defaults are Adam at a constant rate, seed 0 and f32. Arrays get 3 epochs (30 on the built-in digits) at 1e-3 in
/// batches of 128, or 2e-3 and 64 for the cnn. The rest have batches of 32: pictures get 10 epochs at 1e-3, a table 30
/// at 2e-3, and a pretrained model 3 at 3e-4, or at 3e-3 with --freeze.
#[derive(clap::Args)]
pub struct Args {
    /// A folder with a folder of pictures for each class, a CSV table, a folder of IDX files named as MNIST's, or an
    /// .npz with x_train, y_train, x_test and y_test [default: the built-in 8×8 digits]
    #[arg(long, value_name = "DIR|FILE.csv|FILE.npz")]
    data: Option<PathBuf>,
    /// A small network that is sized from the data, or a pretrained ResNet such as timm/resnet18.a1_in1k
    /// [default: cnn for pictures, else mlp]
    #[arg(long, value_name = "mlp|cnn|NAME|DIR", value_parser = parse_model)]
    model: Option<Model>,
    /// Train only a pretrained model's new head
    #[arg(long)]
    freeze: bool,
    #[command(flatten)]
    pictures: pictures::Options,
    #[command(flatten)]
    table: table::Options,
    #[command(flatten)]
    training: TrainingArgs,
}

#[derive(Clone, PartialEq)]
enum Model {
    Small(Kind),
    Pretrained(String),
}

fn parse_model(text: &str) -> Result<Model, &'static str> {
    match text {
        "mlp" => Ok(Model::Small(Kind::Mlp)),
        "cnn" => Ok(Model::Small(Kind::Cnn)),
        _ if text.contains('/') || Path::new(text).is_dir() => Ok(Model::Pretrained(text.to_owned())),
        _ => Err("expected mlp, cnn, a folder, or a name on the hub such as timm/resnet18.a1_in1k"),
    }
}

struct Supervised {
    classifier: Classifier,
    network: Network,
    /// The folder of a pretrained model.
    source: Option<PathBuf>,
    data: Data,
    device: Device,
}

pub fn run(args: &Args) -> Result<()> {
    let form = match args.data.as_deref().map(Form::of).transpose()? {
        Some(Form::Arrays) if args.table.target.is_some() && !args.data.iter().any(|path| is_arrays(path)) => {
            Form::Table
        }
        form => form.unwrap_or(Form::Arrays),
    };
    ensure!(form == Form::Table || !args.table.any_given(), "--target and its like are for a table in --data");
    let pretrained = matches!(args.model, Some(Model::Pretrained(_)));
    ensure!(
        form == Form::Pictures || !(pretrained || args.pictures.any_given()),
        "a pretrained --model, --image-size and --no-augment are for a folder of pictures in --data"
    );
    let (epochs, batch, lr) = match form {
        Form::Pictures if pretrained => (3, 32, if args.freeze { 3e-3 } else { 3e-4 }),
        Form::Pictures => (10, 32, 1e-3),
        Form::Table => (30, 32, 2e-3),
        Form::Arrays => {
            let epochs = if args.data.is_some() { 3 } else { 30 };
            if args.model == Some(Model::Small(Kind::Cnn)) { (epochs, 64, 2e-3) } else { (epochs, 128, 1e-3) }
        }
    };
    let defaults = Settings { epochs: Some(epochs), batch, lr, ..Settings::default() };
    training::run(&args.training, defaults, |setup| Supervised::new(args, form, &setup))
}

/// A table may have any other name.
fn is_arrays(path: &Path) -> bool {
    path.is_dir() || path.extension().is_some_and(|extension| extension == "npz")
}

impl Supervised {
    fn new(args: &Args, form: Form, setup: &Setup) -> Result<Self> {
        let resumed = setup.resumed.map(Classifier::from_identity).transpose()?.map(|classifier| classifier.kind);
        let frozen = args.freeze || matches!(resumed, Some(Kind::ResNet { frozen: true, .. }));
        let (kind, pretrained) = match &args.model {
            Some(Model::Small(kind)) => (kind.clone(), None),
            Some(Model::Pretrained(name)) => {
                // Another architecture is refused before its weights are fetched.
                let mut repo = pretrained::open(name)?;
                let config = ResNetConfig::load(repo.file("config.json")?.with_file_name(""))?;
                (Kind::ResNet { architecture: config.architecture.clone(), frozen }, Some((repo, config)))
            }
            None => match resumed {
                Some(Kind::ResNet { architecture, .. }) => (Kind::ResNet { architecture, frozen }, None),
                kind => (kind.unwrap_or(if form == Form::Pictures { Kind::Cnn } else { Kind::Mlp }), None),
            },
        };
        ensure!(!args.freeze || matches!(kind, Kind::ResNet { .. }), "--freeze is for a pretrained --model");

        let data = match (&args.data, form, Recipe::stored(setup.recipe)?) {
            (None, ..) => Dataset::digits().into(),
            (Some(path), _, Some(Recipe::Table(saved))) => table::load(path, &args.table, Some(saved))?,
            (Some(path), Form::Table, _) => table::load(path, &args.table, None)?,
            (Some(path), _, Some(Recipe::Pictures(saved))) => pictures::load(path, &args.pictures, Some(saved))?,
            (Some(path), Form::Pictures, _) => {
                pictures::load(path, &args.pictures, pretrained.as_ref().map(|(_, config)| config.into()))?
            }
            (Some(path), Form::Arrays, _) => Dataset::load(path)?.into(),
        };
        let classifier = Classifier { kind, shape: data.shape.clone(), classes: data.outputs };
        if let (Kind::ResNet { frozen: false, .. }, [.., side]) = (&classifier.kind, &classifier.shape[..]) {
            let least = RESNET_STRIDE + 1;
            ensure!(*side >= least, "without --freeze, a ResNet needs pictures and an --image-size of {least} or more");
        }
        let source = pretrained.map(|(mut repo, _)| repo.weights()).transpose()?;
        let weights = source.as_ref().map(|folder| ResNet::load(folder, setup.device)).transpose()?;
        let network = classifier.build(Some(&data.recipe), weights, setup.device)?;
        Ok(Self { classifier, network, source, data, device: setup.device.clone() })
    }

    fn split(&self, split: Split) -> &Labelled {
        if split == Split::Train { &self.data.train } else { &self.data.test }
    }

    fn upload(&self, split: Split, indices: &[usize], seed: Option<u64>) -> Result<(Tensor, Tensor)> {
        let Labelled { source, targets } = self.split(split);
        Ok((source.inputs(indices, seed, &self.device)?, targets.batch(indices, &self.device)?))
    }
}

impl Task for Supervised {
    const HELD_OUT: &str = "test";

    /// The rest of a frozen model stays in evaluation, so that its batch norms keep their statistics.
    fn model(&self) -> &dyn Module {
        match (&self.network, &self.classifier.kind) {
            (Network::ResNet(model), Kind::ResNet { frozen: true, .. }) => model.head(),
            _ => self.network.layer(),
        }
    }

    fn saved(&self) -> &dyn Module {
        self.network.layer()
    }

    fn objective(&self) -> Objective {
        self.data.objective
    }

    fn source(&self) -> Option<&Path> {
        self.source.as_deref()
    }

    fn identity(&self) -> Identity {
        let (mut identity, examples) = (self.classifier.identity(), self.examples(Split::Train));
        identity.insert("data".into(), format!("{examples} examples with checksum {:08x}", self.data.checksum));
        identity
    }

    fn recipe(&self) -> Result<Value> {
        Ok(serde_json::to_value(&self.data.recipe)?)
    }

    fn notes(&self) -> &[String] {
        &self.data.notes
    }

    fn examples(&self, split: Split) -> usize {
        self.split(split).source.len()
    }

    fn batch(&self, split: Split, indices: &[usize]) -> Result<(Tensor, Tensor)> {
        self.upload(split, indices, None)
    }

    fn training_batch(&self, indices: &[usize], seed: u64) -> Result<(Tensor, Tensor)> {
        self.upload(Split::Train, indices, Some(seed))
    }

    fn logits(&self, inputs: &Tensor, dtype: DType) -> Result<Tensor> {
        Ok(self.network.layer().forward(&inputs.cast(dtype)?)?)
    }

    fn export(&self, folder: &Path) -> Result<()> {
        match &self.network {
            Network::Small(layers) => io::save_safetensors(folder.join("model.safetensors"), &layers.state_dict())?,
            Network::ResNet(model) => model.save(folder)?,
        }
        Ok(())
    }
}

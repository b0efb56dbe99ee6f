//! `tilegrad train`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use tilegrad::data::{Dataset, Examples};
use tilegrad::nn::{Layer, Module, Sequential};
use tilegrad::{DType, Device, Tensor, io};

use crate::classifier::{Classifier, Kind};
use crate::training::{self, Identity, Settings, Split, Task, TrainingArgs};

/// The built-in set is small: this is 360 steps.
const DIGITS_EPOCHS: usize = 30;

/// Train an image classifier
///
/// The defaults are Adam at a constant 1e-3, batches of 128, seed 0, f32, and 3 epochs (30 on the built-in digits).
/// The cnn takes 2e-3 and batches of 64.
#[derive(clap::Args)]
pub struct Args {
    /// A folder of IDX files named as MNIST's, or an .npz with x_train, y_train, x_test and y_test
    /// [default: the built-in 8×8 digits]
    #[arg(long, value_name = "DIR|FILE.npz")]
    data: Option<PathBuf>,
    /// The network, with its input and output sized from the data [default: mlp]
    #[arg(long)]
    model: Option<Kind>,
    #[command(flatten)]
    training: TrainingArgs,
}

struct Classification {
    classifier: Classifier,
    model: Sequential,
    data: Dataset,
    device: Device,
}

pub fn run(args: &Args) -> Result<()> {
    let mut defaults = Settings::default();
    if args.data.is_none() {
        defaults.epochs = Some(DIGITS_EPOCHS);
    }
    if args.model == Some(Kind::Cnn) {
        (defaults.batch, defaults.lr) = (64, 2e-3);
    }
    training::run(&args.training, defaults, |setup| {
        let data = args.data.as_ref().map_or_else(|| Ok(Dataset::digits()), Dataset::load)?;
        let resumed = setup.resumed.map(Classifier::from_identity).transpose()?;
        let kind = args.model.or(resumed.map(|classifier| classifier.kind)).unwrap_or(Kind::Mlp);
        let classifier = Classifier { kind, shape: data.train.shape().to_vec(), classes: data.classes() };
        Ok(Classification { model: classifier.build(setup.device)?, classifier, data, device: setup.device.clone() })
    })
}

impl Classification {
    fn split(&self, split: Split) -> &Examples {
        if split == Split::Train { &self.data.train } else { &self.data.test }
    }
}

impl Task for Classification {
    const HELD_OUT: &str = "test";

    fn model(&self) -> &dyn Module {
        &self.model
    }

    fn identity(&self) -> Identity {
        let (mut identity, train) = (self.classifier.identity(), &self.data.train);
        identity.insert("data".into(), format!("{} examples with checksum {:08x}", train.len(), train.fingerprint()));
        identity
    }

    fn examples(&self, split: Split) -> usize {
        self.split(split).len()
    }

    fn batch(&self, split: Split, indices: &[usize]) -> Result<(Tensor, Tensor)> {
        Ok(self.split(split).batch(indices, &self.device)?)
    }

    fn logits(&self, inputs: &Tensor, dtype: DType) -> Result<Tensor> {
        Ok(self.model.forward(&inputs.cast(dtype)?)?)
    }

    fn export(&self, folder: &Path) -> Result<()> {
        Ok(io::save_safetensors(folder.join("model.safetensors"), &self.model.state_dict())?)
    }
}

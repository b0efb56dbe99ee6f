//! `train`.

use super::frontend::Frontend;
use super::training::{Finished, LoraArgs, TrainingArgs};
use super::values::{Count, Data, GivenData, ModelName, NotNegative, Quantize};
use crate::Result;
use crate::data::{DateOrder, Decimal, PictureOptions, Spelling, TableOptions, TargetKind};
use crate::distributed::World;
use crate::train::{Classify, MemoryOptions};

declare! {
    /// Train a model on images, a table, texts or arrays
    ///
    /// The defaults are Adam at a constant rate, seed 0 and f32. Arrays get 3 epochs (30 on the built-in digits) at 1e-3 in
    /// batches of 128, or 2e-3 and 64 for the cnn. The rest have batches of 32: images get 10 epochs at 1e-3, a table 30
    /// at 2e-3, and a pretrained ResNet 3 at 3e-4, or at 3e-3 with --freeze. A pretrained transformer gets 3 epochs of AdamW
    /// in batches of 16, clipped at 1 and on a cosine: at 5e-5, at 5e-4 with --lora, or at 2e-3 with --freeze.
    pub struct TrainArgs {
        /// A folder with a folder of images for each class, a folder of IDX files named as MNIST's, an .npz with x_train, y_train,
        /// x_test and y_test, or a table: files of CSV, JSON Lines, Parquet or Arrow, a folder of them, or OWNER/NAME:SPLIT on the
        /// hub [default: the built-in 8×8 digits]
        #[arg(long, value_name = "PATH|NAME", num_args = 1..)]
        data: Vec<Data>,
        /// A small network that is sized from the data, mlp or cnn, or a pretrained one such as timm/resnet18.a1_in1k,
        /// facebook/dinov2-small or distilbert/distilbert-base-uncased [default: cnn for images, else mlp]
        #[arg(long, value_name = "mlp|cnn|NAME|DIR")]
        model: Option<ModelName>,
        /// Freeze a pretrained backbone, and train only its new head
        #[arg(long, conflicts_with = "lora")]
        freeze: bool,

        /// The side of the square that images are resized to [default: a pretrained model's own, or else at most 64]
        #[arg(long, value_name = "N", help_heading = "Images")]
        image_size: Option<Count>,
        /// Flip half of the training images horizontally, where left and right make no difference
        #[arg(long, help_heading = "Images")]
        mirror: bool,
        /// Train without random crops
        #[arg(long, help_heading = "Images")]
        no_augment: bool,

        /// The column to predict
        #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
        target: Option<String>,
        /// The column of text that a pretrained --model reads
        #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
        text: Option<String>,
        /// Classification or regression [default: classify for words and for up to 20 whole numbers, else regress]
        #[arg(long, help_heading = "Tables")]
        task: Option<TargetKind>,
        /// A column to leave out, such as an id; there may be several
        #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
        ignore: Vec<String>,
        /// A column whose numbers are categories, such as postcodes; there may be several
        #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
        categorical: Vec<String>,
        /// A column whose numbers are a measure, though they look like row numbers or ids; there may be several
        #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
        numeric: Vec<String>,
        #[command(flatten)]
        spelling: SpellingArgs,

        #[command(flatten)]
        lora: LoraArgs,
        #[command(flatten)]
        training: TrainingArgs,
    }
}

declare! {
    #[command(next_help_heading = "Tables")]
    pub struct SpellingArgs {
        /// The decimal mark, for a table whose numbers do not show it
        #[arg(long)]
        decimal: Option<Decimal>,
        /// The order in 01/02/2024, for a table whose dates do not show it
        #[arg(long)]
        dates: Option<DateOrder>,
    }
}

impl SpellingArgs {
    pub fn get(&self) -> Spelling {
        Spelling { decimal: self.decimal, dates: self.dates }
    }
}

impl TrainArgs {
    /// Trains, as one rank of `world`.
    pub fn run(&self, world: &World, frontend: &dyn Frontend) -> Result<Finished> {
        self.training.run(&self.job()?, MemoryOptions::default(), world, frontend)
    }

    fn job(&self) -> Result<Classify> {
        let GivenData { first_path, more_paths, records } = GivenData::of(&self.data)?;
        Ok(Classify {
            data: first_path,
            more_data: more_paths,
            records,
            model: self.model.as_ref().map(ModelName::get),
            freeze: self.freeze,
            lora: self.lora.lora.map(Count::get),
            lora_alpha: self.lora.lora_alpha,
            lora_targets: self.lora.lora_targets.clone(),
            lora_dropout: self.lora.lora_dropout.map(NotNegative::get),
            quantize: self.lora.quantize.map(Quantize::get),
            pictures: PictureOptions {
                image_size: self.image_size.map(Count::get),
                no_augment: self.no_augment,
                mirror: self.mirror,
            },
            table: TableOptions {
                target: self.target.clone(),
                text: self.text.clone(),
                task: self.task,
                ignore: self.ignore.clone(),
                categorical: self.categorical.clone(),
                numeric: self.numeric.clone(),
                spelling: self.spelling.get(),
            },
        })
    }
}

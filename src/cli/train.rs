//! `tilegrad train`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;

use crate::Format;
use crate::cli::listener::Listener;
use crate::cli::training::TrainingArgs;
use crate::cli::values::{at_least_one, format_among, one_of};
use crate::data::{DateOrder, Decimal, Goal, PictureOptions, Spelling, TableOptions};
use crate::train::Classify;

/// Train a model on pictures, a table, texts or arrays
///
/// The defaults are Adam at a constant rate, seed 0 and f32. Arrays get 3 epochs (30 on the built-in digits) at 1e-3 in
/// batches of 128, or 2e-3 and 64 for the cnn. The rest have batches of 32: pictures get 10 epochs at 1e-3, a table 30
/// at 2e-3, and a pretrained ResNet 3 at 3e-4, or at 3e-3 with --freeze. A pretrained transformer gets 3 epochs of AdamW in
/// batches of 16, clipped at 1 and on a cosine: at 5e-5, at 5e-4 with --lora, or at 2e-3 with --freeze.
#[derive(clap::Args)]
pub struct Args {
    /// A folder with a folder of pictures for each class, a CSV table, a folder of IDX files named as MNIST's, or an
    /// .npz with x_train, y_train, x_test and y_test [default: the built-in 8×8 digits]
    #[arg(long, value_name = "DIR|FILE.csv|FILE.npz")]
    data: Option<PathBuf>,
    /// A small network that is sized from the data, or a pretrained one such as timm/resnet18.a1_in1k,
    /// facebook/dinov2-small or distilbert/distilbert-base-uncased
    /// [default: cnn for pictures, else mlp]
    #[arg(long, value_name = "mlp|cnn|NAME|DIR")]
    model: Option<String>,
    /// Train only a pretrained model's new head
    #[arg(long)]
    freeze: bool,
    /// Train only a pretrained transformer's new head, and adapters of this rank, which are merged in at the end
    #[arg(long, value_name = "RANK", value_parser = at_least_one, conflicts_with = "freeze")]
    lora: Option<usize>,
    /// Round such a model's frozen matrices to fewer bits
    #[arg(long, value_parser = format_among(&["q8_0", "q4_k"]), ignore_case = true)]
    quantize: Option<Format>,

    /// The side of the square that pictures are scaled to [default: a pretrained model's own, or else at most 64]
    #[arg(long, value_name = "N", value_parser = at_least_one, help_heading = "Pictures")]
    image_size: Option<usize>,
    /// Mirror half of the training pictures, where left and right make no difference
    #[arg(long, help_heading = "Pictures")]
    mirror: bool,
    /// Train without random crops
    #[arg(long, help_heading = "Pictures")]
    no_augment: bool,

    /// The column to predict
    #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
    target: Option<String>,
    /// The column of text that a pretrained --model reads
    #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
    text: Option<String>,
    /// What the target is [default: classify for words and for up to 20 whole numbers, else regress]
    #[arg(long, value_parser = one_of::<Goal>(&["classify", "regress"]), help_heading = "Tables")]
    task: Option<Goal>,
    /// A column to leave out, such as an id; repeat it for more
    #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
    ignore: Vec<String>,
    /// A column whose numbers are names, such as postcodes; repeat it for more
    #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
    categorical: Vec<String>,
    /// A column whose numbers are a measure, though they look like row numbers or ids; repeat it for more
    #[arg(long, value_name = "COLUMN", help_heading = "Tables")]
    numeric: Vec<String>,
    #[command(flatten)]
    spelling: SpellingArgs,

    #[command(flatten)]
    training: TrainingArgs,
}

#[derive(clap::Args, Clone, Copy)]
#[command(next_help_heading = "Tables")]
pub struct SpellingArgs {
    /// The decimal mark, for a table whose numbers do not show it
    #[arg(long, value_parser = one_of::<Decimal>(&["point", "comma"]))]
    decimal: Option<Decimal>,
    /// The order in 01/02/2024, for a table whose dates do not show it
    #[arg(long, value_parser = one_of::<DateOrder>(&["day-first", "month-first"]))]
    dates: Option<DateOrder>,
}

impl From<SpellingArgs> for Spelling {
    fn from(SpellingArgs { decimal, dates }: SpellingArgs) -> Self {
        Self { decimal, dates }
    }
}

fn job(args: Args) -> (Classify, TrainingArgs) {
    let Args { data, model, freeze, lora, quantize, target, text, task, ignore, categorical, numeric, .. } = args;
    let table = TableOptions { target, text, task, ignore, categorical, numeric, spelling: args.spelling.into() };
    let pictures = PictureOptions { image_size: args.image_size, no_augment: args.no_augment, mirror: args.mirror };
    (Classify { data, model, freeze, lora, quantize, pictures, table }, args.training)
}

pub fn call(args: Args, listener: &dyn Listener) -> Result<Value> {
    let (job, training) = job(args);
    training.call(&job, listener)
}

pub fn run(args: Args) -> Result<()> {
    let (job, training) = job(args);
    training.run(&job)
}

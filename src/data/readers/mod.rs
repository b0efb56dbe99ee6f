//! The readers of images, tables, texts and chats.

mod files;
mod inputs;
mod kind;
mod names;
mod pictures;
mod records;
mod table;
mod text;

use std::path::{Path, PathBuf};

pub use files::DataFiles;
#[cfg(feature = "cli")]
pub(crate) use files::wildcards;
pub use inputs::{Answer, PredictionInputs};
pub(crate) use kind::DataKind;
pub(crate) use pictures::load as load_pictures;
pub use pictures::{PictureOptions, PicturePreparation};
pub use records::{DataSource, Records};
pub use table::texts::read_texts;
pub(crate) use table::texts::{TextEncoder, load as load_texts, prediction_inputs as text_inputs};
pub use table::{DateOrder, Decimal, Spelling, TableOptions, TablePreparation, TargetKind};
pub(crate) use table::{Scale, load as load_table};
pub use text::{
    Columns, Corpus, CorpusOptions, FinetuneMethod, TextPreparation, Validation, chat_to_answer, read_prompts,
    read_questions,
};

use super::{Dataset, Preparation};
use crate::setting::DATA;
use crate::{Error, Result};

impl Dataset {
    /// Reads a folder that holds a folder of images for each class. It needs the `pictures` feature.
    pub fn pictures(root: impl AsRef<Path>, options: &PictureOptions) -> Result<Self> {
        load_pictures(root.as_ref(), options, None)
    }

    /// Reads a table, from any [files](DataFiles::find). CSV needs the `tables` feature, and Parquet and Arrow `arrow`.
    pub fn table(path: impl AsRef<Path>, options: &TableOptions) -> Result<Self> {
        load_table(DataSource::Path(path.as_ref()), options, None)
    }
}

impl PredictionInputs {
    /// Reads images and folders of them, one table, or the test arrays of one file or folder. With no `sources`, the
    /// arrays are the built-in digits. `spelling` is for a table.
    pub fn load(sources: &[DataSource], preparation: &Preparation, spelling: Spelling) -> Result<Self> {
        let kinds = sources.iter().copied().map(DataKind::of).collect::<Result<Vec<_>>>()?;
        let paths: Vec<PathBuf> = sources.iter().map(|source| source.name().to_owned()).collect();
        let refused = |advice| Err(Error::job(format_args!("this model was trained on {advice}")));
        let examples = match (preparation, sources) {
            (Preparation::Pictures(own), [_, ..]) if !kinds.contains(&DataKind::Table) => {
                return pictures::prediction_inputs(&paths, own);
            }
            (Preparation::Table(own), &[source]) if kinds != [DataKind::Pictures] => {
                return table::prediction_inputs(source, own, spelling);
            }
            (Preparation::Table(own), [_, ..]) if kinds.iter().all(|&kind| kind == DataKind::Table) => {
                return table::prediction_inputs(DataSource::Files(&DataFiles::find(&paths, |_| {})?), own, spelling);
            }
            (Preparation::Pictures(_), _) => return refused("images; give some, or folders of them"),
            (Preparation::Table(_), _) => {
                return refused("a table; give a CSV, JSON Lines or Parquet file with its columns");
            }
            (_, []) => Dataset::digits().test,
            (_, [source]) if kinds == [DataKind::Arrays] => Dataset::load_test_with(source.name(), preparation)?,
            _ => return refused("arrays; give one .npz file, or a folder that holds IDX files"),
        };
        let answer = |&class: &i32| Some(Answer::Class(preparation.class_name(class as usize)));
        let answers = examples.labels().iter().map(answer).collect();
        let name = paths.first().cloned().unwrap_or_else(|| format!("the built-in digits (no {DATA})").into());
        Ok(Self::numbered(&name, answers, examples, Vec::new()))
    }
}

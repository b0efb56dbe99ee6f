//! The data that a classifier is given, and the options for reading it.

use std::path::Path;

use crate::data::{
    self, DataKind, DataSource, Dataset, PictureOptions, PicturePreparation, Preparation, TableOptions,
    TablePreparation,
};
use crate::error::require;
use crate::setting::{DATA, IMAGE_SIZE, MIRROR, MODEL, NO_AUGMENT, TARGET, TEXT};
use crate::{Error, Result};

pub struct Input<'a> {
    /// `None` for the built-in digits.
    pub source: Option<DataSource<'a>>,
    pub pictures: &'a PictureOptions,
    pub table: &'a TableOptions,
}

impl Input<'_> {
    /// Its kind, once it is known that the options are for that.
    pub fn kind(&self) -> Result<DataKind> {
        let is_named_as_arrays = |path: &Path| path.is_dir() || path.extension().is_some_and(|ending| ending == "npz");
        let kind = match self.source {
            None => DataKind::Arrays,
            Some(source) => match DataKind::of(source)? {
                // A table may have any other name.
                DataKind::Arrays if self.table.target.is_some() && !is_named_as_arrays(source.name()) => {
                    DataKind::Table
                }
                kind => kind,
            },
        };
        require!(
            kind == DataKind::Table || *self.table == TableOptions::default(),
            "{TARGET} and its like are for a table in {DATA}"
        );
        require!(
            kind == DataKind::Pictures || *self.pictures == PictureOptions::default(),
            "{IMAGE_SIZE}, {MIRROR} and {NO_AUGMENT} are for a folder of images in {DATA}"
        );
        Ok(kind)
    }

    /// Where it is, for a backbone that cannot learn the built-in digits.
    pub fn required_source(&self) -> Result<DataSource<'_>> {
        self.source.ok_or_else(|| Error::job(format_args!("give the run's own {DATA}")))
    }

    /// Reads arrays, a table's columns or images. `pictures` is how a pretrained model prepares those.
    pub fn read(&self, saved: Option<Preparation>, pictures: Option<PicturePreparation>) -> Result<Dataset> {
        require!(
            self.table.text.is_none(),
            "{TEXT} needs a pretrained {MODEL}, such as distilbert/distilbert-base-uncased"
        );
        let Some(source) = self.source else { return Ok(Dataset::digits()) };
        match (saved, self.kind()?) {
            (saved @ Some(Preparation::Table(_)), _) | (saved, DataKind::Table) => {
                data::load_table(source, self.table, table_preparation(saved))
            }
            (Some(Preparation::Pictures(saved)), _) => data::load_pictures(source.name(), self.pictures, Some(saved)),
            (_, DataKind::Pictures) => data::load_pictures(source.name(), self.pictures, pictures),
            (_, DataKind::Arrays) => Dataset::load(source.name()),
        }
    }
}

pub fn table_preparation(preparation: Option<Preparation>) -> Option<TablePreparation> {
    if let Some(Preparation::Table(table)) = preparation { Some(table) } else { None }
}

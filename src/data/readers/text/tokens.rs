//! Where a language model's examples wait: tokenised in memory, or on disk until they are used.

use std::sync::Arc;

use super::method::FinetuneMethod;
use super::rows::RowReader;
use super::spool::Spool;
use super::tokenize::{Group, RecordTokenizer, Tally};
use crate::data::TextExample;
use crate::data::examples::Source;
use crate::data::length::Length;
use crate::models::Example;
use crate::{Device, Result, Tensor};

pub struct InMemory {
    pub examples: Vec<Arc<TextExample>>,
    pub context: usize,
}

pub struct OnDisk {
    pub spool: Arc<Spool>,
    pub reader: RowReader,
    pub tokenizer: Arc<RecordTokenizer>,
    /// The rows of the spool that are its examples.
    pub rows: Vec<u32>,
}

fn upload(
    source: &impl Source,
    indices: &[usize],
    context: usize,
    device: &Device,
) -> Result<(Tensor, Option<Tensor>)> {
    let examples = indices.iter().map(|&index| source.texts(index)).collect::<Result<Vec<_>>>()?;
    let (inputs, labels) = Example::batch(examples.iter().flatten().flat_map(|x| &x.sequences), context, device)?;
    Ok((inputs, Some(labels)))
}

impl Source for InMemory {
    fn len(&self) -> usize {
        self.examples.len()
    }

    fn upload(&self, indices: &[usize], _: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        upload(self, indices, self.context, device)
    }

    fn texts(&self, index: usize) -> Result<Group> {
        Ok(vec![self.examples[index].clone()])
    }

    fn weight(&self, index: usize) -> usize {
        self.examples[index].labels()
    }

    fn length(&self, index: usize) -> Length {
        self.examples[index].length
    }
}

impl Source for OnDisk {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn upload(&self, indices: &[usize], _: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        upload(self, indices, self.tokenizer.splitter.context, device)
    }

    fn texts(&self, index: usize) -> Result<Group> {
        let row = self.spool.row(self.rows[index] as usize)?;
        match self.tokenizer.groups(&row.place, &self.reader.record(&row)?, &mut Tally::default()) {
            Ok(groups) => Ok(groups.concat()),
            // A run that stopped here would stop again whenever it was resumed.
            Err(error) => {
                log::warn!("an example is skipped: {error}");
                Ok(Group::new())
            }
        }
    }

    fn weight(&self, index: usize) -> usize {
        self.texts(index).iter().flatten().map(|example| example.labels()).sum()
    }

    /// The most that it can be.
    fn length(&self, _: usize) -> Length {
        let sides = if self.tokenizer.method == FinetuneMethod::Dpo { 2 } else { 1 };
        let longest = self.tokenizer.splitter.context.saturating_mul(sides);
        Length { unpadded: longest, padded: longest }
    }
}

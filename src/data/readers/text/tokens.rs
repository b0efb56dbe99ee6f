//! A language model's examples, once they are tokenised.

use crate::data::examples::{Length, Source};
use crate::models::{Example, Packer, padded_len};
use crate::{Device, Result, Tensor};

pub struct Tokens {
    examples: Vec<Sequences>,
    context: usize,
}

/// One example: a sequence, or the parts of a split chat.
struct Sequences {
    all: Vec<Example>,
    length: Length,
}

impl Tokens {
    /// Each of the `groups` has the sequences of one chat or text. With no `packer`, every sequence is an example.
    pub fn new(groups: Vec<Vec<Example>>, packer: Option<Packer>, context: usize) -> Self {
        let mut examples: Vec<Sequences> = Vec::new();
        for group in groups {
            let first = examples.len();
            for sequence in group {
                let joined_len = |last: &Sequences| Some(packer?.row_len(last.all.iter().chain([&sequence])));
                let len = examples[first..].last().and_then(joined_len).filter(|&len| len <= context);
                if let Some((len, last)) = len.zip(examples.last_mut()) {
                    last.all.push(sequence);
                    last.length = Length { unpadded: len, padded: padded_len(len).min(context) };
                } else {
                    let length = Length { unpadded: sequence.tokens.len() - 1, padded: sequence.padded_len(context) };
                    examples.push(Sequences { all: vec![sequence], length });
                }
            }
        }
        Self { examples, context }
    }
}

impl Source for Tokens {
    fn len(&self) -> usize {
        self.examples.len()
    }

    fn upload(&self, indices: &[usize], _: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        let sequences = Vec::from_iter(indices.iter().flat_map(|&index| self.sequences(index)));
        let (inputs, labels) = Example::batch(sequences, self.context, device)?;
        Ok((inputs, Some(labels)))
    }

    fn sequences(&self, index: usize) -> &[Example] {
        &self.examples[index].all
    }

    fn weight(&self, index: usize) -> usize {
        self.sequences(index).iter().map(Example::labels).sum()
    }

    fn length(&self, index: usize) -> Length {
        self.examples[index].length
    }
}

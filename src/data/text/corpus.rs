//! A file of text or of examples, and the tokens that it becomes.

use std::path::{Path, PathBuf};

use super::TextPreparation;
use super::records::{self, Record};
use crate::data::examples::{Source, Targets};
use crate::data::{Dataset, Examples, Preparation};
use crate::error::require;
use crate::models::{Example, Tokenizer};
use crate::{Device, Error, Result, Tensor, io};

/// More would make each evaluation slower, and hardly more exact.
const MOST_HELD_OUT: usize = 256;

/// A text, or examples in JSON, that has been read and is yet to be tokenized.
#[derive(Debug)]
pub struct Corpus {
    path: PathBuf,
    contents: Contents,
}

#[derive(Debug)]
enum Contents {
    Text(String),
    /// Each with the number of its line.
    Records(Vec<(usize, Record)>),
}

struct Tokens {
    examples: Vec<Example>,
    context: usize,
}

impl Corpus {
    /// Reads a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let (text, path) = (io::read_text(&path)?, path.as_ref().to_owned());
        let contents = match records::is_json(&path, &text) {
            true => Contents::Records(records::parse(&text).map_err(|cause| Error::file(&path, cause))?),
            false => Contents::Text(text),
        };
        Ok(Self { path, contents })
    }

    /// The usual number of tokens in an example of this kind.
    pub fn default_context(&self) -> usize {
        if let Contents::Text(_) = self.contents { 128 } else { 1024 }
    }

    /// Examples of up to `context` tokens, of which `validation` are held out: by default a tenth, up to 256.
    pub fn dataset(&self, tokenizer: &Tokenizer, context: usize, validation: Option<usize>) -> Result<Dataset> {
        require!(context > 0, "--context must be 1 or more");
        let (mut checksum, mut notes) = (flate2::Crc::new(), Vec::new());
        let (mut examples, amount) = match &self.contents {
            Contents::Text(text) => {
                let tokens = tokenizer.encode(text)?;
                checksum.update(bytemuck::cast_slice(&tokens));
                // An example's last label is the token after its inputs.
                let pieces = tokens.windows(context + 1).step_by(context);
                (pieces.map(|piece| Example::new(piece.to_vec(), 0)).collect(), format!("{} tokens", tokens.len()))
            }
            Contents::Records(records) => {
                let examples = self.examples(records, tokenizer, context, &mut notes)?;
                let all = examples.iter().flat_map(|example| example.tokens.iter().zip(&example.is_answer));
                all.for_each(|(&token, &counts)| checksum.update(&if counts { token } else { !token }.to_le_bytes()));
                let amount = format!("{} examples with an answer in their first {context} tokens", examples.len());
                (examples, amount)
            }
        };
        let validation = validation.unwrap_or((examples.len() / 10).clamp(1, MOST_HELD_OUT));
        require!(
            examples.len() > validation,
            "{} is too short: it has {amount}, and needs an example of up to --context {context} to train on, and \
             {validation} to validate on",
            self.path.display()
        );
        let held_out = examples.split_off(examples.len() - validation);
        let of = |examples| Examples::new(Tokens { examples, context }, Targets::None, &[context], checksum.sum());
        let preparation = Preparation::Text(TextPreparation { context, validation });
        Ok(Dataset { train: of(examples), test: of(held_out), preparation, notes })
    }

    fn examples(
        &self,
        records: &[(usize, Record)],
        tokenizer: &Tokenizer,
        context: usize,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Example>> {
        let (mut examples, mut cut, count) = (Vec::new(), 0, records.len());
        for (line, record) in records {
            let blame = |error| Error::file(&self.path, format_args!("line {line}: {error}"));
            let mut example = record.example(tokenizer).map_err(blame)?;
            cut += usize::from(example.tokens.len() > context + 1);
            example.tokens.truncate(context + 1);
            example.is_answer.truncate(context + 1);
            examples.extend((example.labels() > 0).then_some(example));
        }
        notes.extend((cut > 0).then(|| format!("{cut} of the {count} examples are cut to --context {context}")));
        let left_out = count - examples.len();
        notes.extend((left_out > 0).then(|| format!("{left_out} examples are left out, with no answer in --context")));
        Ok(examples)
    }
}

impl Source for Tokens {
    fn len(&self) -> usize {
        self.examples.len()
    }

    fn upload(&self, indices: &[usize], _: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        let (inputs, labels) = Example::batch(indices.iter().map(|&at| &self.examples[at]), self.context, device)?;
        Ok((inputs, Some(labels)))
    }

    fn weight(&self, index: usize) -> usize {
        self.examples[index].labels()
    }
}

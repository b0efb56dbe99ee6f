//! The examples of a run, as tokens.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use tilegrad::models::{Example, Tokenizer};
use tilegrad::{Device, Error, Tensor};

use super::records::{self, Record};
use crate::text;

/// What `--data` holds.
pub enum Source {
    Text(String),
    /// Each with the number of its line.
    Records(Vec<(usize, Record)>),
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        let text = text::read(path)?;
        if !records::is_json(path, &text) {
            return Ok(Self::Text(text));
        }
        Ok(Self::Records(records::parse(&text).map_err(|cause| Error::file(path, cause))?))
    }

    pub fn default_context(&self) -> usize {
        if let Self::Text(_) = self { 128 } else { 1024 }
    }
}

pub struct Corpus {
    tokens: Tokens,
    context: usize,
}

enum Tokens {
    /// To be cut every `context` tokens.
    Stream(Vec<i32>),
    Examples(Vec<Example>),
}

impl Corpus {
    pub fn new(source: Source, tokenizer: &Tokenizer, context: usize, path: &Path) -> Result<Self> {
        let records = match source {
            Source::Text(text) => return Ok(Self { tokens: Tokens::Stream(tokenizer.encode(&text)?), context }),
            Source::Records(records) => records,
        };
        let (mut examples, mut cut, count) = (Vec::new(), 0, records.len());
        for (line, record) in records {
            let blame = |error| Error::file(path, format_args!("line {line}: {error}"));
            let mut example = record.example(tokenizer).map_err(blame)?;
            // An example's last label is the token after its inputs.
            cut += usize::from(example.tokens.len() > context + 1);
            example.tokens.truncate(context + 1);
            example.is_answer.truncate(context + 1);
            if labels(&example) > 0 {
                examples.push(example);
            }
        }
        if cut > 0 {
            log::warn!("{cut} of the {count} examples are cut to --context {context}");
        }
        if examples.len() < count {
            log::warn!("{} of the {count} examples are left out, with no answer in --context", count - examples.len());
        }
        Ok(Self { tokens: Tokens::Examples(examples), context })
    }

    pub fn len(&self) -> usize {
        match &self.tokens {
            Tokens::Stream(tokens) => tokens.len().saturating_sub(1) / self.context,
            Tokens::Examples(examples) => examples.len(),
        }
    }

    /// An example's share of the loss.
    pub fn weight(&self, index: usize) -> usize {
        match &self.tokens {
            Tokens::Stream(_) => 1,
            Tokens::Examples(examples) => labels(&examples[index]),
        }
    }

    pub fn batch(&self, indices: &[usize], device: &Device) -> tilegrad::Result<(Tensor, Tensor)> {
        let tokens = match &self.tokens {
            Tokens::Stream(tokens) => tokens,
            Tokens::Examples(all) => return Example::batch(indices.iter().map(|&at| &all[at]), self.context, device),
        };
        let rows = |shift: usize| {
            let row = |index: &usize| &tokens[index * self.context + shift..][..self.context];
            let tokens: Vec<i32> = indices.iter().flat_map(row).copied().collect();
            Tensor::from_slice(&tokens, [indices.len(), self.context], device)
        };
        Ok((rows(0)?, rows(1)?))
    }

    /// Why there is nothing to train on once some examples are held out.
    pub fn shortfall(&self, held_out: usize) -> String {
        let (context, needed) = (self.context, held_out.saturating_add(1));
        match &self.tokens {
            Tokens::Stream(tokens) => format!(
                "it has {} tokens, and one example of {context} to train on and {held_out} to validate on need {}; \
                 give more text, or a lower --context",
                tokens.len(),
                needed.saturating_mul(context).saturating_add(1),
            ),
            Tokens::Examples(examples) => format!(
                "it has {} examples with an answer in their first {context} tokens, and one to train on and {held_out} \
                 to validate on make {needed}",
                examples.len()
            ),
        }
    }
}

fn labels(example: &Example) -> usize {
    example.is_answer.iter().skip(1).filter(|&&counts| counts).count()
}

/// Enough to tell whether a resumed run has the same data.
impl fmt::Display for Corpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut checksum = flate2::Crc::new();
        let mut add = |token: i32| checksum.update(&token.to_le_bytes());
        match &self.tokens {
            Tokens::Stream(tokens) => {
                tokens.iter().copied().for_each(add);
                write!(f, "{} tokens", tokens.len())?;
            }
            Tokens::Examples(examples) => {
                let all = examples.iter().flat_map(|example| example.tokens.iter().zip(&example.is_answer));
                all.for_each(|(&token, &counts)| add(if counts { token } else { !token }));
                write!(f, "{} examples", examples.len())?;
            }
        }
        write!(f, " with checksum {:08x}", checksum.sum())
    }
}

//! The settings of `generation_config.json` that ban tokens or bias their logits, as `transformers` applies them.

use std::collections::BTreeMap;

use crate::io::Config;
use crate::{Device, Error, Result, Tensor};

pub const SUPPRESS_TOKENS: &str = "suppress_tokens";
/// The keys that are read here.
pub const KEYS: [&str; 7] = [
    SUPPRESS_TOKENS,
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
    "no_repeat_ngram_size",
    "min_length",
    "min_new_tokens",
];

const BANNED: f32 = f32::NEG_INFINITY;

/// What is added to the logits at each step of one generation.
#[derive(Debug, Default)]
pub struct LogitBias {
    vocabulary: usize,
    sequences: Vec<BiasedSequence>,
    banned_at_first: Vec<i32>,
    no_repeat_ngram_size: usize,
    /// How many tokens must be generated before a stop token.
    min_new_tokens: usize,
    steps: usize,
    /// Most steps have the bias of the one before, which need not be uploaded again.
    uploaded: Option<(BTreeMap<i32, f32>, Tensor)>,
}

/// `token` gets `bias` where the text ends in `prefix`.
#[derive(Debug)]
struct BiasedSequence {
    prefix: Vec<i32>,
    token: i32,
    bias: f32,
}

impl LogitBias {
    pub fn read(file: &Config, vocabulary: usize, stop_tokens: &[i32], prompt_len: usize) -> Result<Self> {
        let biased = |key: &str, mut prefix: Vec<i32>, bias: f32| {
            if let Some(token) = prefix.iter().find(|&&token| !is_within(token, vocabulary)) {
                return Err(file.error(format_args!("{key} has the token {token}, and the model has {vocabulary}")));
            }
            let token = prefix.pop().ok_or_else(|| file.error(format_args!("{key} has a sequence of no tokens")))?;
            Ok(BiasedSequence { prefix, token, bias })
        };
        let mut sequences = Vec::new();
        for token in file.get::<Vec<i32>>(SUPPRESS_TOKENS)?.unwrap_or_default() {
            sequences.push(BiasedSequence { prefix: Vec::new(), token, bias: BANNED });
        }
        for word in bad_words(file, stop_tokens)? {
            sequences.push(biased("bad_words_ids", word, BANNED)?);
        }
        for (tokens, bias) in file.get::<Vec<(Vec<i32>, f32)>>("sequence_bias")?.unwrap_or_default() {
            sequences.push(biased("sequence_bias", tokens, bias)?);
        }
        let min_length: usize = file.get("min_length")?.unwrap_or(0);
        Ok(Self {
            vocabulary,
            sequences,
            banned_at_first: file.get("begin_suppress_tokens")?.unwrap_or_default(),
            no_repeat_ngram_size: file.get("no_repeat_ngram_size")?.unwrap_or(0),
            min_new_tokens: file.get("min_new_tokens")?.unwrap_or(min_length.saturating_sub(prompt_len)),
            ..Self::default()
        })
    }

    /// The bias of the token that follows `text`, as f32 `[vocabulary]`, unless it is all zero. Call it once a step.
    pub fn next(&mut self, text: &[i32], stop_tokens: &[i32], device: &Device) -> Result<Option<Tensor>> {
        let biases = self.biases_after(text, stop_tokens);
        self.steps += 1;
        if biases.is_empty() {
            return Ok(None);
        }
        if self.uploaded.as_ref().is_none_or(|(uploaded, _)| *uploaded != biases) {
            let mut values = vec![0.0; self.vocabulary];
            for (&token, &bias) in &biases {
                values[token as usize] = bias;
            }
            if values.iter().all(|&bias| bias == BANNED) {
                return Err(Error::invalid("generate", "the model's generation settings ban every token"));
            }
            self.uploaded = Some((biases, Tensor::new(values, device)?));
        }
        Ok(self.uploaded.as_ref().map(|(_, tensor)| tensor.clone()))
    }

    fn biases_after(&self, text: &[i32], stop_tokens: &[i32]) -> BTreeMap<i32, f32> {
        let mut biases = BTreeMap::new();
        for sequence in self.sequences.iter().filter(|sequence| text.ends_with(&sequence.prefix)) {
            *biases.entry(sequence.token).or_insert(0.0) += sequence.bias;
        }
        let mut banned: Vec<i32> = Vec::new();
        if self.steps == 0 {
            banned.extend(&self.banned_at_first);
        }
        if self.steps < self.min_new_tokens {
            banned.extend(stop_tokens);
        }
        if self.no_repeat_ngram_size > 0 {
            let ngrams = text.windows(self.no_repeat_ngram_size).filter_map(<[i32]>::split_last);
            banned.extend(ngrams.filter(|(_, prefix)| text.ends_with(prefix)).map(|(&last, _)| last));
        }
        biases.extend(banned.into_iter().map(|token| (token, BANNED)));
        biases.retain(|&token, _| is_within(token, self.vocabulary));
        biases
    }
}

/// The sequences that are never generated. As in `transformers`, a stop token alone is not one.
pub fn bad_words(file: &Config, stop_tokens: &[i32]) -> Result<Vec<Vec<i32>>> {
    let mut words: Vec<Vec<i32>> = file.get("bad_words_ids")?.unwrap_or_default();
    words.retain(|word| !matches!(word[..], [token] if stop_tokens.contains(&token)));
    Ok(words)
}

fn is_within(token: i32, vocabulary: usize) -> bool {
    usize::try_from(token).is_ok_and(|token| token < vocabulary)
}

//! A BERT encoder, which gives the sentence embeddings of `all-MiniLM-L6-v2`: a line of JSON for each argument.

use tilegrad::models::{BatchOptions, Repo, TokenBatch, Tokenizer};
use tilegrad::nn::StateDict;
use tilegrad::{AttentionOptions, Device, KeepDims, Result, Tensor, io};

const LAYERS: usize = 6;
const HEADS: usize = 12;
const MAX_TOKENS: usize = 256;
const EPSILON: f64 = 1e-12;

struct Bert(StateDict);

impl Bert {
    fn weight(&self, layer: &str) -> &Tensor {
        &self.0[&format!("{layer}.weight")]
    }

    fn linear(&self, layer: &str, x: &Tensor) -> Result<Tensor> {
        x.matmul(&self.weight(layer).t()?)? + &self.0[&format!("{layer}.bias")]
    }

    fn norm(&self, layer: &str, x: &Tensor) -> Result<Tensor> {
        x.layer_norm(self.weight(layer), &self.0[&format!("{layer}.bias")], EPSILON)
    }

    /// Projects `y`, adds it to `x` and normalises the sum.
    fn output(&self, layer: &str, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        self.norm(&format!("{layer}.LayerNorm"), &(x + self.linear(&format!("{layer}.dense"), y)?)?)
    }

    fn block(&self, layer: &str, x: &Tensor, lengths: &Tensor) -> Result<Tensor> {
        let [batch, time, width] = x.dims()?;
        let heads = |part: &str| {
            let projected = self.linear(&format!("{layer}.attention.self.{part}"), x)?;
            projected.reshape([batch, time, HEADS, width / HEADS])?.transpose(1, 2)
        };
        let options = AttentionOptions::new().key_lengths(lengths);
        let mixed = heads("query")?.attention(&heads("key")?, &heads("value")?, options)?;
        let x = self.output(&format!("{layer}.attention.output"), x, &mixed.transpose(1, 2)?.flatten(2)?)?;
        let widened = self.linear(&format!("{layer}.intermediate.dense"), &x)?.gelu()?;
        self.output(&format!("{layer}.output"), &x, &widened)
    }

    /// The mean of each row's features, at a length of 1.
    fn embed(&self, batch: &TokenBatch) -> Result<Tensor> {
        let table = |kind: &str| self.weight(&format!("embeddings.{kind}_embeddings"));
        let sum = table("word").take(0, &batch.ids)? + table("token_type").take(0, &batch.type_ids)?;
        let mut x = self.norm("embeddings.LayerNorm", &sum?.add(table("position").slice(0, ..batch.ids.size(1)?))?)?;
        for layer in 0..LAYERS {
            x = self.block(&format!("encoder.layer.{layer}"), &x, &batch.lengths)?;
        }
        let total = batch.mask.unsqueeze(-1)?.where_cond(x, 0)?.sum(1)?;
        total.div(total.norm(KeepDims(-1)))
    }
}

fn main() -> Result<()> {
    let mut sentences: Vec<String> = std::env::args().skip(1).collect();
    if sentences.is_empty() {
        sentences = vec!["A cat sits on the mat.".into(), "Markets fell today.".into()];
    }
    let (device, mut repo) = (Device::gpu()?, Repo::open("sentence-transformers/all-MiniLM-L6-v2")?);
    let model = Bert(io::load_safetensors(repo.file("model.safetensors")?, &device)?);
    let batch =
        Tokenizer::load(repo.tokenizer()?)?.batch(&sentences, BatchOptions::new().truncate(MAX_TOKENS), &device)?;
    let embeddings = model.embed(&batch)?;
    for row in embeddings.to_vec::<f32>()?.chunks(embeddings.size(1)?) {
        println!("{row:?}");
    }
    Ok(())
}

//! The small Llama of these tests, in f64 loops.

use tilegrad::nn::StateDict;

const HEAD: usize = 8;
const EPSILON: f64 = 0.01;
const THETA: f64 = 50.0;

struct Weights<'a>(&'a StateDict, String);

impl Weights<'_> {
    fn get(&self, name: &str) -> Option<Vec<f64>> {
        Some(self.0.get(&format!("{}{name}", self.1))?.to_vec::<f32>().unwrap().into_iter().map(f64::from).collect())
    }

    fn linear(&self, name: &str, x: &[f64]) -> Vec<f64> {
        let weight = self.get(&format!("{name}.weight")).unwrap();
        let bias = self.get(&format!("{name}.bias"));
        let rows = weight.chunks(x.len()).enumerate();
        rows.map(|(at, row)| dot(row, x) + bias.as_ref().map_or(0.0, |bias| bias[at])).collect()
    }

    /// A norm that the model lacks does nothing.
    fn norm(&self, name: &str, x: &[f64]) -> Vec<f64> {
        let Some(weight) = self.get(&format!("{name}.weight")) else { return x.to_vec() };
        let size = (dot(x, x) / x.len() as f64 + EPSILON).sqrt();
        x.iter().zip(weight).map(|(x, weight)| x / size * weight).collect()
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(x: &mut [f64], more: &[f64], times: f64) {
    x.iter_mut().zip(more).for_each(|(x, more)| *x += times * more);
}

/// `llama3` has a factor of 4, frequency factors of 1 and 4, and an original context of 32.
fn rotated(mut head: Vec<f64>, position: usize, llama3: bool) -> Vec<f64> {
    for pair in 0..HEAD / 2 {
        let plain = THETA.powf(-((2 * pair) as f64) / HEAD as f64);
        let frequency = match std::f64::consts::TAU / plain {
            wavelength if !llama3 || wavelength < 8.0 => plain,
            wavelength if wavelength > 32.0 => plain / 4.0,
            wavelength => plain / 4.0 + (32.0 / wavelength - 1.0) / 3.0 * (plain - plain / 4.0),
        };
        let (sin, cos) = (position as f64 * frequency).sin_cos();
        let a = head[pair];
        let b = head[pair + HEAD / 2];
        head[pair] = a * cos - b * sin;
        head[pair + HEAD / 2] = b * cos + a * sin;
    }
    head
}

/// `windows` says how many keys a query sees in each layer.
pub fn logits(state: &StateDict, tokens: &[i32], windows: [usize; 2], llama3: bool) -> Vec<Vec<f64>> {
    let top = Weights(state, String::new());
    let table = top.get("model.embed_tokens.weight").unwrap();
    let mut stream: Vec<Vec<f64>> = tokens.iter().map(|&token| table[token as usize * 16..][..16].to_vec()).collect();
    for (layer, window) in windows.into_iter().enumerate() {
        let weights = Weights(state, format!("model.layers.{layer}."));
        let mut seen = Vec::new();
        for (position, x) in stream.iter_mut().enumerate() {
            let input = weights.norm("input_layernorm", x);
            let heads = |part: &str| -> Vec<Vec<f64>> {
                let turn =
                    |head: &[f64]| rotated(weights.norm(&format!("self_attn.{part}_norm"), head), position, llama3);
                weights.linear(&format!("self_attn.{part}_proj"), &input).chunks(HEAD).map(turn).collect()
            };
            seen.push((heads("k"), weights.linear("self_attn.v_proj", &input)));
            let queries = heads("q");
            let visible = &seen[seen.len().saturating_sub(window)..];
            let mut mixed = vec![0.0; queries.len() * HEAD];
            for (head, query) in queries.iter().enumerate() {
                let shared = head * visible[0].0.len() / queries.len();
                let score = |keys: &[Vec<f64>]| (dot(query, &keys[shared]) / (HEAD as f64).sqrt()).exp();
                let total: f64 = visible.iter().map(|(keys, _)| score(keys)).sum();
                for (keys, values) in visible {
                    add(&mut mixed[head * HEAD..][..HEAD], &values[shared * HEAD..], score(keys) / total);
                }
            }
            add(x, &weights.linear("self_attn.o_proj", &mixed), 1.0);
            let input = weights.norm("post_attention_layernorm", x);
            let pairs = weights.linear("mlp.gate_proj", &input).into_iter().zip(weights.linear("mlp.up_proj", &input));
            let gated: Vec<f64> = pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
            add(x, &weights.linear("mlp.down_proj", &gated), 1.0);
        }
    }
    let head = if state.contains_key("lm_head.weight") { "lm_head" } else { "model.embed_tokens" };
    stream.iter().map(|x| top.linear(head, &top.norm("model.norm", x))).collect()
}

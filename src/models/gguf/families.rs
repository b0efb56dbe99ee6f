//! What llama.cpp calls each family's settings and tensors, and how it lays those out.
//!
//! Every table is of `llama.cpp's name=that of transformers`. A setting that begins with `_` is none of `transformers`':
//! [`config`](super::config) turns it into those that are.

use crate::Result;
use crate::io::Config;

pub struct Family {
    pub name: &'static str,
    /// The first is what a file of it is read as.
    pub model_types: &'static [&'static str],
    /// In these two, a later table takes the place of an earlier one's entries.
    settings: &'static [&'static str],
    blocks: &'static [&'static str],
    /// Keys that are true if the file has a tensor.
    pub flags: &'static str,
    ends: &'static str,
    /// What comes before a block's number.
    block_prefix: &'static str,
    /// Whether the rows of queries and keys are in llama.cpp's own order.
    interleaves: bool,
    /// Whether `transformers` has the blocks' matrices as `[inputs, outputs]`.
    transposes: bool,
    /// Whether the file has one more than the weights of the norms.
    adds_one: bool,
}

const SETTINGS: &str = "context_length=max_position_embeddings embedding_length=hidden_size block_count=num_hidden_layers \
    feed_forward_length=intermediate_size attention.head_count=num_attention_heads \
    attention.head_count_kv=num_key_value_heads attention.layer_norm_rms_epsilon=rms_norm_eps \
    attention.key_length=head_dim attention.value_length=head_dim rope.dimension_count=_rotary_width \
    rope.freq_base=rope_theta";

const BLOCKS: &str = "attn_norm=input_layernorm attn_q=self_attn.q_proj attn_k=self_attn.k_proj attn_v=self_attn.v_proj \
    attn_output=self_attn.o_proj attn_q_norm=self_attn.q_norm attn_k_norm=self_attn.k_norm \
    ffn_norm=post_attention_layernorm ffn_gate=mlp.gate_proj ffn_up=mlp.up_proj ffn_down=mlp.down_proj";

const GEMMA_SETTINGS: &str = "attention.sliding_window=sliding_window rope.freq_base_swa=rope_local_base_freq \
    final_logit_softcapping=final_logit_softcapping";

const GEMMA_BLOCKS: &str = "post_attention_norm=post_attention_layernorm ffn_norm=pre_feedforward_layernorm \
    post_ffw_norm=post_feedforward_layernorm inp_gate=per_layer_input_gate proj=per_layer_projection \
    post_norm=post_per_layer_input_norm layer_output_scale.weight=layer_scalar";

const PLAIN: Family = Family {
    name: "qwen2",
    model_types: &["qwen2"],
    settings: &[SETTINGS],
    blocks: &[BLOCKS],
    flags: "blk.0.attn_output.bias=attention_bias blk.0.ffn_up.bias=mlp_bias",
    ends: "token_embd=model.embed_tokens output_norm=model.norm output=lm_head \
        per_layer_token_embd=model.embed_tokens_per_layer per_layer_model_proj=model.per_layer_model_projection \
        per_layer_proj_norm=model.per_layer_projection_norm",
    block_prefix: "model.layers.",
    interleaves: false,
    transposes: false,
    adds_one: false,
};

pub const FAMILIES: &[Family] = &[
    Family {
        name: "gpt2",
        model_types: &["gpt2"],
        settings: &[
            "context_length=n_positions embedding_length=n_embd block_count=n_layer feed_forward_length=n_inner \
            attention.head_count=n_head attention.head_count_kv=n_head attention.layer_norm_epsilon=layer_norm_epsilon",
        ],
        blocks: &[
            "attn_norm=ln_1 attn_qkv=attn.c_attn attn_output=attn.c_proj ffn_norm=ln_2 ffn_up=mlp.c_fc ffn_down=mlp.c_proj",
        ],
        flags: "",
        ends: "token_embd=transformer.wte position_embd=transformer.wpe output_norm=transformer.ln_f output=lm_head",
        block_prefix: "transformer.h.",
        transposes: true,
        ..PLAIN
    },
    Family { name: "llama", model_types: &["llama", "mistral"], interleaves: true, ..PLAIN },
    Family { name: "smollm3", model_types: &["smollm3"], interleaves: true, ..PLAIN },
    Family {
        name: "phi3",
        model_types: &["phi3"],
        settings: &[
            SETTINGS,
            "attention.sliding_window=_window rope.scaling.original_context_length=original_max_position_embeddings",
        ],
        blocks: &[BLOCKS, "attn_qkv=self_attn.qkv_proj ffn_up=mlp.gate_up_proj"],
        ..PLAIN
    },
    PLAIN,
    Family { name: "qwen3", model_types: &["qwen3"], ..PLAIN },
    Family {
        name: "qwen35",
        model_types: &["qwen3_5_text"],
        settings: &[
            SETTINGS,
            "full_attention_interval=full_attention_interval rope.dimension_sections=_sections \
            ssm.conv_kernel=linear_conv_kernel_dim ssm.state_size=linear_key_head_dim ssm.group_count=linear_num_key_heads \
            ssm.time_step_rank=linear_num_value_heads ssm.inner_size=_values_width nextn_predict_layers=_extra_layers \
            attention.recurrent_layers=_is_recurrent",
        ],
        blocks: &[
            BLOCKS,
            "post_attention_norm=post_attention_layernorm attn_qkv=linear_attn.in_proj_qkv attn_gate=linear_attn.in_proj_z \
            ssm_alpha=linear_attn.in_proj_a ssm_beta=linear_attn.in_proj_b ssm_conv1d=linear_attn.conv1d \
            ssm_norm=linear_attn.norm ssm_out=linear_attn.out_proj ssm_a=linear_attn.A_log ssm_dt.bias=linear_attn.dt_bias",
        ],
        adds_one: true,
        ..PLAIN
    },
    Family {
        name: "gemma3",
        model_types: &["gemma3_text"],
        settings: &[SETTINGS, GEMMA_SETTINGS, "attention.sliding_window_pattern=sliding_window_pattern"],
        blocks: &[BLOCKS, GEMMA_BLOCKS],
        adds_one: true,
        ..PLAIN
    },
    Family {
        name: "gemma4",
        model_types: &["gemma4_text", "gemma4_unified_text"],
        settings: &[
            SETTINGS,
            GEMMA_SETTINGS,
            "attention.sliding_window_pattern=_is_sliding attention.shared_kv_layers=num_kv_shared_layers \
            embedding_length_per_layer_input=hidden_size_per_layer_input feed_forward_length=_inner \
            attention.head_count_kv=_key_heads attention.key_length=global_head_dim attention.value_length=global_head_dim \
            rope.dimension_count=global_head_dim attention.key_length_swa=head_dim attention.value_length_swa=head_dim \
            rope.dimension_count_swa=head_dim",
        ],
        blocks: &[BLOCKS, GEMMA_BLOCKS],
        ..PLAIN
    },
];

pub fn pairs(table: &str) -> impl DoubleEndedIterator<Item = (&str, &str)> {
    table.split_whitespace().filter_map(|pair| pair.split_once('='))
}

type Conversion = fn(f32) -> f32;

/// How a tensor of the file differs from that of `transformers`.
#[derive(Default)]
pub struct Difference {
    /// An axis, and for each of its places in `transformers`, that in the file.
    pub order: Option<(usize, Vec<usize>)>,
    /// From the file's numbers, and back to them.
    pub numbers: Option<[Conversion; 2]>,
    pub is_transposed: bool,
    /// Whether the file lacks a middle axis of size 1.
    pub is_squeezed: bool,
}

impl Family {
    pub fn settings(&self) -> Vec<(&'static str, &'static str)> {
        let mut all: Vec<(&str, &str)> = Vec::new();
        for (name, key) in self.settings.iter().flat_map(|table| pairs(table)) {
            all.retain(|(earlier, _)| *earlier != name);
            all.push((name, key));
        }
        all
    }

    pub fn name_in_transformers(&self, name: &str) -> Option<String> {
        self.translate(name, ["blk.", self.block_prefix], |(from, to)| (from, to))
    }

    #[cfg(feature = "hub")]
    pub fn name_in_the_file(&self, name: &str) -> Option<String> {
        self.translate(name, [self.block_prefix, "blk."], |(to, from)| (from, to))
    }

    fn translate<'a>(
        &self,
        name: &str,
        [old, new]: [&str; 2],
        way: fn((&'a str, &'a str)) -> (&'a str, &'a str),
    ) -> Option<String> {
        let find = |tables: &[&'a str], name: &str| {
            let mut all = tables.iter().flat_map(|table| pairs(table)).rev().map(way);
            all.find_map(|(from, to)| {
                Some(format!("{to}{}", name.strip_prefix(from).filter(|rest| ["", ".weight", ".bias"].contains(rest))?))
            })
        };
        match name.strip_prefix(old).and_then(|rest| rest.split_once('.')) {
            Some((number, rest)) => Some(format!("{new}{number}.{}", find(self.blocks, rest)?)),
            None => find(&[self.ends], name),
        }
    }

    /// For the file's tensor `name`, whose sizes along its first and last axes are these.
    pub fn difference(&self, name: &str, [rows, columns]: [usize; 2], config: &Config) -> Result<Difference> {
        let layer =
            if name.starts_with("blk.") { name.split('.').nth(2) } else { name.split('.').next() }.unwrap_or_default();
        let heads = |key| config.optional_size(key)?.map_or_else(|| config.size("num_attention_heads"), Ok);
        let (key_heads, value_heads) =
            (config.optional_size("linear_num_key_heads")?, config.optional_size("linear_num_value_heads")?);
        let tiled = |axis: usize, len: usize, tail: Option<usize>| {
            let sizes = key_heads.zip(value_heads).filter(|(keys, values)| keys != values);
            sizes.map(|(keys, values)| (axis, tiled(len, tail.unwrap_or(len).min(len), [keys, values])))
        };
        let values_width = value_heads
            .zip(config.optional_size("linear_value_head_dim")?)
            .map(|(heads, width)| heads.saturating_mul(width));
        let order = match layer {
            "attn_q" if self.interleaves => Some((0, interleaved(rows, heads("num_attention_heads")?))),
            "attn_k" if self.interleaves => Some((0, interleaved(rows, heads("num_key_value_heads")?))),
            "attn_qkv" | "ssm_conv1d" => tiled(0, rows, values_width),
            "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt" => tiled(0, rows, None),
            "ssm_out" => tiled(1, columns, None),
            _ => None,
        };
        let numbers: Option<[Conversion; 2]> = match layer {
            "ssm_a" => Some([|x| (-x).ln(), |x| -x.exp()]),
            _ if self.adds_one && layer.ends_with("norm") && layer != "ssm_norm" => Some([|x| x - 1.0, |x| x + 1.0]),
            _ => None,
        };
        Ok(Difference {
            order,
            numbers,
            is_transposed: self.transposes && name.starts_with("blk."),
            is_squeezed: layer == "ssm_conv1d",
        })
    }
}

/// llama.cpp turns neighbouring rows together, and `transformers` the two halves of a head.
fn interleaved(rows: usize, heads: usize) -> Vec<usize> {
    let (width, half) = ((rows / heads).max(1), (rows / heads / 2).max(1));
    (0..rows).map(|row| row - row % width + 2 * (row % width % half) + row % width / half).collect()
}

/// The `tail` of `len` places is value heads. `transformers` has those of one key head together, and llama.cpp the first of
/// each key head, then the second of each.
fn tiled(len: usize, tail: usize, [key_heads, value_heads]: [usize; 2]) -> Vec<usize> {
    let (start, width, each) = (len - tail, (tail / value_heads).max(1), (value_heads / key_heads).max(1));
    let place = |at: usize| (at / width % each * key_heads + at / width / each) * width + at % width;
    (0..start).chain((0..tail).map(|at| start + place(at))).collect()
}

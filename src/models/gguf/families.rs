//! What llama.cpp calls each family's settings and tensors. Every table is of `llama.cpp's name=that of transformers`.

use crate::Result;
use crate::io::Config;
use crate::models::{gpt2, llama};

pub struct Family {
    pub name: &'static str,
    /// The first is what a file of it is read as.
    pub model_types: &'static [&'static str],
    /// Gives a config every value that is written.
    #[cfg_attr(not(feature = "hub"), expect(dead_code, reason = "a file is written with its tokenizer"))]
    pub resolve: fn(&Config) -> Result<Config>,
    pub settings: &'static str,
    /// Keys that are true if the file has a tensor.
    pub flags: &'static str,
    ends: &'static str,
    /// What comes before a block's number, and the names after it.
    blocks: (&'static str, &'static str),
    /// The layers whose rows are [`interleaved`], each with the key that counts its heads.
    interleaved: &'static str,
    /// Whether `transformers` has the blocks' matrices as `[inputs, outputs]`.
    transposes: bool,
}

const LLAMA: Family = Family {
    name: "llama",
    model_types: &["llama", "mistral"],
    resolve: llama::resolved,
    settings: "context_length=max_position_embeddings embedding_length=hidden_size block_count=num_hidden_layers \
        feed_forward_length=intermediate_size attention.head_count=num_attention_heads \
        attention.head_count_kv=num_key_value_heads attention.layer_norm_rms_epsilon=rms_norm_eps \
        attention.key_length=head_dim attention.value_length=head_dim rope.dimension_count=head_dim \
        rope.freq_base=rope_theta",
    flags: "blk.0.attn_output.bias=attention_bias blk.0.ffn_up.bias=mlp_bias",
    ends: "token_embd=model.embed_tokens output_norm=model.norm output=lm_head",
    blocks: (
        "model.layers.",
        "attn_norm=input_layernorm attn_q=self_attn.q_proj attn_k=self_attn.k_proj attn_v=self_attn.v_proj \
        attn_output=self_attn.o_proj attn_q_norm=self_attn.q_norm attn_k_norm=self_attn.k_norm \
        ffn_norm=post_attention_layernorm ffn_gate=mlp.gate_proj ffn_up=mlp.up_proj ffn_down=mlp.down_proj",
    ),
    interleaved: "attn_q=num_attention_heads attn_k=num_key_value_heads",
    transposes: false,
};

pub const FAMILIES: &[Family] = &[
    Family {
        name: "gpt2",
        model_types: &["gpt2"],
        resolve: gpt2::settings,
        settings: "context_length=n_positions embedding_length=n_embd block_count=n_layer feed_forward_length=n_inner \
            attention.head_count=n_head attention.head_count_kv=n_head attention.layer_norm_epsilon=layer_norm_epsilon",
        flags: "",
        ends: "token_embd=transformer.wte position_embd=transformer.wpe output_norm=transformer.ln_f output=lm_head",
        blocks: (
            "transformer.h.",
            "attn_norm=ln_1 attn_qkv=attn.c_attn attn_output=attn.c_proj ffn_norm=ln_2 ffn_up=mlp.c_fc ffn_down=mlp.c_proj",
        ),
        interleaved: "",
        transposes: true,
    },
    LLAMA,
    Family { name: "qwen2", model_types: &["qwen2"], interleaved: "", ..LLAMA },
    Family { name: "qwen3", model_types: &["qwen3"], interleaved: "", ..LLAMA },
];

pub fn pairs(table: &str) -> impl Iterator<Item = (&str, &str)> {
    table.split_whitespace().filter_map(|pair| pair.split_once('='))
}

/// Where a row lies in the file. llama.cpp turns neighbours together, and `transformers` the two halves of a head.
pub fn interleaved(row: usize, head_width: usize) -> usize {
    let (half, within) = ((head_width / 2).max(1), row % head_width.max(1));
    row - within + 2 * (within % half) + within / half
}

impl Family {
    pub fn name_in_transformers(&self, name: &str) -> Option<String> {
        self.translate(name, ["blk.", self.blocks.0], |(from, to)| (from, to))
    }

    #[cfg(feature = "hub")]
    pub fn name_in_the_file(&self, name: &str) -> Option<String> {
        self.translate(name, [self.blocks.0, "blk."], |(to, from)| (from, to))
    }

    fn translate<'a>(
        &self,
        name: &str,
        [old, new]: [&str; 2],
        way: fn((&'a str, &'a str)) -> (&'a str, &'a str),
    ) -> Option<String> {
        let (layer, kind) = name.rsplit_once('.')?;
        let find = |table, layer: &str| pairs(table).map(way).find(|(from, _)| *from == layer).map(|(_, to)| to);
        match layer.strip_prefix(old).and_then(|rest| rest.split_once('.')) {
            Some((number, layer)) => Some(format!("{new}{number}.{}.{kind}", find(self.blocks.1, layer)?)),
            None => Some(format!("{}.{kind}", find(self.ends, layer)?)),
        }
    }

    /// How many heads a tensor of the file has, if their rows are [`interleaved`].
    pub fn interleaved_heads(&self, name: &str, config: &Config) -> Result<Option<usize>> {
        let Some((_, key)) = pairs(self.interleaved).find(|(layer, _)| name.split('.').nth(2) == Some(layer)) else {
            return Ok(None);
        };
        config.optional_size(key)?.map_or_else(|| config.size("num_attention_heads"), Ok).map(Some)
    }

    pub fn is_transposed(&self, name: &str) -> bool {
        self.transposes && name.starts_with("blk.")
    }
}

//! What llama.cpp and `transformers` each call a tensor.

/// Without `.weight` or `.bias`, where both have that.
#[derive(Clone, Copy)]
pub struct TensorName {
    gguf: &'static str,
    transformers: &'static str,
}

impl TensorName {
    pub const fn new(gguf: &'static str, transformers: &'static str) -> Self {
        Self { gguf, transformers }
    }
}

/// In each list of tables, the first entry that matches wins.
#[derive(Clone, Copy)]
pub struct TensorNames {
    /// What comes before a block's number in `transformers`.
    pub block_prefix: &'static str,
    pub in_blocks: &'static [&'static [TensorName]],
    pub outside_blocks: &'static [&'static [TensorName]],
}

const GGUF_BLOCK_PREFIX: &str = "blk.";

impl TensorNames {
    pub const LLAMA_BLOCK: &[TensorName] = &[
        TensorName::new("attn_norm", "input_layernorm"),
        TensorName::new("attn_q", "self_attn.q_proj"),
        TensorName::new("attn_k", "self_attn.k_proj"),
        TensorName::new("attn_v", "self_attn.v_proj"),
        TensorName::new("attn_output", "self_attn.o_proj"),
        TensorName::new("attn_q_norm", "self_attn.q_norm"),
        TensorName::new("attn_k_norm", "self_attn.k_norm"),
        TensorName::new("ffn_norm", "post_attention_layernorm"),
        TensorName::new("ffn_gate", "mlp.gate_proj"),
        TensorName::new("ffn_up", "mlp.up_proj"),
        TensorName::new("ffn_down", "mlp.down_proj"),
    ];
    /// For a block with sandwich norms.
    pub const SANDWICH_NORMS: &[TensorName] = &[
        TensorName::new("post_attention_norm", "post_attention_layernorm"),
        TensorName::new("ffn_norm", "pre_feedforward_layernorm"),
        TensorName::new("post_ffw_norm", "post_feedforward_layernorm"),
    ];
    /// For a mixture that `transformers` calls `mlp`. The loader joins a file's gates and up projections first.
    pub const EXPERTS: &[TensorName] = &[
        TensorName::new("ffn_gate_inp", "mlp.gate"),
        TensorName::new("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
        TensorName::new("ffn_down_exps.weight", "mlp.experts.down_proj"),
        TensorName::new("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
        TensorName::new("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
        TensorName::new("ffn_up_shexp", "mlp.shared_expert.up_proj"),
        TensorName::new("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ];
    pub const LLAMA_OUTSIDE: &[TensorName] = &[
        TensorName::new("token_embd", "model.embed_tokens"),
        TensorName::new("output_norm", "model.norm"),
        TensorName::new("output", "lm_head"),
    ];
    pub const LLAMA: Self =
        Self { block_prefix: "model.layers.", in_blocks: &[Self::LLAMA_BLOCK], outside_blocks: &[Self::LLAMA_OUTSIDE] };

    pub fn in_transformers(&self, name: &str) -> Option<String> {
        self.translate(name, TensorName::new(GGUF_BLOCK_PREFIX, self.block_prefix), |x| (x.gguf, x.transformers))
    }

    pub fn in_gguf(&self, name: &str) -> Option<String> {
        self.translate(name, TensorName::new(GGUF_BLOCK_PREFIX, self.block_prefix), |x| (x.transformers, x.gguf))
    }

    fn translate(
        &self,
        name: &str,
        prefixes: TensorName,
        from_and_to: fn(TensorName) -> (&'static str, &'static str),
    ) -> Option<String> {
        let find = |tables: &[&[TensorName]], name: &str| {
            tables.iter().copied().flatten().find_map(|&entry| {
                let (from, to) = from_and_to(entry);
                let ending = name.strip_prefix(from).filter(|ending| ["", ".weight", ".bias"].contains(ending))?;
                Some(format!("{to}{ending}"))
            })
        };
        let (old_prefix, new_prefix) = from_and_to(prefixes);
        match name.strip_prefix(old_prefix).and_then(|rest| rest.split_once('.')) {
            Some((number, rest)) => Some(format!("{new_prefix}{number}.{}", find(self.in_blocks, rest)?)),
            None => find(self.outside_blocks, name),
        }
    }
}

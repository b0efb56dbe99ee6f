//! What tells the families apart, as data. A key in `defaults` has that value where `config.json` has none, as in its
//! class in `transformers`. One in `fixed` always has it: it is a trait of the family, or a key that its class ignores.

#[derive(Debug)]
pub struct Family {
    pub model_type: &'static str,
    pub name: &'static str,
    pub class: &'static str,
    pub usual_end: Option<i32>,
    pub defaults: &'static str,
    pub fixed: &'static str,
}

pub const DEFAULTS: &str = r#"{"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
    "rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 0, "rope_theta": 10000.0}"#;

/// Every trait, as most families have it.
pub const FIXED: &str = r#"{
    "input_bias": false, "head_norms": false, "value_norm": false, "zero_centred_norms": false, "sandwich_norms": false,
    "fused_projections": false, "gated_attention": false, "scaled_embedding": false, "layer_scalar": false,
    "outgrows_f16": false, "skips_rope": false, "ends_with_full_attention": false, "yarn_is_longrope": false,
    "turns_part": false, "activation_key": "hidden_act", "pattern_key": null, "pattern_of": null
}"#;

pub const FAMILIES: [Family; 10] = [
    Family {
        model_type: "llama",
        name: "Llama",
        class: "LlamaForCausalLM",
        usual_end: Some(2),
        defaults: r#"{"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048}"#,
        fixed: r#"{"use_sliding_window": false}"#,
    },
    Family {
        model_type: "mistral",
        name: "Mistral",
        class: "MistralForCausalLM",
        usual_end: Some(2),
        defaults: r#"{"vocab_size": 32000, "intermediate_size": 14336, "max_position_embeddings": 131072,
            "num_key_value_heads": 8}"#,
        fixed: r#"{"use_sliding_window": true, "max_window_layers": 0, "attention_bias": false, "mlp_bias": false}"#,
    },
    Family {
        model_type: "smollm3",
        name: "SmolLM3",
        class: "SmolLM3ForCausalLM",
        usual_end: Some(128_001),
        defaults: r#"{"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36,
            "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
            "sliding_window": null, "no_rope_layer_interval": 4, "tie_word_embeddings": true, "pad_token_id": 128004}"#,
        fixed: r#"{"skips_rope": true}"#,
    },
    Family {
        model_type: "phi3",
        name: "Phi-3",
        class: "Phi3ForCausalLM",
        usual_end: Some(32_000),
        defaults: r#"{"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "sliding_window": null,
            "pad_token_id": 32000}"#,
        fixed: r#"{"use_sliding_window": true, "max_window_layers": 0, "attention_bias": false, "mlp_bias": false,
            "fused_projections": true, "yarn_is_longrope": true, "turns_part": true}"#,
    },
    Family {
        model_type: "qwen2",
        name: "Qwen2",
        class: "Qwen2ForCausalLM",
        usual_end: None,
        defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768,
            "num_key_value_heads": 32, "max_window_layers": 28}"#,
        fixed: r#"{"attention_bias": false, "mlp_bias": false, "input_bias": true}"#,
    },
    Family {
        model_type: "qwen3",
        name: "Qwen3",
        class: "Qwen3ForCausalLM",
        usual_end: None,
        defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768,
            "num_key_value_heads": 32, "max_window_layers": 28, "head_dim": 128}"#,
        fixed: r#"{"mlp_bias": false, "head_norms": true}"#,
    },
    Family {
        model_type: "qwen3_5_text",
        name: "Qwen3.5",
        class: "Qwen3_5ForCausalLM",
        usual_end: None,
        defaults: r#"{"vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "head_dim": 256,
            "num_key_value_heads": 4, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
            "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
            "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32}"#,
        fixed: r#"{"use_sliding_window": false, "mlp_bias": false, "head_norms": true, "zero_centred_norms": true,
            "gated_attention": true, "turns_part": true, "outgrows_f16": true,
            "pattern_key": "full_attention_interval", "pattern_of": "linear_attention"}"#,
    },
    Family {
        model_type: "gemma3_text",
        name: "Gemma 3",
        class: "Gemma3ForCausalLM",
        usual_end: Some(1),
        defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
            "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 10000.0, "pad_token_id": 0}"#,
        fixed: r#"{"use_sliding_window": true, "mlp_bias": false, "head_norms": true, "zero_centred_norms": true,
            "sandwich_norms": true, "scaled_embedding": true, "outgrows_f16": true, "activation_key": "hidden_activation",
            "pattern_key": "sliding_window_pattern", "pattern_of": "sliding_attention"}"#,
    },
    GEMMA4,
    Family {
        model_type: "gemma4_unified_text",
        class: "Gemma4UnifiedForCausalLM",
        defaults: r#"{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 262144,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 1024,
            "global_head_dim": 512, "pad_token_id": 0, "rope_parameters": {"sliding_attention": {"rope_theta": 10000.0},
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
        ..GEMMA4
    },
];

const GEMMA4: Family = Family {
    model_type: "gemma4_text",
    name: "Gemma 4",
    class: "Gemma4ForCausalLM",
    usual_end: Some(1),
    defaults: r#"{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
        "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 512,
        "global_head_dim": 512, "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
        "pad_token_id": 0, "rope_parameters": {"sliding_attention": {"rope_theta": 10000.0},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
    fixed: r#"{"use_sliding_window": true, "mlp_bias": false, "head_norms": true, "value_norm": true,
        "sandwich_norms": true, "scaled_embedding": true, "layer_scalar": true, "outgrows_f16": true,
        "query_pre_attn_scalar": 1, "activation_key": "hidden_activation", "sliding_window_pattern": 6,
        "pattern_key": "sliding_window_pattern", "pattern_of": "sliding_attention", "ends_with_full_attention": true}"#,
};

//! What tells the encoders apart, as data: the names in their files, and the defaults of their configs.

#[derive(Debug)]
pub struct Family {
    pub model_type: &'static str,
    /// Its class in `transformers`, when it classifies.
    pub class: &'static str,
    /// What its names begin with there, but for those of the head.
    pub prefix: &'static str,
    /// Whether it reads pictures. Then each norm comes before its part of a block, and not after.
    pub sees: bool,
    /// Its own name for each key that is read, as `BERT's=its own`.
    pub keys: &'static str,
    pub defaults: &'static str,
    /// What comes before a block's number.
    pub blocks: &'static str,
    /// In a block: the queries, keys, values, attention's output and norm, then the MLP's two layers and norm.
    pub parts: [&'static str; 8],
    /// The head's hidden layer, if it has one, and whether that ends in tanh and not in a ReLU.
    pub pooler: Option<(&'static str, bool)>,
    pub output: &'static str,
    /// Whether what attention adds has dropout, as what the MLP adds has.
    pub drops_attention: bool,
    /// Whether positions count from after the padding token's number.
    pub skips_positions: bool,
    /// Whether it scales what each part adds, takes pictures of any size, and gives its head the patches' mean too.
    pub is_dino: bool,
}

const BERT: Family = Family {
    model_type: "bert",
    class: "BertForSequenceClassification",
    prefix: "bert.",
    sees: false,
    keys: "",
    defaults: r#"{"vocab_size": 30522, "type_vocab_size": 2, "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}"#,
    blocks: "encoder.layer",
    parts: [
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "attention.output.LayerNorm",
        "intermediate.dense",
        "output.dense",
        "output.LayerNorm",
    ],
    pooler: Some(("bert.pooler.dense", true)),
    output: "classifier",
    drops_attention: true,
    skips_positions: false,
    is_dino: false,
};

const ROBERTA: Family = Family {
    model_type: "roberta",
    class: "RobertaForSequenceClassification",
    prefix: "roberta.",
    defaults: r#"{"vocab_size": 50265, "type_vocab_size": 2, "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1,
        "pad_token_id": 1}"#,
    pooler: Some(("classifier.dense", true)),
    output: "classifier.out_proj",
    skips_positions: true,
    ..BERT
};

const VIT: Family = Family {
    model_type: "vit",
    class: "ViTForImageClassification",
    prefix: "vit.",
    sees: true,
    defaults: r#"{"image_size": 224, "patch_size": 16}"#,
    parts: [
        "attention.attention.query",
        "attention.attention.key",
        "attention.attention.value",
        "attention.output.dense",
        "layernorm_before",
        "intermediate.dense",
        "output.dense",
        "layernorm_after",
    ],
    pooler: None,
    ..BERT
};

pub const DEFAULTS: &str = r#"{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "layer_norm_eps": 1e-12,
    "intermediate_size": 3072, "max_position_embeddings": 512, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0,
    "qkv_bias": true, "type_vocab_size": 0, "pad_token_id": 0}"#;

pub const FAMILIES: [Family; 6] = [
    BERT,
    Family {
        model_type: "distilbert",
        class: "DistilBertForSequenceClassification",
        prefix: "distilbert.",
        keys: "hidden_size=dim num_hidden_layers=n_layers num_attention_heads=n_heads intermediate_size=hidden_dim \
            hidden_act=activation hidden_dropout_prob=dropout attention_probs_dropout_prob=attention_dropout \
            classifier_dropout=seq_classif_dropout",
        defaults: r#"{"vocab_size": 30522, "num_hidden_layers": 6, "hidden_dropout_prob": 0.1,
            "attention_probs_dropout_prob": 0.1, "classifier_dropout": 0.2}"#,
        blocks: "transformer.layer",
        parts: [
            "attention.q_lin",
            "attention.k_lin",
            "attention.v_lin",
            "attention.out_lin",
            "sa_layer_norm",
            "ffn.lin1",
            "ffn.lin2",
            "output_layer_norm",
        ],
        pooler: Some(("pre_classifier", false)),
        drops_attention: false,
        ..BERT
    },
    ROBERTA,
    Family { model_type: "xlm-roberta", class: "XLMRobertaForSequenceClassification", ..ROBERTA },
    VIT,
    Family {
        model_type: "dinov2",
        class: "Dinov2ForImageClassification",
        prefix: "dinov2.",
        defaults: r#"{"image_size": 224, "patch_size": 14, "mlp_ratio": 4, "layer_norm_eps": 1e-6}"#,
        parts: [
            "attention.attention.query",
            "attention.attention.key",
            "attention.attention.value",
            "attention.output.dense",
            "norm1",
            "mlp.fc1",
            "mlp.fc2",
            "norm2",
        ],
        is_dino: true,
        ..VIT
    },
];

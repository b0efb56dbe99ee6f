//! The parts that Llama and its descendants are built from. Each has a plain config, which a family fills in from its own.
//! Their parameters have the names of `transformers`.

mod attention;
mod block;
mod causal_conv;
mod config;
mod delta_net;
mod experts;
mod heads;
mod layer_types;
mod mixture;
mod mlp;
mod norm;
mod precision;
mod rope;
mod rope_config;
mod sublayers;
mod transformer;

pub use attention::{AttentionConfig, KvSource, Pass};
pub use block::{Block, BlockConfig};
pub use causal_conv::CausalConv;
pub use config::{CommonConfig, Defaults};
pub use delta_net::{DeltaNetConfig, OutputGate};
pub use experts::{ExpertKind, Experts, ExpertsConfig};
pub use heads::Heads;
pub use layer_types::LayerType;
pub use mixture::{MixtureConfig, MixtureNames, is_exact_in_a_mixture, new_router};
pub use mlp::{Activation, MlpConfig};
pub use precision::{Input, Precision};
pub use rope::Rope;
pub use rope_config::{RopeConfig, RopeScaling};
pub use sublayers::{FeedForward, FeedForwardConfig, Mixer, MixerConfig};
pub use transformer::{Names, Transformer, TransformerConfig};

//! The gated feed-forward network: `down(activation(gate(x)) * up(x))`.

use serde_json::json;

use super::precision::Precision;
use crate::io::Config;
use crate::models::Start;
use crate::nn::{Linear, Module, Visitor};
use crate::{Result, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    GeluTanh,
}

impl Activation {
    /// The one that `key` names, or else `usual`.
    pub fn read(config: &Config, key: &str, usual: Self) -> Result<Self> {
        config.only(key, &[json!("silu"), json!("swish"), json!("gelu_pytorch_tanh")])?;
        Ok(match config.get::<String>(key)?.as_deref() {
            None => usual,
            Some("gelu_pytorch_tanh") => Self::GeluTanh,
            Some(_) => Self::Silu,
        })
    }

    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Silu => x.silu(),
            Self::GeluTanh => x.gelu_tanh(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MlpConfig {
    pub intermediate_size: usize,
    pub activation: Activation,
    pub has_bias: bool,
    /// Whether one matrix gives both the gate and the up projection, as in Phi-3.
    pub is_fused: bool,
}

#[derive(Debug)]
pub struct Mlp {
    inputs: Inputs,
    down_proj: Linear,
    activation: Activation,
}

#[derive(Debug)]
enum Inputs {
    Separate { gate_proj: Linear, up_proj: Linear },
    Fused { gate_up_proj: Linear },
}

impl Mlp {
    pub fn new(config: &MlpConfig, hidden_size: usize, start: Start) -> Result<Self> {
        let &MlpConfig { intermediate_size, activation, has_bias, is_fused } = config;
        let widen = |outputs| start.linear(hidden_size, outputs, has_bias);
        let inputs = if is_fused {
            Inputs::Fused { gate_up_proj: widen(intermediate_size.saturating_mul(2))? }
        } else {
            Inputs::Separate { gate_proj: widen(intermediate_size)?, up_proj: widen(intermediate_size)? }
        };
        Ok(Self { inputs, down_proj: start.linear(intermediate_size, hidden_size, has_bias)?, activation })
    }

    pub fn forward(&self, x: &Tensor, precision: Precision) -> Result<Tensor> {
        let x = precision.input(x)?;
        let gated = match &self.inputs {
            // In this order, each matmul is fused with the op that follows it.
            Inputs::Separate { gate_proj, up_proj } => {
                self.activation.apply(&x.through(gate_proj)?.expensive())?.mul(x.through(up_proj)?.expensive())?
            }
            Inputs::Fused { gate_up_proj } => {
                let [gate, up] = x.through(gate_up_proj)?.expensive().chunk(-1)?;
                self.activation.apply(&gate)?.mul(up)?
            }
        };
        precision.input(&gated)?.through(&self.down_proj)
    }
}

impl Module for Mlp {
    fn visit(&self, visitor: &mut Visitor) {
        match &self.inputs {
            Inputs::Separate { gate_proj, up_proj } => {
                visitor.child("gate_proj", gate_proj);
                visitor.child("up_proj", up_proj);
            }
            Inputs::Fused { gate_up_proj } => visitor.child("gate_up_proj", gate_up_proj),
        }
        visitor.child("down_proj", &self.down_proj);
    }
}

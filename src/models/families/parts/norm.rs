//! A model's RMSNorm.

use crate::Result;
use crate::models::Start;
use crate::nn::RmsNorm;

#[derive(Clone, Copy, Debug)]
pub struct NormConfig {
    pub epsilon: f64,
    /// Whether it scales by `1 + weight`, as Gemma 3's and Qwen3.5's do.
    pub is_zero_centred: bool,
}

impl NormConfig {
    pub fn build(self, width: usize, start: Start) -> Result<RmsNorm> {
        let norm = RmsNorm::new(width, start.device)?.epsilon(self.epsilon);
        if self.is_zero_centred { norm.zero_centred() } else { Ok(norm) }
    }
}

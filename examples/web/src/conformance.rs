//! What the browser test needs beyond the page: the conformance runner, and a look at the calls that would block.

#[path = "../../conformance/case/mod.rs"]
mod case;

use tilegrad::{Device, DeviceOptions, Tensor, Tiling};
use wasm_bindgen::prelude::*;

#[wasm_bindgen]
pub struct Runner(Device);

#[wasm_bindgen]
impl Runner {
    /// `kind` is `cpu`, `gpu`, `workgroup` or `constrained`.
    pub async fn open(kind: &str) -> Result<Self, JsError> {
        let options = match kind {
            "cpu" => return Ok(Self(Device::cpu())),
            "gpu" => DeviceOptions::new(),
            "workgroup" => DeviceOptions::new().tiling(Tiling::Workgroup),
            "constrained" => DeviceOptions::new().constrained(true),
            _ => return Err(JsError::new(&format!("there is no device of kind {kind}"))),
        };
        Ok(Self(Device::gpu_async(&options).await?))
    }

    /// Runs the cases, one a line, and gives a line for each that fails.
    pub async fn failures(&self, lines: &str) -> Result<Vec<String>, JsError> {
        let mut failures = Vec::new();
        for case in case::Case::parse_lines(lines)? {
            failures.extend(case.check(&self.0).await.err().map(|why| format!("FAIL {}: {why}", case.id)));
        }
        Ok(failures)
    }

    /// Reads 1 + 2 with the call that waits.
    #[wasm_bindgen(js_name = blockingRead)]
    pub fn blocking_read(&self) -> Result<f32, JsError> {
        Ok(Tensor::new(1.0, &self.0)?.add(2)?.item()?)
    }
}

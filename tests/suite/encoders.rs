//! Published encoders, whose results `tests/pytorch/encoders.py` has recorded.

use tilegrad::io::load_safetensors;
use tilegrad::models::{Encoder, Outputs, Repo};
use tilegrad::nn::Layer;
use tilegrad::{Result, no_grad};

use crate::devices::both;
use crate::outcomes::assert_within;

#[test]
#[ignore = ".ci/encoders records the cases"]
fn features_and_logits_are_those_of_transformers() -> Result<()> {
    let cases = Vec::from_iter(std::fs::read_dir(std::env::var("ENCODER_CASES").unwrap()).unwrap().flatten());
    assert!(!cases.is_empty());
    for (case, device) in cases.iter().flat_map(|case| both().into_iter().map(move |device| (case, device))) {
        let name = case.file_name().to_string_lossy().replace(' ', "/");
        let expected = load_safetensors(case.path(), &device)?;
        let inputs = &expected["inputs"];
        let logits = expected.get("logits");
        let outputs = if logits.is_some() { Outputs::Saved } else { Outputs::None };
        let model = Encoder::load(Repo::open(&name)?.weights()?, outputs, &device)?;
        let mut error = no_grad(|| model.features(inputs, None))?.sub(&expected["features"])?;
        if inputs.rank() == 2 {
            error = inputs.ne(-1)?.unsqueeze(-1)?.where_cond(error, 0)?;
        }
        assert_within(&error, &error.zeros_like(), 1e-3, &name);
        if let Some(logits) = logits {
            assert_within(&no_grad(|| model.forward(inputs))?, logits, 1e-3, &name);
        }
        println!("{name} on {device}: the features differ by {:.1e}", error.abs()?.max(..)?.item::<f32>()?);
    }
    Ok(())
}

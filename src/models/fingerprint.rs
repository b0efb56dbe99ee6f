//! A sample of a base model's weights, by which its LoRA adapters know it again in any quantisation.

use serde::{Deserialize, Serialize};

use super::{LanguageModel, Storage};
use crate::nn::Module;
use crate::{DType, Format, Param, Result, Tensor, no_grad};

/// The most matrices that are sampled, and as many vectors. Vectors are never quantised, so they tell a model from its own
/// fine-tune even where the matrices cannot.
const MAX_SAMPLES: usize = 48;
const SAMPLE_LEN: usize = 32;
/// More than the relative error of bf16.
const FLOAT_TOLERANCE: f32 = 0.004;
/// For weights that are too small for f16.
const ABSOLUTE_TOLERANCE: f32 = 1e-5;

#[derive(Serialize, Deserialize, Debug)]
pub struct Fingerprint {
    samples: Vec<Sample>,
    /// What the model was quantised to as it loaded.
    pub quantized_to: Option<Format>,
}

/// The start of a vector, or of one row of a matrix.
#[derive(Serialize, Deserialize, Debug)]
struct Sample {
    name: String,
    row: Option<usize>,
    /// The relative error that its format may have brought.
    tolerance: f32,
    values: Vec<f32>,
}

impl Fingerprint {
    /// Of the model's frozen weights, apart from those that are `replaced`.
    pub fn of(model: &LanguageModel, replaced: &[Param]) -> Result<Self> {
        let mut weights = model.named_parameters();
        weights.retain(|(_, param)| replaced.iter().all(|other| other.id() != param.id()));
        // An export may fold attention's scale into the norm of the queries.
        weights.retain(|(name, _)| !name.contains("q_norm"));
        let mut samples = Vec::new();
        for rank in [1, 2] {
            let alike = Vec::from_iter(weights.iter().filter(|(_, param)| param.shape().len() == rank));
            let count = alike.len().min(MAX_SAMPLES);
            for place in 0..count {
                let (name, param) = alike[place * alike.len() / count];
                // The first and the last rows of an embedding are special tokens', which may have been set by hand.
                let row = (rank == 2).then(|| param.shape()[0] / 3);
                samples.push(Sample::of(model, name, param, row)?);
            }
        }
        samples.retain(|sample| sample.values.iter().all(|value| value.is_finite()));
        let quantized_to = match model.source.as_ref().map(|source| source.options.storage) {
            Some(Storage::QuantizedTo(format)) => Some(format),
            _ => None,
        };
        Ok(Self { samples, quantized_to })
    }

    /// The name of the weight that differs most, if `model` is another one. Weights that it lacks are passed over.
    pub fn mismatch(&self, model: &LanguageModel) -> Result<Option<&str>> {
        let weights = model.named_parameters();
        let mut distances = Vec::new();
        for sample in &self.samples {
            let Some((name, param)) = weights.iter().find(|(name, _)| *name == sample.name) else { continue };
            if sample.row.is_none_or(|row| param.shape().len() == 2 && row < param.shape()[0]) {
                distances.push((&*sample.name, sample.distance(&Sample::of(model, name, param, sample.row)?)));
            }
        }
        // A few samples may have been quantised badly, so it is the mean that counts.
        let mean = distances.iter().map(|(_, distance)| distance).sum::<f32>() / distances.len().max(1) as f32;
        let furthest = distances.into_iter().max_by(|(_, a), (_, b)| a.total_cmp(b));
        Ok(furthest.map(|(name, _)| name).filter(|_| mean > 1.0))
    }
}

impl Sample {
    fn of(model: &LanguageModel, name: &str, param: &Param, row: Option<usize>) -> Result<Self> {
        let read = || -> Result<Tensor> {
            let whole = row.map_or_else(|| Ok(param.value()), |row| param.rows(row..row + 1))?;
            whole.reshape([whole.len()])?.slice(0, 0..whole.len().min(SAMPLE_LEN))?.cast(DType::F32)
        };
        let in_the_file = model.source.as_ref().and_then(|source| source.weights.format(name));
        let tolerance =
            [in_the_file, param.format()].into_iter().flatten().map(tolerance).fold(FLOAT_TOLERANCE, f32::max);
        Ok(Self { name: name.to_owned(), row, tolerance, values: no_grad(read)?.to_vec()? })
    }

    /// The squared difference, over the most that the two formats explain.
    fn distance(&self, other: &Self) -> f32 {
        let tolerance = self.tolerance.hypot(other.tolerance).min(1.0);
        let mut difference = 0.0;
        let mut allowed = f32::MIN_POSITIVE;
        for (a, b) in self.values.iter().zip(&other.values) {
            difference += (a - b).powi(2);
            allowed += tolerance.powi(2) * (a * a + b * b) / 2.0 + ABSOLUTE_TOLERANCE.powi(2);
        }
        difference / allowed
    }
}

/// About three times a format's usual relative error.
fn tolerance(format: Format) -> f32 {
    if format.is_quantized() { 6.0 * libm::exp2f(-format.bits_per_weight() as f32) } else { FLOAT_TOLERANCE }
}

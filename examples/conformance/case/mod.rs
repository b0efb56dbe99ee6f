//! A conformance case and its judging. Nothing here blocks, so that it also runs in a browser.

mod ops;

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use tilegrad::{DType, Device, Tensor};

use ops::Step;

/// Floats may be off by this share of the answer, on top of the case's own `atol`.
const RELATIVE_TOLERANCE: f64 = 1e-4;

/// Inputs, the steps to take, and either the answers or that the steps must be refused.
#[derive(Deserialize)]
pub struct Case {
    pub id: String,
    inputs: BTreeMap<String, Input>,
    steps: Vec<Step>,
    #[serde(default)]
    expect: BTreeMap<String, Answer>,
    #[serde(default)]
    error: bool,
}

/// Why a case stopped. Only the library's refusal can be the right outcome.
enum Stop {
    Refused(tilegrad::Error),
    Malformed(String),
}

impl From<tilegrad::Error> for Stop {
    fn from(error: tilegrad::Error) -> Self {
        Self::Refused(error)
    }
}

impl Case {
    /// One case from each line.
    pub fn parse_lines(text: &str) -> serde_json::Result<Vec<Self>> {
        serde_json::Deserializer::from_str(text).into_iter().collect()
    }

    /// Runs the case, and says why if it fails.
    pub async fn check(&self, device: &Device) -> Result<(), String> {
        use tilegrad::Error::{Device, DeviceLost};
        match self.first_mismatch(device).await {
            Ok(_) if self.error => Err("accepted, but must be refused".into()),
            Ok(mismatch) => mismatch.map_or(Ok(()), Err),
            Err(Stop::Refused(fault @ (Device { .. } | DeviceLost { .. }))) => Err(fault.to_string()),
            Err(Stop::Refused(_)) if self.error => Ok(()),
            Err(Stop::Refused(error)) => Err(format!("refused: {error}")),
            Err(Stop::Malformed(why)) => Err(why),
        }
    }

    async fn first_mismatch(&self, device: &Device) -> Result<Option<String>, Stop> {
        let mut values = HashMap::new();
        for (name, input) in &self.inputs {
            values.insert(name, input.load(device)?);
        }
        let missing = |name: &String| Stop::Malformed(format!("no value is named {name}"));
        for step in &self.steps {
            let inputs = step.inputs.iter().map(|name| values.get(name).ok_or_else(|| missing(name)));
            let results = step.run(&inputs.collect::<Result<Vec<_>, _>>()?)?;
            values.extend(step.out.iter().zip(results));
        }
        let wanted: Vec<&String> = match self.steps.last() {
            Some(last) if self.error => last.out.iter().collect(),
            _ => self.expect.keys().collect(),
        };
        if wanted.is_empty() {
            return Err(Stop::Malformed("the case expects nothing".into()));
        }
        let results = wanted.iter().map(|name| values.remove(name).ok_or_else(|| missing(name)));
        let results = results.collect::<Result<Vec<_>, _>>()?;
        // With no handle on them, the values in between can be fused away, as in a user's program.
        drop(values);
        for (name, result) in wanted.into_iter().zip(&results) {
            let elements = read(result).await?;
            if let Some(why) = self.expect.get(name).and_then(|answer| answer.mismatch(result, &elements)) {
                return Ok(Some(format!("{name}: {why}")));
            }
        }
        Ok(None)
    }
}

async fn read(tensor: &Tensor) -> tilegrad::Result<Vec<f64>> {
    Ok(match tensor.dtype().is_float() {
        true => tensor.to_vec_async::<f32>().await?.into_iter().map(f64::from).collect(),
        false => tensor.to_vec_async::<i32>().await?.into_iter().map(f64::from).collect(),
    })
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Type {
    F32,
    I32,
    Bool,
}

impl From<Type> for DType {
    fn from(dtype: Type) -> Self {
        match dtype {
            Type::F32 => Self::F32,
            Type::I32 => Self::I32,
            Type::Bool => Self::Bool,
        }
    }
}

/// A JSON number, or `"NaN"`, `"inf"` or `"-inf"`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "serde_json::Value")]
struct Number(f64);

impl TryFrom<serde_json::Value> for Number {
    type Error = String;

    fn try_from(json: serde_json::Value) -> Result<Self, String> {
        let number = json.as_f64().or_else(|| json.as_str()?.parse().ok());
        number.map(Self).ok_or_else(|| format!("{json} is not a number"))
    }
}

#[derive(Deserialize)]
struct Input {
    dtype: Type,
    shape: Vec<usize>,
    #[serde(default)]
    data: Vec<Number>,
    fill: Option<Fill>,
}

impl Input {
    fn load(&self, device: &Device) -> Result<Tensor, Stop> {
        let values: Vec<f64> = match &self.fill {
            Some(fill) => (0..self.shape.iter().product()).map(|place| fill.element(place)).collect(),
            None => self.data.iter().map(|number| number.0).collect(),
        };
        let values = values.into_iter();
        let loaded = match self.dtype {
            Type::F32 => Tensor::from_slice(&values.map(|x| x as f32).collect::<Vec<_>>(), &self.shape, device)
                .and_then(|tensor| tensor.with_grad()),
            Type::I32 => Tensor::from_slice(&values.map(|x| x as i32).collect::<Vec<_>>(), &self.shape, device),
            Type::Bool => Tensor::from_slice(&values.map(|x| x != 0.0).collect::<Vec<_>>(), &self.shape, device),
        };
        loaded.map_err(|error| Stop::Malformed(format!("an input cannot be made: {error}")))
    }
}

/// Stands in for the data of a large input.
#[derive(Deserialize)]
struct Fill {
    seed: u32,
    low: i64,
    high: i64,
    scale: Option<f64>,
}

impl Fill {
    fn element(&self, place: usize) -> f64 {
        let hash = (place as u32).wrapping_add(self.seed).wrapping_mul(2_654_435_761);
        let hash = (hash ^ (hash >> 15)).wrapping_mul(2_246_822_519);
        (self.low + i64::from(hash ^ (hash >> 13)) % (self.high - self.low)) as f64 * self.scale.unwrap_or(1.0)
    }
}

#[derive(Deserialize)]
struct Answer {
    dtype: Type,
    shape: Vec<usize>,
    #[serde(default)]
    atol: f64,
    /// `None` is not checked.
    data: Vec<Option<Number>>,
    /// The flat positions that `data` gives, if not all.
    at: Option<Vec<usize>>,
}

impl Answer {
    fn mismatch(&self, result: &Tensor, elements: &[f64]) -> Option<String> {
        let dtype = DType::from(self.dtype);
        if result.dtype() != dtype || result.shape() != self.shape {
            return Some(format!("got {result:?}, want {dtype} {:?}", self.shape));
        }
        let places = self.at.clone().unwrap_or_else(|| (0..elements.len()).collect());
        if places.len() != self.data.len() {
            return Some(format!("the answer has {} values for {} places", self.data.len(), places.len()));
        }
        places.into_iter().zip(&self.data).find_map(|(place, want)| {
            let got = elements[place];
            let Number(want) = (*want)?;
            let allowed = if dtype.is_float() { self.atol + RELATIVE_TOLERANCE * want.abs() } else { 0.0 };
            let near = want.is_finite() && (got - want).abs() <= allowed;
            let agree = near || got == want || (got.is_nan() && want.is_nan());
            (!agree).then(|| format!("element {place}: got {got}, want {want}"))
        })
    }
}

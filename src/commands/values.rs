//! The types of settings' values. Each checks a flag's text and a keyword's value alike.

use std::convert::Infallible;
use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;

use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde_json::{Map, Value};

use super::keywords::{KeywordValue, text_of};
use crate::data::{Columns, DataSource, DateOrder, Decimal, FinetuneMethod, Records, TargetKind, Validation};
use crate::models::Quantization;
use crate::setting::DATA;
use crate::train::{Keep, LrSchedule, OptimizerKind, Precision, Reward};
use crate::{AdapterClass, DType, Format};

/// Makes keyword values of types that are read from text, given each one's type in Python.
macro_rules! from_text {
    ($($type:ty => $annotation:literal $(where ZERO_IS_OFF = $zero_is_off:literal)?,)+) => {$(
        impl $crate::commands::keywords::KeywordValue for $type {
            $(const ZERO_IS_OFF: bool = $zero_is_off;)?

            fn annotation() -> String {
                $annotation.into()
            }

            fn from_json(value: serde_json::Value) -> Result<Self, String> {
                $crate::commands::keywords::text_of(value)?.parse::<Self>().map_err(|error| error.to_string())
            }
        }
    )+};
}
pub(super) use from_text;

from_text! {
    String => "str",
    PathBuf => "StrPath",
    ModelName => "StrPath",
    usize => "int" where ZERO_IS_OFF = true,
    u64 => "int",
    f64 => "float" where ZERO_IS_OFF = true,
    Count => "int",
    Positive => "float",
    NotNegative => "float" where ZERO_IS_OFF = true,
    Bytes => "int | str",
    Amount => "float" where ZERO_IS_OFF = true,
    AdapterClass => "str",
}

/// Makes values of enums that are chosen by name.
macro_rules! choices {
    ($($type:ty { $($name:literal => $value:expr),+ })+) => {$(
        impl ValueEnum for $type {
            fn value_variants<'a>() -> &'a [Self] {
                &[$($value),+]
            }

            fn to_possible_value(&self) -> Option<PossibleValue> {
                let place = Self::value_variants().iter().position(|value| value == self)?;
                Some(PossibleValue::new([$($name),+][place]))
            }
        }

        impl KeywordValue for $type {
            fn annotation() -> String {
                format!("Literal{:?}", [$($name),+])
            }

            fn from_json(value: Value) -> Result<Self, String> {
                let ignores_case = true;
                let chosen = <Self as ValueEnum>::from_str(&text_of(value)?, ignores_case);
                chosen.map_err(|_| format!("expected one of {}", [$($name),+].join(", ")))
            }
        }
    )+};
}

/// A whole number, 1 or more.
#[derive(Clone, Copy, Debug)]
pub struct Count(usize);

impl FromStr for Count {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().ok().filter(|&count| count >= 1).map(Self).ok_or("expected a whole number, 1 or more")
    }
}

impl Count {
    /// The number.
    pub fn get(self) -> usize {
        self.0
    }
}

/// A finite number, 0 or more.
#[derive(Clone, Copy, Debug)]
pub struct NotNegative(f64);

impl FromStr for NotNegative {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.parse().ok().filter(|x: &f64| x.is_finite() && *x >= 0.0);
        number.map(Self).ok_or("expected a number, 0 or more")
    }
}

impl NotNegative {
    pub fn get(self) -> f64 {
        self.0
    }
}

/// A finite number above 0.
#[derive(Clone, Copy, Debug)]
pub struct Positive(f64);

impl FromStr for Positive {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.parse().ok().filter(|x: &f64| x.is_finite() && *x > 0.0);
        number.map(Self).ok_or("expected a number above 0, such as 0.001 or 1e-3")
    }
}

impl Positive {
    pub fn get(self) -> f64 {
        self.0
    }
}

/// A whole number, or a share below 1.
#[derive(Clone, Copy, Debug)]
pub enum Amount {
    Count(usize),
    Share(f64),
}

impl FromStr for Amount {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let share = || text.parse().ok().filter(|share| (0.0..1.0).contains(share)).map(Self::Share);
        text.parse()
            .ok()
            .map(Self::Count)
            .or_else(share)
            .ok_or("expected a whole number, or a share below 1 such as 0.1")
    }
}

/// A reward that is built in.
#[derive(Clone, Debug)]
pub struct RewardName(pub Reward);

impl FromStr for RewardName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Reward::named(text).map(Self).ok_or("expected one of exact, number, json")
    }
}

from_text! {
    RewardName => "Reward",
}

impl KeywordValue for Columns {
    fn annotation() -> String {
        "Mapping[str, str] | str".into()
    }

    fn from_json(value: Value) -> Result<Self, String> {
        let Value::Object(entries) = value else { return text_of(value)?.parse() };
        let pairs: Option<Vec<_>> =
            entries.iter().map(|(field, column)| Some((field.as_str(), column.as_str()?))).collect();
        Self::new(pairs.ok_or("expected a column's name for each field")?)
    }
}

/// A number of bytes, with or without a unit. KB, MB and GB count in thousands; K, M, G and KiB, MiB, GiB in 1024s.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(u64);

impl FromStr for Bytes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit = match unit.to_lowercase().as_str() {
            "" | "b" => Some(1_u64),
            "kb" => Some(1_000),
            "mb" => Some(1_000_000),
            "gb" => Some(1_000_000_000),
            "k" | "kib" => Some(1 << 10),
            "m" | "mib" => Some(1 << 20),
            "g" | "gib" => Some(1 << 30),
            _ => None,
        };
        match (number.trim().parse::<f64>(), unit) {
            (Ok(number), Some(unit)) if number > 0.0 => Ok(Self((number * unit as f64) as u64)),
            _ => Err("expected a size such as 512MiB or 2GB"),
        }
    }
}

impl Bytes {
    pub fn get(self) -> u64 {
        self.0
    }
}

/// A name on the hub, or a path.
#[derive(Clone, Debug)]
pub struct ModelName(String);

impl FromStr for ModelName {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.into()))
    }
}

impl ModelName {
    pub fn get(&self) -> String {
        self.0.clone()
    }
}

/// Values by name: a JSON object, or from Python a dict.
#[derive(Clone, Debug)]
pub struct Variables(Map<String, Value>);

impl FromStr for Variables {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = r#"expected a JSON object, such as {"enable_thinking": false}"#;
        serde_json::from_str(text).map(Self).map_err(|error| format!("{expected}: {error}"))
    }
}

impl KeywordValue for Variables {
    fn annotation() -> String {
        "Mapping[str, Any]".into()
    }

    fn from_json(value: Value) -> Result<Self, String> {
        match value {
            Value::Object(entries) => Ok(Self(entries)),
            _ => Err("expected a dict".into()),
        }
    }
}

impl Variables {
    pub fn get(&self) -> Map<String, Value> {
        self.0.clone()
    }
}

/// A path, or from Python examples in memory.
#[derive(Clone, Debug)]
pub enum Data {
    /// A file or a folder.
    Path(PathBuf),
    /// As a keyword, an object with their `name` and their list of `records`.
    Records(Records),
}

impl Data {
    pub(super) fn source(&self) -> DataSource<'_> {
        match self {
            Self::Path(path) => DataSource::Path(path),
            Self::Records(records) => DataSource::Records(records),
        }
    }
}

/// All that a setting of [`Data`] was given: some paths, or examples in memory.
#[derive(Default)]
pub struct GivenData {
    pub first_path: Option<PathBuf>,
    pub more_paths: Vec<PathBuf>,
    pub records: Option<Records>,
}

impl GivenData {
    pub fn of(all: &[Data]) -> crate::Result<Self> {
        if let [Data::Records(records)] = all {
            return Ok(Self { records: Some(records.clone()), ..Self::default() });
        }
        let path = |data: &Data| match data {
            Data::Path(path) => Ok(path.clone()),
            Data::Records(_) => {
                Err(crate::Error::job(format_args!("{DATA} may be several paths, but only one table in memory")))
            }
        };
        let mut paths = all.iter().map(path);
        Ok(Self {
            first_path: paths.next().transpose()?,
            more_paths: paths.collect::<crate::Result<_>>()?,
            records: None,
        })
    }
}

impl From<OsString> for Data {
    fn from(path: OsString) -> Self {
        Self::Path(path.into())
    }
}

fn records_in(value: &mut Value) -> Option<Records> {
    let name = value.get("name")?.as_str()?.to_owned();
    Some(Records::new(name, std::mem::take(value.get_mut("records")?.as_array_mut()?)))
}

impl KeywordValue for Data {
    fn annotation() -> String {
        "Data".into()
    }

    fn from_json(mut value: Value) -> Result<Self, String> {
        match records_in(&mut value) {
            Some(records) => Ok(Self::Records(records)),
            None => Ok(Self::Path(text_of(value)?.into())),
        }
    }
}

impl KeywordValue for Validation {
    const ZERO_IS_OFF: bool = true;

    fn annotation() -> String {
        "float | Data".into()
    }

    fn from_json(mut value: Value) -> Result<Self, String> {
        match records_in(&mut value) {
            Some(records) => Ok(Self::Records(records)),
            None if value.is_number() => Ok(match Amount::from_json(value)? {
                Amount::Count(count) => Self::Drawn(count),
                Amount::Share(share) => Self::Share(share),
            }),
            None => Ok(text_of(value)?.as_str().into()),
        }
    }
}

/// The formats that weights can be quantised to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantize(Format);

impl Quantize {
    pub fn get(self) -> Format {
        self.0
    }
}

/// The types that weights can compute in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FloatType(DType);

impl FloatType {
    pub fn get(self) -> DType {
        self.0
    }
}

/// The formats that weights can be written in, unquantised.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FloatFormat(Format);

impl FloatFormat {
    pub fn get(self) -> Format {
        self.0
    }
}

choices! {
    FloatFormat { "f32" => FloatFormat(Format::F32), "f16" => FloatFormat(Format::F16), "bf16" => FloatFormat(Format::BF16) }
    FinetuneMethod { "sft" => FinetuneMethod::Sft, "dpo" => FinetuneMethod::Dpo, "kto" => FinetuneMethod::Kto, "grpo" => FinetuneMethod::Grpo }
    Quantize { "q8_0" => Quantize(Format::Q8_0), "q4_k" => Quantize(Format::Q4_K) }
    Quantization { "q8_0" => Quantization::To(Format::Q8_0), "q4_k" => Quantization::To(Format::Q4_K), "same" => Quantization::Same }
    FloatType { "f32" => FloatType(DType::F32), "f16" => FloatType(DType::F16) }
    LrSchedule { "constant" => LrSchedule::Constant, "cosine" => LrSchedule::Cosine }
    OptimizerKind { "adam" => OptimizerKind::Adam, "adamw" => OptimizerKind::AdamW, "sgd" => OptimizerKind::Sgd }
    Precision { "f32" => Precision::F32, "mixed" => Precision::Mixed }
    Keep { "best" => Keep::Best, "last" => Keep::Last }
    TargetKind { "classify" => TargetKind::Classify, "regress" => TargetKind::Regress }
    Decimal { "point" => Decimal::Point, "comma" => Decimal::Comma }
    DateOrder { "day-first" => DateOrder::DayFirst, "month-first" => DateOrder::MonthFirst }
}

#[cfg(test)]
mod tests {
    use super::Bytes;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        assert_eq!(
            ["100", "1.5 kB", "2M", "1GiB"].map(|text| text.parse::<Bytes>().unwrap().get()),
            [100, 1500, 2 << 20, 1 << 30]
        );
        assert!(["", "-1", "0", "MB", "1 parsec", "nan"].iter().all(|text| text.parse::<Bytes>().is_err()));
    }
}

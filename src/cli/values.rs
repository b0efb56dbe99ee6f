//! Parsers of flags' values.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::DeserializeOwned;

/// One of a library enum's `names`.
pub fn one_of<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    names: &[&'static str],
) -> impl TypedValueParser<Value = T> + use<T> {
    PossibleValuesParser::new(names).try_map(|name| serde_json::from_value(name.into()))
}

/// One of these formats.
pub fn format_among(names: &[&'static str]) -> impl TypedValueParser<Value = crate::Format> + use<> {
    PossibleValuesParser::new(names).try_map(|name| name.parse())
}

pub fn at_least_one(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count >= 1).ok_or("expected a whole number, 1 or more")
}

pub fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|x: &f64| x.is_finite() && *x >= 0.0).ok_or("expected a number, 0 or more")
}

pub fn positive(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&x| x > 0.0).ok_or("expected a number above 0, such as 0.001 or 1e-3")
}

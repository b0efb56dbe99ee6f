//! The rewards that compare a completion with the example's answer.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::io::{Parsed, plain_text};
use crate::models::without_reasoning;

/// Whether a completion is right. It is an error if the answer is of no use to it.
pub type Check = fn(completion: &str, answer: &Value) -> Parsed<bool>;

fn text_of(answer: &Value) -> String {
    answer.as_str().map_or_else(|| answer.to_string(), |text| plain_text(without_reasoning(text)))
}

pub fn exact(completion: &str, answer: &Value) -> Parsed<bool> {
    Ok(plain_text(without_reasoning(completion)).trim() == text_of(answer).trim())
}

pub fn number(completion: &str, answer: &Value) -> Parsed<bool> {
    let right = last_number(&text_of(answer)).ok_or("its answer has no number in it")?;
    Ok(last_number(without_reasoning(completion)).is_some_and(|given| (given - right).abs() <= 1e-14 * right.abs()))
}

/// Such as `-1,234.5`, `3/4`, `\frac{3}{4}` or `2e3`. A dash after a digit or a letter is no sign.
fn last_number(text: &str) -> Option<f64> {
    static FRACTION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}").expect("it is valid"));
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        let whole = r"(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)";
        let pattern = format!(r"(\B-)?\$?({whole}(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|\B\.[0-9]+)(?:/([0-9]+))?");
        Regex::new(&pattern).expect("it is valid")
    });
    let text = FRACTION.replace_all(text, "$1/$2").replace('\u{2212}', "-").replace("...", " ");
    let last = NUMBER.captures_iter(&text).last()?;
    let size: f64 = last[2].replace(',', "").parse().ok()?;
    let divisor: f64 = last.get(3).map_or(Ok(1.0), |divisor| divisor.as_str().parse()).ok()?;
    Some(if last.get(1).is_some() { -size } else { size } / divisor).filter(|number| number.is_finite())
}

pub fn json(completion: &str, answer: &Value) -> Parsed<bool> {
    let right = match answer {
        Value::String(text) => json_in(text).ok_or("its answer is not JSON")?,
        other => other.clone(),
    };
    Ok(json_in(completion).is_some_and(|given| are_equal(&given, &right)))
}

fn json_in(text: &str) -> Option<Value> {
    let text = without_reasoning(text);
    let fenced = || text.split("```").nth(1).map(|block| block.strip_prefix("json").unwrap_or(block));
    serde_json::from_str(text).ok().or_else(|| serde_json::from_str(fenced()?).ok())
}

/// 1 is 1.0, and a key whose value is null is as good as absent, which it is in Parquet.
fn are_equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_equal(a, b)),
        (Value::Object(own), Value::Object(other)) => {
            own.keys().chain(other.keys()).all(|key| are_equal(&a[key], &b[key]))
        }
        _ => a == b,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_last_number_is_read_as_people_write_it() {
        for (text, right) in [
            ("2 + 2 = 4.", 4.0),
            ("so... 3 are left\n#### 1,234.50", 1234.5),
            ("1,2,3", 3.0),
            ("from 3-5", 5.0),
            ("x = -$7", -7.0),
            ("\u{2212}.5", -0.5),
            (r"\boxed{\frac{3}{4}}", 0.75),
            ("it is...8", 8.0),
        ] {
            assert_eq!(last_number(text), Some(right), "{text}");
        }
        assert_eq!(number("<think>7</think> I pass", &json!(7)), Ok(false));
        assert_eq!(number("1000000001", &json!("1000000000")), Ok(false));
        assert!(number("7", &json!("seven")).is_err());
    }

    #[test]
    fn json_is_compared_by_its_meaning() {
        let answer = json!({ "a": [1, "x"], "b": true });
        assert_eq!(json("Here:\n```json\n{\"b\": true, \"a\": [1.0, \"x\"]}\n```", &answer), Ok(true));
        assert_eq!(json(r#"{"b": true, "a": [1, "x"], "c": 0}"#, &answer), Ok(false));
        assert_eq!(json(&answer.to_string(), &json!(answer.to_string())), Ok(true));
        assert_eq!(json("{", &answer), Ok(false));
    }
}

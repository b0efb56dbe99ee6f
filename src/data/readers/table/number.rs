//! Numbers as people and spreadsheets write them.

use serde::{Deserialize, Serialize};

const CURRENCIES: [char; 5] = ['$', '€', '£', '¥', '₹'];
/// Thousands separators, besides the mark that is not the decimal one.
const GROUP_MARKS: [char; 6] = [' ', '\u{a0}', '\u{2009}', '\u{202f}', '\'', '’'];

/// The decimal mark.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Decimal {
    /// 1,234.5
    Point,
    /// 1.234,5
    Comma,
}

impl Decimal {
    pub(super) const ALL: [Self; 2] = [Self::Point, Self::Comma];

    /// The value of a cell such as `-1,234.5`, `1e3`, `$12`, `(12)` or `12%`, if it is within f32's range.
    pub(super) fn parse(self, cell: &str) -> Option<f64> {
        let (mark, other) = if self == Self::Point { ('.', ',') } else { (',', '.') };
        let is_padding = |letter: char| letter.is_whitespace() || CURRENCIES.contains(&letter);
        let cell = cell.trim_matches(is_padding);
        let in_brackets = || cell.strip_prefix('(')?.strip_suffix(')');
        let negated = cell.strip_prefix(['-', '−', '–']).or_else(in_brackets);
        let cell = negated.or(cell.strip_prefix('+')).unwrap_or(cell).trim_matches(is_padding);
        let (cell, shift) = cell.strip_suffix('%').map_or((cell, 0), |share| (share.trim_end(), -2));
        let (digits, exponent) = cell.split_once(['e', 'E']).unwrap_or((cell, "0"));
        let (whole, fraction) = digits.split_once(mark).unwrap_or((digits, ""));
        let groups: Vec<&str> = whole.split(|letter| letter == other || GROUP_MARKS.contains(&letter)).collect();
        let grouped = match groups[..] {
            // India groups all but the last three digits in twos.
            [first, ref middle @ .., last] => {
                (1..=3).contains(&first.len())
                    && !first.starts_with('0')
                    && middle.iter().all(|group| matches!(group.len(), 2 | 3))
                    && last.len() == 3
            }
            _ => true,
        };
        if !grouped || !groups.iter().chain([&fraction]).all(|part| part.bytes().all(|byte| byte.is_ascii_digit())) {
            return None;
        }
        let exponent = i64::from(exponent.parse::<i32>().ok()?) + shift;
        let magnitude: f64 = format!("{}.{fraction}e{exponent}", groups.concat()).parse().ok()?;
        (magnitude <= f32::MAX.into()).then_some(if negated.is_some() { 0.0 - magnitude } else { magnitude })
    }
}

/// A cell's value with either decimal mark.
pub fn any_number(cell: &str) -> Option<f64> {
    Decimal::Point.parse(cell).or_else(|| Decimal::Comma.parse(cell))
}

#[cfg(test)]
mod tests {
    use super::Decimal::{Comma, Point};

    #[test]
    fn a_number_is_read_in_each_spelling_and_nothing_else_is() {
        for (cell, with_point, with_comma) in [
            ("12", Some(12.0), Some(12.0)),
            ("-.5", Some(-0.5), None),
            ("0,125", None, Some(0.125)),
            ("1,234", Some(1234.0), Some(1.234)),
            ("1.234.567,5", None, Some(1_234_567.5)),
            ("12,34,567", Some(1_234_567.0), None),
            ("1\u{a0}234,5 €", None, Some(1234.5)),
            ("($1,234.50)", Some(-1234.5), None),
            ("−1,5E+03", None, Some(-1500.0)),
            ("7.3 %", Some(0.073), None),
        ] {
            assert_eq!((Point.parse(cell), Comma.parse(cell)), (with_point, with_comma), "{cell}");
        }
        for cell in ["", "-", ".", "e5", "inf", "NaN", "1e99", "01.02.2024", "2024-01-02", "1,2,3", "12 kg", "--1"] {
            assert_eq!(super::any_number(cell), None, "{cell}");
        }
    }
}

//! Dates as people and spreadsheets write them.

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

const MONTHS: &str = "january february march april may june july august september october november december";
/// As in spreadsheets, a year of two digits is at most this.
const LAST_SHORT_YEAR: u32 = 2029;

/// How to read a date that is all digits and ends in its year.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum DateOrder {
    /// 31/12/2024
    DayFirst,
    /// 12/31/2024
    MonthFirst,
}

impl DateOrder {
    pub(super) const ALL: [Self; 2] = [Self::DayFirst, Self::MonthFirst];

    /// The days since 30 December 1899, which is how a spreadsheet numbers a date. A time of day is the fraction.
    pub(super) fn parse(self, cell: &str) -> Option<f64> {
        let (date, time) = match cell.split_once(':').map(|(before, _)| before.rfind([' ', 'T'])) {
            Some(Some(end)) => cell.split_at(end),
            Some(None) => return seconds(cell).filter(|_| is_a_time(cell)).map(|seconds| seconds / 86_400.0),
            None => (cell, " 0:0"),
        };
        let month_number = |field: &str| {
            let is_abbreviated = |month: &str| field.len() >= 3 && month.starts_with(&field.to_lowercase());
            MONTHS.split(' ').position(is_abbreviated).map(|month| month as u32 + 1)
        };
        let is_year = |field: &str| field.len() == 4 && field.starts_with(['1', '2']);
        let fields: Vec<&str> = date.split(['-', '/', '.', ',', ' ']).filter(|field| !field.is_empty()).collect();
        let (year, month, day) = match fields[..] {
            // A month counts as its first day. With a point or a comma, it would be a number.
            [year, month] | [month, year]
                if is_year(year)
                    && (month_number(month).is_some()
                        || !date.contains(['.', ',', ' ']) && date.starts_with(char::is_numeric)) =>
            {
                (year, month, "1")
            }
            [month, day, year] if month_number(month).is_some() => (year, month, day),
            [year, month, day] if year.len() == 4 => (year, month, day),
            [month, day, year] if self == Self::MonthFirst && month_number(day).is_none() => (year, month, day),
            [day, month, year] => (year, month, day),
            _ => return None,
        };
        let year = match (year.len(), year.parse::<u32>().ok()?) {
            (4, year @ 1..) => year,
            // Otherwise, it may as well be a version or a code.
            (2, year) if date.contains('/') || month_number(month).is_some() => {
                LAST_SHORT_YEAR - (LAST_SHORT_YEAR - year) % 100
            }
            _ => return None,
        };
        let month = month_number(month).or(month.parse().ok())?;
        let day = day.parse().ok()?;
        let date = Date::new(year as i16, month.try_into().ok()?, day).ok()?;
        let days = date.duration_since(Date::constant(1899, 12, 30)).as_hours() as f64 / 24.0;
        Some(days + seconds(&time[1..])? / 86_400.0)
    }
}

/// Whether a cell is a time of day: `14:30` is, and `16:9` is not.
fn is_a_time(cell: &str) -> bool {
    let digits = cell.trim_end_matches(['a', 'p', 'm', 'A', 'P', 'M', ' ']).split('.').next().unwrap_or_default();
    digits.split(':').skip(1).all(|field| field.len() == 2)
        && digits.bytes().all(|byte| byte.is_ascii_digit() || byte == b':')
}

/// The seconds since local midnight of `14:30`, `2:30:05 PM` or `14:30:05.5+01:00`.
fn seconds(time: &str) -> Option<f64> {
    let end = time.find(|letter: char| !letter.is_ascii_digit() && !":.".contains(letter)).unwrap_or(time.len());
    let mut fields = time[..end].split(':').map(|field| field.parse::<f64>().ok().filter(|&count| count < 61.0));
    let hour = fields.next()??;
    let minute = fields.next()??;
    let second = fields.next().unwrap_or(Some(0.0))?;
    let hour = match &*time[end..].trim().to_lowercase() {
        "am" => hour % 12.0,
        "pm" => hour % 12.0 + 12.0,
        _ => hour,
    };
    Some((hour * 60.0 + minute) * 60.0 + second)
}

#[cfg(test)]
mod tests {
    use super::DateOrder::{DayFirst, MonthFirst};

    #[test]
    fn a_date_is_the_number_that_a_spreadsheet_gives_it() {
        for cell in ["2024-02-29", "2024/2/29", "29 Feb 2024", "February 29, 2024", "29-FEB-24"] {
            assert_eq!([DayFirst.parse(cell), MonthFirst.parse(cell)], [Some(45_351.0); 2], "{cell}");
        }
        assert_eq!([DayFirst.parse("1/2/70"), MonthFirst.parse("1/2/70")], [Some(25_600.0), Some(25_570.0)]);
        assert_eq!(
            [DayFirst.parse("12/31/1999 6:00 PM"), MonthFirst.parse("12/31/1999 6:00 PM")],
            [None, Some(36_525.75)]
        );
        assert_eq!([DayFirst.parse("01.12.2024"), MonthFirst.parse("01.12.2024")], [Some(45_627.0), Some(45_303.0)]);
        assert_eq!(["2024-03", "3/2024", "Mar 2024"].map(|month| DayFirst.parse(month)), [Some(45_352.0); 3]);
        assert_eq!(["18:00", "6:00:00 PM"].map(|time| DayFirst.parse(time)), [Some(0.75); 2]);
        assert_eq!(DayFirst.parse("1970-01-01T12:00:00Z"), Some(25_569.5));
        for cell in [
            "2023-02-29",
            "2024-13-01",
            "0000-01-01",
            "1.2.10",
            "16:9",
            "2024.03",
            "-2024-03",
            "a b c",
            "1 2 3",
            "2024",
            "é é:é",
        ] {
            assert_eq!(DayFirst.parse(cell), None, "{cell}");
        }
    }
}

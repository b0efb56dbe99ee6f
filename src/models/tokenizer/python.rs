//! Python's Jinja behaviour, where MiniJinja's differs.

use jiff::ZonedDateTime;
use jiff::fmt::strtime::{self, BrokenDownTime, PosixCustom};
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

pub fn imitate(jinja: &mut Environment, now: ZonedDateTime) {
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    jinja.add_function("strftime_now", move |format: &str| strftime(&now, format));
    jinja.add_filter("tojson", to_json);
    jinja.add_filter("string", |value: &Value| text_of(value));
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| value.is_undefined() || value.len().is_some());
    jinja.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    jinja.add_filter(
        "length",
        |value: &Value| if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) },
    );
}

pub fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// As for Python's naive `datetime`: `%z` and `%Z` are empty, and `%f` is microseconds.
fn strftime(now: &ZonedDateTime, format: &str) -> Result<String, Error> {
    let in_our_codes = |part: &str| part.replace("%f", "%6f").replace("%z", "").replace("%Z", "");
    let format = format.split("%%").map(in_our_codes).collect::<Vec<_>>().join("%%");
    let style = strtime::Config::new().custom(PosixCustom::new()).lenient(true);
    BrokenDownTime::from(now).to_string_with_config(&style, format).map_err(failure)
}

/// How lists and mappings are written out.
struct Style {
    is_json: bool,
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
}

/// Python's `str`.
pub fn text_of(value: &Value) -> String {
    let style = Style {
        is_json: false,
        indent: None,
        item_separator: ", ".into(),
        key_separator: ": ".into(),
        sort_keys: false,
    };
    if value.is_undefined() || value.as_str().is_some() { value.to_string() } else { style.write(value, 0) }
}

/// `json.dumps`, with the defaults that `transformers` gives it.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get::<Option<usize>>("indent")?.map(|spaces| spaces.min(64));
    let given = options.get::<Option<Vec<String>>>("separators")?.and_then(|pair| <[String; 2]>::try_from(pair).ok());
    let default_item_separator = if indent.is_some() { "," } else { ", " };
    let [item_separator, key_separator] = given.unwrap_or([default_item_separator.into(), ": ".into()]);
    let is_set = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let style = Style { is_json: true, indent, item_separator, key_separator, sort_keys: is_set("sort_keys")? };
    let text = style.write(value, 0);
    let escaped =
        |unit: u16| char::from_u32(unit.into()).filter(char::is_ascii).map_or(format!("\\u{unit:04x}"), Into::into);
    Ok(if is_set("ensure_ascii")? { text.encode_utf16().map(escaped).collect() } else { text })
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> String {
        const MAX_DEPTH: usize = 128;
        let mut items: Vec<Value> = match (value.kind(), self.is_json) {
            (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) if depth < MAX_DEPTH => {
                value.try_iter().into_iter().flatten().collect()
            }
            (ValueKind::String, true) => return serde_json::Value::from(value.as_str()).to_string(),
            (ValueKind::String, false) => return quoted(&value.to_string()),
            (ValueKind::Bool, true) => return value.is_true().to_string(),
            (ValueKind::Bool, false) => return if value.is_true() { "True" } else { "False" }.into(),
            (ValueKind::Number, _) => return number(value),
            (_, is_json) => return if is_json { "null" } else { "None" }.into(),
        };
        let is_map = value.kind() == ValueKind::Map;
        if is_map && self.sort_keys {
            items.sort();
        }
        let line =
            |depth: usize| self.indent.map_or(String::new(), |spaces| format!("\n{}", " ".repeat(spaces * depth)));
        let entry = |item: &Value| {
            let mut text = line(depth + 1) + &self.write(item, depth + 1);
            if is_map {
                text += &self.key_separator;
                text += &self.write(&value.get_item(item).unwrap_or_default(), depth + 1);
            }
            text
        };
        let inside = if items.is_empty() {
            String::new()
        } else {
            items.iter().map(entry).collect::<Vec<_>>().join(&self.item_separator) + &line(depth)
        };
        if is_map { format!("{{{inside}}}") } else { format!("[{inside}]") }
    }
}

/// As in Python, a float's exponent has a sign and at least two digits.
fn number(value: &Value) -> String {
    let Some(float) = f64::try_from(value.clone()).ok().filter(|_| !value.is_integer()) else {
        return value.to_string();
    };
    let text = format!("{float:?}");
    let parts = text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map_or(text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}

/// Python's `repr`.
fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = |letter: char| match letter {
        '\n' | '\r' | '\t' | '\\' => letter.escape_default().to_string(),
        _ if letter == quote => format!("\\{letter}"),
        _ if letter.is_control() => format!("\\x{:02x}", u32::from(letter)),
        _ => letter.into(),
    };
    format!("{quote}{}{quote}", text.chars().map(escaped).collect::<String>())
}

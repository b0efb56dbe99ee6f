//! Declaring settings once, as both the program's flags and Python's keywords.

use std::path::PathBuf;

use serde_json::{Map, Value};

use crate::{Error, Result};

/// Declares a group of settings. Each field is a flag for `clap` and a keyword of the same name, or another group.
macro_rules! declare {
    ($(#[$($outer:tt)*])* pub struct $name:ident { $($(#[$($inner:tt)*])* $field:ident: $type:ty,)+ }) => {
        #[derive(clap::Args, Clone, Debug)]
        #[allow(missing_docs, reason = "clap would show a group's comment as the help of a command")]
        $(#[$($outer)*])*
        pub struct $name {
            $($(#[$($inner)*])* pub $field: $type,)+
        }

        impl $crate::commands::keywords::Field for $name {
            fn take(_: &str, given: &mut serde_json::Map<String, serde_json::Value>) -> $crate::Result<Self> {
                Ok(Self { $($field: $crate::commands::keywords::Field::take(stringify!($field), given)?,)+ })
            }

            fn list(_: &'static str, keywords: &mut Vec<$crate::commands::keywords::Keyword>) {
                $(<$type as $crate::commands::keywords::Field>::list(stringify!($field), keywords);)+
            }
        }
    };
}

/// A setting, as Python's signature has it.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Keyword {
    /// The name of its field.
    pub name: &'static str,
    /// Its type, in Python's syntax.
    pub annotation: String,
    /// Its default, in Python's syntax, unless it is required.
    pub default: Option<&'static str>,
    /// Its flag's help.
    pub help: String,
}

/// A group of settings that can be given as keywords.
pub trait Keywords: Field + clap::Args {
    /// Every keyword, in order.
    fn keywords() -> Vec<Keyword> {
        let mut keywords = Vec::new();
        Self::list("", &mut keywords);
        let command = Self::augment_args(clap::Command::new(""));
        let names = Vec::from_iter(keywords.iter().map(|keyword| keyword.name));
        for keyword in &mut keywords {
            let flag = command.get_arguments().find(|flag| flag.get_id() == keyword.name);
            keyword.help = flag.and_then(clap::Arg::get_help).map(ToString::to_string).unwrap_or_default();
            if names.contains(&&*opposite(keyword.name)) {
                keyword.annotation = "bool | None".into();
                keyword.default = Some("None");
            }
        }
        keywords
    }

    /// Reads the keywords that were `given`, of which null is the default. An unknown one is an error.
    fn from_keywords(mut given: Map<String, Value>) -> Result<Self> {
        // Where a flag has an opposite, false is a choice too.
        let names = Vec::from_iter(Self::keywords().into_iter().map(|keyword| keyword.name));
        for name in &names {
            if names.contains(&&*opposite(name)) && given.get(*name) == Some(&Value::Bool(false)) {
                given.insert(opposite(name), Value::Bool(true));
            }
        }
        let settings = Self::take("", &mut given)?;
        match given.keys().next() {
            Some(name) => Err(Error::job(format_args!("there is no setting `{name}`"))),
            None => Ok(settings),
        }
    }
}

impl<T: Field + clap::Args> Keywords for T {}

fn opposite(name: &str) -> String {
    format!("no_{name}")
}

/// The type of a field in a group of settings.
pub trait Field: Sized {
    /// Takes the field `name` out of the keywords that were `given`.
    fn take(name: &str, given: &mut Map<String, Value>) -> Result<Self>;

    /// Adds the field `name` to `keywords`, without its help.
    fn list(name: &'static str, keywords: &mut Vec<Keyword>);
}

/// The type of one value of a setting.
pub trait KeywordValue: Sized {
    /// Whether 0 switches its setting off, though the default may not. Then false is unclear; otherwise it is the default.
    const ZERO_IS_OFF: bool = false;

    /// Its type in Python.
    fn annotation() -> String;

    /// The error says what was expected.
    fn from_json(value: Value) -> Result<Self, String>;
}

/// A string or a number, as it would be typed after a flag.
pub fn text_of(value: Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(number) => Ok(number.to_string()),
        Value::Bool(false) => Err("expected 0 for none, or None for the default".into()),
        Value::Bool(true) => Err("expected a value, and not True".into()),
        _ => Err("expected one string or number".into()),
    }
}

fn keyword(name: &'static str, annotation: String, default: Option<&'static str>) -> Keyword {
    Keyword { name, annotation, default, help: String::new() }
}

fn read<T: KeywordValue>(name: &str, value: Value) -> Result<T> {
    let shown = match &value {
        Value::String(_) | Value::Number(_) => format!(" {value}"),
        _ => String::new(),
    };
    T::from_json(value).map_err(|expected| Error::job(format_args!("invalid value{shown} for `{name}`: {expected}")))
}

impl<T: KeywordValue> Field for Option<T> {
    fn take(name: &str, given: &mut Map<String, Value>) -> Result<Self> {
        match given.remove(name) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::Bool(false)) if !T::ZERO_IS_OFF => Ok(None),
            Some(value) => read(name, value).map(Some),
        }
    }

    fn list(name: &'static str, keywords: &mut Vec<Keyword>) {
        keywords.push(keyword(name, format!("{} | None", T::annotation()), Some("None")));
    }
}

/// A setting that must be given.
impl<T: KeywordValue> Field for T {
    fn take(name: &str, given: &mut Map<String, Value>) -> Result<Self> {
        let value = <Option<T> as Field>::take(name, given)?;
        value.ok_or_else(|| Error::job(format_args!("`{name}` must be given")))
    }

    fn list(name: &'static str, keywords: &mut Vec<Keyword>) {
        keywords.push(keyword(name, T::annotation(), None));
    }
}

/// A flag that may be repeated: one value, or a list.
impl<T: KeywordValue> Field for Vec<T> {
    fn take(name: &str, given: &mut Map<String, Value>) -> Result<Self> {
        let values = match given.remove(name) {
            None | Some(Value::Null | Value::Bool(false)) => Vec::new(),
            Some(Value::Array(values)) => values,
            Some(value) => vec![value],
        };
        values.into_iter().map(|value| read(name, value)).collect()
    }

    fn list(name: &'static str, keywords: &mut Vec<Keyword>) {
        keywords.push(keyword(name, format!("{0} | Iterable[{0}] | None", T::annotation()), Some("None")));
    }
}

/// A flag with no value.
impl Field for bool {
    fn take(name: &str, given: &mut Map<String, Value>) -> Result<Self> {
        match given.remove(name) {
            None | Some(Value::Null) => Ok(false),
            Some(Value::Bool(is_set)) => Ok(is_set),
            Some(other) => Err(Error::job(format_args!("invalid value {other} for `{name}`: expected True or False"))),
        }
    }

    fn list(name: &'static str, keywords: &mut Vec<Keyword>) {
        keywords.push(keyword(name, "bool".into(), Some("False")));
    }
}

/// A flag that may have a path.
impl Field for Option<Option<PathBuf>> {
    fn take(name: &str, given: &mut Map<String, Value>) -> Result<Self> {
        match given.remove(name) {
            None | Some(Value::Null | Value::Bool(false)) => Ok(None),
            Some(Value::Bool(true)) => Ok(Some(None)),
            Some(path) => Ok(Some(Some(read(name, path)?))),
        }
    }

    fn list(name: &'static str, keywords: &mut Vec<Keyword>) {
        keywords.push(keyword(name, format!("bool | {}", PathBuf::annotation()), Some("False")));
    }
}

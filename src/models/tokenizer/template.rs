//! Running a chat template as `transformers` does. It is untrusted code, so its time and memory are bounded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use jiff::ZonedDateTime;
use minijinja::machinery::{self, Instruction, Instructions, Vm};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};

use super::python::{self, failure};
use crate::{Error, Result};

pub const OP: &str = "chat";
/// What stands before and after the text of a `{% generation %}` block. No text holds these non-characters.
pub const GENERATION_START: char = '\u{fdd1}';
pub const GENERATION_END: char = '\u{fdd2}';

/// The instructions that a template may run, and more for each byte of its input.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_BYTE: u64 = 2_000;
/// The size in bytes that one value may have, and more for each byte of the input.
const BASE_VALUE_SIZE: usize = 1 << 20;
const VALUE_SIZE_PER_BYTE: usize = 16;
/// How much one run may build and write in all, in multiples of the largest value.
const MAX_BUILT: usize = 256;
const MAX_WRITTEN: usize = 8;

pub struct Template<'a> {
    jinja: Environment<'a>,
    program: Instructions<'a>,
    usage: Arc<Usage>,
}

/// The bytes that the current run has used.
#[derive(Default)]
struct Usage {
    built: AtomicUsize,
    written: AtomicUsize,
}

/// `source` with each `{% generation %}` rewritten as a filter block, since MiniJinja has no custom tags.
pub fn with_generation_filters(source: &str) -> String {
    let rewritten = |after_opening: &str| match after_opening.split_once("%}") {
        Some((tag, rest)) => match tag.trim_matches(|letter: char| letter.is_whitespace() || "+-".contains(letter)) {
            "generation" => format!("{}%}}{rest}", tag.replace("generation", "filter generation")),
            "endgeneration" => format!("{}%}}{rest}", tag.replace("generation", "filter")),
            _ => after_opening.to_owned(),
        },
        None => after_opening.to_owned(),
    };
    source.split("{%").map(rewritten).collect::<Vec<_>>().join("{%")
}

impl<'a> Template<'a> {
    /// A template for conversations of up to `input_bytes`.
    pub fn new(source: &'a str, input_bytes: usize, now: ZonedDateTime) -> Result<Self> {
        let mut jinja = Environment::new();
        let usage = Arc::<Usage>::default();
        python::imitate(&mut jinja, now);
        jinja.set_fuel(Some(BASE_FUEL + FUEL_PER_BYTE * input_bytes as u64));
        let max_size = BASE_VALUE_SIZE + VALUE_SIZE_PER_BYTE * input_bytes;
        let filter_usage = usage.clone();
        jinja.add_filter("bounded", move |value: Value| {
            let size = value.as_str().map(str::len).or(value.len()).unwrap_or(0);
            let fits = size <= max_size && filter_usage.built.fetch_add(size, Relaxed) / max_size < MAX_BUILT;
            if fits { Ok(value) } else { Err(failure("it builds too much text")) }
        });
        let formatter_usage = usage.clone();
        jinja.set_formatter(move |out, _, value| {
            let text = python::text_of(value);
            let fits = formatter_usage.written.fetch_add(text.len(), Relaxed) / max_size < MAX_WRITTEN;
            if fits { Ok(out.write_str(&text)?) } else { Err(failure("it writes too much text")) }
        });
        jinja.add_filter("generation", |state: &minijinja::State, text: String| {
            match state.lookup("marks_generation") {
                Some(wanted) if wanted.is_true() => format!("{GENERATION_START}{text}{GENERATION_END}"),
                _ => text,
            }
        });
        let settings = machinery::TemplateConfig {
            syntax_config: Default::default(),
            ws_config: machinery::WhitespaceConfig {
                trim_blocks: true,
                lstrip_blocks: true,
                keep_trailing_newline: false,
            },
            default_auto_escape: Arc::new(|_| AutoEscape::None),
        };
        let compiled = machinery::CompiledTemplate::new("chat", source, &settings).map_err(failed)?;
        Ok(Self { jinja, program: bounded(compiled.instructions), usage })
    }

    pub fn render(&self, variables: Value) -> Result<String> {
        self.usage.built.store(0, Relaxed);
        self.usage.written.store(0, Relaxed);
        let mut text = String::new();
        let blocks = BTreeMap::new();
        let out = &mut machinery::make_string_output(&mut text);
        Vm::new(&self.jinja).eval(&self.program, variables, &blocks, out, AutoEscape::None).map_err(failed)?;
        Ok(text)
    }
}

/// Fuel counts instructions, and forty of them can double a string past any memory. So each one that makes a value
/// becomes a jump to a copy of itself at the end, where the value's size is checked.
fn bounded(mut program: Instructions) -> Instructions {
    use Instruction::{Add, ApplyFilter, CallFunction, CallMethod, Emit, EmitRaw, Jump, LoadConst, Mul, StringConcat};
    let end = program.add(Jump(u32::MAX));
    for place in 0..end {
        let steps = match program.get(place).cloned() {
            Some(EmitRaw(text)) => [LoadConst(text.into()), Emit],
            Some(maker @ (Add | Mul | StringConcat | ApplyFilter(..) | CallMethod(..) | CallFunction(..))) => {
                [maker, ApplyFilter("bounded", Some(1), !0)]
            }
            _ => continue,
        };
        let line = program.get_line(place).unwrap_or(0) as u16;
        let [copy, _] = steps.map(|step| program.add_with_line(step, line));
        program.add(Jump(place + 1));
        if let Some(original) = program.get_mut(place) {
            *original = Jump(copy);
        }
    }
    program
}

fn failed(error: minijinja::Error) -> Error {
    let cause = if error.kind() == ErrorKind::OutOfFuel { "it runs too long".into() } else { error.to_string() };
    Error::invalid(OP, format_args!("the model's chat template failed: {cause}"))
}

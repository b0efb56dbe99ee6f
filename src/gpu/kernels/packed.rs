//! A storage format, as `shaders/runs.wgsl` takes it.

use crate::Format;
use crate::format::runs::{RUN, Regions};
use crate::format::{Coarse, Fine, Level};
use crate::kernel::Setting;

/// What a shader that reads `format` is built with.
pub fn format_settings(format: Format) -> Vec<(&'static str, Setting)> {
    let spec = format.spec();
    let coarse = match spec.coarse {
        Coarse::None => "none",
        Coarse::Scale => "scale",
        Coarse::ScaleAndOffset => "scale and offset",
        Coarse::WideScale => "wide scale",
        Coarse::Exponent => "exponent",
    };
    let fine = match spec.fine {
        Fine::None => "none",
        Fine::Scales => "scales",
        Fine::ScaleAndOffset => "scale and offset",
        Fine::Nibbles => "nibbles",
        Fine::Floats => "floats",
        Fine::Odd => "odd",
    };
    let bias = if let Level::Less(bias) = spec.level { usize::from(bias) } else { 0 };
    vec![
        ("LOW", Setting::Number(spec.low.bits)),
        ("HIGH", Setting::Number(spec.high.bits)),
        ("COARSE", Setting::Choice(coarse)),
        ("FINE", Setting::Choice(fine)),
        ("ROUNDING", Setting::Choice(rounding(format))),
        ("RUNS_IN_BLOCK", Setting::Number(spec.len / RUN)),
        ("FLOAT", Setting::Flag(matches!(spec.level, Level::Float))),
        ("BIAS", Setting::Number(bias)),
        ("TABLE", Setting::Flag(matches!(spec.level, Level::Table(_)))),
        ("ENTRY_QUADS", Setting::Number(spec.codebook.map_or(0, |codebook| codebook.quads))),
    ]
}

/// Its parameters, for a slab of `len` weights: where the regions begin, and the bits of any table of levels.
pub fn format_words(format: Format, len: usize) -> Vec<(String, u32)> {
    let spec = format.spec();
    let regions = Regions::of(spec, len);
    let mut sizes = vec![("high", regions.high), ("fine", regions.fine), ("coarse", regions.coarse)];
    if let Some(codebook) = spec.codebook {
        sizes.extend([("grid", regions.grid), ("last_entry", codebook.entries - 1)]);
    }
    let mut words = Vec::from_iter(sizes.into_iter().map(|(name, size)| (name.to_owned(), size as u32)));
    if let Level::Table(levels) = spec.level {
        words.extend(levels.iter().enumerate().map(|(at, level)| (format!("level_{at}"), level.to_bits())));
    }
    words
}

/// The 16-bit float type that each dequantised weight is rounded to, if any.
pub fn rounding(format: Format) -> &'static str {
    match format {
        Format::F16 | Format::NF4_F16 => "f16",
        Format::BF16 | Format::NF4_BF16 => "bf16",
        _ => "none",
    }
}

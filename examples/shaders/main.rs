//! Checks the shaders of the card-filling benchmark cases, at their real sizes, with no card.
//!
//! Each class's shaders are validated and translated for its backends. AMD's are also compiled by Mesa's compiler for
//! Radeon cards, where a register spill is a failure. `.ci/shaders` runs this; arguments name other cases.

#[path = "../../src/bin/tilegrad/bench/cases/mod.rs"]
#[expect(dead_code, reason = "nothing is timed or compared here")]
mod cases;
mod radeon;

use std::collections::BTreeSet;
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, ensure};
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use tilegrad::AdapterClass::{Amd, Apple, Browser, Intel, Nvidia};
use tilegrad::{AdapterClass, Device, DeviceOptions};

use cases::Case;

const IN_BOTH_TYPES: [&str; 11] = [
    "gpt2_step",
    "resnet18_step",
    "gpt2_decode",
    "attention",
    "conv",
    "cross_entropy",
    "embedding",
    "matmul_1024_nt",
    "matmul_1024_tn",
    "matmul_1023",
    "softmax_2048",
];
const IN_F32: [&str; 5] = ["lstm", "cumsum", "sort", "topk", "transpose"];

/// The library logs each shader that it builds.
struct Sources(Mutex<BTreeSet<String>>);

static SOURCES: Sources = Sources(Mutex::new(BTreeSet::new()));

impl log::Log for Sources {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target() == "tilegrad::shaders"
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            self.0.lock().unwrap().insert(record.args().to_string());
        }
    }

    fn flush(&self) {}
}

fn shaders_of(cases: &[Case], options: &DeviceOptions) -> Result<BTreeSet<String>> {
    let device = Device::gpu_with(options)?;
    for case in cases {
        case.prepare_unchecked(&device)?;
    }
    let sources = std::mem::take(&mut *SOURCES.0.lock().unwrap());
    ensure!(!sources.is_empty(), "no shader was logged");
    Ok(sources)
}

/// Translates a shader for every backend that `class` may be reached through, and gives its module and its SPIR-V.
fn translate(source: &str, class: AdapterClass) -> Result<(naga::Module, Vec<u32>)> {
    let module = naga::front::wgsl::parse_str(source).map_err(|error| anyhow!(error.emit_to_string(source)))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module)?;
    if matches!(class, Apple | Browser) {
        let options = msl::Options { lang_version: (3, 0), fake_missing_bindings: true, ..Default::default() };
        let (_, written) = msl::write_string(&module, &info, &options, &Default::default())?;
        written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    }
    // DirectX 12 has no cooperative matrices.
    if class != Apple && !source.contains("wgpu_cooperative_matrix") {
        let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() };
        let written =
            hlsl::Writer::new(&mut String::new(), &options, &Default::default()).write(&module, &info, None)?;
        written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;
    }
    let options = spv::Options {
        lang_version: (1, 3),
        force_loop_bounding: false,
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        ..Default::default()
    };
    let words = spv::write_vec(&module, &info, &options, None)?;
    Ok((module, words))
}

fn title(source: &str) -> &str {
    source.lines().find(|line| line.starts_with("// ") && !line.contains("What surrounds")).unwrap_or_default()
}

fn main() -> Result<()> {
    log::set_logger(&SOURCES).map_err(|error| anyhow!("{error}"))?;
    log::set_max_level(log::LevelFilter::Trace);
    let mut names: Vec<String> = std::env::args().skip(1).collect();
    if names.is_empty() {
        names.extend(IN_BOTH_TYPES.iter().flat_map(|name| [name.to_string(), format!("{name}_f16")]));
        names.extend(IN_F32.map(String::from));
    }
    let cases = names.iter().map(|name| name.parse().map_err(anyhow::Error::msg)).collect::<Result<Vec<Case>>>()?;

    // Debian's Mesa has no cooperative matrices.
    let (compiler, mut spilling) = (radeon::Compiler::open()?, 0);
    for source in shaders_of(&cases, &DeviceOptions::new().dry_run(Amd).cooperative_matrices(false))? {
        let (module, words) = translate(&source, Amd).with_context(|| source.clone())?;
        let report = compiler.report(&module, &words)?;
        println!("{report}  {:.60}", title(&source));
        if report.spills() {
            spilling += 1;
            eprintln!("{source}");
        }
    }
    ensure!(spilling == 0, "{spilling} shaders spill registers on a Radeon");

    for class in [Nvidia, Amd, Intel, Apple, Browser] {
        let sources = shaders_of(&cases, &DeviceOptions::new().dry_run(class))?;
        for source in &sources {
            translate(source, class).with_context(|| source.clone())?;
        }
        println!("{class}: {} shaders are valid and translate", sources.len());
    }
    Ok(())
}

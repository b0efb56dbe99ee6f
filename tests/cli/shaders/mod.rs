//! The shaders of the benchmark, of `check` and of the tuner, as Vulkan, Metal and DirectX 12 would take them.
//!
//! With `TILEGRAD_SHADER_DIR` set, they are written there for other compilers: see `.ci/compilers` and `.ci/drivers`.

mod hazards;

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use naga::Module;
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use tilegrad::{AdapterClass, Device, DeviceOptions};

const CASES: &str = "gpt2_step_f16 llama_step_f16 llama_decode resnet18_step_f16 conv attention attention_256_f16 \
    cross_entropy embedding matmul_1023 cumsum sort topk transpose";
/// With those, every kind of case that the benchmark has.
const MORE_CASES: &str = "gpt2_step llama_step resnet18_step gpt2_decode gpt2_decode_f16 llama_decode_f16 lstm cnn_step \
    attention_128 attention_128_f16 attention_256 conv_f16 matmul_1023_f16 linear_q2_k_4x4096x4096 \
    linear_q4_k_4x4096x4096_f16 linear_q6_k_64x4096x4096_f16 linear_iq4_xs_64x4096x4096 linear_nf4_bf16_1x4096x4096_f16 \
    linear_iq3_s_4x4096x4096_f16 backward_q4_k_1024x4096x4096_f16 backward_iq3_s_64x4096x4096 \
    linear_q4_k_8192x2048x768x32_f16 backward_iq4_xs_1024x2048x768x32 linear_q6_k_8x2048x768x32";

fn parse(source: &str) -> (Module, ModuleInfo) {
    let module =
        naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
    (module, info)
}

fn keep(source: &str, extension: &str, contents: impl AsRef<[u8]>) {
    let Some(folder) = std::env::var_os("TILEGRAD_SHADER_DIR") else { return };
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    std::fs::write(Path::new(&folder).join(format!("{:016x}.{extension}", hasher.finish())), contents).unwrap();
}

fn hlsl_of(module: &Module, info: &ModuleInfo) -> String {
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_2,
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let mut text = String::new();
    let written = hlsl::Writer::new(&mut text, &options, &Default::default()).write(module, info, None).unwrap();
    assert!(written.entry_point_names.iter().all(Result::is_ok));
    text
}

fn check(source: &str) {
    let (module, info) = parse(source);
    assert_eq!(hazards::find(&module, &info), [], "{source}");
    let spirv =
        spv::write_vec(&module, &info, &spv::Options { lang_version: (1, 3), ..Default::default() }, None).unwrap();
    keep(source, "spv", bytemuck::cast_slice(&spirv));
    // Vulkan's fragments lie in vectors, which no other backend is given. DirectX 12 has no fragments at all.
    let has_fragments = source.contains("wgpu_cooperative_matrix");
    if !has_fragments || source.contains("coop_mat8x8") {
        let options = msl::Options { lang_version: (3, 0), fake_missing_bindings: true, ..Default::default() };
        let (_, written) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(written.entry_point_names.iter().all(Result::is_ok), "{source}");
        keep(source, "wgsl", source);
    }
    if !has_fragments {
        let hlsl = hlsl_of(&module, &info);
        assert_eq!(hazards::written_twice(&hlsl), None, "{source}");
        keep(source, "hlsl", hlsl);
    }
}

/// The shaders that the program builds with these arguments.
fn built_by(arguments: &str) -> BTreeSet<String> {
    let mut program = Command::new(env!("CARGO_BIN_EXE_tilegrad"));
    let output =
        program.args(arguments.split_whitespace()).env("RUST_LOG", "tilegrad::shaders=trace").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{arguments}");
    let sources: BTreeSet<String> = log.split("[TRACE tilegrad::shaders]").skip(1).map(String::from).collect();
    assert!(!sources.is_empty(), "{arguments}: {log}");
    sources
}

/// Keeps the shaders that this process builds.
struct Shaders(Mutex<BTreeSet<String>>);

impl log::Log for Shaders {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target() == "tilegrad::shaders"
    }

    fn log(&self, record: &log::Record) {
        self.0.lock().unwrap().extend(self.enabled(record.metadata()).then(|| record.args().to_string()));
    }

    fn flush(&self) {}
}

/// Those of every shape that the tuner can pick.
fn tunable(devices: &[DeviceOptions]) -> BTreeSet<String> {
    static SHADERS: Shaders = Shaders(Mutex::new(BTreeSet::new()));
    log::set_logger(&SHADERS).map(|()| log::set_max_level(log::LevelFilter::Trace)).unwrap();
    for options in devices {
        let file = tempfile::NamedTempFile::new().unwrap();
        Device::gpu_with(&options.clone().tuning_file(file.path())).unwrap().tune(|_| {}).unwrap();
    }
    SHADERS.0.lock().unwrap().clone()
}

#[test]
fn they_translate_and_hold_no_pattern_that_a_driver_gets_wrong() {
    let mut sources =
        tunable(&[AdapterClass::Nvidia, AdapterClass::Lavapipe].map(|class| DeviceOptions::new().dry_run(class)));
    assert!(sources.len() > 100, "{}", sources.len());
    sources.extend(built_by("check elementwise special integers gather reductions"));
    sources.extend(built_by("check --policy nvidia decoding"));
    for class in ["apple", "browser", "other"] {
        sources.extend(built_by(&format!("bench --dry-run {class} {CASES}")));
    }
    sources.iter().for_each(|source| check(source));
}

/// Those of a card that takes `class`'s policy.
fn check_every_variant(class: AdapterClass, has_tensor_cores: bool) {
    let flags = if has_tensor_cores { "" } else { "--no-cooperative-matrices" };
    let mut sources = tunable(&[DeviceOptions::new().dry_run(class).cooperative_matrices(has_tensor_cores)]);
    sources.extend(built_by(&format!("check --policy {class} {flags}")));
    sources.extend(built_by(&format!("bench --dry-run {class} {flags} {CASES} {MORE_CASES}")));
    sources.iter().for_each(|source| check(source));
}

#[test]
#[ignore = "for .ci/compilers, which runs it on an NVIDIA card"]
fn every_variant_for_directx() {
    check_every_variant(AdapterClass::Nvidia, false);
    for class in ["amd", "intel", "other"] {
        built_by(&format!("bench --dry-run {class} --no-cooperative-matrices {CASES}")).iter().for_each(|x| check(x));
    }
}

#[test]
#[ignore = "for .ci/compilers, which runs it on an Apple card"]
fn every_variant_for_metal() {
    check_every_variant(AdapterClass::Apple, true);
}

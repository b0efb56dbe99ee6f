//! The shaders of the benchmark, of `check` and of the tuner, as Vulkan, Metal and DirectX 12 would take them.
//!
//! With `TILEGRAD_SPIRV_DIR` set, the SPIR-V is written there for `spirv-val`.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, FunctionInfo, ModuleInfo, ValidationFlags, Validator};
use naga::{Block, Expression, Function, Handle, Module, Statement, TypeInner};
use tilegrad::{AdapterClass, Device, DeviceOptions};

const CASES: &str = "gpt2_step_f16 llama_step_f16 llama_decode resnet18_step_f16 conv attention attention_256_f16 \
    cross_entropy embedding matmul_1023 cumsum sort topk transpose";

fn parse(source: &str) -> (Module, ModuleInfo) {
    let module =
        naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
    (module, info)
}

/// What a driver is known to refuse or to get wrong.
#[derive(Debug, PartialEq)]
enum Hazard {
    /// FXC cannot assign a part of a matrix or of a vector by an index that is not a literal.
    IndexedAssignment,
    /// Metal may read a plain workgroup variable before the barrier that should come first.
    UniformLoad,
}

fn hazards(module: &Module, info: &ModuleInfo) -> Vec<Hazard> {
    let functions = module.functions.iter().map(|(handle, function)| (function, &info[handle]));
    let entries = module.entry_points.iter().enumerate().map(|(at, entry)| (&entry.function, info.get_entry_point(at)));
    functions.chain(entries).flat_map(|(function, info)| hazards_in(&function.body, function, info, module)).collect()
}

fn hazards_in(block: &Block, function: &Function, info: &FunctionInfo, module: &Module) -> Vec<Hazard> {
    let pointee = |pointer: Handle<Expression>| {
        info[pointer].ty.inner_with(&module.types).pointer_base_type().unwrap().inner_with(&module.types).clone()
    };
    let within = |blocks: Vec<&Block>| blocks.iter().flat_map(|x| hazards_in(x, function, info, module)).collect();
    let of_statement = |statement: &Statement| match statement {
        Statement::Block(inner) => within(vec![inner]),
        Statement::If { accept, reject, .. } => within(vec![accept, reject]),
        Statement::Loop { body, continuing, .. } => within(vec![body, continuing]),
        Statement::Switch { cases, .. } => within(cases.iter().map(|case| &case.body).collect()),
        Statement::WorkGroupUniformLoad { pointer, .. } if !matches!(pointee(*pointer), TypeInner::Atomic(_)) => {
            vec![Hazard::UniformLoad]
        }
        &Statement::Store { mut pointer, .. } => loop {
            pointer = match function.expressions[pointer] {
                Expression::Access { base, .. } if !matches!(pointee(base), TypeInner::Array { .. }) => {
                    break vec![Hazard::IndexedAssignment];
                }
                Expression::Access { base, .. } | Expression::AccessIndex { base, .. } => base,
                _ => break Vec::new(),
            };
        },
        _ => Vec::new(),
    };
    block.iter().flat_map(of_statement).collect()
}

fn check(number: usize, source: &str) {
    let (module, info) = parse(source);
    assert_eq!(hazards(&module, &info), [], "{source}");
    let spirv =
        spv::write_vec(&module, &info, &spv::Options { lang_version: (1, 3), ..Default::default() }, None).unwrap();
    if let Some(folder) = std::env::var_os("TILEGRAD_SPIRV_DIR") {
        std::fs::write(Path::new(&folder).join(format!("{number}.spv")), bytemuck::cast_slice(&spirv)).unwrap();
    }
    // Vulkan's fragments lie in vectors, which no other backend is given. DirectX 12 has no fragments at all.
    let has_fragments = source.contains("wgpu_cooperative_matrix");
    if !has_fragments || source.contains("coop_mat8x8") {
        let options = msl::Options { lang_version: (3, 0), fake_missing_bindings: true, ..Default::default() };
        let (_, written) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(written.entry_point_names.iter().all(Result::is_ok), "{source}");
    }
    if !has_fragments {
        let (options, pipeline) =
            (hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() }, Default::default());
        let written = hlsl::Writer::new(&mut String::new(), &options, &pipeline).write(&module, &info, None).unwrap();
        assert!(written.entry_point_names.iter().all(Result::is_ok), "{source}");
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
fn tunable() -> BTreeSet<String> {
    static SHADERS: Shaders = Shaders(Mutex::new(BTreeSet::new()));
    log::set_logger(&SHADERS).map(|()| log::set_max_level(log::LevelFilter::Trace)).unwrap();
    for class in [AdapterClass::Nvidia, AdapterClass::Lavapipe] {
        let file = tempfile::NamedTempFile::new().unwrap();
        Device::gpu_with(&DeviceOptions::new().dry_run(class).tuning_file(file.path())).unwrap().tune(|_| {}).unwrap();
    }
    SHADERS.0.lock().unwrap().clone()
}

#[test]
fn they_translate_and_hold_no_pattern_that_a_driver_gets_wrong() {
    let mut sources = tunable();
    assert!(sources.len() > 100, "{}", sources.len());
    sources.extend(built_by("check elementwise special integers gather reductions"));
    sources.extend(built_by("check --policy nvidia decoding"));
    for class in ["apple", "browser", "other"] {
        sources.extend(built_by(&format!("bench --dry-run {class} {CASES}")));
    }
    sources.iter().enumerate().for_each(|(number, source)| check(number, source));
}

#[test]
fn those_patterns_are_found() {
    let found = |body: &str| {
        let main = "@compute @workgroup_size(1) fn main(@builtin(local_invocation_index) i: u32)";
        let (module, info) = parse(&format!("var<workgroup> agreed: u32; {main} {{ {body} }}"));
        hazards(&module, &info)
    };
    assert_eq!(
        found("var x = mat4x4f(); for (var j = 0; j < 4; j++) { x[j] = vec4f(); }"),
        [Hazard::IndexedAssignment]
    );
    assert_eq!(found("var x: array<vec4f, 2>; x[1][i] = 1.0;"), [Hazard::IndexedAssignment]);
    assert_eq!(found("if i == 0u { agreed = 1u; } let n = workgroupUniformLoad(&agreed);"), [Hazard::UniformLoad]);
    assert_eq!(found("var x: array<vec4f, 4>; x[i].y = 1.0;"), []);
}
